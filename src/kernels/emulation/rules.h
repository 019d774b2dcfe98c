// How an emulation rounds, for every back end.
//
// Rules work on a run of neighbouring channels. See lanes.h.
#pragma once

#include <cstdint>

#include "kernels/lanes.h"
#include "moe_ep/emulation.h"
#include "protocol/layout.h"

namespace moe_ep::kernels::emulation {

using protocol::kNvfp4Channels;

/// In place of a fixed scale or a norm constant: each block gets a power of two from its own
/// values. That rounds as any power of two would that keeps the block in range, and no token sees
/// another.
inline constexpr float kFromData = 0;

/// An emulation's options as kernels read them.
struct Rules {
  ActivationRounding activations = ActivationRounding::kNone;
  CombineRounding combine = CombineRounding::kNone;
  bool fc1_to_bf16 = false;
  bool prequantized = false;
  float input_norm_const = 1;
  float fc1_input_scale = 1;  ///< Both are 1 unless activations have a fixed scale.
  float fc2_input_scale = 1;

  [[nodiscard]] MOE_EP_HD bool rounds_activations() const {
    return activations != ActivationRounding::kNone;
  }
  [[nodiscard]] MOE_EP_HD bool rewrites_rows() const {
    return rounds_activations() || prequantized;
  }
  /// The tuned kernels return rows in bf16 and in FP8.
  [[nodiscard]] MOE_EP_HD bool emulates_returns() const {
    return combine != CombineRounding::kNone && combine != CombineRounding::kFp8;
  }
  [[nodiscard]] MOE_EP_HD bool any() const { return rewrites_rows() || emulates_returns(); }

  [[nodiscard]] MOE_EP_HD bool is_nvfp4() const {
    return activations == ActivationRounding::kNvfp4;
  }
  [[nodiscard]] MOE_EP_HD bool has_fixed_scale() const {
    return activations == ActivationRounding::kFp8E4m3 ||
           activations == ActivationRounding::kFp8E5m2;
  }
  [[nodiscard]] MOE_EP_HD bool is_e5m2() const {
    return activations == ActivationRounding::kFp8E5m2 ||
           activations == ActivationRounding::kMxfp8E5m2;
  }
};

MOE_EP_HD float from_fp8(bool e5m2, uint8_t code) {
  return e5m2 ? formats::from_e5m2(code) : formats::from_e4m3(code);
}

MOE_EP_HD float nearest_fp8(bool e5m2, float value) {
  return from_fp8(e5m2, e5m2 ? formats::to_e5m2(value) : formats::to_e4m3(value));
}

MOE_EP_HD float nearest_e2m1(float value) { return formats::from_e2m1(formats::to_e2m1(value)); }

/// Leaves each code times its scale.
template <class Lanes>
MOE_EP_HD void round_to_mxfp8(bool e5m2, Run<Lanes>& run) {
  run.template round_blocks<kMxChannels>([=](float amax) {
    const uint8_t byte = mx_scale(e5m2, amax);
    const float scale = formats::from_e8m0(byte);
    const float inverse = formats::from_e8m0(static_cast<uint8_t>(254 - byte));
    return [=](float value) { return nearest_fp8(e5m2, value * inverse) * scale; };
  });
}

/// Leaves what a GEMM multiplies, which bf16 holds exactly: the code alone under `fixed_scale`,
/// else the code times its block's scale. Nothing here undoes a `norm_const` that is given.
template <class Lanes>
MOE_EP_HD void round_activations(const Rules& rules, float fixed_scale, float norm_const,
                                 Run<Lanes>& run) {
  if (rules.has_fixed_scale() && fixed_scale != kFromData) {
    run.map([&](float value, int /*index*/) {
      return nearest_fp8(rules.is_e5m2(), quotient(value, fixed_scale));
    });
  } else if (rules.is_nvfp4()) {
    run.template round_blocks<kNvfp4Channels>([=](float amax) {
      const bool given = norm_const != kFromData;
      const uint8_t byte = formats::to_e8m0(amax);
      const float norm = given ? norm_const : formats::from_e8m0(static_cast<uint8_t>(254 - byte));
      const float undo = given ? 1.0F : formats::from_e8m0(byte);
      const float scale = nearest_fp8(false, quotient(norm * amax, formats::kE2m1Max));
      return [=](float value) {
        return scale == 0 ? 0.0F : nearest_e2m1(quotient(value * norm, scale)) * scale * undo;
      };
    });
  } else {
    round_to_mxfp8(rules.is_e5m2(), run);
  }
}

/// Leaves each code times its scale.
template <class Lanes>
MOE_EP_HD void round_to_fp8_blocks(Run<Lanes>& run) {
  run.template round_blocks<formats::kScaleBlock>([](float amax) {
    const float scale = fp8_scale(amax);
    return [=](float value) { return nearest_fp8(false, quotient(value, scale)) * scale; };
  });
}

}  // namespace moe_ep::kernels::emulation
