// Moves test data to and from either device.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#include "core/cuda_device.h"
#include "core/views.h"
#include "moe_ep/moe_ep.h"
#include "ranks.h"

namespace moe_ep::test {

inline constexpr Device kHost{};
inline constexpr Device kGpu{DeviceType::kCuda, 0};

inline bool is_missing(Device device) { return device != kHost && gpu::device_count() == 0; }

/// How the name of the kernel that runs there begins.
inline std::string kernel_prefix(Device device) {
  if (device == kHost) return "cpu_";
  const char* request = std::getenv("MOE_EP_KERNEL");  // NOLINT(concurrency-mt-unsafe)
  const bool asked = request != nullptr && std::string(request) == "portable";
  return asked || gpu::compute_capability(device) != 90 ? "portable_" : "sm90_";
}

/// A copy of dense host memory.
inline Tensor upload(const void* data, DType dtype, const Shape& shape, Device device,
                     Stream stream = nullptr) {
  Tensor tensor(dtype, device, shape);
  gpu::copy(device, tensor.view().data, data, extent_of(tensor.view()).bytes, stream);
  return tensor;
}

template <class T>
std::vector<T> download(const TensorView& dense, Stream stream = nullptr) {
  std::vector<T> values(extent_of(dense).bytes / sizeof(T));
  gpu::copy(dense.device, values.data(), dense.data, values.size() * sizeof(T), stream);
  return values;
}

inline testing::AssertionResult refuses(const std::function<void()>& fn,
                                        const std::vector<std::string>& parts) {
  return raises<ConfigError>(fn, parts);
}

}  // namespace moe_ep::test
