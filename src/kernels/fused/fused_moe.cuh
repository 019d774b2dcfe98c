// The fused kernel: one launch sends, multiplies and combines. Each role has a file in roles/.
//
// An `Emulator` (emulator.cuh) takes over steps of a call, in kernels of its own.
#pragma once

#include "kernels/fused/concepts.cuh"
#include "kernels/fused/roles/combine.cuh"
#include "kernels/fused/roles/dispatch.cuh"
#include "kernels/fused/roles/load_tokens.cuh"
#include "kernels/fused/roles/load_weights.cuh"
#include "kernels/fused/roles/multiply.cuh"
#include "kernels/fused/roles/publish.cuh"
#include "kernels/fused/roles/pull.cuh"
#include "kernels/fused/roles/schedule.cuh"
#include "kernels/fused/start.cuh"
#include "kernels/fused/variant.h"

namespace moe_ep::kernels::fused {

template <concepts::Format Format, concepts::Engine<Format> Engine, class Emulator, Reach kReach>
MOE_EP_DEVICE void take_roles(const Params& params) {
  constexpr bool kWarm = kWarmsUp<Engine, Emulator>;
  const Start start = start_call<Format, Engine, Emulator, kReach == Reach::kRemaps>(params);
  const int warp = warp_id();
  if (warp >= kComputeWarps) {
    Engine::begin_loading();
    if (warp == kWeightWarp) {
      load_weights<Format, Engine, kWarm, kReach>(params, start.ticket);
      return;
    }
    schedule<Format, Engine, kReach>(params, start.epoch, start.remaps);
    if (warp == kSchedulerWarp) {
      list_routes<Format>(params, start);
      publish_tiles<Format, Engine, kReach>(params, start.epoch);
    } else if (load_tokens<Format, Engine, kWarm, kReach>(params, start.epoch)) {
      help_to_list<Format>(params, start);
      if (warp_id() == kPullWarp) {
        pull_rows<Format, Engine, kReach>(params, start.epoch);
      } else {
        load_pulled_tokens<Format, Engine, kWarm, kReach>(params);
      }
    }
  } else {
    Engine::begin_tiles();
    if constexpr (concepts::FillsScratch<Format>) control_block<Format>().scratch.fill();
    const bool is_idle = dispatch<Format, Emulator, kReach>(params, start);
    if (kReach != Reach::kAlone && params.job.call.stages_rows) copy_opening<Format>(params);
    multiply<Format, Engine, Emulator, kReach>(params, is_idle);
    combine<Format, Emulator, kReach>(params);
  }
}

/// Whether a kernel can take the split path's mapped rows before the last kernel has ended.
template <class Engine, Reach kReach>
inline constexpr bool kMayLaunchEarly = Engine::kCopiesInBulk && kReach == Reach::kRemaps;

template <class Format, class Engine, class Emulator, Reach kReach>
__global__ void __launch_bounds__(kThreads, 1)
    fused_moe(const __grid_constant__ ParamsOf<Format> params) {
  if constexpr (kMayLaunchEarly<Engine, kReach>) {
    ptx::await_earlier_kernel();
    if (params.job.call.geometry.rows.launches > 1) ptx::let_next_kernel_launch();
  }
  if (protocol::is_skipped(protocol::within<kReach>(params.job.call))) return;
  take_roles<Format, Engine, Emulator, kReach>(params);
}

template <class Format, class Engine, class Emulator, Reach kReach = Reach::kRemaps>
Variant variant_of() {
  static_assert(Format::kMostTokens <= (Format::kActivation == ActivationFormat::kFp8
                                            ? protocol::kMostFp8BlockTokens
                                            : protocol::kMostBlockTokens));
  static_assert(protocol::kMostBlockTokens <= protocol::kPulled);
  return {.entry = reinterpret_cast<const void*>(&fused_moe<Format, Engine, Emulator, kReach>),
          .control_bytes = sizeof(Control<Format>),
          .pull_bytes = Engine::Puller::kLeastBytes,
          .fetch_bytes = Engine::Copier::kLeastBytes,
          .most_tokens = Format::kMostTokens,
          .least_capacity = Format::kLeastCapacity,
          .block_step = Format::kBlockStep,
          .stage_steps = Format::kStageSteps,
          .narrow_fc1_percent = Format::kNarrowFc1Percent,
          .has_slow_halves = Format::kHasSlowHalves,
          .stage_bytes = &Format::stage_bytes,
          .takes_tensor_maps = kInPlace<Format> && Engine::kCopiesInBulk,
          .may_launch_early = kMayLaunchEarly<Engine, kReach>};
}

}  // namespace moe_ep::kernels::fused
