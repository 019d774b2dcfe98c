#include "formats/fp8_block.h"

namespace moe_ep::formats::fp8_block {
namespace {

int64_t blocks_in(int64_t size) { return ceil_div<int64_t>(size, kScaleBlock); }

std::vector<Shape> scale_shapes(const Matrix& matrix) {
  const auto& shape = matrix.data.shape;
  const Shape together{shape[0], blocks_in(shape[1]), blocks_in(shape[2])};
  const Shape apart{shape[0], 2 * blocks_in(shape[1] / 2), blocks_in(shape[2])};
  if (!matrix.has_halves || apart == together) return {together};
  return {apart, together};
}

// Where both blockings have the same number of rows, the halves are apart, as in checkpoints.
RowBlocks row_blocks(const Matrix& matrix, const TensorView& scale) {
  const int64_t rows = matrix.data.shape[1];
  const bool apart = matrix.has_halves && scale.shape[1] == 2 * blocks_in(rows / 2);
  return {apart ? rows / 2 : rows};
}

void find_scales(const Matrix& matrix, Stream stream) {
  const TensorView& scale = matrix.scale.value();
  for_each(scale.device, scale.shape[0] * scale.shape[1] * scale.shape[2],
           FindScale{Elements(matrix.data), Elements(scale), row_blocks(matrix, scale)}, stream);
}

void convert(const Matrix& matrix, const TensorView& values, bool encode, Stream stream) {
  const TensorView& scale = matrix.scale.value();
  const ConvertRow operation{Elements(encode ? values : matrix.data),
                             Elements(encode ? matrix.data : values), Elements(scale),
                             row_blocks(matrix, scale), encode};
  for_each(values.device, values.shape[0] * values.shape[1], operation, stream);
}

}  // namespace

Format describe() {
  return {
      .id = WeightFormat::kFp8Block,
      .data_dtypes = {DType::kFloat8E4M3},
      .scale_dtypes = {DType::kFloat32},
      .activation_format = ActivationFormat::kFp8,
      .scale_shapes = scale_shapes,
      .find_scales = find_scales,
      .encode = [](const TensorView& values, const Matrix& matrix,
                   Stream stream) { convert(matrix, values, /*encode=*/true, stream); },
      .decode = [](const Matrix& matrix, const TensorView& values,
                   Stream stream) { convert(matrix, values, /*encode=*/false, stream); },
  };
}

}  // namespace moe_ep::formats::fp8_block
