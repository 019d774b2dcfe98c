// What the scheduler warp keeps of a running tile, since its entry is used again as soon as it has
// finished.
#pragma once

#include "kernels/fused/block.cuh"
#include "protocol/progress.h"

namespace moe_ep::kernels::fused {

/// A tile's uses of a format's cache, if it has one.
template <class Format>
struct CacheUses {};
template <class Format>
  requires kHasCache<Format>
struct CacheUses<Format> : Format::Uses {};

template <class Format>
struct Announced {
  Phase phase;
  bool publishes;
  int block;
  int slabs;
  CacheUses<Format> uses;

  /// Lane 0 must be among those that ask, and is the one to publish.
  MOE_EP_DEVICE static Announced of(const protocol::AnyCall auto& call, const Job& job,
                                    const TileEntry<Format>& entry) {
    const bool in_ring = call.has_peers() && control_block<Format>().work.schedule.ring_blocks > 0;
    Announced tile{entry.tile.phase,
                   protocol::is_counted(entry.tile.phase, in_ring) && !entry.is_warm_up(),
                   entry.tile.block, entry.tile.slabs};
    if constexpr (kHasCache<Format>) {
      if (lane_id() == 0) tile.uses = {Format::plan_share(job, entry)};
    }
    return tile;
  }
  MOE_EP_DEVICE void publish(const Call& call) const {
    if (publishes) protocol::publish_tile(call, phase, block, slabs);
    if constexpr (kHasCache<Format>) uses.end();
  }
};

}  // namespace moe_ep::kernels::fused
