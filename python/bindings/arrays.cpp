// What the package needs of a tensor library, for callers that have no torch.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "bindings.h"
#include "core/cuda_device.h"
#include "records.h"

namespace moe_ep::python {
namespace {

nb::tuple shape_and_gpu(nb::handle tensor, const char* field) {
  const TensorView view = borrow_tensor(tensor, field).view;
  const bool on_gpu = view.device.type == DeviceType::kCuda;
  return nb::make_tuple(shape_of(view), on_gpu ? std::optional(view.device.index) : std::nullopt);
}

nb::ndarray<nb::array_api> empty_matrix(std::string_view dtype_name, int64_t rows, int64_t columns,
                                        std::optional<int> gpu) {
  for (const DType dtype : {DType::kBFloat16, DType::kInt32, DType::kFloat32}) {
    if (name_of(dtype) != dtype_name) continue;
    auto tensor = std::make_unique<Tensor>(dtype, device_at(gpu), Shape{rows, columns});
    void* const data = tensor->view().data;
    const nb::capsule owner(tensor.release(),
                            [](void* held) noexcept { delete static_cast<Tensor*>(held); });
    return {data,
            {static_cast<size_t>(rows), static_cast<size_t>(columns)},
            owner,
            {},
            to_dlpack(dtype),
            gpu ? nb::device::cuda::value : nb::device::cpu::value,
            gpu.value_or(0)};
  }
  refuse("dtype is ", dtype_name, ". Pass bfloat16, int32 or float32.");
}

void synchronize(int gpu, uintptr_t stream) {
  const gpu::DeviceGuard guard(device_at(gpu));
  gpu::synchronize(device_at(gpu), to_stream(stream));
}

}  // namespace

void bind_arrays(nb::module_& module) {
  module.def("shape_and_gpu", &shape_and_gpu, nb::arg("tensor").none(), nb::arg("field"));
  module.def("empty_matrix", &empty_matrix, nb::arg("dtype"), nb::arg("rows"), nb::arg("columns"),
             nb::arg("gpu").none());
  module.def("synchronize", &synchronize, nb::arg("gpu"), nb::arg("stream"),
             nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace moe_ep::python
