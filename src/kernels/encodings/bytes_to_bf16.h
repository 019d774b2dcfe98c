// INT8 or e4m3, for bf16 activations. A row's largest scale is applied to its sum, so one scale a
// row is exact. Otherwise each scale's ratio to that, and then its product with the value, are
// rounded to bf16.
#pragma once

#include "kernels/codecs/to_bf16.h"

namespace moe_ep::kernels::encodings {

/// Byte `octet` of each 16 bits of word `upper` is a code with its top bit flipped. Word `half` of
/// the scales is a pair of bf16, by octet, of magnitude 2 or more. Their bit 14 is therefore known,
/// and says instead whether the codes are INT8.
///
/// The bits of an INT8 code, as the low byte of a bf16, are (value + 128) * 2^-133. Those of an
/// e4m3 code, as the sign and bits 10 to 4, are -value * 2^-120. So its upper three bits are stored
/// last: the byte then holds the bf16's high byte, and twice the byte its low one.
struct BytesToBf16 {
  using Step = ByteStep;
  using Codec = ToBf16Codec<BytesToBf16>;

  static constexpr int kScaleChannels = 64;

  static constexpr EncodingInfo kInfo{
      .name = "bytes_to_bf16",
      .activations = ActivationFormat::kBf16,
      .formats = {WeightFormat::kInt8, WeightFormat::kFp8Block, WeightFormat::kFp8Channel},
      .codes = DType::kFloat8E4M3,
      .least_group = kScaleChannels,
      .rounded = {WeightFormat::kInt8, WeightFormat::kFp8Block},
      .row_factored = {WeightFormat::kInt8, WeightFormat::kFp8Block, WeightFormat::kFp8Channel},
      .row_gain = 64,  // Or 2^133 would not fit.
      .step_bytes = sizeof(Step),
      .is_expanded = true};

  MOE_EP_HD static Fragment expand(Words<2> words, const Step::Scales& scales, int half,
                                   int /*depth*/) {
    constexpr uint32_t kMarks = kIntegerMark * 0x10001;
    const bool integers = (scales.at[half] & kMarks) != 0;
    const uint32_t factors = scales.at[half] | kMarks;
    const uint32_t addends = bits::multiply_add(factors, integers ? 0x80808080 : 0, 0);  // -2^-126
    const uint32_t gain = integers ? 1 : 2;
    const uint32_t mask = integers ? 0x00ff00ff : 0x87f087f0;
    Fragment values{};
    MOE_EP_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words.at[i / 2];
      const uint32_t pair = bits::permute(word, word * gain, i % 2 == 0 ? 0x2604 : 0x3715);
      values.at[i] =
          bits::multiply_add(pair & mask, bits::both(factors, i % 2), bits::both(addends, i % 2));
    }
    return values;
  }

  static constexpr uint32_t kIntegerMark = 0x4000;
  static constexpr uint32_t kZeroCode = 0x80;

  MOE_EP_HD static uint32_t place(uint32_t code, int index) { return code << (index % 2 * 8); }

  /// e4m3's NaN moves to the scale, and spoils the same sum from there.
  MOE_EP_HD static uint32_t read_group(const SourceRow& source, int first, uint8_t* codes) {
    const bool integers = source.row.codes.number == formats::Number::kInt8;
    const float ratio = source.scale(first) / source.factor * kInfo.row_gain;
    uint32_t scale =
        source.factor == 0 ? 0 : formats::to_bf16(ratio * (integers ? 0x1p127F : -0x1p114F));
    if ((scale & kIntegerMark) == 0) return 0;
    for (int i = first; i < source.channels; ++i) {
      const uint32_t code = source.code(i);
      codes[i] = static_cast<uint8_t>(
          integers ? code : (code & 0x80U) | (code & 15U) << 3 | (code >> 4 & 7U));
      if (!integers && (code & 0x7fU) == 0x7f) scale = 0x7fc0;
    }
    return integers ? scale : scale & ~kIntegerMark;
  }
  static Group group_of(uint32_t code) {
    if (code == 0) return {0};
    return {formats::from_bf16(code | kIntegerMark) *
            ((code & kIntegerMark) != 0 ? 0x1p-133 : -0x1p-120)};
  }
};

}  // namespace moe_ep::kernels::encodings
