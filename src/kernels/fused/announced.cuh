// What the scheduler warp keeps of a running tile, since its entry is used again as soon as it has
// finished.
#pragma once

#include "kernels/fused/block.cuh"
#include "protocol/progress.h"

namespace moe_ep::kernels::fused {

struct Announced {
  Phase phase;
  bool publishes;
  int block;
  int slabs;

  template <class Format>
  MOE_EP_DEVICE static Announced of(const protocol::AnyCall auto& call,
                                    const TileEntry<Format>& entry) {
    const bool in_ring = call.has_peers() && control_block<Format>().work.schedule.ring_blocks > 0;
    return {entry.tile.phase,
            protocol::is_counted(entry.tile.phase, in_ring) && !entry.is_warm_up(),
            entry.tile.block, entry.tile.slabs};
  }
  MOE_EP_DEVICE void publish(const Call& call) const {
    if (publishes) protocol::publish_tile(call, phase, block, slabs);
  }
};

}  // namespace moe_ep::kernels::fused
