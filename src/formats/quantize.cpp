// Conversions of whole packs between formats.
#include "core/cuda_device.h"
#include "core/text.h"
#include "core/views.h"
#include "formats/pack.h"
#include "moe_ep/weights.h"

namespace moe_ep {
namespace {

TensorView unallocated_like(const TensorView& view, DType dtype) {
  return dense_view(nullptr, dtype, view.device, shape_of(view));
}

OwnedWeightPack allocate(const WeightPack& layout) {
  OwnedWeightPack owned{layout, {}};
  const auto back = [&](TensorView& view) {
    view = owned.tensors.emplace_back(view.dtype, view.device, shape_of(view)).view();
  };
  back(owned.pack.w13);
  back(owned.pack.w2);
  if (owned.pack.w13_scale) back(*owned.pack.w13_scale);
  if (owned.pack.w2_scale) back(*owned.pack.w2_scale);
  return owned;
}

std::string describe(const std::optional<TensorView>& view) {
  if (!view) return "absent";
  return concat(is_dense(*view) ? "dense " : "strided ", view->dtype, " ", shape_of(*view), " on ",
                view->device);
}

void check_output(const WeightPack& out, const WeightPack& layout) {
  const auto check = [](const char* name, const std::optional<TensorView>& given,
                        const std::optional<TensorView>& wanted) {
    if (describe(given) != describe(wanted)) {
      refuse(name, " is ", describe(given), ", but must be ", describe(wanted), ".");
    }
    if (given) require_aligned(name, *given, element_bytes(given->dtype));
  };
  check("out.w13", out.w13, layout.w13);
  check("out.w2", out.w2, layout.w2);
  check("out.w13_scale", out.w13_scale, layout.w13_scale);
  check("out.w2_scale", out.w2_scale, layout.w2_scale);
}

void require_ready(Device device, Stream stream) {
  gpu::require_device(device);
  if (gpu::is_capturing(device, stream)) {
    refuse("stream is being captured in a CUDA graph. Convert the weights before the capture.");
  }
}

}  // namespace

WeightPack quantized_layout(const WeightPack& source, WeightFormat format, W13Order order) {
  if (const WeightFormat given = format_of(source, order); given != WeightFormat::kBf16) {
    refuse("The weights are already quantised, as ", given, ". To convert them to ", format,
           ", dequantize them first.");
  }
  const formats::Format& info = formats::format_info(format);
  const auto scale_of = [&](const formats::Matrix& matrix) -> std::optional<TensorView> {
    if (info.scale_dtypes.empty()) return std::nullopt;
    return dense_view(nullptr, info.scale_dtypes.front(), matrix.data.device,
                      info.scale_shapes(matrix).front());
  };
  const auto [w13, w2] = formats::matrices_of(source, order);
  return {unallocated_like(source.w13, info.data_dtypes.front()),
          unallocated_like(source.w2, info.data_dtypes.front()), scale_of(w13), scale_of(w2),
          format};
}

WeightPack dequantized_layout(const WeightPack& source, W13Order order) {
  static_cast<void>(format_of(source, order));
  return {unallocated_like(source.w13, DType::kFloat32),
          unallocated_like(source.w2, DType::kFloat32), std::nullopt, std::nullopt,
          WeightFormat::kBf16};
}

void quantize_into(const WeightPack& source, WeightFormat format, const WeightPack& out,
                   W13Order order, Stream stream) {
  check_output(out, quantized_layout(source, format, order));
  const Device device = source.w13.device;
  require_ready(device, stream);
  const gpu::DeviceGuard guard(device);
  formats::find_scales({source.w13, source.w2, out.w13_scale, out.w2_scale, format}, format, order,
                       stream);
  const auto [w13, w2] = formats::matrices_of(out, order);
  formats::format_info(format).encode(source.w13, w13, stream);
  formats::format_info(format).encode(source.w2, w2, stream);
  gpu::synchronize(device, stream);
}

void dequantize_into(const WeightPack& source, const WeightPack& out, W13Order order,
                     Stream stream) {
  check_output(out, dequantized_layout(source, order));
  const Device device = source.w13.device;
  require_ready(device, stream);
  const gpu::DeviceGuard guard(device);
  formats::require_finite_scales(source, stream);
  const formats::Format& info = formats::format_info(format_of(source, order));
  const auto [w13, w2] = formats::matrices_of(source, order);
  info.decode(w13, out.w13, stream);
  info.decode(w2, out.w2, stream);
  gpu::synchronize(device, stream);
}

OwnedWeightPack quantize(const WeightPack& source, WeightFormat format, W13Order order,
                         Stream stream) {
  const WeightPack layout = quantized_layout(source, format, order);
  require_ready(source.w13.device, stream);
  OwnedWeightPack owned = allocate(layout);
  quantize_into(source, format, owned.pack, order, stream);
  return owned;
}

OwnedWeightPack dequantize(const WeightPack& source, W13Order order, Stream stream) {
  const WeightPack layout = dequantized_layout(source, order);
  require_ready(source.w13.device, stream);
  OwnedWeightPack owned = allocate(layout);
  dequantize_into(source, owned.pack, order, stream);
  return owned;
}

}  // namespace moe_ep
