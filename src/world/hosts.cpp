#include "world/hosts.h"

#include <fstream>
#include <map>

#include "world/posix.h"

namespace moe_ep::world {

Hosts::Hosts(const std::vector<std::string>& names) {
  std::map<std::string, int> numbers;
  for (const std::string& name : names) {
    const auto [entry, is_new] = numbers.try_emplace(name, count());
    if (is_new) members_.emplace_back();
    std::vector<int>& members = members_[entry->second];
    local_ranks_.push_back(static_cast<int>(members.size()));
    members.push_back(static_cast<int>(hosts_.size()));
    hosts_.push_back(entry->second);
  }
}

Hosts Hosts::gather(Rendezvous& rendezvous) {
  const std::string chosen = chosen_host(rendezvous.bootstrap());
  return Hosts(rendezvous.all_gather(chosen.empty() ? machine_id() : " " + chosen, "its host"));
}

std::string chosen_host(const Bootstrap& bootstrap) {
  return bootstrap.host.empty() ? environment("MOE_EP_HOST") : bootstrap.host;
}

std::string machine_id() {
  if (std::string id; std::ifstream("/proc/sys/kernel/random/boot_id") >> id) return id;
  return host_name();
}

}  // namespace moe_ep::world
