// What a format's conversions are written with, once for the CPU and the GPU.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "formats/numbers.h"
#include "moe_ep/errors.h"
#include "moe_ep/tensor.h"

namespace moe_ep::formats {

/// A float32, bf16 or e4m3 tensor [experts, rows, columns], read and written as floats.
class Elements {
 public:
  explicit Elements(const TensorView& view)
      : data_(view.data),
        dtype_(view.dtype),
        rows_(view.shape[1]),
        columns_(view.shape[2]),
        expert_stride_(view.strides[0]),
        row_stride_(view.strides[1]),
        column_stride_(view.strides[2]) {}

  [[nodiscard]] MOE_EP_HD int64_t rows() const { return rows_; }
  [[nodiscard]] MOE_EP_HD int64_t columns() const { return columns_; }

  [[nodiscard]] MOE_EP_HD float load(int64_t expert, int64_t row, int64_t column) const {
    const int64_t at = index(expert, row, column);
    if (dtype_ == DType::kBFloat16) return from_bf16(static_cast<const uint16_t*>(data_)[at]);
    if (dtype_ == DType::kFloat8E4M3) return from_e4m3(static_cast<const uint8_t*>(data_)[at]);
    return static_cast<const float*>(data_)[at];
  }

  MOE_EP_HD void store(int64_t expert, int64_t row, int64_t column, float value) const {
    const int64_t at = index(expert, row, column);
    if (dtype_ == DType::kBFloat16) {
      static_cast<uint16_t*>(data_)[at] = to_bf16(value);
    } else if (dtype_ == DType::kFloat8E4M3) {
      static_cast<uint8_t*>(data_)[at] = to_e4m3(value);
    } else {
      static_cast<float*>(data_)[at] = value;
    }
  }

 private:
  [[nodiscard]] MOE_EP_HD int64_t index(int64_t expert, int64_t row, int64_t column) const {
    return (expert * expert_stride_) + (row * row_stride_) + (column * column_stride_);
  }

  void* data_;
  DType dtype_;
  int64_t rows_;
  int64_t columns_;
  int64_t expert_stride_;
  int64_t row_stride_;
  int64_t column_stride_;
};

/// The threads that work on one item: a warp on the GPU, one thread on the CPU.
struct Team {
  int lane = 0;
  int size = 1;

  /// The largest value in the team. Every lane must call it.
  [[nodiscard]] MOE_EP_HD static uint32_t max(uint32_t value) {
#ifdef __CUDA_ARCH__
    for (int distance = 16; distance > 0; distance /= 2) {
      value = larger(value, __shfl_xor_sync(0xffffffffU, value, distance));
    }
#endif
    return value;
  }
};

/// Instantiated for each operation in for_each.cu.
template <class Operation>
void for_each_on_gpu(int64_t count, const Operation& operation, Stream stream);

/// Calls `operation(item, team)` for `count` items. A GPU must be current; the work is then queued.
template <class Operation>
void for_each(Device device, int64_t count, const Operation& operation,
              [[maybe_unused]] Stream stream) {
  if (device.type == DeviceType::kCpu) {
    for (int64_t item = 0; item < count; ++item) operation(item, Team{});
    return;
  }
#ifdef MOE_EP_WITH_CUDA
  for_each_on_gpu(count, operation, stream);
#else
  throw NotBuiltError("The weights are on a GPU, but this build has no CUDA.");
#endif
}

}  // namespace moe_ep::formats
