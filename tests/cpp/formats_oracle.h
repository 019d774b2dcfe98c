// Small floats from their definitions, sharing no code with the library.
#pragma once

#include <cmath>
#include <optional>

#include "moe_ep/weights.h"

namespace moe_ep::test {

struct SmallFloat {
  int mantissa_bits;
  int bias;
  int largest;  ///< The largest finite code.
  int sign;

  [[nodiscard]] double value(int code) const {
    const int one = 1 << mantissa_bits;
    const int exponent = code % sign / one;
    const int mantissa = (code % one) + (exponent == 0 ? 0 : one);
    const double magnitude = std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
    return code < sign ? magnitude : -magnitude;
  }

  /// Ties go to the even code, and large values saturate.
  [[nodiscard]] int nearest(double wanted) const {
    int low = 0;
    int high = largest;
    while (low < high) {
      const int code = (low + high) / 2;
      const double midpoint = (value(code) + value(code + 1)) / 2;
      if (std::abs(wanted) < midpoint || (std::abs(wanted) == midpoint && code % 2 == 0)) {
        high = code;
      } else {
        low = code + 1;
      }
    }
    return std::signbit(wanted) ? low + sign : low;
  }

  [[nodiscard]] float round(float wanted) const {
    return static_cast<float>(value(nearest(wanted)));
  }
  [[nodiscard]] float max() const { return static_cast<float>(value(largest)); }
};

inline constexpr SmallFloat kE2m1{1, 1, 7, 8};
inline constexpr SmallFloat kE4m3{3, 7, 0x7e, 0x80};
inline constexpr SmallFloat kE5m2{2, 15, 0x7b, 0x80};
inline constexpr SmallFloat kFp16{10, 15, 0x7bff, 0x8000};
inline constexpr SmallFloat kBfloat16{7, 127, 0x7f7f, 0x8000};

inline Quantization choose(WeightFormat format, std::optional<DType> dtype,
                           std::optional<int> group_size = {},
                           std::optional<bool> global_scale = {}) {
  Quantization target(format);
  target.dtype = dtype;
  target.group_size = group_size;
  target.global_scale = global_scale;
  return target;
}

}  // namespace moe_ep::test
