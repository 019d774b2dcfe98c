// INT4 for bf16 activations. The scale, and then its product with the value, are rounded to bf16.
#pragma once

#include "kernels/codecs/to_bf16.h"

namespace moe_ep::kernels::encodings {

/// Nibble i of each 16 bits of a word is register i's value plus 8. Word `kGroups * half + group`
/// of the scales is a pair of bf16, by octet. Groups of 128 repeat their scale in two steps.
template <int kGroups>
struct Int4ToBf16 {
  using Step = Bf16Step<2 * kGroups>;
  using Codec = ToBf16Codec<Int4ToBf16>;

  static constexpr EncodingInfo kInfo{
      .name = kGroups == 1 ? "int4_by_128_to_bf16" : "int4_by_32_to_bf16",
      .activations = ActivationFormat::kBf16,
      .formats = {WeightFormat::kInt4},
      .least_group = 64 / kGroups,
      .rounded = {WeightFormat::kInt4},
      .step_bytes = sizeof(Step),
      .is_expanded = true};

  MOE_EP_HD static Fragment expand(uint32_t word, const typename Step::Scales& scales, int half,
                                   int depth) {
    Fragment values{};
    MOE_EP_UNROLL
    for (int i = 0; i < 4; ++i) {
      values.at[i] = bits::less_136(bits::mask_or(word >> (4 * i), 0x000f000f, 0x43004300));
    }
    return scale_fragment(values, scales.at[kGroups * half + depth * kGroups / kStepDepths]);
  }

  static constexpr int kScaleChannels = 64 / kGroups;
  static constexpr uint32_t kZeroCode = 8;

  MOE_EP_HD static uint32_t place(uint32_t code, int index) { return code << (4 * index); }

  MOE_EP_HD static uint32_t scale_code(float scale, float /*factor*/) {
    return formats::to_bf16(scale);
  }
  static Group group_of(uint32_t code) { return {formats::from_bf16(code)}; }
};

using Int4By128ToBf16 = Int4ToBf16<1>;
using Int4By32ToBf16 = Int4ToBf16<2>;

}  // namespace moe_ep::kernels::encodings
