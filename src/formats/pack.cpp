#include "formats/pack.h"

#include <algorithm>

#include "core/text.h"
#include "core/views.h"
#include "formats/format.h"

namespace moe_ep::formats {
namespace {

// Rows and columns are counted in 32-bit integers.
constexpr int64_t kMaxSize = int64_t{1} << 24;

// w13 or w2, with the tensors that are named after it.
struct Tensors {
  const char* name;
  TensorView data;
  std::optional<TensorView> scale;
  std::optional<TensorView> bias;
  std::optional<TensorView> global_scale;
  std::optional<TensorView> zero_point;
};

std::array<Tensors, 2> tensors_of(const WeightPack& pack) {
  return {Tensors{"w13", pack.w13, pack.w13_scale, pack.w13_bias, pack.w13_global_scale,
                  pack.w13_zero_point},
          Tensors{"w2", pack.w2, pack.w2_scale, pack.w2_bias, pack.w2_global_scale,
                  pack.w2_zero_point}};
}

template <class T>
bool contains(const std::vector<T>& items, const T& item) {
  return std::ranges::find(items, item) != items.end();
}

bool stores(const Format& format, const Tensors& matrix) {
  return contains(format.data_dtypes, matrix.data.dtype) &&
         (matrix.scale ? contains(format.scale_dtypes, matrix.scale->dtype)
                       : format.scale_dtypes.empty());
}

std::string describe_dtypes(const Tensors& matrix) {
  return concat(matrix.name, " is ", matrix.data.dtype, " with ",
                matrix.scale ? concat(matrix.name, "_scale in ", matrix.scale->dtype)
                             : concat("no ", matrix.name, "_scale"));
}

std::string describe_dtypes(const Format& format) {
  return concat(format.id, " is ", join(format.data_dtypes, " or "), " with ",
                format.scale_dtypes.empty() ? "no" : join(format.scale_dtypes, " or "), " scales");
}

// Formats with the same dtypes differ in their shapes.
const Format& choose_by_shapes(const std::vector<WeightFormat>& fitting, const WeightPack& pack,
                               const Shape& w13_scale, const Shape& w2_scale) {
  const int64_t hidden = pack.w2.shape[1];
  if (pack.w13.dtype == DType::kInt8) {
    return format_info(pack.w13.shape[2] == hidden ? WeightFormat::kInt8 : WeightFormat::kMxfp4);
  }
  if (w13_scale.size() < 3 && w2_scale.size() < 3) return format_info(WeightFormat::kFp8Tensor);
  if (w13_scale.size() >= 3 && w2_scale.size() >= 3) {
    const bool by_row = w2_scale[1] == hidden && w2_scale[2] == 1 && w13_scale[2] == 1;
    return format_info(by_row ? WeightFormat::kFp8Channel : WeightFormat::kFp8Block);
  }
  refuse("w13_scale has shape ", w13_scale, " and w2_scale ", w2_scale,
         ", so the format is ambiguous: it could be ", join(fitting, " or "),
         ". Pass scales of three dimensions for both, or [L] for both.");
}

const Format& infer_format(const WeightPack& pack) {
  if (pack.w13_scale.has_value() != pack.w2_scale.has_value()) {
    refuse(pack.w13_scale ? "w13_scale is given without w2_scale"
                          : "w2_scale is given without w13_scale",
           ". Pass both scales, or neither.");
  }
  const auto [w13, w2] = tensors_of(pack);
  std::vector<WeightFormat> fitting;
  std::vector<std::string> choices;
  std::vector<std::string> nearest;  // Those that have w13's codes, or like it have no scales.
  for (const Format& format : all_formats()) {
    // Nothing in a pack's tensors asks for 12 bits.
    if (pack.format ? *pack.format != format.id : format.id == WeightFormat::kBf16In12Bits)
      continue;
    if (stores(format, w13) && stores(format, w2)) fitting.push_back(format.id);
    choices.push_back(describe_dtypes(format));
    if (contains(format.data_dtypes, w13.data.dtype) ||
        (!w13.scale && format.scale_dtypes.empty())) {
      nearest.push_back(choices.back());
    }
  }
  if (fitting.size() == 1) return format_info(fitting.front());
  if (fitting.size() > 1 && w13.scale && w2.scale) {
    return choose_by_shapes(fitting, pack, shape_of(*w13.scale), shape_of(*w2.scale));
  }
  refuse(describe_dtypes(w13), ", and ", describe_dtypes(w2), ". That does not identify ",
         pack.format ? "the format that the pack names: " : "one weight format: ",
         join(nearest.empty() ? choices : nearest, "; "),
         ". Convert the tensors to match; to quantise plain values, set weight_format.");
}

void check_placement(std::string_view name, const TensorView& view, Device device) {
  if (view.device != device) {
    refuse(name, " is on ", view.device, ", but w13 is on ", device,
           ". Move the whole pack to one device.");
  }
  require_aligned(name, view, element_bytes(view.dtype));
}

void check_matrix(const Format& format, const Tensors& matrix, const MatrixSize& size,
                  const char* dimensions, W13Order order, const std::string& origin,
                  Device device) {
  const int packing = format.codes_per_element();
  const Shape shape{size.experts, size.rows, size.columns / packing};
  if (shape_of(matrix.data) != shape || size.columns % packing != 0) {
    refuse(matrix.name, " has shape ", shape_of(matrix.data), ", but must be [", dimensions,
           packing > 1 ? concat("/", packing) : "", "] = ", shape, " in ", format.id, ", ", origin);
  }
  check_placement(matrix.name, matrix.data, device);

  const auto check = [&](const char* suffix, const TensorView& view,
                         const std::vector<DType>& dtypes, const std::vector<Shape>& shapes) {
    const std::string name = concat(matrix.name, suffix);
    if (!contains(dtypes, view.dtype)) {
      refuse(name, " has dtype ", view.dtype, ". Convert it to ", join(dtypes, " or "), ".");
    }
    if (!contains(shapes, shape_of(view))) {
      refuse(name, " has shape ", shape_of(view), ", but ", format.id, " weights of shape ", shape,
             " need ", join(shapes, " or "),
             ". Pass the one that belongs to these weights, unswizzled, and the right w13_order.");
    }
    check_placement(name, view, device);
  };
  if (matrix.scale) {
    check("_scale", *matrix.scale, format.scale_dtypes, scale_shapes(format, size, order));
  }
  if (matrix.bias) {
    check("_bias", *matrix.bias, {DType::kBFloat16, DType::kFloat32}, {{size.experts, size.rows}});
  }
  if (matrix.global_scale) {
    if (!format.has_global_scales) {
      refuse(matrix.name, "_global_scale is given, but the weights are ", format.id,
             ", and only nvfp4 has global scales. Leave it out.");
    }
    check("_global_scale", *matrix.global_scale, {DType::kFloat32}, factor_shapes(size));
  }
  if (matrix.zero_point) {
    if (format.id != WeightFormat::kInt4 || !matrix.scale) {
      refuse(matrix.name, "_zero_point is given, but the weights are ", format.id,
             ", and only int4 has zero points. Leave it out.");
    }
    check("_zero_point", *matrix.zero_point, {DType::kUInt8}, {shape_of(*matrix.scale)});
  }
}

}  // namespace

std::vector<TensorView*> views_of(WeightPack& pack) {
  std::vector views{&pack.w13, &pack.w2};
  for (const OptionalField& field : kOptionalFields) {
    if (auto& view = pack.*field.view) views.push_back(&*view);
  }
  return views;
}

OwnedWeightPack allocate(const WeightPack& layout) {
  OwnedWeightPack owned{layout, {}};
  for (TensorView* view : views_of(owned.pack)) {
    *view = owned.tensors.emplace_back(view->dtype, view->device, shape_of(*view)).view();
  }
  return owned;
}

WeightFormat validate_pack(const WeightPack& pack, W13Order order, const PackSizes& sizes) {
  const Format& format = infer_format(pack);
  const auto [w13, w2] = tensors_of(pack);
  if (!format.scale_dtypes.empty() && !format.nibbles && w13.data.dtype != w2.data.dtype) {
    refuse("w13 is ", w13.data.dtype, ", but w2 is ", w2.data.dtype,
           ". Quantise both to the same kind of FP8.");
  }
  const int64_t w13_rows = (sizes.gated ? 2 : 1) * sizes.intermediate;
  check_matrix(format, w13, {sizes.local_experts, w13_rows, sizes.hidden, sizes.gated},
               sizes.gated ? "L, 2I, H" : "L, I, H", order, sizes.origin, pack.w13.device);
  check_matrix(format, w2, {sizes.local_experts, sizes.hidden, sizes.intermediate}, "L, H, I",
               order, sizes.origin, pack.w13.device);
  return format.id;
}

}  // namespace moe_ep::formats

namespace moe_ep {

WeightFormat format_of(const WeightPack& pack, W13Order order) {
  const Shape shape = shape_of(pack.w2);
  if (shape.size() != 3 || std::ranges::min(shape) < 1 ||
      std::ranges::max(shape) > formats::kMaxSize) {
    refuse("w2 has shape ", shape, ", but must be [L, H, I] with every size from 1 to ",
           formats::kMaxSize, ". Stack the experts' matrices along a first dimension.");
  }
  const auto [w13, w2] = formats::sizes_of(pack, formats::infer_format(pack));
  return formats::validate_pack(
      pack, pack.w13_order.value_or(order),
      {w2.experts, w2.rows, w2.columns, w13.gated,
       concat("as w2 has shape ", shape, ". Pass matrices of the same experts, not transposed.")});
}

}  // namespace moe_ep
