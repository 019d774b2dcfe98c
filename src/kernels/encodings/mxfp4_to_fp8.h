// MXFP4 for FP8 activations. Values change only if the non-zero groups of a row's 128 channels span
// more than 12 exponents.
#pragma once

#include "kernels/codecs/to_fp8.h"

namespace moe_ep::kernels::encodings {

/// The selector is e2m1's magnitude. A scale word is a power of two in fp32, and holds in nibble
/// `depth` a shift s of 0..11 for that group: the e4m3 value is e2m1's times 2^(s - 5).
struct Mxfp4ToFp8 {
  using Step = Fp8Step;
  using Codec = ToFp8Codec<Mxfp4ToFp8>;

  static constexpr EncodingInfo kInfo{.name = "mxfp4_to_fp8",
                                      .activations = ActivationFormat::kFp8,
                                      .formats = {WeightFormat::kMxfp4},
                                      .rounded = {WeightFormat::kMxfp4},
                                      .step_bytes = sizeof(Step),
                                      .is_expanded = true,
                                      .has_spans = true};

  /// Set in all scale words of a row if they hold the same power, which then can be applied once.
  static constexpr uint32_t kSteadyRow = 1U << 16;

  MOE_EP_HD static float row_scale(uint32_t scale) {
    return formats::bits_float(scale & 0xff800000U);
  }

  /// The e4m3 code of each selector.
  MOE_EP_HD static Words<2> magnitudes(uint32_t shift) {
    return {{0x14100800U + shift * 0x08080800U, 0x24201c18U + shift * 0x08080808U}};
  }
  MOE_EP_HD static Words<2> expand(uint32_t word, uint32_t scale, int depth) {
    return expand(word, magnitudes(scale >> (4 * depth) & 15U));
  }
  MOE_EP_HD static Words<2> expand(uint32_t word, Words<2> magnitudes) {
    constexpr uint32_t kSigns = 0x80808080;
    const auto [low, high] = magnitudes.at;
    const uint32_t selectors = word & kSelectorBits;
    return {
        {bits::mask_or(word, kSigns, bits::permute(low, high, selectors)),
         bits::mask_or(word << 4, kSigns, bits::permute(low, high, bits::upper_half(selectors)))}};
  }

  /// A group that lies too far below the step's largest becomes zeros.
  MOE_EP_HD static void read(const SourceRow& source, SelectorRow& row) {
    constexpr int kLargestShift = 11;
    int least = 255;
    int largest = 0;
    for (int first = 0; first < source.columns; first += kGroupChannels) {
      const int byte = formats::to_e8m0(source.row.scale(first));
      least = smaller(least, byte);
      largest = larger(largest, byte);
    }
    const bool steady = largest - least <= kLargestShift;
    if (!steady) {
      largest = 0;
      for (int first = 0; first < source.channels; first += kGroupChannels) {
        if (!source.has_e2m1_values(first)) continue;
        largest = larger<int>(largest, formats::to_e8m0(source.scale(first)));
      }
    }
    const int lowest = larger(largest - kLargestShift, 0);  // The scale byte that has shift 0.
    row.scale = static_cast<uint32_t>(lowest + 5) << 23 | (steady ? kSteadyRow : 0);
    for (int first = 0; first < source.channels; first += kGroupChannels) {
      const int shift = formats::to_e8m0(source.scale(first)) - lowest;
      if (shift < 0 || shift > kLargestShift || source.scale(first) == 0) continue;
      row.scale |= static_cast<uint32_t>(shift) << (first / kGroupChannels * 4);
      for (int i = first; i < source.group_end(first); ++i) {
        row.codes[i] = static_cast<uint8_t>(source.code(i));
      }
    }
  }
};

}  // namespace moe_ep::kernels::encodings
