// One rank's buffers and proxy for calls across hosts.
#pragma once

#include <memory>

#include "kernels/kernel.h"
#include "relay/tables.h"
#include "transports/nixl/proxy.h"
#include "world/launch_gate.h"
#include "world/symmetric_memory.h"

namespace moe_ep::relay {

/// The bytes that a rank needs, apart from the fused kernel's workspace.
struct Footprint {
  size_t tables = 0;
  size_t boxes = 0;  ///< In pinned host memory, unless the network reaches the GPU's.
};

[[nodiscard]] Footprint footprint_of(const protocol::Geometry& geometry, const Plan& plan,
                                     const world::Hosts& hosts, int rank);

/// The spec's device must be current in every call.
class Relay {
 public:
  /// Collective. `failure` is that of the fused kernel's workspace, and outlives this.
  Relay(world::Rendezvous& rendezvous, world::Rendezvous& among_mates,
        const kernels::KernelSpec& spec, const world::Hosts& hosts, comm::Failure& failure);

  /// The spec of the fused kernel that runs the host's part of `spec`.
  [[nodiscard]] static kernels::KernelSpec spec_on_host(kernels::KernelSpec spec,
                                                        const world::Hosts& hosts);

  /// A kernel that takes the caller's batch and the host's workspace. It must not outlive this.
  [[nodiscard]] std::unique_ptr<kernels::Kernel> make_kernel(const kernels::KernelSpec& spec);

  /// As of the last call's end.
  [[nodiscard]] comm::RankSet masked() const { return comm::load_acquire(*tables_.reported_mask); }

  /// With this rank idle. The caller clears the fused kernel's mask, which then follows this one.
  void set_masked(comm::RankSet masked, Stream stream);

  /// With every rank idle: `proxy().stop()`, then clear the failure, and then this. Collective.
  void restart(world::Rendezvous& rendezvous);

  [[nodiscard]] transports::nixl::Proxy& proxy() { return *proxy_; }
  [[nodiscard]] const world::Hosts& hosts() const { return hosts_; }

  /// On the device.
  [[nodiscard]] size_t bytes() const;

 private:
  void reset_counters(Stream stream);

  Device device_;
  world::Hosts hosts_;
  world::LaunchGate gate_;
  Footprint footprint_;
  size_t zeroed_ = 0;
  world::SymmetricMemory shared_;
  uint64_t* own_ready_flags_ = nullptr;
  world::Buffer memory_;
  world::Buffer report_;
  Tables tables_;
  std::unique_ptr<transports::nixl::Proxy> proxy_;
};

}  // namespace moe_ep::relay
