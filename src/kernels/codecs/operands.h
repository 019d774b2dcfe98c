// Weights that wgmma reads as they are: a step is 128 swizzled lines, one for each row.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels/codecs/step.h"

namespace moe_ep::kernels {

/// Stores this thread's share of a step. `chunk_at(row, byte)` gives 16 bytes of a row's line.
template <class ChunkAt>
MOE_EP_HD void write_lines(std::byte* codes, int thread, ChunkAt chunk_at) {
  for (int at = thread * kChunkBytes; at < kOperandStepBytes; at += kSlabThreads * kChunkBytes) {
    const int row = at / kLineBytes;
    *reinterpret_cast<Words<4>*>(codes + at) = chunk_at(row, swizzled(row, at % kLineBytes));
  }
}

/// Also holds FP8 values times their power-of-two scales.
struct Bf16Codec {
  static constexpr int kChannels = kLineBytes / 2;

  struct Row {
    Words<4> chunks[kLineBytes / kChunkBytes];
  };

  MOE_EP_HD static void read(const SourceRow& source, Row& row) {
    for (int i = 0; i < source.channels; ++i) {
      const uint32_t code = formats::to_bf16(source.unscaled(i) * source.scale(i));
      row.chunks[i / 8].at[i / 2 % 4] |= code << (i % 2 * 16);
    }
  }

  MOE_EP_HD static void write(const Row* rows, int thread, StepTarget to) {
    write_lines(to.codes, thread,
                [rows](int row, int byte) { return rows[row].chunks[byte / kChunkBytes]; });
  }

  template <class Emit>
  MOE_EP_HD static void expand(PackedStep from, int row, Emit emit) {
    for (int i = 0; i < kChannels; ++i) {
      uint16_t code = 0;
      memcpy(&code, from.codes + (row * kLineBytes + swizzled(row, 2 * i)), sizeof(code));
      emit(row, i, formats::from_bf16(code));
    }
  }

  MOE_EP_HD static float row_scale(PackedStep /*from*/, int /*row*/) { return 1; }
};

/// FP8 codes, with the scales that SlabRow::scale_index assigns. The source's scales are one for
/// each matrix, block or, in MXFP8, 32 channels of a row.
template <formats::Number kNumber>
struct Fp8BlockCodec {
  static constexpr int kChannels = kLineBytes;
  static constexpr bool kIsE4m3 = kNumber == formats::Number::kE4m3;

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
      row.scale = source.scale(0) * source.row.factor;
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

}  // namespace moe_ep::kernels
