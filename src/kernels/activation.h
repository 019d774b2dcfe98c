// The arithmetic between fc1 and fc2, for every back end.
#pragma once

#include <cmath>

#include "core/host_device.h"
#include "formats/numbers.h"

namespace moe_ep::kernels {

struct Activation {
  bool clamps = false;
  float clamp = 0;
  /// The routing weight goes in here, with no rounding to bf16, and not in the combine.
  bool takes_route_weight = false;
};

/// Within one unit in the last place on the GPU, where an exact division would be a function call.
MOE_EP_HD float reciprocal(float value) {
#ifdef __CUDA_ARCH__
  float result = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
#else
  return 1 / value;
#endif
}

MOE_EP_HD float sigmoid(float value) {
#ifdef __CUDA_ARCH__
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * -1.4426950408889634F));
#else
  const float power = std::exp(-value);
#endif
  return reciprocal(1 + power);
}

/// Leaves the result in `gate`. Takes many values, so that the GPU branches once for them all.
template <int kCount>
MOE_EP_HD void activate(const Activation& activation, float (&gate)[kCount], float (&up)[kCount]) {
  if (activation.clamps) {
    MOE_EP_UNROLL
    for (int i = 0; i < kCount; ++i) {
      gate[i] = smaller(gate[i], activation.clamp);
      up[i] = larger(smaller(up[i], activation.clamp), -activation.clamp);
    }
  }
  MOE_EP_UNROLL
  for (int i = 0; i < kCount; ++i) gate[i] = gate[i] * sigmoid(gate[i]) * up[i];
}

/// For 128 channels of one token: code = e4m3(value * factor), and value = code * scale.
struct Fp8Scale {
  float scale;
  float factor;

  MOE_EP_HD static Fp8Scale of(float largest_magnitude) {
    constexpr float kFloor = 1e-30F;  // Keeps the factor finite for a block of zeros.
    const float largest = fmaxf(largest_magnitude, kFloor);
    // One Newton step makes this the correctly rounded quotient, on which ties depend.
    const float inverse = reciprocal(largest);
    const float estimate = formats::kE4m3Max * inverse;
    return {largest * (1 / formats::kE4m3Max),
            fmaf(fmaf(-largest, estimate, formats::kE4m3Max), inverse, estimate)};
  }
};

}  // namespace moe_ep::kernels
