// Views of the caller's memory, and tensors that own theirs.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace moe_ep {

enum class DType : uint8_t {
  kFloat64,
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E8M0,
  kFloat4E2M1x2,
  kInt8,
  kUInt8,
  kInt16,
  kInt32,
  kInt64,
  kBool,
};

enum class DeviceType : uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// A `cudaStream_t`. Ignored on the CPU.
using Stream = void*;

struct TensorView {
  static constexpr int kMaxDims = 6;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int ndim = 0;
  std::array<int64_t, kMaxDims> shape{};
  std::array<int64_t, kMaxDims> strides{};  ///< In elements.
};

using Shape = std::vector<int64_t>;

/// As PyTorch spells it: "bfloat16", "float8_e4m3fn".
[[nodiscard]] std::string_view name_of(DType dtype);

/// "cpu" or "cuda:0".
[[nodiscard]] std::string name_of(Device device);

[[nodiscard]] size_t element_bytes(DType dtype);

[[nodiscard]] Shape shape_of(const TensorView& view);

/// A row-major view with no gaps.
[[nodiscard]] TensorView dense_view(void* data, DType dtype, Device device, const Shape& shape);

/// Whether the view is row-major with no gaps. Strides of dimensions of size 1 do not count.
[[nodiscard]] bool is_dense(const TensorView& view);

/// A dense tensor that owns its memory, which starts uninitialised. Copies share the memory.
class Tensor {
 public:
  Tensor(DType dtype, Device device, const Shape& shape);

  [[nodiscard]] const TensorView& view() const { return view_; }

 private:
  std::shared_ptr<void> memory_;
  TensorView view_;
};

}  // namespace moe_ep
