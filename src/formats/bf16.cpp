#include "formats/bf16.h"

namespace moe_ep::formats::bf16 {
namespace {

void convert(const TensorView& from, const TensorView& to, Stream stream) {
  for_each(from.device, from.shape[0] * from.shape[1], ConvertRow{Elements(from), Elements(to)},
           stream);
}

}  // namespace

Format describe() {
  return {
      .id = WeightFormat::kBf16,
      .data_dtypes = {DType::kBFloat16, DType::kFloat32},
      .scale_dtypes = {},
      .activation_format = ActivationFormat::kBf16,
      .scale_shapes = nullptr,
      .find_scales = nullptr,
      .encode = [](const TensorView& values, const Matrix& matrix,
                   Stream stream) { convert(values, matrix.data, stream); },
      .decode = [](const Matrix& matrix, const TensorView& values,
                   Stream stream) { convert(matrix.data, values, stream); },
  };
}

}  // namespace moe_ep::formats::bf16
