// The libraries that are loaded at run time, and the GPUs.
#include "world/libraries.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>

#include <utility>

#include "core/cuda_device.h"
#include "records.h"

namespace moe_ep::python {

void bind_libraries(nb::module_& module) {
  nb::enum_<Library>(module, "Library")
      .value("NCCL", Library::kNccl)
      .value("NIXL", Library::kNixl)
      .value("NVSHMEM", Library::kNvshmem);
  module.def(
      "probe",
      [](Library library) {
        LibraryStatus status = probe(library);
        return std::pair(status.available, std::move(status.detail));
      },
      nb::arg("library"), nb::call_guard<nb::gil_scoped_release>());
  module.def("set_library_file", &set_library_file, nb::arg("library"), nb::arg("file"));
  module.def("package_of", &world::package_of, nb::arg("library"));
  module.def("require_gpu", [](int gpu) { gpu::require_device(device_at(gpu)); });
  module.def("card_name", [](int gpu) { return gpu::card_name(device_at(gpu)); });
  module.def("synchronize", [](int gpu, GivenStream stream) {
    const nb::gil_scoped_release unlocked;
    gpu::synchronize(device_at(gpu), stream);
  });
}

}  // namespace moe_ep::python
