// Which ranks share a host, and so may map each other's memory.
#pragma once

#include <string>
#include <vector>

#include "world/rendezvous.h"

namespace moe_ep::world {

/// Hosts are numbered by their first ranks, which need not be consecutive.
class Hosts {
 public:
  /// The ranks with equal `names` share a host.
  explicit Hosts(const std::vector<std::string>& names);

  /// Collective.
  [[nodiscard]] static Hosts gather(Rendezvous& rendezvous);

  [[nodiscard]] int count() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] int host_of(int rank) const { return hosts_[rank]; }
  /// The rank's place among its host's `members`.
  [[nodiscard]] int local_rank(int rank) const { return local_ranks_[rank]; }
  [[nodiscard]] const std::vector<int>& members(int host) const { return members_[host]; }

  bool operator==(const Hosts&) const = default;

 private:
  std::vector<int> hosts_;
  std::vector<int> local_ranks_;
  std::vector<std::vector<int>> members_;
};

/// The bootstrap's `host`, else MOE_EP_HOST, else nothing.
[[nodiscard]] std::string chosen_host(const Bootstrap& bootstrap);

/// Names the running kernel, so the containers of a machine share it. Holds no spaces.
[[nodiscard]] std::string machine_id();

}  // namespace moe_ep::world
