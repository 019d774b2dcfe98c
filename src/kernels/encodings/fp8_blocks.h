// FP8 codes, with fp32 scales that multiply each step's partial sum. MXFP8 is folded onto these.
#pragma once

#include <cmath>

#include "kernels/codecs/operands.h"

namespace moe_ep::kernels::encodings {

/// FP8 codes, with the scales that SlabRow::scale_index assigns. The source's scales are one for
/// each matrix, block, row (those become row factors) or, in MXFP8, 32 channels of a row.
template <formats::Number kNumber>
struct Fp8Blocks {
  using Codec = Fp8Blocks;

  static constexpr int kChannels = kLineBytes;
  static constexpr bool kIsE4m3 = kNumber == formats::Number::kE4m3;
  static constexpr EncodingInfo kInfo{.name = kIsE4m3 ? "fp8_block" : "fp8_e5m2_block",
                                      .activations = ActivationFormat::kFp8,
                                      .formats = {WeightFormat::kFp8Block, WeightFormat::kFp8Tensor,
                                                  WeightFormat::kFp8Channel, WeightFormat::kMxfp8},
                                      .codes = kIsE4m3 ? DType::kFloat8E4M3 : DType::kFloat8E5M2,
                                      .rounded = {WeightFormat::kMxfp8},
                                      .row_factored = {WeightFormat::kFp8Channel},
                                      .step_bytes = kOperandStepBytes,
                                      .has_emulation = kIsE4m3,
                                      .runs_in_pairs = kIsE4m3,
                                      .is_read_in_place = kIsE4m3};

  struct Row {
    uint8_t codes[kChannels];
    bool is_folded;  ///< MXFP8, whose codes move onto a scale that rows share.
    float scale;     ///< If folded, the least power of two that lets this row's values fit.
    float group_scales[kChannels / kGroupChannels];  ///< If folded; 0 for a group of zeros.
  };

  MOE_EP_HD static void read(const SourceRow& source, Row& row) {
    constexpr float kLargest = kIsE4m3 ? formats::kE4m3Max : formats::kE5m2Max;
    for (int i = 0; i < source.channels; ++i) row.codes[i] = static_cast<uint8_t>(source.code(i));
    row.is_folded = source.row.scales.data != nullptr && (1 << source.row.group_shift) < kChannels;
    if (!row.is_folded) {
      const bool by_row = source.row.group_shift == formats::kWholeRowShift;
      row.scale = by_row ? 1 : source.scale(0) * source.row.factor;
      return;
    }
    for (int first = 0; first < source.channels; first += kGroupChannels) {
      float largest = 0;
      for (int i = first; i < first + kGroupChannels; ++i) {
        largest = fmaxf(largest, fabsf(formats::decode(kNumber, row.codes[i])));
      }
      if (largest == 0) continue;
      float scale = row.group_scales[first / kGroupChannels] = source.scale(first);
      while (2 * largest <= kLargest && scale > 0x1p-126F) {
        largest *= 2;
        scale /= 2;
      }
      row.scale = fmaxf(row.scale, scale);
    }
  }

  MOE_EP_HD static void write(const Row* rows, int thread, StepTarget to) {
    // Row 4 * n, for n below 4, is the first with its scale, and is padding only if all are.
    float scales[kScalesPerStep] = {};
    for (int row = 0; row < kSlabRows; ++row) {
      float& scale = scales[SlabRow::of(row).scale_index()];
      if (rows[row].is_folded) {
        scale = fmaxf(scale, rows[row].scale);
      } else if (row < 16 && row % 4 == 0) {
        scale = rows[row].scale;
      }
    }
    if (thread < kScalesPerStep) to.scales[thread] = scales[thread];
    write_lines(to.codes, thread, [&](int row, int byte) {
      const Row& own = rows[row];
      const float group_scale = own.group_scales[byte / kGroupChannels];
      const float ratio =
          group_scale == 0 ? 1 : group_scale / scales[SlabRow::of(row).scale_index()];
      Words<4> chunk{};
      MOE_EP_UNROLL
      for (int i = 0; i < kChunkBytes; ++i) {
        chunk.at[i / 4] |= uint32_t{shifted(own.codes[byte + i], ratio)} << (i % 4 * 8);
      }
      return chunk;
    });
  }

  template <class Emit>
  MOE_EP_HD static void expand(PackedStep from, int row, Emit emit) {
    for (int i = 0; i < kChannels; ++i) {
      const auto code = static_cast<uint8_t>(from.codes[row * kLineBytes + swizzled(row, i)]);
      emit(row, i, kIsE4m3 ? formats::from_e4m3(code) : formats::from_e5m2(code));
    }
  }

  MOE_EP_HD static float row_scale(PackedStep from, int row) {
    return from.scales[SlabRow::of(row).scale_index()];
  }

 private:
  MOE_EP_HD static uint8_t shifted(uint8_t code, float ratio) {
    constexpr uint32_t kFirstNotFinite = kIsE4m3 ? 0x7f : 0x7c;
    if (ratio == 1 || (code & 0x7fU) >= kFirstNotFinite) return code;
    return kIsE4m3 ? formats::to_e4m3(formats::from_e4m3(code) * ratio)
                   : formats::to_e5m2(formats::from_e5m2(code) * ratio);
  }
};

using E4m3Blocks = Fp8Blocks<formats::Number::kE4m3>;
using E5m2Blocks = Fp8Blocks<formats::Number::kE5m2>;

}  // namespace moe_ep::kernels::encodings
