#include "formats/format.h"

#include <algorithm>
#include <bit>

namespace moe_ep::formats {
namespace {

std::vector<Format> make_table() {
  using enum DType;
  const std::vector fp8{kFloat8E4M3, kFloat8E5M2};
  return {
      {.id = WeightFormat::kBf16, .data_dtypes = {kBFloat16, kFloat32}},
      {.id = WeightFormat::kFp8Block,
       .data_dtypes = fp8,
       .scale_dtypes = {kFloat32},
       .group_sizes = {kScaleBlock},
       .block_rows = kScaleBlock},
      {.id = WeightFormat::kFp8Tensor, .data_dtypes = fp8, .scale_dtypes = {kFloat32}},
      {.id = WeightFormat::kMxfp8,
       .data_dtypes = fp8,
       .scale_dtypes = {kUInt8, kFloat8E8M0},
       .group_sizes = {32},
       .rule = ScaleRule::kPowerOfTwo},
      {.id = WeightFormat::kMxfp4,
       .data_dtypes = {kUInt8, kInt8, kFloat4E2M1x2},
       .scale_dtypes = {kUInt8, kFloat8E8M0, kFloat32},
       .nibbles = Number::kE2m1,
       .group_sizes = {32},
       .rule = ScaleRule::kPowerOfTwo},
      {.id = WeightFormat::kNvfp4,
       .data_dtypes = {kUInt8, kFloat4E2M1x2},
       .scale_dtypes = {kFloat8E4M3},
       .nibbles = Number::kE2m1,
       .group_sizes = {16},
       .rule = ScaleRule::kUnsigned,
       .has_global_scales = true},
      {.id = WeightFormat::kInt4,
       .data_dtypes = {kInt32},
       .scale_dtypes = {kBFloat16, kFloat16, kFloat32},
       .nibbles = Number::kInt4,
       .group_sizes = {32, 64, 128},
       .has_row_scales = true},
      {.id = WeightFormat::kFp8Channel,
       .data_dtypes = fp8,
       .scale_dtypes = {kFloat32},
       .has_row_scales = true},
      {.id = WeightFormat::kInt8,
       .data_dtypes = {kInt8},
       .scale_dtypes = {kBFloat16, kFloat16, kFloat32},
       .group_sizes = {128, 64},
       .has_row_scales = true},
      {.id = WeightFormat::kBf16In12Bits, .data_dtypes = {kBFloat16, kFloat32}},
  };
}

Number number_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return Number::kFloat16;
    case DType::kBFloat16:
      return Number::kBFloat16;
    case DType::kFloat8E4M3:
      return Number::kE4m3;
    case DType::kFloat8E5M2:
      return Number::kE5m2;
    case DType::kInt8:
      return Number::kInt8;
    case DType::kFloat8E8M0:
    case DType::kUInt8:
      return Number::kE8m0;
    default:
      return Number::kFloat32;
  }
}

// Gate rows fill one half of the matrix and up rows the other.
bool has_halves(const MatrixSize& size, W13Order order) {
  return size.gated && order != W13Order::kInterleaved;
}

int64_t blocks_apart(const Format& format, const MatrixSize& size) {
  return 2 * ceil_div<int64_t>(size.rows / 2, format.block_rows);
}

Matrix make_matrix(const Format& format, const MatrixSize& size, W13Order order, Matrix matrix) {
  matrix.experts = static_cast<int>(size.experts);
  matrix.codes.first.number = format.nibbles.value_or(matrix.number());
  matrix.codes.columns = static_cast<int>(size.columns);
  matrix.block_rows = format.block_rows;
  matrix.interleaved = order == W13Order::kInterleaved;
  if (format.is_per_tensor()) std::swap(matrix.scales, matrix.factors);

  // Where both blockings have the same number of rows, the halves are apart, as in checkpoints.
  const bool apart = has_halves(size, order) && matrix.scales.rows == blocks_apart(format, size);
  matrix.section_rows = apart ? matrix.rows() / 2 : matrix.rows();

  for (const int group_size : format.group_sizes) {
    if (matrix.scales.columns == ceil_div(matrix.columns(), group_size)) {
      matrix.group_shift = std::countr_zero(static_cast<unsigned>(group_size));
    }
  }
  // Several group sizes fit only a row that is a single group. The widest suits most kernels.
  if (format.has_row_scales && matrix.scales.columns == 1) matrix.group_shift = kWholeRowShift;
  return matrix;
}

}  // namespace

std::span<const Format> all_formats() {
  static const std::vector<Format> kFormats = make_table();
  return kFormats;
}

std::array<MatrixSize, 2> sizes_of(const WeightPack& pack, const Format& format) {
  const int64_t experts = pack.w2.shape[0];
  const int64_t hidden = pack.w2.shape[1];
  const int64_t intermediate = pack.w2.shape[2] * format.codes_per_element();
  return {MatrixSize{experts, pack.w13.shape[1], hidden, pack.w13.shape[1] != intermediate},
          MatrixSize{experts, hidden, intermediate}};
}

std::vector<Shape> factor_shapes(const MatrixSize& size) {
  std::vector<Shape> shapes{Shape{size.experts}};
  if (size.gated) shapes.push_back({size.experts, 2});
  return shapes;
}

std::vector<Shape> scale_shapes(const Format& format, const MatrixSize& size, W13Order order,
                                std::optional<int> group_size) {
  if (format.is_per_tensor()) return factor_shapes(size);
  std::vector<Shape> shapes;
  for (const int64_t group : format.group_sizes) {
    if (group_size && *group_size != group) continue;
    const auto add = [&](int64_t rows) {
      const Shape shape{size.experts, rows, ceil_div(size.columns, group)};
      if (std::ranges::find(shapes, shape) == shapes.end()) shapes.push_back(shape);
    };
    if (has_halves(size, order)) add(blocks_apart(format, size));
    add(ceil_div<int64_t>(size.rows, format.block_rows));
  }
  const Shape by_row{size.experts, size.rows, 1};
  if (format.has_row_scales && std::ranges::find(shapes, by_row) == shapes.end()) {
    shapes.push_back(by_row);
  }
  return shapes;
}

Lines lines_of(const std::optional<TensorView>& view) {
  if (!view) return {};
  const auto size = [&](int dim) {
    return dim < view->ndim ? static_cast<int>(view->shape[dim]) : 1;
  };
  const auto stride = [&](int dim) {
    return size(dim) == 1 ? 0
                          : view->strides[dim] * static_cast<int64_t>(element_bytes(view->dtype));
  };
  return {.first = {static_cast<std::byte*>(view->data), stride(2), number_of(view->dtype)},
          .expert_stride = stride(0),
          .row_stride = stride(1),
          .rows = size(1),
          .columns = size(2)};
}

std::array<Matrix, 2> matrices_of(const WeightPack& pack, WeightFormat format, W13Order order) {
  const Format& info = format_info(format);
  const auto [w13, w2] = sizes_of(pack, info);
  return {make_matrix(info, w13, order,
                      {.codes = lines_of(pack.w13),
                       .scales = lines_of(pack.w13_scale),
                       .zero_points = lines_of(pack.w13_zero_point),
                       .factors = lines_of(pack.w13_global_scale),
                       .biases = lines_of(pack.w13_bias)}),
          make_matrix(info, w2, order,
                      {.codes = lines_of(pack.w2),
                       .scales = lines_of(pack.w2_scale),
                       .zero_points = lines_of(pack.w2_zero_point),
                       .factors = lines_of(pack.w2_global_scale),
                       .biases = lines_of(pack.w2_bias)})};
}

}  // namespace moe_ep::formats
