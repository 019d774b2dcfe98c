// A proxy to all other ranks of a group, for one collective operation that moves bulk data.
#pragma once

#include "transports/nixl/link.h"
#include "transports/nixl/proxy.h"

namespace moe_ep::transports::nixl {

/// Its link works in host code as in device code, since all its words are in host memory.
class Courier {
 public:
  /// Collective.
  Courier(world::Rendezvous& rendezvous, const world::Allocation& block)
      : memory_(world::allocate_mapped_host(block.device, sizeof(Words))),
        proxy_(rendezvous, {block, all_but(rendezvous.rank(), rendezvous.world_size()),
                            &words().failure, &words().failure.masked}),
        link_{rendezvous.rank(), proxy_.channel(), &words().failure, &words().failed} {}

  [[nodiscard]] Proxy& proxy() { return proxy_; }
  [[nodiscard]] const Link& link() const { return link_; }

 private:
  struct Words {
    comm::Failure failure;
    uint32_t failed;
  };

  [[nodiscard]] Words& words() const { return *reinterpret_cast<Words*>(memory_.get()); }

  world::Buffer memory_;
  Proxy proxy_;
  Link link_;
};

}  // namespace moe_ep::transports::nixl
