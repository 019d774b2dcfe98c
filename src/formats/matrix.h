// A matrix in checkpoint layout, in any format, as host and device code reads and writes it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "formats/numbers.h"
#include "moe_ep/weights.h"

namespace moe_ep::formats {

/// What the bits of a code, a scale or a bias mean.
enum class Number : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kE4m3,
  kE5m2,
  kE8m0,
  kE2m1,
  kInt4,
  kInt8
};

/// The zero point of INT4 codes that name none.
inline constexpr uint32_t kUsualZeroPoint = 8;

/// As a `group_shift`: more columns than any matrix has.
inline constexpr int kWholeRowShift = 28;

MOE_EP_HD constexpr int bits_of(Number number) {
  if (number == Number::kFloat32) return 32;
  if (number == Number::kFloat16 || number == Number::kBFloat16) return 16;
  return number == Number::kE2m1 || number == Number::kInt4 ? 4 : 8;
}

MOE_EP_HD float decode(Number number, uint32_t code) {
  switch (number) {
    case Number::kFloat32:
      break;
    case Number::kFloat16:
      return from_fp16(static_cast<uint16_t>(code));
    case Number::kBFloat16:
      return from_bf16(static_cast<uint16_t>(code));
    case Number::kE4m3:
      return from_e4m3(static_cast<uint8_t>(code));
    case Number::kE5m2:
      return from_e5m2(static_cast<uint8_t>(code));
    case Number::kE8m0:
      return from_e8m0(static_cast<uint8_t>(code));
    case Number::kE2m1:
      return from_e2m1(static_cast<uint8_t>(code));
    case Number::kInt4:
      return static_cast<float>(code) - kUsualZeroPoint;
    case Number::kInt8:
      return static_cast<int8_t>(code);
  }
  return bits_float(code);
}

/// A run of numbers, of which 4-bit ones share a byte (e2m1) or an int32 (INT4).
struct Line {
  std::byte* data = nullptr;  ///< Null if the tensor is absent.
  int64_t stride = 0;         ///< Bytes from one element to the next.
  Number number = Number::kFloat32;

  template <class T>
  [[nodiscard]] MOE_EP_HD T& element(int index) const {
    return *reinterpret_cast<T*>(data + (index * stride));
  }

  [[nodiscard]] MOE_EP_HD uint32_t code(int index) const {
    if (number == Number::kE2m1) return (element<uint8_t>(index >> 1) >> (4 * (index & 1))) & 15U;
    if (number == Number::kInt4) return (element<uint32_t>(index >> 3) >> (4 * (index & 7))) & 15U;
    if (bits_of(number) == 8) return element<uint8_t>(index);
    return bits_of(number) == 16 ? element<uint16_t>(index) : element<uint32_t>(index);
  }

  [[nodiscard]] MOE_EP_HD float value(int index) const { return decode(number, code(index)); }

  [[nodiscard]] MOE_EP_HD float value_or(int index, float absent) const {
    return data == nullptr ? absent : value(index);
  }
};

/// A tensor [experts, rows, columns]. One with fewer dimensions has size 1 in the last.
struct Lines {
  Line first;
  int64_t expert_stride = 0;  ///< In bytes.
  int64_t row_stride = 0;
  int rows = 0;     ///< 0 if the tensor is absent.
  int columns = 0;  ///< Numbers, not elements.

  [[nodiscard]] MOE_EP_HD Line line(int expert, int row) const {
    return {first.data + (expert * expert_stride) + (row * row_stride), first.stride, first.number};
  }
};

/// One output channel. Columns count values, however they are packed.
struct Row {
  Line codes;
  Line scales;
  Line zero_points;
  int group_shift = 0;  ///< 2^group_shift columns share a scale.
  float factor = 1;     ///< NVFP4's global scale, or per-tensor FP8's only one.

  /// The stored bits. An INT4 code is its value plus its zero point.
  [[nodiscard]] MOE_EP_HD uint32_t code(int column) const { return codes.code(column); }

  /// Without `factor`; 1 in bf16 and per-tensor FP8. Always finite. In MX formats it is a power of
  /// two, of which `to_e8m0` gives the byte, or in MXFP4 0; in NVFP4 it is not below 0.
  [[nodiscard]] MOE_EP_HD float scale(int column) const {
    return scales.value_or(column >> group_shift, 1);
  }

  /// Of INT4.
  [[nodiscard]] MOE_EP_HD uint32_t zero_point(int column) const {
    return zero_points.data == nullptr ? kUsualZeroPoint : zero_points.code(column >> group_shift);
  }

  [[nodiscard]] MOE_EP_HD float unscaled(int column) const {
    if (zero_points.data == nullptr) return codes.value(column);
    return static_cast<float>(code(column)) - static_cast<float>(zero_point(column));
  }

  [[nodiscard]] MOE_EP_HD float value(int column) const {
    return unscaled(column) * scale(column) * factor;
  }
};

/// w13 or w2 of every expert in a pack. Rows are numbered as they are stored.
struct Matrix {
  int experts = 0;
  Lines codes;
  Lines scales;
  Lines zero_points;
  Lines factors;  ///< 1 row, or 2 for gate and up.
  Lines biases;
  int group_shift = 0;
  int block_rows = 1;  ///< That share a scale.

  /// The matrix is one section, or two if gate and up are blocked apart. Each section begins a new
  /// block, so its last may be partial.
  int section_rows = 0;
  bool interleaved = false;

  [[nodiscard]] MOE_EP_HD int rows() const { return codes.rows; }
  [[nodiscard]] MOE_EP_HD int columns() const { return codes.columns; }
  [[nodiscard]] MOE_EP_HD Number number() const { return codes.first.number; }
  [[nodiscard]] MOE_EP_HD int group_columns() const { return 1 << group_shift; }

  [[nodiscard]] MOE_EP_HD int scale_row(int row) const {
    if (row < section_rows) return row / block_rows;
    return ceil_div(section_rows, block_rows) + ((row - section_rows) / block_rows);
  }

  [[nodiscard]] MOE_EP_HD float factor(int expert, int row) const {
    const bool second = factors.rows == 2 && (interleaved ? row % 2 == 1 : row >= rows() / 2);
    return factors.line(expert, second ? 1 : 0).value_or(0, 1);
  }

  /// 0 without biases.
  [[nodiscard]] MOE_EP_HD float bias(int expert, int row) const {
    return biases.line(expert, row).value_or(0, 0);
  }

  [[nodiscard]] MOE_EP_HD Row row(int expert, int row) const {
    return {codes.line(expert, row), scales.line(expert, scale_row(row)),
            zero_points.line(expert, row), group_shift, factor(expert, row)};
  }
};

/// w13, then w2, of a pack that has been validated as `format`.
[[nodiscard]] std::array<Matrix, 2> matrices_of(const WeightPack& pack, WeightFormat format,
                                                W13Order order);

}  // namespace moe_ep::formats
