// What every thread of a block does before it takes its role.
#pragma once

#include "kernels/fused/epilogue.cuh"
#include "protocol/signals.h"
#include "protocol/slots.h"

namespace moe_ep::kernels::fused {

/// Code that is first run while weights stream is fetched behind them, at over a microsecond a
/// jump. So while the call is scheduled, the token and compute warps warm the instruction cache up
/// with a tile without tokens. It takes the first tile entry and the first stage.
template <class Engine, class Emulator>
inline constexpr bool kWarmsUp = Engine::kWarmsUp && !kEmulates<Emulator>;

template <class Format, class Engine, class Emulator>
MOE_EP_DEVICE void init_barriers(const Call& call) {
  constexpr int kWeightArrivals = Engine::kCopiesInBulk && Format::kWindowSlabs == 0 ? 1 : 0;
  // In place, a lane copies each scale of FP8 weights.
  constexpr bool kGathersScales = kInPlace<Format> && Format::kActivation == ActivationFormat::kFp8;
  constexpr int kLandings = 1 + (kGathersScales ? 2 * kScalesPerStep : 0);
  Control<Format>& control = control_block<Format>();
  if (thread_id() < Format::kMostStages) {
    control.landed[thread_id()].init(kLandings);
    control.full[thread_id()].init(kTokenThreads + kWeightArrivals);
    control.empty[thread_id()].init(kComputeWarps);
    if constexpr (kOffloadsFence<Format>) control.scratch.gathered[thread_id()].init(kTokenThreads);
  }
  if (thread_id() < 2) {
    control.entries[thread_id()].announced.init(1);
    control.entries[thread_id()].finished.init(kComputeWarps + 1);
    control.entries[thread_id()].outbox_row =
        call.narrows_returns() ? static_cast<int>(blockIdx.x) * call.layout.outbox_rows : -1;
  }
  if (thread_id() < protocol::kRoles) control.traced_events[thread_id()] = 0;
  if (thread_id() == 0) {
    control.scheduled.init(1);
    if constexpr (kWarmsUp<Engine, Emulator>) {
      TileEntry<Format>& entry = control.entries[0];
      entry.tile = {.phase = Phase::kFc1, .is_gathered = true, .slabs = 2};
      entry.routes[0] = {};
      entry.failed = 0;
      entry.announced.arrive();
      control.landed[0].arrive(kLandings);
      control.full[0].arrive(kTokenThreads + kWeightArrivals);
    }
  }
  Engine::init_barriers();
  __syncthreads();
}

/// A short call is a chain of first touches, each of them a trip to HBM, and a slow one once the
/// weights stream. The grid starts those that it can foresee at once, a line a thread.
MOE_EP_DEVICE void prefetch_first_touches(const Params& params) {
  constexpr uint32_t kMostBytes = 128 * 1024;
  const Call& call = params.job.call;
  const uint32_t own = ptx::thread_index() * kLineBytes;
  const uint32_t spread = own * gridDim.x + blockIdx.x * kLineBytes;
  const auto prefetch = [](const void* start, uint32_t offset, size_t bytes) {
    if (offset < kMostBytes && offset < bytes) {
      ptx::prefetch_to_l2(static_cast<const std::byte*>(start) + offset);
    }
  };
  const auto tokens = static_cast<size_t>(call.batch.num_tokens);
  if (own < 4096) prefetch(call.batch.topk_ids, own, tokens * call.geometry.top_k * 4);
  if (own < 4096 && call.batch.served != nullptr) {
    prefetch(call.batch.served, own, call.local_experts * sizeof(uint64_t));
  }
  prefetch(call.batch.x, spread, tokens * call.geometry.hidden * 2);
  prefetch(call.local, spread, call.layout.intermediate.codes);
}

template <class Format, class Engine, class Emulator, bool kRemaps>
MOE_EP_DEVICE Start start_call(const Params& params) {
  const Call& call = params.job.call;
  if constexpr (!kEmulates<Emulator>) prefetch_first_touches(params);
  // These round trips overlap with each other and with the set-up.
  Start start{protocol::read_epoch(call), comm::has_failed(call),
              kRemaps && protocol::has_remaps(call)};
  if (thread_id() == 0) start.ticket = protocol::take_ticket(call.counters().input_ticket);
  if (thread_id() == kComputeThreads) start.ticket = draw_tile_ticket<Format>(params.job);
  if (thread_id() == kFirstScheduleThread)
    start.ticket = protocol::take_ticket(call.counters().list_ticket);
  init_barriers<Format, Engine, Emulator>(call);
  start.remaps = kRemaps && __any_sync(kAllLanes, start.remaps);
  return start;
}

}  // namespace moe_ep::kernels::fused
