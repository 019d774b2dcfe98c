#include "formats/pack.h"

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "core/views.h"
#include "formats/bf16.h"
#include "formats/fp8_block.h"

namespace moe_ep::formats {
namespace {

template <class T>
bool contains(const std::vector<T>& items, const T& item) {
  return std::ranges::find(items, item) != items.end();
}

bool stores(const Format& format, const Matrix& matrix) {
  return contains(format.data_dtypes, matrix.data.dtype) &&
         (matrix.scale ? contains(format.scale_dtypes, matrix.scale->dtype)
                       : format.scale_dtypes.empty());
}

std::string describe_dtypes(const Matrix& matrix) {
  return concat(matrix.name, " is ", matrix.data.dtype, " with ",
                matrix.scale ? concat(matrix.name, "_scale in ", matrix.scale->dtype)
                             : concat("no ", matrix.name, "_scale"));
}

std::string describe_dtypes(const Format& format) {
  return concat(format.id, " is ", join(format.data_dtypes, " or "), " with ",
                format.scale_dtypes.empty() ? "no" : join(format.scale_dtypes, " or "), " scales");
}

const Format& infer_format(const WeightPack& pack) {
  if (pack.w13_scale.has_value() != pack.w2_scale.has_value()) {
    refuse(pack.w13_scale ? "w13_scale is given without w2_scale"
                          : "w2_scale is given without w13_scale",
           ". Pass both scales, or neither.");
  }
  const auto [w13, w2] = matrices_of(pack, W13Order::kGateUp);
  std::vector<WeightFormat> fitting;
  std::vector<std::string> choices;
  for (const Format& format : all_formats()) {
    if (pack.format && *pack.format != format.id) continue;
    if (stores(format, w13) && stores(format, w2)) fitting.push_back(format.id);
    choices.push_back(describe_dtypes(format));
  }
  if (fitting.size() == 1) return format_info(fitting.front());
  refuse(
      describe_dtypes(w13), ", and ", describe_dtypes(w2), ". That does not identify ",
      pack.format ? "the format that the pack names: " : "one weight format: ", join(choices, "; "),
      ". Convert the tensors to match; to quantise plain values, set weight_format.");
}

void check_placement(std::string_view name, const TensorView& view, Device device) {
  if (view.device != device) {
    refuse(name, " is on ", view.device, ", but w13 is on ", device,
           ". Move the whole pack to one device.");
  }
  require_aligned(name, view, element_bytes(view.dtype));
}

void check_matrix(const Format& format, const Matrix& matrix, const char* dimensions,
                  const Shape& shape, const std::string& origin, Device device) {
  if (shape_of(matrix.data) != shape) {
    refuse(matrix.name, " has shape ", shape_of(matrix.data), ", but must be ", dimensions, " = ",
           shape, ", ", origin);
  }
  check_placement(matrix.name, matrix.data, device);
  if (!matrix.scale) return;
  const std::string name = concat(matrix.name, "_scale");
  const std::vector<Shape> shapes = format.scale_shapes(matrix);
  if (!contains(shapes, shape_of(*matrix.scale))) {
    refuse(name, " has shape ", shape_of(*matrix.scale), ", but ", format.id, " weights of shape ",
           shape, " need ", join(shapes, " or "),
           ". Pass the scales that belong to these weights, and the right w13_order.");
  }
  check_placement(name, *matrix.scale, device);
}

struct BadScale {
  Shape index;
  float value;
};

std::optional<BadScale> first_non_finite(const TensorView& scale, Stream stream) {
  const Staging host(scale, Device{});
  const Elements scales(host.copy(scale, stream));
  for (int64_t expert = 0; expert < scale.shape[0]; ++expert) {
    for (int64_t row = 0; row < scales.rows(); ++row) {
      for (int64_t column = 0; column < scales.columns(); ++column) {
        const float value = scales.load(expert, row, column);
        if (!std::isfinite(value)) return BadScale{{expert, row, column}, value};
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::span<const Format> all_formats() {
  static const std::array kFormats{bf16::describe(), fp8_block::describe()};
  return kFormats;
}

std::array<Matrix, 2> matrices_of(const WeightPack& pack, W13Order order) {
  return {Matrix{"w13", pack.w13, pack.w13_scale, order != W13Order::kInterleaved},
          Matrix{"w2", pack.w2, pack.w2_scale, false}};
}

WeightFormat validate_pack(const WeightPack& pack, W13Order order, const PackSizes& sizes) {
  const Format& format = infer_format(pack);
  const auto [w13, w2] = matrices_of(pack, order);
  check_matrix(format, w13, "[L, 2I, H]",
               {sizes.local_experts, 2 * sizes.intermediate, sizes.hidden}, sizes.origin,
               pack.w13.device);
  check_matrix(format, w2, "[L, H, I]", {sizes.local_experts, sizes.hidden, sizes.intermediate},
               sizes.origin, pack.w13.device);
  return format.id;
}

void require_finite_scales(const WeightPack& pack, Stream stream) {
  for (const Matrix& matrix : matrices_of(pack, W13Order::kGateUp)) {
    if (!matrix.scale) continue;
    if (const auto bad = first_non_finite(*matrix.scale, stream)) {
      refuse(matrix.name, "_scale", bad->index, " is ", bad->value,
             ", but scales must be finite. Check the checkpoint, or quantise the weights again.");
    }
  }
}

void find_scales(const WeightPack& pack, WeightFormat format, W13Order order, Stream stream) {
  for (const Matrix& matrix : matrices_of(pack, order)) {
    if (!matrix.scale) continue;
    format_info(format).find_scales(matrix, stream);
    if (const auto bad = first_non_finite(*matrix.scale, stream)) {
      refuse(matrix.name, " holds ", bad->value, " in scale block ", bad->index, ", but ", format,
             " needs finite weights. Check where they came from.");
    }
  }
}

}  // namespace moe_ep::formats

namespace moe_ep {

WeightFormat format_of(const WeightPack& pack, W13Order order) {
  const Shape shape = shape_of(pack.w2);
  if (shape.size() != 3 || std::ranges::min(shape) < 1) {
    refuse("w2 has shape ", shape, ", but must be [L, H, I] with every size at least 1. ",
           "Stack the experts' matrices along a first dimension.");
  }
  return formats::validate_pack(
      pack, order,
      {shape[0], shape[1], shape[2],
       concat("as w2 has shape ", shape, ". Pass matrices of the same experts, not transposed.")});
}

}  // namespace moe_ep
