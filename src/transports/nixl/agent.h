// A NIXL agent with the UCX back end, through NIXL's C interface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "moe_ep/tensor.h"

namespace moe_ep::transports::nixl {

/// One of NIXL's objects. The last copy frees it.
using Object = std::shared_ptr<void>;

/// Memory of this process or of a peer's.
struct Block {
  Device device;
  uintptr_t address = 0;
  size_t bytes = 0;
};

struct Notification {
  std::string sender;
  std::string text;
};

/// Used by one thread at a time. Transfers advance, in both directions, only within its calls.
/// Failures are TransportErrors that bear the name of NIXL's function.
class Agent {
 public:
  /// See `Network`. Throws NotBuiltError without NIXL.
  Agent(const std::string& name, const std::string& ucx_settings, const std::string& adapters);

  /// Makes `block` usable in transfers, for as long as the agent lives.
  void expose(const Block& block);

  /// What a peer needs to reach this agent and the blocks exposed so far.
  [[nodiscard]] std::string metadata() const;

  /// Connects to the agent of this name.
  void add_peer(const std::string& peer, const std::string& metadata);

  void notify(const std::string& peer, const std::string& text);

  /// Those that have arrived since the last call.
  [[nodiscard]] std::vector<Notification> notifications();

  /// Starts a copy, after which `peer` is notified with `text`, if there is any. Poll the result
  /// with `is_done`, and drop it before the agent. A copy that is done has been flushed.
  [[nodiscard]] Object write(const Block& from, const std::string& peer, const Block& to,
                             const std::string& text);

  [[nodiscard]] bool is_done(const Object& transfer, const std::string& peer);

 private:
  Object agent_;
  Object backend_;
  Object arrived_;
  std::vector<Object> registrations_;
};

}  // namespace moe_ep::transports::nixl
