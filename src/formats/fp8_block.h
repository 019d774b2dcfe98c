// Block FP8: e4m3 codes with one fp32 scale, amax / 448, for each block of 128 x 128.
#pragma once

#include "formats/elements.h"
#include "formats/format.h"

namespace moe_ep::formats::fp8_block {

[[nodiscard]] Format describe();

/// Which rows share a scale. A matrix is one section, or two if gate and up are blocked apart;
/// each section begins a new block, so its last block may be partial.
struct RowBlocks {
  int64_t section_rows;

  [[nodiscard]] MOE_EP_HD int64_t per_section() const {
    return ceil_div<int64_t>(section_rows, kScaleBlock);
  }
  [[nodiscard]] MOE_EP_HD int64_t block_of(int64_t row) const {
    return (row / section_rows * per_section()) + (row % section_rows / kScaleBlock);
  }
  [[nodiscard]] MOE_EP_HD int64_t first_row(int64_t block) const {
    return (block / per_section() * section_rows) + (block % per_section() * kScaleBlock);
  }
  [[nodiscard]] MOE_EP_HD int64_t end_row(int64_t block) const {
    return smaller(first_row(block) + kScaleBlock, ((block / per_section()) + 1) * section_rows);
  }
};

/// An item is one block.
struct FindScale {
  Elements values;
  Elements scales;
  RowBlocks blocks;

  MOE_EP_HD void operator()(int64_t item, Team team) const {
    const int64_t column_block = item % scales.columns();
    const int64_t row_block = item / scales.columns() % scales.rows();
    const int64_t expert = item / scales.columns() / scales.rows();
    const int64_t first_column = column_block * kScaleBlock;
    const int64_t end_column = smaller(first_column + kScaleBlock, values.columns());
    const int64_t end_row = blocks.end_row(row_block);

    // Magnitudes order as their bits do, and NaN then wins, where fmaxf would drop it.
    uint32_t amax = 0;
    for (int64_t row = blocks.first_row(row_block); row < end_row; ++row) {
      for (int64_t column = first_column + team.lane; column < end_column; column += team.size) {
        amax = larger(amax, float_bits(values.load(expert, row, column)) & 0x7fffffffU);
      }
    }
    const float scale = bits_float(Team::max(amax)) / kE4m3Max;
    if (team.lane == 0) scales.store(expert, row_block, column_block, scale == 0 ? 1.0F : scale);
  }
};

/// Values to codes, or codes to values.
struct ConvertRow {
  Elements from;
  Elements to;
  Elements scales;
  RowBlocks blocks;
  bool encode;

  MOE_EP_HD void operator()(int64_t item, Team team) const {
    const int64_t expert = item / from.rows();
    const int64_t row = item % from.rows();
    const int64_t row_block = blocks.block_of(row);
    for (int64_t column = team.lane; column < from.columns(); column += team.size) {
      const float value = from.load(expert, row, column);
      const float scale = scales.load(expert, row_block, column / kScaleBlock);
      to.store(expert, row, column, encode ? value / scale : value * scale);
    }
  }
};

}  // namespace moe_ep::formats::fp8_block
