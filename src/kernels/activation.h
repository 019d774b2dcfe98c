// The arithmetic between fc1 and fc2, for every back end.
#pragma once

#include <cmath>

#include "core/host_device.h"
#include "formats/numbers.h"
#include "moe_ep/config.h"

namespace moe_ep::kernels {

/// In order: fc1's sum is multiplied by its factor and, if weighted on input, the route's weight;
/// the bias is added; the clamp and `kind` apply; if weighted before fc2, the weight goes in.
struct Activation {
  ActivationKind kind = ActivationKind::kSwiglu;
  RouteWeighting weighting = RouteWeighting::kInCombine;
  bool clamps = false;
  float clamp = 0;

  [[nodiscard]] MOE_EP_HD bool is_gated() const { return kind != ActivationKind::kRelu2; }

  [[nodiscard]] MOE_EP_HD bool is_plain_swiglu() const {
    return kind == ActivationKind::kSwiglu && !clamps && rounds_twice();
  }

  /// Whether the result is rounded to bf16 before it is rounded to FP8.
  [[nodiscard]] MOE_EP_HD bool rounds_twice() const {
    return weighting != RouteWeighting::kBeforeFc2;
  }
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

/// sigmoid(slope * value)
MOE_EP_HD float sigmoid(float value, float slope) {
  constexpr float kLog2E = 1.4426950408889634F;
  const float exponent = value * (-kLog2E * slope);
#ifdef __CUDA_ARCH__
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
#else
  const float power = std::exp2(exponent);
#endif
  return reciprocal(1 + power);
}

/// limit * tanh(value / limit). The GPU's tanh is within 2^-11 of the result, however small.
MOE_EP_HD float soft_limit(float value, float limit) {
  float result = value * (1 / limit);
#ifdef __CUDA_ARCH__
  asm("tanh.approx.f32 %0, %0;" : "+f"(result));
#else
  result = std::tanh(result);
#endif
  return limit * result;
}

/// NaN stays NaN. Without a gate, both values are up values, and only their upper bound matters.
MOE_EP_HD void apply_clamp(float clamp, float& gate, float& up) {
  gate = smaller(gate, clamp);
  up = larger(smaller(up, clamp), -clamp);
}

MOE_EP_HD float swiglu(float gate, float up) { return gate * sigmoid(gate, 1) * up; }

/// Calls `body(apply)`, where `apply(gate, up)` leaves the activation in `gate`. Without a gate,
/// the two are separate channels, and each takes its own result.
template <class Body>
MOE_EP_HD void with_activation(ActivationKind kind, Body body) {
  if (kind == ActivationKind::kSwiglu) {
    body([](float& gate, float& up) { gate = swiglu(gate, up); });
  } else if (kind == ActivationKind::kSwigluOai) {
    body([](float& gate, float& up) { gate = gate * sigmoid(gate, 1.702F) * (up + 1); });
  } else if (kind == ActivationKind::kRelu2) {
    body([](float& first, float& second) {
      first *= larger(first, 0.0F);
      second *= larger(second, 0.0F);
    });
  } else if (kind == ActivationKind::kSitu) {
    body([](float& gate, float& up) {
      gate = soft_limit(gate, 4) * sigmoid(gate, 1) * soft_limit(up, 25);
    });
  } else {
    body([](float& gate, float& up) {
      constexpr float kSqrt8OverPi = 1.5957691216057308F;
      gate = gate * sigmoid(gate * fmaf(0.044715F * gate, gate, 1), kSqrt8OverPi) * up;
    });
  }
}

/// Divides by a fixed number as IEEE division would, in two operations. A plain product with the
/// reciprocal would break the ties that bf16 values often meet on their way to FP8 differently.
struct Divisor {
  float inverse;
  float remainder;  ///< What `inverse` lacks.

  MOE_EP_HD static Divisor of(float value) {
    const float inverse = reciprocal(value);
    return {inverse, fmaf(-value, inverse, 1) * inverse};
  }
  [[nodiscard]] MOE_EP_HD float divide(float value) const {
    return fmaf(value, inverse, value * remainder);
  }
};

/// For 128 channels of one token: code = e4m3(value / scale).
MOE_EP_HD float fp8_scale(float largest_magnitude) {
  constexpr float kFloor = 1e-30F;  // Keeps the quotient finite for a block of zeros.
  constexpr float kInverse = 1 / formats::kE4m3Max;
  constexpr auto kRemainder = static_cast<float>(1.0 / formats::kE4m3Max - kInverse);
  return Divisor{kInverse, kRemainder}.divide(fmaxf(largest_magnitude, kFloor));
}

}  // namespace moe_ep::kernels
