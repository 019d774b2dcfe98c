// INT4 with zero points, for bf16 activations. It rounds as int4_to_bf16.h does, and takes the same
// room. A group whose scale is under 2^-31 times the matrix's factor becomes zeros.
#pragma once

#include <cmath>

#include "kernels/codecs/to_bf16.h"

namespace moe_ep::kernels::encodings {

/// Nibble i of each 16 bits of a word is register i's code. Word `kGroups * half + group` of the
/// scales has 16 bits for each octet: the zero point, and then the low 12 bits of a positive bf16
/// from 2^-31 to 1. The matrix's factor takes what would exceed that.
template <int kGroups>
struct Uint4ToBf16 {
  using Step = Bf16Step<2 * kGroups>;
  using Codec = ToBf16Codec<Uint4ToBf16>;

  static constexpr int kScaleChannels = 64 / kGroups;

  static constexpr EncodingInfo kInfo{
      .name = kGroups == 1 ? "uint4_by_64_to_bf16" : "uint4_by_32_to_bf16",
      .activations = ActivationFormat::kBf16,
      .formats = {WeightFormat::kInt4},
      .least_group = kScaleChannels,
      .has_zero_points = true,
      .rounded = {WeightFormat::kInt4},
      .factored = {WeightFormat::kInt4},
      .step_bytes = sizeof(Step),
      .is_expanded = true};

  MOE_EP_HD static Fragment expand(uint32_t word, const typename Step::Scales& scales, int half,
                                   int depth) {
    constexpr uint32_t kNibbles = 0x000f000f;
    constexpr uint32_t kOnes = 0x3f803f80;
    const uint32_t own = scales.at[kGroups * half + depth * kGroups / kStepDepths];
    // 128 + code, less 128 + zero point.
    const uint32_t offsets = bits::mask_or(own >> 12, kNibbles, 0xc300c300);
    Fragment values{};
    MOE_EP_UNROLL
    for (int i = 0; i < 4; ++i) {
      values.at[i] = bits::multiply_add(bits::mask_or(word >> (4 * i), kNibbles, 0x43004300), kOnes,
                                        bits::both(offsets, i % 2));
    }
    return scale_fragment(values, bits::mask_or(own, 0x0fff0fff, kLeastScale * 0x10001));
  }

  static constexpr uint32_t kLeastScale = 0x3000;
  static constexpr uint32_t kZeroCode = 0;

  MOE_EP_HD static uint32_t place(uint32_t code, int index) { return code << (4 * index); }

  MOE_EP_HD static float rescale(const SourceRow& source) {
    return formats::from_e8m0(formats::to_e8m0(fabsf(source.largest_scale())));
  }

  /// A negative scale mirrors its codes and their zero point.
  MOE_EP_HD static uint32_t read_group(const SourceRow& source, int first, uint8_t* codes) {
    const float scale = source.scale(first);
    const uint32_t magnitude = formats::to_bf16(fabsf(scale) / source.factor);
    if (magnitude < kLeastScale) return 0;
    const uint32_t mirror = scale < 0 ? 15 : 0;
    const uint32_t zero = source.row.zero_point(source.first + first);
    for (int i = first; i < first + kScaleChannels; ++i) {
      codes[i] = static_cast<uint8_t>((i < source.channels ? source.code(i) : zero) ^ mirror);
    }
    return (zero ^ mirror) << 12 | (magnitude - kLeastScale);
  }
  static Group group_of(uint32_t code) {
    return {formats::from_bf16(kLeastScale + (code & 0xfffU)), code >> 12};
  }
};

using Uint4By64ToBf16 = Uint4ToBf16<1>;
using Uint4By32ToBf16 = Uint4ToBf16<2>;

}  // namespace moe_ep::kernels::encodings
