// Schedule: warps 9 to 11 count the routes. Warp 9, the scheduler warp, then cuts the call into
// tiles, and sorts its share of the routes into the experts' lists. In a call that pulls, the
// other two help with that.
//
// Waits for: every rank's routing flag; with many routes, the other blocks' counts.
// Publishes: the schedule and the ring's shape, on `scheduled`; the lists, on `lists_built`.
#pragma once

#include "kernels/fused/trace.cuh"
#include "protocol/work.h"

namespace moe_ep::kernels::fused {

/// At the end of the ring's room.
template <class Format>
MOE_EP_DEVICE protocol::KeptRoutes& kept_routes(const Params& params) {
  auto* end = reinterpret_cast<std::byte*>(&control_block<Format>()) + params.ring_offset +
              params.ring_bytes;
  return reinterpret_cast<protocol::KeptRoutes*>(end)[-1];
}

/// Waits for every rank's routing. Publishes the schedule and the ring's shape to the whole block.
template <class Format, class Engine, Reach kReach>
MOE_EP_DEVICE void schedule(const Params& params, uint32_t epoch, bool remaps) {
  const auto& call = protocol::within<kReach>(params.job.call);
  Control<Format>& control = control_block<Format>();
  auto tables = protocol::WorkTables::at(reinterpret_cast<int*>(&control + 1), call);
  tables.kept = &kept_routes<Format>(params);
  __builtin_assume(tables.kept != nullptr);
  protocol::count_routes(call, epoch, remaps, ScheduleTeam{&control.schedule_word}, tables);
  if (ScheduleTeam::index() >= kWarpThreads) return;
  protocol::divide_work(call, params.job.tiling, WarpTeam{}, tables, control.work);
  if (ScheduleTeam::index() == 0) {
    int room = params.ring_bytes;
    if (control.work.kept_groups > 0) room -= sizeof(protocol::KeptRoutes);
    if (call.has_peers() && control.work.schedule.pulls) room -= Engine::Puller::kLeastBytes;
    Engine::shape_ring(params, room);
    control.scheduled.arrive();
  }
  __syncwarp();
}

/// For the scheduler warp. Lane 0 holds the first list ticket.
template <class Format>
MOE_EP_DEVICE void list_routes(const Params& params, const Start& start) {
  trace<Format>(params, Role::kPublish, Activity::kList);
  protocol::build_lists(params.job.call, start.epoch, start.remaps, WarpTeam{},
                        control_block<Format>().work, WarpTeam::share(start.ticket));
  ptx::barrier_arrive<kListedBarrier, kComputeThreads + kWarpThreads>();
}

/// For the token warps.
template <class Format>
MOE_EP_DEVICE void help_to_list(const Params& params, const Start& start) {
  const Call& call = params.job.call;
  protocol::build_lists(call, start.epoch, start.remaps, WarpTeam{}, control_block<Format>().work,
                        protocol::take_ticket(WarpTeam{}, call.counters().list_ticket));
  TokenTeam::sync();  // The combine waits for the pull warp, and so for both warps' last tickets.
}

}  // namespace moe_ep::kernels::fused
