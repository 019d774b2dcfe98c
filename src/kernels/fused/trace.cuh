// Records a call's timeline, if the call brings a buffer for it.
#pragma once

#include "kernels/fused/block.cuh"

namespace moe_ep::kernels::fused {

MOE_EP_DEVICE bool is_traced(const Params& params) {
  return __builtin_expect(params.job.call.batch.trace.events != nullptr, 0);
}

/// Any of the role's threads may call it, as long as its first one does.
template <class Format>
MOE_EP_DEVICE void trace(const Params& params, Role role, Activity activity,
                         const Tile* tile = nullptr) {
  if (!is_traced(params)) return;
  const auto index = static_cast<int>(role);
  const int first_thread =
      index <= 2 ? index * kGroupThreads : kComputeThreads + (index - 2) * kWarpThreads;
  if (thread_id() != first_thread) return;
  const protocol::Trace& buffer = params.job.call.batch.trace;
  int& count = control_block<Format>().traced_events[index];
  if (count == buffer.capacity) return;
  protocol::TraceEvent event{static_cast<uint32_t>(comm::now_ns()), ptx::cycles(), activity};
  if (tile != nullptr) {
    event.phase = static_cast<uint8_t>(tile->phase);
    event.slabs = static_cast<uint8_t>(tile->slabs);
    event.is_cached = kHasCache<Format> && tile->cache_slot != 0;
    event.tokens = static_cast<uint16_t>(tile->tokens);
    event.expert = static_cast<uint16_t>(tile->expert);
  }
  buffer.events[(blockIdx.x * protocol::kRoles + index) * buffer.capacity + count++] = event;
}

template <class Format>
MOE_EP_DEVICE void trace_compute(const Params& params, Activity activity,
                                 const Tile* tile = nullptr) {
  if (!is_traced(params)) return;
  trace<Format>(params, thread_id() < kGroupThreads ? Role::kCompute0 : Role::kCompute1, activity,
                tile);
}

}  // namespace moe_ep::kernels::fused
