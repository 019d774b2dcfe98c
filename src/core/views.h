// Slices, copies and checks of tensor views.
#pragma once

#include <cstddef>
#include <string_view>

#include "moe_ep/tensor.h"

namespace moe_ep {

/// The bytes from a view's lowest element to the end of its highest.
struct Extent {
  ptrdiff_t offset = 0;  ///< From `data`; below 0 with negative strides.
  size_t bytes = 0;
};

[[nodiscard]] Extent extent_of(const TensorView& view);

/// Entry `index` of the first dimension, which stays, with size 1.
[[nodiscard]] TensorView slice_one(const TensorView& view, int64_t index);

/// Throws ConfigError if a view that has elements is null, or not aligned to `alignment` bytes.
void require_aligned(std::string_view name, const TensorView& view, size_t alignment);

/// Memory for copies of views that live on another device. Copies keep their strides.
class Staging {
 public:
  /// Room on `device` for any view with the shape, strides and dtype of `like`.
  Staging(const TensorView& like, Device device);

  /// Replaces the last copy, and waits. `stream` belongs to the GPU copied to, or if that is the
  /// host, to the one copied from.
  [[nodiscard]] TensorView copy(const TensorView& source, Stream stream) const;

  [[nodiscard]] size_t bytes() const { return static_cast<size_t>(memory_.view().shape[0]); }

 private:
  Tensor memory_;
};

}  // namespace moe_ep
