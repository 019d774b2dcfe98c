// NVFP4, exactly, for bf16 activations.
#pragma once

#include "kernels/codecs/to_bf16.h"

namespace moe_ep::kernels::encodings {

/// Word `2 * half + depth / 2` of the scales holds, in byte `2 * octet + depth % 2`, five bits of
/// exponent e (at most 30) and three of mantissa m. The product is then the value times (1 + m / 8)
/// * 2^(e - 29). That has room for e4m3's subnormals, normalised; a zero scale is stored as zero
/// codes.
struct Nvfp4ToBf16 : E2m1Codes {
  using Step = Bf16Step<4>;
  using Codec = ToBf16Codec<Nvfp4ToBf16>;

  static constexpr EncodingInfo kInfo{.name = "nvfp4_to_bf16",
                                      .activations = ActivationFormat::kBf16,
                                      .formats = {WeightFormat::kNvfp4},
                                      .factored = {WeightFormat::kNvfp4},
                                      .step_bytes = sizeof(Step),
                                      .is_expanded = true,
                                      .has_emulation = true};

  MOE_EP_HD static Fragment expand(uint32_t word, const Step::Scales& scales, int half, int depth) {
    const uint32_t bytes = scales.at[2 * half + depth / 2];
    const uint32_t placed = depth % 2 == 0 ? bytes << 4 : bytes >> 4;
    return scale_fragment(e2m1_as_bf16(word), bits::mask_or(placed, 0x0ff00ff0, 0x70007000));
  }

  static constexpr int kScaleChannels = 16;

  /// Brings e4m3's exponents, -9 to 8, to the top of the finite stored ones, -29 to 1.
  static constexpr float kRescale = 128;

  MOE_EP_HD static float rescale(const SourceRow& /*source*/) { return kRescale; }

  MOE_EP_HD static uint32_t scale_code(float scale, float /*factor*/) {
    return (formats::float_bits(scale / kRescale) >> 20) - ((127U - 29U) << 3);
  }
  static Group group_of(uint32_t code) {
    return {formats::bits_float((code + ((127U - 29U) << 3)) << 20)};
  }
};

}  // namespace moe_ep::kernels::encodings
