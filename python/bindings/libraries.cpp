// The libraries that are loaded at run time.
#include "world/libraries.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <utility>

#include "bindings.h"
#include "core/cuda_device.h"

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
  module.def(
      "require_gpu", [](int index) { gpu::require_device({DeviceType::kCuda, index}); },
      nb::arg("index"));
  module.def("package_of", &world::package_of, nb::arg("library"));
}

}  // namespace moe_ep::python
