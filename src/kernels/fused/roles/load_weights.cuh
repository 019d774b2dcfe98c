// Load weights: warp 8 takes tiles by ticket, and streams their weights into the ring.
//
// Waits for: the schedule; a vacant tile entry; an empty stage. It never waits for a tile's inputs,
//   so weights stream while fc2 still waits for fc1.
// Publishes: each tile, on `announced`; each stage's weights, on `landed` or `full`.
#pragma once

#include "kernels/fused/outboxes.cuh"
#include "kernels/fused/roles/schedule.cuh"

namespace moe_ep::kernels::fused {

/// One warp. Fills in a tile's routes from the kept ones, in an order on which all workers agree.
template <class Format>
MOE_EP_DEVICE void pick_routes(const Params& params, const Tile& tile, Route* routes) {
  const Call& call = params.job.call;
  const protocol::Work& work = control_block<Format>().work;
  const protocol::KeptRoutes& kept = kept_routes<Format>(params);
  const auto* ids = reinterpret_cast<const uint16_t*>(kept.ids);
  const int slot = call.rank * call.local_experts + tile.expert;
  const int count = __shfl_sync(kAllLanes, work.kept_groups, 0) * protocol::kGroupRoutes;
  const int lane = lane_id();
  int found = work.schedule.first_row[tile.expert] - tile.first_row;
#pragma unroll 1
  for (int first = 0; first < count; first += kWarpThreads) {
    const int index = first + lane;
    const bool matches = index < count && ids[index] == slot;
    const uint32_t matching = __ballot_sync(kAllLanes, matches);
    const int place = found + __popc(matching & ((1U << lane) - 1));
    if (matches && place >= 0 && place < tile.tokens) {
      const auto [rank, group] = kept.origins[index / protocol::kGroupRoutes];
      const uint32_t position = group * protocol::kGroupRoutes + lane % protocol::kGroupRoutes;
      const auto top_k = static_cast<uint32_t>(call.geometry.top_k);
      routes[place] =
          Route::of(rank, static_cast<int>(position / top_k), static_cast<int>(position % top_k));
    }
    found += __popc(matching);
    __syncwarp();
  }
}

/// Like protocol::Bisection, but a warp narrows the experts down 32-fold at a time.
struct WarpSearch {
  MOE_EP_DEVICE static int expert_of(const protocol::Schedule& schedule, protocol::Experts kind,
                                     int tiles, int index) {
    const auto experts = static_cast<uint32_t>(schedule.experts);
    uint32_t expert = 0;
    uint32_t stride = experts;
#pragma unroll 1
    do {
      stride = ceil_div<uint32_t>(stride, kWarpThreads);
      const uint32_t own = smaller(expert + (lane_id() + 1) * stride, experts);
      expert += stride * __popc(__ballot_sync(kAllLanes,
                                              schedule.first_block[own].of(kind) * tiles <= index));
    } while (stride > 1);
    return static_cast<int>(expert);
  }
};

/// Lane 0 holds the first `ticket`.
template <class Format, class Engine, bool kWarmsUp, Reach kReach>
MOE_EP_DEVICE void load_weights(const Params& params, int ticket) {
  const Job& job = params.job;
  Control<Format>& control = control_block<Format>();
  trace<Format>(params, Role::kWeights, Activity::kSchedule);
  if (blockIdx.x == 0 && lane_id() == 0) protocol::enter_workspace(job.call);
  __syncwarp();
  typename Engine::WeightCursor ring(params);
  TileCursor<Format> tiles;
  if constexpr (Engine::kCopiesInBulk) Engine::prefetch_weights(params);
  if constexpr (kWarmsUp) {
    ring.advance();
    tiles.advance();
  }
  control.scheduled.wait(0);
  ring.shape(true);
  for (int taken = 0, later = 0;; ++taken) {
    ticket = __shfl_sync(kAllLanes, ticket, 0);
    if constexpr (kPairs<Format>) ticket = ring.own_ticket(ticket);
    protocol::Group group;
    Tile tile = protocol::tile_at<WarpSearch, kReach != Reach::kAlone>(
        control.work.schedule, job.tiling, ticket, kPairs<Format>, group);
    if constexpr (Engine::kCopiesInBulk) {
      if (later > 0) Engine::load_later_weights(params, tiles.last_entry().tile, ring, later);
    }
    const bool is_early = ticket < control.early_tickets;
    later = is_early ? control.later_steps[static_cast<int>(tile.phase)] : 0;
    later = __shfl_sync(kAllLanes, later, 0);
    if constexpr (kPairs<Format>) ring.compare(tile, later);
    const bool ends = __any_sync(kAllLanes, tile.phase == Phase::kEnd);
    if (!ends && __any_sync(kAllLanes, tile.slabs == 0)) {
      if (lane_id() == 0) ticket = draw_tile_ticket<Format>(job);
      later = 0;
      continue;
    }
    if constexpr (kHasCache<Format>) tile.cache_slot = Format::look_up(job.call, tile, group);
    tiles.wait_vacant();
    if (!ends) pick_routes<Format>(params, tile, tiles.entry().routes);
    __syncwarp();  // Once the tile is announced, the barrier may move on past a late lane.
    if (lane_id() == 0) {
      if (may_forward<Format, Engine>(protocol::within<kReach>(job.call))) {
        // Nothing would hide the forwarding of the last tiles.
        tiles.entry().outbox_row =
            is_early && tile.phase == Phase::kFc2 ? take_outbox<Format>(params, tile) : -1;
      }
      tiles.entry().tile = tile;
      if constexpr (kHasCache<Format>) Format::note_ticket(tiles.entry(), ticket);
      if (ends) {
        control.tickets_taken = taken;
        control.last_ticket = ticket;
      }
      tiles.entry().announced.arrive();
    }
    tiles.advance();
    if (ends) break;
    trace<Format>(params, Role::kWeights, Activity::kLoad, &tile);
    ticket = Engine::load_tile_weights(params, tile, ring, later);
  }
  if constexpr (!Engine::kCopiesInBulk) ptx::wait_copies();
  trace<Format>(params, Role::kWeights, Activity::kDone);
}

}  // namespace moe_ep::kernels::fused
