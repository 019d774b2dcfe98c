// The passes over a matrix that check and convert it. See for_each.h.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/for_each.h"
#include "formats/format.h"
#include "formats/matrix.h"

namespace moe_ep::formats {

/// The nearest code; for e8m0, the next one up. Nothing is written in fp16.
MOE_EP_HD uint32_t encode(Number number, float value) {
  switch (number) {
    case Number::kBFloat16:
      return to_bf16(value);
    case Number::kE4m3:
      return to_e4m3(value);
    case Number::kE5m2:
      return to_e5m2(value);
    case Number::kE8m0:
      return to_e8m0(value);
    case Number::kE2m1:
      return to_e2m1(value);
    case Number::kInt4:
      return static_cast<uint32_t>(smaller(larger(rintf(value), -8.0F), 7.0F) + 8);
    case Number::kInt8:
      return static_cast<uint8_t>(static_cast<int>(smaller(larger(rintf(value), -128.0F), 127.0F)));
    default:
      return float_bits(value);
  }
}

/// What a scale maps its largest magnitude to. INT4's is half of the span from -8 to 7.
MOE_EP_HD float range_of(Number number) {
  if (number == Number::kInt4) return 7.5F;
  if (number == Number::kInt8) return 127;
  if (number == Number::kE2m1) return kE2m1Max;
  return number == Number::kE5m2 ? kE5m2Max : kE4m3Max;
}

MOE_EP_HD int element_bits(Number number) {
  return number == Number::kInt4 ? 32 : larger(bits_of(number), 8);
}

MOE_EP_HD void store_element(const Line& line, int index, uint32_t bits) {
  if (element_bits(line.number) == 8) {
    line.element<uint8_t>(index) = static_cast<uint8_t>(bits);
  } else if (element_bits(line.number) == 16) {
    line.element<uint16_t>(index) = static_cast<uint16_t>(bits);
  } else {
    line.element<uint32_t>(index) = bits;
  }
}

/// The bits of one lane's largest magnitude. Magnitudes order as their bits do, and NaN then wins,
/// where fmaxf would drop it.
MOE_EP_HD uint32_t amax_bits(const Row& row, int first, int end, Team team) {
  uint32_t amax = 0;
  for (int column = first + team.lane; column < end; column += team.size) {
    amax = larger(amax, float_bits(row.value(column)) & 0x7fffffffU);
  }
  return amax;
}

/// An item is a row of scales.
struct FindBadScale {
  struct Result {
    int column;  ///< The first bad one; the number of columns if none is.
    float value;
  };

  Lines scales;
  ScaleRule rule;

  [[nodiscard]] MOE_EP_HD bool allows(float scale) const {
    if (rule == ScaleRule::kZeroPoint) return scale <= 15;
    if ((float_bits(scale) & 0x7fffffffU) >= 0x7f800000U) return false;
    if (rule == ScaleRule::kPowerOfTwo) return scale == 0 || from_e8m0(to_e8m0(scale)) == scale;
    return rule == ScaleRule::kAnyFloat || scale >= 0;
  }

  MOE_EP_HD Result operator()(int64_t item, Team team) const {
    const Line line =
        scales.line(static_cast<int>(item / scales.rows), static_cast<int>(item % scales.rows));
    const auto value = [&](int column) {
      return rule == ScaleRule::kZeroPoint ? static_cast<float>(line.code(column))
                                           : line.value(column);
    };
    uint32_t from_end = 0;
    for (int column = team.lane; column < scales.columns; column += team.size) {
      if (!allows(value(column))) from_end = larger<uint32_t>(from_end, scales.columns - column);
    }
    const int column = scales.columns - static_cast<int>(Team::max(from_end));
    return {column, column < scales.columns ? value(column) : 0};
  }
};

/// An item is a row.
struct FindAmax {
  using Result = float;

  Matrix values;

  MOE_EP_HD Result operator()(int64_t item, Team team) const {
    const Row row =
        values.row(static_cast<int>(item / values.rows()), static_cast<int>(item % values.rows()));
    return bits_float(Team::max(amax_bits(row, 0, values.columns(), team)));
  }
};

/// An item is one scale of `to`, whose factors are set.
struct FindScale {
  Matrix from;
  Matrix to;
  ScaleRule rule;

  MOE_EP_HD void operator()(int64_t item, Team team) const {
    const auto group = static_cast<int>(item % to.scales.columns);
    const auto block = static_cast<int>(item / to.scales.columns % to.scales.rows);
    const auto expert = static_cast<int>(item / to.scales.columns / to.scales.rows);
    const int section_blocks = ceil_div(to.section_rows, to.block_rows);
    const int section_start = block / section_blocks * to.section_rows;
    const int first_row = section_start + (block % section_blocks * to.block_rows);
    const int end_row = smaller(first_row + to.block_rows, section_start + to.section_rows);
    const int first_column = group * to.group_columns();
    const int end_column = smaller(first_column + to.group_columns(), to.columns());

    uint32_t amax = 0;
    for (int row = first_row; row < end_row; ++row) {
      amax = larger(amax, amax_bits(from.row(expert, row), first_column, end_column, team));
    }
    const float scale =
        bits_float(Team::max(amax)) / to.factor(expert, first_row) / range_of(to.number());
    const Line scales = to.scales.line(expert, block);
    uint32_t code = encode(scales.number, scale);
    if (code == 0 && rule == ScaleRule::kAnyFloat) code = encode(scales.number, 1);
    if (team.lane == 0) store_element(scales, group, code);
  }
};

/// An item is a row of `to`, whose scales and factors are set.
struct Encode {
  struct Result {
    double error;  ///< Squared L2 norms, of the change and of the source.
    double norm;
  };

  Matrix from;
  Matrix to;

  MOE_EP_HD Result operator()(int64_t item, Team team) const {
    const auto expert = static_cast<int>(item / to.rows());
    const Row source = from.row(expert, static_cast<int>(item % to.rows()));
    const Row target = to.row(expert, static_cast<int>(item % to.rows()));
    const int per_element = element_bits(to.number()) / bits_of(to.number());
    const int elements = to.columns() / per_element;
    Result sums{0, 0};
    for (int element = team.lane; element < elements; element += team.size) {
      const int column = element * per_element;
      const float scale = target.scale(column);
      uint32_t bits = 0;
      for (int i = 0; i < per_element; ++i) {
        const float value = source.value(column + i);
        const uint32_t code = encode(to.number(), scale == 0 ? 0 : value / target.factor / scale);
        bits |= code << (4 * i);
        const double change = double{decode(to.number(), code) * scale * target.factor} - value;
        sums.error += change * change;
        sums.norm += double{value} * value;
      }
      store_element(target.codes, element, bits);
    }
    return {Team::sum(sums.error), Team::sum(sums.norm)};
  }
};

}  // namespace moe_ep::formats
