// The workspace of a group that spans hosts: that of the rank's own host, and its way to the
// others.
#pragma once

#include "layer/workspace.h"
#include "relay/relay.h"

namespace moe_ep::layer {

/// Throws ConfigError for what a group on these hosts cannot do.
void require_supported_on(const world::Hosts& hosts, const kernels::KernelSpec& spec);

class AcrossHosts final : public Workspace {
 public:
  /// Collective. As `Workspace::acquire`, and the item is one of these.
  [[nodiscard]] static Acquired acquire(world::Rendezvous& rendezvous,
                                        const kernels::KernelSpec& spec, const world::Hosts& hosts);

  /// Collective. `mates` is among the ranks of this host.
  AcrossHosts(world::Rendezvous& rendezvous, world::Rendezvous& mates,
              const kernels::KernelSpec& spec, const world::Hosts& hosts);

  [[nodiscard]] relay::Relay& relay() { return relay_; }

  [[nodiscard]] comm::LayerId enrol(world::Rendezvous& rendezvous) override {
    return all_layers_.enrol(rendezvous);
  }
  void count(uint64_t comm::History::* events, Stream stream) override;
  void resynchronize(const Bootstrap& bootstrap, double timeout_s) override;
  [[nodiscard]] bool is_reusable() const override;

  /// Calls across hosts always follow their table, and the fused kernel never does.
  void expect_placements(Stream /*stream*/) override {}

  [[nodiscard]] size_t bytes() const override { return Workspace::bytes() + relay_.bytes(); }
  [[nodiscard]] int worker_share() const override { return workers_; }

 private:
  void restart_all(world::Rendezvous& rendezvous);

  int rank_;
  int workers_;
  comm::LikeLayers all_layers_;
  relay::Relay relay_;
};

}  // namespace moe_ep::layer
