// The steps of a call that an emulation changes, for every back end. See lanes.h for `Lanes`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/emulation/rules.h"
#include "kernels/returns.h"

namespace moe_ep::kernels::emulation {

/// Calls `body(owner)` for each rank whose memory the token's row goes to.
template <class Body>
MOE_EP_HD void for_each_owner(const protocol::Call& call, int token, Body body) {
  uint64_t seen = 0;
  MOE_EP_NO_UNROLL
  for (int choice = 0; choice < call.geometry.top_k; ++choice) {
    const int owner = call.stages_rows ? call.rank : protocol::rank_of(call, token, choice);
    if (owner < 0 || (seen >> owner & 1U) != 0) continue;
    seen |= uint64_t{1} << owner;
    body(owner);
  }
}

/// What `round_activations` would have left, from the caller's codes and scales.
MOE_EP_HD float decode_input(const Job& job, int token, int channel) {
  const Rules& rules = job.emulation;
  const protocol::Batch& batch = job.call.batch;
  const auto* codes = static_cast<const uint8_t*>(batch.x);
  const int64_t index = int64_t{token} * job.call.geometry.hidden + channel;
  if (rules.has_fixed_scale()) return from_fp8(rules.is_e5m2(), codes[index]);
  const uint8_t* scales = static_cast<const uint8_t*>(batch.x_scales) + token * batch.x_scale_bytes;
  if (rules.is_nvfp4()) {
    return formats::from_e2m1(codes[index / 2] >> (channel % 2 * 4) & 15U) *
           formats::from_e4m3(scales[channel / kNvfp4Channels]);
  }
  return from_fp8(rules.is_e5m2(), codes[index]) *
         formats::from_e8m0(scales[channel / kMxChannels]);
}

/// Sends a piece of a token in bf16, rounded or decoded.
template <class Lanes>
MOE_EP_HD void send_rounded(const Job& job, int piece) {
  const protocol::Call& call = job.call;
  const Rules& rules = job.emulation;
  const int hidden = call.geometry.hidden;
  for_each_run<Lanes, protocol::kSendChannels>(call, piece, [&](int token, int first) {
    Run<Lanes> run{};
    if (rules.prequantized) {
      run.map([&](float zero, int i) {
        return first + i < hidden ? decode_input(job, token, first + i) : zero;
      });
    } else {
      const auto* row = static_cast<const uint16_t*>(call.batch.x) + int64_t{token} * hidden;
      run = load_run<Lanes>(row, first, hidden);
      round_activations(rules, rules.fc1_input_scale, rules.input_norm_const, run);
    }
    for_each_owner(call, token,
                   [&](int owner) { store_run(run, call.sent_row(owner, token), first, hidden); });
  });
}

/// Sends a piece of a token that the caller has quantised as the block FP8 kernel would.
template <class Lanes>
MOE_EP_HD void send_fp8_blocks(const Job& job, int piece) {
  const protocol::Call& call = job.call;
  const int hidden = call.geometry.hidden;
  for_each_run<Lanes, protocol::kSendChannels>(call, piece, [&](int token, int first) {
    if (first >= hidden) return;
    const auto* codes = static_cast<const std::byte*>(call.batch.x) + int64_t{token} * hidden;
    const auto* scales = reinterpret_cast<const float*>(
        static_cast<const std::byte*>(call.batch.x_scales) + token * call.batch.x_scale_bytes);
    const int end = smaller(hidden, first + Lanes::kChannels);
    const int block = first / formats::kScaleBlock;
    for_each_owner(call, token, [&](int owner) {
      for (int i = first; i < end; ++i) call.sent_row(owner, token)[i] = codes[i];
      if (first % formats::kScaleBlock == 0) {
        call.sent_row_scales(owner, token)[block] = scales[block];
      }
    });
  });
}

/// What follows a GEMM's factors, with rounded activations.
struct GemmResult {
  float multiplier;
  bool to_bf16;

  MOE_EP_HD static GemmResult of(const Job& job, const protocol::Tile& tile) {
    const Rules& rules = job.emulation;
    const bool fc1 = tile.phase == Phase::kFc1;
    const float* alphas = fc1 ? job.call.batch.fc1_alpha : job.call.batch.fc2_alpha;
    const float fixed = fc1 ? rules.fc1_input_scale : rules.fc2_input_scale;
    const float scale = fixed == kFromData ? 1.0F : fixed;
    return {alphas == nullptr ? scale : alphas[tile.expert], fc1 && rules.fc1_to_bf16};
  }

  MOE_EP_HD void finish(float& sum) const {
    sum *= multiplier;
    if (to_bf16) sum = formats::from_bf16(formats::to_bf16(sum));
  }
};

/// Rounds a run of an fc1 tile's activations.
template <class Lanes>
MOE_EP_HD void round_intermediate(const Job& job, const protocol::Tile& tile, Run<Lanes>& run) {
  const float* norm_consts = job.call.batch.fc1_norm_const;
  float norm_const = kFromData;
  if (norm_consts != nullptr) norm_const = norm_consts[tile.expert];
  round_activations(job.emulation, job.emulation.fc2_input_scale, norm_const, run);
}

}  // namespace moe_ep::kernels::emulation
