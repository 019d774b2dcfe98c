#include "core/views.h"

#include <cstdint>

#include "core/cuda_device.h"
#include "core/text.h"

namespace moe_ep {

Extent extent_of(const TensorView& view) {
  int64_t lowest = 0;
  int64_t highest = 0;
  for (int dim = 0; dim < view.ndim; ++dim) {
    if (view.shape[dim] == 0) return {};
    (view.strides[dim] < 0 ? lowest : highest) += (view.shape[dim] - 1) * view.strides[dim];
  }
  const auto element = static_cast<int64_t>(element_bytes(view.dtype));
  return {lowest * element, static_cast<size_t>((highest - lowest + 1) * element)};
}

TensorView slice_one(const TensorView& view, int64_t index) {
  TensorView slice = view;
  slice.data = static_cast<std::byte*>(view.data) +
               (index * view.strides[0] * static_cast<int64_t>(element_bytes(view.dtype)));
  slice.shape[0] = 1;
  return slice;
}

void require_aligned(std::string_view name, const TensorView& view, size_t alignment) {
  const bool aligned = reinterpret_cast<uintptr_t>(view.data) % alignment == 0;
  if ((view.data != nullptr && aligned) || extent_of(view).bytes == 0) return;
  if (aligned) refuse(name, " has shape ", shape_of(view), ", but its data is null.");
  refuse(name, " starts at address ", view.data, ", which is not a multiple of ", alignment,
         ". Pass a fresh copy of it.");
}

Staging::Staging(const TensorView& like, Device device)
    : memory_(DType::kUInt8, device, {static_cast<int64_t>(extent_of(like).bytes)}) {}

TensorView Staging::copy(const TensorView& source, Stream stream) const {
  const TensorView& memory = memory_.view();
  const Device copier = memory.device.type == DeviceType::kCuda ? memory.device : source.device;
  const Extent extent = extent_of(source);
  gpu::copy(copier, memory.data, static_cast<const std::byte*>(source.data) + extent.offset,
            extent.bytes, stream);
  TensorView staged = source;
  staged.data = static_cast<std::byte*>(memory.data) - extent.offset;
  staged.device = memory.device;
  return staged;
}

}  // namespace moe_ep
