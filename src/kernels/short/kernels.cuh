// The kernels for short calls, and which calls they take.
#pragma once

#include "kernels/fused/fused_moe.cuh"
#include "kernels/short/body.cuh"
#include "kernels/short/router.cuh"

namespace moe_ep::kernels::short_call {

/// For a lone rank, whose host knows that the call is short.
template <class Steps>
__global__ void __launch_bounds__(kBlockThreads<Steps>, 1)
    short_moe(const __grid_constant__ ParamsOf<Steps> params) {
  ptx::await_earlier_kernel();
  run_call<Steps>(params);
}

/// Likewise with a router. It is a kernel of its own, since jumping over code costs time.
template <class Steps>
__global__ void __launch_bounds__(kBlockThreads<Steps>, 1)
    short_block(const __grid_constant__ Params params, const __grid_constant__ RouterJob job) {
  ptx::await_earlier_kernel();
  run_call<Steps>(params, Router<Steps>(params, job));
}

/// For a rank with peers, which may have any number of tokens.
template <class Steps, class Format, class Engine>
__global__ void __launch_bounds__(kThreads, 1)
    short_or_fused_moe(const __grid_constant__ ParamsOf<Format> params) {
  if (__builtin_expect(params.room.shares > 0, 0)) {
    if (run_call<WithPeers<Steps>>(params)) return;
  }
  take_roles<Format, Engine, NoEmulator, Reach::kPeers>(params);
}

/// Has no shares unless the call fits in shared memory, whatever its routing.
template <class Steps>
Room fit(const Job& job, int shared_bytes) {
  const Call& call = job.call;
  const int tokens = call.batch.num_tokens;
  const int routes = kHasPeers<Steps> ? call.layout.short_routes : tokens * call.geometry.top_k;
  if (routes == 0 || tokens > call.layout.short_tokens || call.batch.trace.events != nullptr) {
    return {};
  }
  const auto& [fc1, fc2] = job.weight_layout.matrices;
  const int channels =
      round_up(larger(call.geometry.hidden, call.geometry.intermediate), kWarpChannels);
  // Few ranks choose the same expert at once, and more only have it read again.
  constexpr int kPeersInGroup = 4;
  Room room{.shares = larger(call.workers, routes),
            .group_size = kHasPeers<Steps> ? kPeersInGroup : tokens,
            .row_bytes = 2 * channels + kChunkBytes};  // Rows then start in different banks.
  const int units = ceil_div(kSlabUnits * larger(fc1.slabs, fc2.slabs), room.shares / routes);
  const int partial_bytes = (units + kTeams<Steps> - 1) * static_cast<int>(sizeof(Partial));
  for (const int depth : {kFc2Depth<Steps>, kDepth<Steps>}) {
    room.ring_steps = depth + 1;
    room.tokens = static_cast<int>(sizeof(Head)) + kWarps<Steps> * room.ring_steps * Steps::kBytes;
    room.token_scales = room.tokens + room.group_size * room.row_bytes;
    room.maxima = room.token_scales + channels / formats::kScaleBlock * kGroupTokens * 4;
    room.partials =
        room.maxima + (call.has_spans ? channels / kWarpChannels * kGroupTokens * 4 : 0);
    if (room.partials + partial_bytes <= shared_bytes) return room;
  }
  return {};
}

template <class Chosen, Storage kStorage>
using StepsFor =
    StoredIn<std::conditional_t<
                 kHasPools<Chosen>, TwelveBitSteps,
                 std::conditional_t<kIsExpanded<Chosen>, FourBitSteps<Chosen>, LineSteps<Chosen>>>,
             kStorage>;

inline bool may_be_short(const KernelSpec& spec) {
  // fc1's output is kept as bf16, so it cannot be rounded straight to FP8.
  const bool rounds_once = spec.geometry.activation_format == ActivationFormat::kFp8 &&
                           spec.route_weighting == RouteWeighting::kBeforeFc2;
  // An offer has no room for routing weights.
  const bool sends_weights =
      spec.geometry.world_size > 1 && spec.route_weighting != RouteWeighting::kInCombine;
  return protocol::make_layout(spec.geometry).short_routes > 0 && !spec.batch_invariant &&
         !spec.emulation.any() && !rounds_once && !sends_weights;
}

/// For a layer without masks or a placement.
template <class Steps, class Format, class Engine>
Variant variant_for(const KernelSpec& spec) {
  Variant variant = variant_of<Format, Engine, NoEmulator, Reach::kAlone>();
  const bool alone = spec.geometry.world_size == 1;
  if (alone) {
    variant.short_entry = reinterpret_cast<const void*>(&short_moe<Steps>);
    if constexpr (!kInPlace<Steps>) {
      variant.routing_entry = reinterpret_cast<const void*>(&short_block<Steps>);
    }
    variant.short_threads = kBlockThreads<Steps>;
  } else {
    variant.entry = reinterpret_cast<const void*>(&short_or_fused_moe<Steps, Format, Engine>);
  }
  if (may_be_short(spec)) variant.fit_short = alone ? &fit<Steps> : &fit<WithPeers<Steps>>;
  return variant;
}

}  // namespace moe_ep::kernels::short_call
