// The parts of the module moe_ep._core.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "moe_ep/tensor.h"

namespace moe_ep::python {

namespace nb = nanobind;

void bind_arrays(nb::module_& module);
void bind_faults(nb::module_& module);
void bind_fleet(nb::module_& module);
void bind_forecast(nb::module_& module);
void bind_layer(nb::module_& module);
void bind_libraries(nb::module_& module);
void bind_router(nb::module_& module);
void bind_split_layer(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_world(nb::module_& module);

/// Python holds a device as a GPU's index, or None for the CPU.
inline Device device_at(std::optional<int> gpu) {
  return gpu ? Device{DeviceType::kCuda, *gpu} : Device{};
}

inline std::optional<int> gpu_of(Device device) {
  return device.type == DeviceType::kCuda ? std::optional(device.index) : std::nullopt;
}

/// An unnamed argument that may be None.
inline constexpr auto kOrNone = nb::arg().none();

}  // namespace moe_ep::python
