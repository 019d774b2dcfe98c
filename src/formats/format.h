// What the library needs to know of a weight format. Each format's file defines one Format.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "moe_ep/config.h"
#include "moe_ep/tensor.h"

namespace moe_ep::formats {

/// w13 or w2 of a pack.
struct Matrix {
  std::string_view name;
  TensorView data;
  std::optional<TensorView> scale;
  bool has_halves = false;  ///< Gate rows fill one half and up rows the other.
};

/// The functions run on the matrices' device, which must be current, and do not wait for it.
struct Format {
  WeightFormat id;
  std::vector<DType> data_dtypes;   ///< `quantize` writes the first.
  std::vector<DType> scale_dtypes;  ///< Likewise. Empty: the format has no scales.
  ActivationFormat activation_format;

  /// The shapes that `matrix.scale` may have; `quantize` writes the first. Null without scales.
  std::vector<Shape> (*scale_shapes)(const Matrix& matrix);

  /// Fills `matrix.scale` for the values in `matrix.data`. A scale is not finite if one of its
  /// values is not. Null without scales.
  void (*find_scales)(const Matrix& matrix, Stream stream);

  /// Fills `matrix.data` with the codes of `values`, given `matrix.scale`.
  void (*encode)(const TensorView& values, const Matrix& matrix, Stream stream);

  void (*decode)(const Matrix& matrix, const TensorView& values, Stream stream);
};

/// Every format, in the order of WeightFormat.
[[nodiscard]] std::span<const Format> all_formats();

[[nodiscard]] inline const Format& format_info(WeightFormat id) {
  return all_formats()[static_cast<size_t>(id)];
}

}  // namespace moe_ep::formats
