// What every codec works with. A codec turns one step of one slab into its packed bytes, and back:
//
//   kChannels                      in a step
//   Row                            what is kept of a source row; `Row{}` is padding
//   read(source, row)              fills in a Row that holds padding
//   write(rows, thread, to)        stores a 128th of the step, from all of the slab's Rows
//   expand(from, thread, emit)     calls emit(row, channel, value) for a 128th of the step
//   group(from, row, channel)      what `expand` applied to a code, if it is an integer or has a
//                                  scale that is no power of two
//   row_scale(from, row)           what multiplies a row's partial sum over the step
//
// A codec whose stored scales fall short of the source's also has `rescale(source)`. The matrix's
// factor is then the source's times the largest result for any whole row.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "formats/matrix.h"
#include "kernels/weight_layout.h"

namespace moe_ep::kernels {

/// That share a scale in the MX formats.
inline constexpr int kGroupChannels = 32;

/// One step's part of a source row.
struct SourceRow {
  formats::Row row;
  int first = 0;     ///< The step's first column.
  int channels = 0;  ///< Those before the padding.
  float factor = 1;  ///< What the kernel will multiply the row's sum by.
  int columns = 0;   ///< Of the whole row.

  [[nodiscard]] MOE_EP_HD uint32_t code(int channel) const { return row.code(first + channel); }
  [[nodiscard]] MOE_EP_HD float scale(int channel) const { return row.scale(first + channel); }
  [[nodiscard]] MOE_EP_HD float unscaled(int channel) const {
    return row.unscaled(first + channel);
  }

  /// A row's last group may be partial.
  [[nodiscard]] MOE_EP_HD int group_end(int group_start) const {
    return smaller(group_start + kGroupChannels, channels);
  }

  /// Of the whole row, by magnitude.
  [[nodiscard]] MOE_EP_HD float largest_scale() const {
    float largest = 0;
    for (int column = 0; column < columns; column += 1 << row.group_shift) {
      if (const float each = row.scale(column); fabsf(each) > fabsf(largest)) largest = each;
    }
    return largest;
  }

  /// Whether a group of e2m1 codes holds anything but zeros. The scales of other groups mean
  /// nothing, and quantisers fill them in differently.
  [[nodiscard]] MOE_EP_HD bool has_e2m1_values(int group_start) const {
    for (int channel = group_start; channel < group_end(group_start); ++channel) {
      if ((code(channel) & 7U) != 0) return true;
    }
    return false;
  }
};

template <class Byte, class Float>
struct StepMemory {
  Byte* codes;
  Float* scales;  ///< [kScalesPerStep], for FP8 blocks.
  Pool<Byte> pool{};

  MOE_EP_HD static StepMemory at(const WeightLayout& layout, Byte* expert, Phase phase, int slab,
                                 int step) {
    const MatrixLayout& matrix = layout.of(phase);
    const bool has_scales = matrix.factors > matrix.scales && matrix.pool_size == 0;
    return {expert + matrix.codes_at(slab, step),
            has_scales ? reinterpret_cast<Float*>(expert + matrix.scales_at(slab, step)) : nullptr,
            matrix.pool(expert, slab)};
  }
};
using StepTarget = StepMemory<std::byte, float>;
using PackedStep = StepMemory<const std::byte, const float>;

/// A value is its code, less the zero point in INT4, times the scale.
struct Group {
  double scale = 1;
  uint32_t zero_point = formats::kUsualZeroPoint;
};

/// A thread of the warpgroup that holds a slab's weights, as four_bit.h describes it.
struct FragmentSeat {
  int thread;

  [[nodiscard]] MOE_EP_HD int row(int half, int octet) const {
    return 64 * half + 16 * (thread / 32) + 8 * octet + thread / 4 % 8;
  }

  /// The first of the `neighbours` channels in a register.
  [[nodiscard]] MOE_EP_HD int channel(int neighbours, int depth, int upper) const {
    return neighbours * (8 * depth + 4 * upper + thread % 4);
  }

  /// Calls `emit(row, channel, value)` for a product's operand in bf16.
  template <class Emit>
  MOE_EP_HD void emit_bf16(const Fragment& fragment, int half, int depth, Emit emit) const {
    MOE_EP_UNROLL
    for (int index = 0; index < 4; ++index) {
      const int first = channel(2, depth, index / 2);
      emit(row(half, index % 2), first, formats::bits_float(fragment.at[index] << 16));
      emit(row(half, index % 2), first + 1, formats::bits_float(fragment.at[index] & 0xffff0000U));
    }
  }
};

}  // namespace moe_ep::kernels
