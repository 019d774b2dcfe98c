// Publish: once the lists are built, warp 9 releases what the compute warps stored, so that none of
// them waits on a fence. It also forwards the results that they left in outboxes.
//
// Waits for: each tile's `finished`.
// Publishes: tiles, on their blocks' counters; after the rank's last tile, the results flags.
#pragma once

#include "kernels/fused/offloaded_fence.cuh"
#include "kernels/fused/outboxes.cuh"
#include "kernels/fused/trace.cuh"
#include "protocol/progress.h"

namespace moe_ep::kernels::fused {

/// What is kept of an announced tile, since its entry is used again as soon as it has finished.
struct Announced {
  Phase phase;
  bool publishes;
  int block;

  template <class Format>
  MOE_EP_DEVICE static Announced of(const protocol::AnyCall auto& call,
                                    const TileEntry<Format>& entry) {
    const bool in_ring = call.has_peers() && control_block<Format>().work.schedule.ring_blocks > 0;
    return {entry.tile.phase,
            protocol::is_counted(entry.tile.phase, in_ring) && !entry.is_warm_up(),
            entry.tile.block};
  }
  MOE_EP_DEVICE void publish(const Call& call) const {
    if (publishes) protocol::publish_tile(call, phase, block);
  }
};

/// The whole warp. It forwards whenever the next tile is neither announced nor finished.
template <class Format>
MOE_EP_DEVICE void publish_and_forward(const Params& params) {
  Forwarder<Format> forwarder;
  TileCursor<Format> tiles;
  Announced tile{};
  bool is_running = false;
  bool has_outbox = false;
#pragma unroll 1
  while (tile.phase != Phase::kEnd || forwarder.is_busy()) {
    TileEntry<Format>& entry = tiles.entry();
    ptx::Mbarrier& next = is_running ? entry.finished : entry.announced;
    if (forwarder.is_busy() &&
        (tile.phase == Phase::kEnd || !__all_sync(kAllLanes, next.has_ended(tiles.parity())))) {
      forwarder.forward_some(params);
      continue;
    }
    next.wait(tiles.parity());
    if (is_running) {
      if (lane_id() == 0) tile.publish(params.job.call);
      if (has_outbox) forwarder.add_tile();
      tiles.advance();
    } else {
      tile = Announced::of(params.job.call, entry);
      has_outbox = entry.outbox_row >= 0;
      __syncwarp();
      if (lane_id() == 0 && tile.phase != Phase::kEnd) entry.finished.arrive();
    }
    is_running = !is_running;
  }
}

template <class Format, class Engine, Reach kReach>
MOE_EP_DEVICE void publish_tiles(const Params& params, uint32_t epoch) {
  const auto& call = protocol::within<kReach>(params.job.call);
  const Control<Format>& control = control_block<Format>();
  trace<Format>(params, Role::kPublish, Activity::kAwaitTile);
  if (may_forward<Format, Engine>(call)) {
    publish_and_forward<Format>(params);
  } else if (lane_id() == 0) {
    OffloadedFence<Format> fence;
    for (TileCursor<Format> tiles;; tiles.advance()) {
      tiles.wait_announced();
      const auto tile = Announced::of(call, tiles.entry());
      if (tile.phase == Phase::kEnd) break;
      fence.finish(params.job, tiles.entry());
      tiles.entry().finished.arrive();
      fence.look_ahead(params.job, tiles);
      tiles.wait_finished();
      tile.publish(call);
    }
  }
  __syncwarp();
  trace<Format>(params, Role::kPublish, Activity::kPublish);
  protocol::publish_tiles(call, epoch, WarpTeam{}, control.work, control.tickets_taken,
                          control.last_ticket);
  trace<Format>(params, Role::kPublish, Activity::kDone);
}

}  // namespace moe_ep::kernels::fused
