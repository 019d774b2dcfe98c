// Schedule: warps 9 to 11 count the routes. Warp 9, the scheduler warp, then cuts the call into
// tiles, and sorts its share of the routes into the experts' lists. In a call that pulls, the
// other two help with that.
//
// Waits for: every rank's routing flag; with many routes, the other blocks' counts.
// Publishes: the schedule and the ring's shape, on `scheduled`; the lists, on `lists_built`.
#pragma once

#include "kernels/fused/trace.cuh"
#include "protocol/fetch.h"
#include "protocol/work.h"

namespace moe_ep::kernels::fused {

/// At the end of the ring's room.
template <class Format>
MOE_EP_DEVICE protocol::KeptRoutes& kept_routes(const Params& params) {
  auto* end = reinterpret_cast<std::byte*>(&control_block<Format>()) + params.ring_offset +
              params.ring_bytes;
  return reinterpret_cast<protocol::KeptRoutes*>(end)[-1];
}

/// Finding a tile takes 2 µs beside the products, for which the ring has no slack. So the weight
/// warp finds the next one as soon as this one's first steps fill the ring, while the compute warps
/// still store the last. It then loads the `later_steps`.
template <class Format, class Engine>
MOE_EP_DEVICE void plan_early_draws(const Params& params) {
  constexpr int kLeastTokens = 64;  // Narrower tiles wait for HBM, which other SMs keep busy.
  // Tiles that share operands through L2 should start together, as those of a pair do anyway.
  constexpr int kMostSteps = kPairs<Format> ? 64 : 16;
  constexpr int kLastRounds = 3;  // Near the end, a held ticket would leave other SMs idle.
  Control<Format>& control = control_block<Format>();
  const protocol::Schedule& schedule = control.work.schedule;
  control.early_tickets = 0;
  if (!Engine::kCopiesInBulk || schedule.most_tokens <= kLeastTokens) return;
  // Even, so that a pair agrees.
  control.early_tickets = (schedule.tickets - kLastRounds * params.job.call.workers) & ~1;
  for (int phase = 0; phase < 2; ++phase) {
    const int steps = params.job.weight_layout.matrices[phase].steps;
    const int later = steps > kMostSteps ? 0 : steps - control.stages * Format::kStageSteps;
    control.later_steps[phase] = static_cast<uint8_t>(larger(later, 0));
  }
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
    if (call.has_peers() && control.work.schedule.pulls) {
      room -= Engine::Puller::kLeastBytes;
      pull_control<Format>(params).outboxes.init();
    }
    if (protocol::fetches_results(call, control.work)) {
      room -= Engine::Copier::kLeastBytes;
      pull_control<Format>(params).init_fetches();
      if constexpr (Engine::kCopiesInBulk) ptx::fence_async_shared();
    }
    Engine::shape_ring(params, room);
    plan_early_draws<Format, Engine>(params);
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
