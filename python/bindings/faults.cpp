// The fault mask of a fleet or a layer, and the plans that move experts.
#include <cstdint>

#include "bound.h"
#include "comm/error_records.h"
#include "moe_ep/placement.h"

namespace moe_ep::python {
namespace {

void set_active(const BoundMask& mask, nb::handle given, GivenStream stream) {
  const auto values = convert<std::vector<int32_t>>(given, "mask", "a 1 or a 0 for each rank");
  mask.call(&FaultMask::set_active, values, stream);
}

std::vector<int32_t> reconcile(const BoundMask& mask, const Bootstrap& bootstrap,
                               nb::handle timeout_s, double takeover_s) {
  const auto seconds = convert<double>(timeout_s, "timeout_s", "a number of seconds");
  return mask.call(&FaultMask::reconcile, bootstrap, seconds, takeover_s);
}

Placement plan(const std::vector<int64_t>& load, nb::handle world_size, nb::handle spare_slots,
               nb::handle current, nb::handle tolerance) {
  const int ranks = convert<int>(world_size, "world_size", "the number of ranks");
  const int spare = convert<int>(spare_slots, "spare_slots", "a count");
  const auto start = convert<std::optional<Placement>>(current, "current", "experts' ids");
  const auto slack = convert<double>(tolerance, "tolerance", "a number");
  const nb::gil_scoped_release unlocked;
  return start ? plan_placement(load, ranks, spare, *start, slack)
               : plan_placement(load, ranks, spare);
}

}  // namespace

void bind_faults(nb::module_& module) {
  nb::class_<BoundMask>(module, "FaultMask")
      .def("active", method<BoundMask>(&FaultMask::active))
      .def("epoch", method<BoundMask>(&FaultMask::epoch))
      .def("has_fault", method<BoundMask>(&FaultMask::has_fault))
      .def("clear", method<BoundMask>(&FaultMask::clear))
      .def("set_active", &set_active, kOrNone, nb::arg())
      .def("readmit", method<BoundMask>(&FaultMask::readmit))
      .def("reconcile", &reconcile);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(&comm::print_unraised_errors));
  module.def("fork_depth", &fork_depth);
  module.def("plan_placement", &plan, nb::arg(), kOrNone, kOrNone, kOrNone, kOrNone);
  module.def("share_of", [](int num_experts, int world_size, int rank) {
    const auto [first, count] = share_of(num_experts, world_size, rank);
    return nb::make_tuple(first, first + count);
  });
  module.attr("USUAL_TOLERANCE") = kUsualTolerance;
}

}  // namespace moe_ep::python
