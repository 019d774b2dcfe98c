// The table of weight formats: how each is stored, and how it chooses its scales.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "formats/matrix.h"
#include "moe_ep/weights.h"

namespace moe_ep::formats {

/// Which finite values a scale may have, and so how amax / (the largest code) becomes one.
enum class ScaleRule : uint8_t {
  kAnyFloat,    ///< Rounded to nearest; 1 in place of 0.
  kPowerOfTwo,  ///< Rounded up, within e8m0's range. A given float32 scale may also be 0.
  kUnsigned,    ///< Rounded to nearest. A scale of 0 has codes of 0.
  kZeroPoint,   ///< For those, which are checked as scales are.
};

struct Format {
  WeightFormat id;
  std::vector<DType> data_dtypes;   ///< `quantize` writes the first.
  std::vector<DType> scale_dtypes;  ///< Likewise. Empty: the format has no scales.
  std::optional<Number> nibbles;    ///< What the codes are, if several share an element.

  /// The columns that may share a scale. `quantize` takes the first by default.
  std::vector<int> group_sizes;
  bool has_row_scales = false;  ///< A whole row may share one too.
  int block_rows = 1;
  ScaleRule rule = ScaleRule::kAnyFloat;
  bool has_global_scales = false;

  [[nodiscard]] bool is_per_tensor() const {
    return !scale_dtypes.empty() && group_sizes.empty() && !has_row_scales;
  }

  [[nodiscard]] int codes_per_element() const {
    return nibbles ? 2 * static_cast<int>(element_bytes(data_dtypes.front())) : 1;
  }
};

/// Every format, in the order of WeightFormat.
[[nodiscard]] std::span<const Format> all_formats();

[[nodiscard]] inline const Format& format_info(WeightFormat id) {
  return all_formats()[static_cast<size_t>(id)];
}

/// The logical size of w13 or w2.
struct MatrixSize {
  int64_t experts = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  bool gated = false;  ///< It is w13, and has gate and up rows.
};

/// w13, then w2, of a valid pack.
[[nodiscard]] std::array<MatrixSize, 2> sizes_of(const WeightPack& pack, const Format& format);

/// The shapes that a scale for a whole matrix may have; `quantize` writes the first.
[[nodiscard]] std::vector<Shape> factor_shapes(const MatrixSize& size);

/// Likewise for `w13_scale` or `w2_scale`, with groups of `group_size` or, if empty, of any size.
[[nodiscard]] std::vector<Shape> scale_shapes(const Format& format, const MatrixSize& size,
                                              W13Order order, std::optional<int> group_size = {});

/// A tensor of up to three dimensions whose elements are single numbers.
[[nodiscard]] Lines lines_of(const std::optional<TensorView>& view);

}  // namespace moe_ep::formats
