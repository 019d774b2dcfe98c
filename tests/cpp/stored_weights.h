// Checkpoint weights given bit by bit, with decoders that share no code with the library's.
#pragma once

#include <cmath>
#include <functional>

#include "kernels/kernel.h"
#include "tensors.h"

namespace moe_ep::test {

/// A float of 1 sign bit, `exponent_bits` and `mantissa_bits`, all of whose codes are finite.
inline double minifloat(uint32_t code, int exponent_bits, int mantissa_bits) {
  const int one = 1 << mantissa_bits;
  const int mantissa = static_cast<int>(code) % one;
  const int exponent = static_cast<int>(code) / one % (1 << exponent_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double magnitude = std::ldexp(exponent == 0 ? mantissa : one + mantissa,
                                      std::max(exponent, 1) - bias - mantissa_bits);
  return code >> (exponent_bits + mantissa_bits) != 0 ? -magnitude : magnitude;
}

inline double number_of(DType dtype, uint32_t code) {
  switch (dtype) {
    case DType::kFloat32:
      return minifloat(code >> 4, 8, 19);  // Tests leave the last bits 0.
    case DType::kFloat16:
      return minifloat(code, 5, 10);
    case DType::kBFloat16:
      return minifloat(code, 8, 7);
    case DType::kFloat8E4M3:
      return minifloat(code, 4, 3);
    case DType::kFloat8E5M2:
      return minifloat(code, 5, 2);
    case DType::kFloat8E8M0:
      return std::ldexp(1, static_cast<int>(code) - 127);
    case DType::kInt8:
      return static_cast<int8_t>(code);
    case DType::kInt32:
      return static_cast<int>(code) - 8;
    default:
      return minifloat(code, 2, 1);
  }
}

/// Where a code lies. Matrix 0 is w13, and 1 is w2.
struct Cell {
  int matrix;
  int expert;
  int row;
  int column;
};

/// Experts whose sizes end in partial slabs and steps.
struct StoredWeights {
  static constexpr int kHidden = 288;
  static constexpr int kIntermediate = 160;

  WeightFormat format;
  DType code_dtype;  ///< uint8 is e2m1, and int32 is INT4.
  DType scale_dtype;
  int group;
  int experts;
  std::function<uint32_t(Cell)> code;
  std::function<uint32_t(Cell)> scale;            ///< Its column counts groups.
  std::vector<float> global_scales = {};          ///< If any: gate, up and w2, for every expert.
  std::function<uint32_t(Cell)> zero_point = {};  ///< INT4's, if any. Likewise by groups.

  static int rows(int matrix) { return matrix == 0 ? 2 * kIntermediate : kHidden; }
  static int columns(int matrix) { return matrix == 0 ? kHidden : kIntermediate; }

  [[nodiscard]] double scale_at(Cell cell) const {
    cell.column /= group;
    return number_of(scale_dtype, scale(cell));
  }

  [[nodiscard]] double unscaled(Cell cell) const {
    const Cell of_group{cell.matrix, cell.expert, cell.row, cell.column / group};
    return number_of(code_dtype, code(cell)) + (zero_point ? 8.0 - zero_point(of_group) : 0);
  }

  [[nodiscard]] double value(Cell cell) const {
    const int part = cell.matrix == 1 ? 2 : cell.row / kIntermediate;
    return unscaled(cell) * scale_at(cell) * (global_scales.empty() ? 1 : global_scales[part]);
  }

  [[nodiscard]] OwnedWeightPack on(Device device) const {
    OwnedWeightPack owned;
    const auto fill = [&](int matrix, DType dtype, int bits, int count, const auto& number) {
      std::vector<uint8_t> bytes;
      for (int line = 0; line < experts * rows(matrix); ++line) {
        for (int column = 0; column < count; ++column) {
          const uint32_t word = number({matrix, line / rows(matrix), line % rows(matrix), column});
          if (bits == 4 && column % 2 == 1) {
            bytes.back() |= word << 4;
          } else {
            for (int bit = 0; bit < bits; bit += 8) bytes.push_back(word >> bit);
          }
        }
      }
      const Shape shape{experts, rows(matrix),
                        int64_t{count} * bits / 8 / static_cast<int64_t>(element_bytes(dtype))};
      return owned.tensors.emplace_back(upload(bytes.data(), dtype, shape, device)).view();
    };
    const int code_bits = code_dtype == DType::kUInt8 || code_dtype == DType::kInt32 ? 4 : 8;
    const int scale_bits = 8 * static_cast<int>(element_bytes(scale_dtype));
    owned.pack = {fill(0, code_dtype, code_bits, kHidden, code),
                  fill(1, code_dtype, code_bits, kIntermediate, code),
                  fill(0, scale_dtype, scale_bits, ceil_div(kHidden, group), scale),
                  fill(1, scale_dtype, scale_bits, ceil_div(kIntermediate, group), scale), format};
    if (zero_point) {
      owned.pack.w13_zero_point = fill(0, DType::kUInt8, 8, ceil_div(kHidden, group), zero_point);
      owned.pack.w2_zero_point =
          fill(1, DType::kUInt8, 8, ceil_div(kIntermediate, group), zero_point);
    }
    if (!global_scales.empty()) {
      const auto repeat = [&](ptrdiff_t first, const Shape& shape) {
        std::vector<float> values;
        for (int expert = 0; expert < experts; ++expert) {
          values.insert(values.end(), global_scales.begin() + first,
                        global_scales.begin() + first + std::ssize(shape));
        }
        return owned.tensors.emplace_back(upload(values.data(), DType::kFloat32, shape, device))
            .view();
      };
      owned.pack.w13_global_scale = repeat(0, {experts, 2});
      owned.pack.w2_global_scale = repeat(2, {experts});
    }
    return owned;
  }
};

/// For one rank.
inline kernels::KernelSpec spec_for(WeightFormat format, kernels::Encoding encoding, int hidden,
                                    int intermediate, Device device = kHost) {
  const bool bf16 = kernels::name_of(encoding).ends_with("bf16");
  return {
      .geometry = {.hidden = hidden,
                   .intermediate = intermediate,
                   .activation_format = bf16 ? ActivationFormat::kBf16 : ActivationFormat::kFp8},
      .device = device,
      .weight_format = format,
      .encoding = encoding};
}

}  // namespace moe_ep::test
