// Publish: once the lists are built, warp 9 releases what the compute warps stored, so that none of
// them waits on a fence. In between, it forwards outboxes or fetches held results.
//
// Waits for: each tile's `finished`.
// Publishes: tiles, on their blocks' counters; after the rank's last tile, the results flags.
#pragma once

#include "kernels/fused/offloaded_fence.cuh"
#include "kernels/fused/outboxes.cuh"
#include "kernels/fused/roles/fetch.cuh"
#include "kernels/fused/trace.cuh"
#include "protocol/progress.h"

namespace moe_ep::kernels::fused {

/// The whole warp. Whenever the next tile is neither announced nor finished, it runs a step of its
/// errand, which also publishes each tile.
template <class Format, class Errand>
MOE_EP_DEVICE void publish_between_errands(const Params& params, Errand& errand) {
  TileCursor<Format> tiles;
  bool is_running = false;
  bool has_ended = false;
#pragma unroll 1
  while (!has_ended || errand.delays_flags()) {
    TileEntry<Format>& entry = tiles.entry();
    ptx::Mbarrier& next = is_running ? entry.finished : entry.announced;
    if (errand.is_busy() && (has_ended || !__all_sync(kAllLanes, next.has_ended(tiles.parity())))) {
      errand.run(params);
      continue;
    }
    next.wait(tiles.parity());
    if (is_running) {
      errand.end_tile(params);
      tiles.advance();
    } else {
      has_ended = entry.tile.phase == Phase::kEnd;
      errand.begin_tile(params, entry);
      __syncwarp();
      if (lane_id() == 0 && !has_ended) entry.finished.arrive();
    }
    is_running = !is_running;
  }
}

template <class Format, class Engine, Reach kReach>
MOE_EP_DEVICE void publish_tiles(const Params& params, uint32_t epoch) {
  const auto& call = protocol::within<kReach>(params.job.call);
  trace<Format>(params, Role::kPublish, Activity::kAwaitTile);
  const Control<Format>& control = control_block<Format>();
  if (protocol::holds_results(call, control.work)) {
    Holder<Format, Engine> holder(call, epoch);
    publish_between_errands<Format>(params, holder);
    holder.stop(params);
  } else if (may_forward<Format, Engine>(call)) {
    Forwarder<Format> forwarder;
    publish_between_errands<Format>(params, forwarder);
  } else if (lane_id() == 0) {
    OffloadedFence<Format> fence;
    for (TileCursor<Format> tiles;; tiles.advance()) {
      tiles.wait_announced();
      const auto tile = Announced<Format>::of(call, params.job, tiles.entry());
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
  if (protocol::fetches_results(call, control.work))
    fetch_until_relieved<Format, Engine>(params, epoch);
}

}  // namespace moe_ep::kernels::fused
