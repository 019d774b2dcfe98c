// Fleets, their handles, and what a dispatch delivers.
#include "moe_ep/fleet.h"

#include <nanobind/stl/unique_ptr.h>

#include <memory>
#include <optional>
#include <utility>

#include "bound.h"

namespace moe_ep::python {
namespace {

class Delivery {
 public:
  explicit Delivery(Received received) : received_(std::move(received)) {}
  Delivery(Delivery&&) noexcept = default;

  ~Delivery() {
    if (received_.memory.use_count() != 1) return;
    // Freeing waits for the device, where a peer's kernel may be waiting for a Python thread.
    const nb::gil_scoped_release unlocked;
    received_.memory.reset();
  }

  template <auto kField>
  static nb::object field(nb::pointer_and_handle<Delivery> self) {
    const std::optional<TensorView> view = self.p->received_.*kField;
    return view ? export_tensor(*view, self.h) : nb::none();
  }

 private:
  Received received_;
};

/// The tensors that a handle goes on using after the call that passed them.
struct HandleTensors {
  Lender routing;
  Lender input{};  ///< Of the last call, whose second half may be yet to come.
  Lender output{};
};

using BoundHandle = Bound<Handle, HandleTensors>;
using BoundFleet = Bound<Fleet>;

void make_fleet(BoundFleet* self, const Bootstrap& bootstrap, const FleetParams& params,
                const FleetOptions& options, std::optional<int> gpu) {
  new (self) BoundFleet([&] { return Fleet(bootstrap, params, device_at(gpu), options); });
}

std::unique_ptr<BoundHandle> create_handle(const BoundFleet& fleet, nb::handle topk_ids,
                                           nb::handle topk_weights, nb::handle received_total,
                                           bool staged) {
  Lender routing;
  const TensorView ids = routing.view(topk_ids, "topk_ids");
  const HandleOptions options{.topk_weights = routing.optional(topk_weights, "topk_weights"),
                              .received_total = routing.optional(received_total, "target"),
                              .staged = staged};
  auto handle =
      std::make_unique<BoundHandle>([&] { return fleet.core->create_handle(ids, options); },
                                    HandleTensors{std::move(routing)}, fleet.turns);
  handle->turns = fleet.turns;
  return handle;
}

nb::object dispatch(BoundHandle& handle, nb::handle tokens, GivenStream stream) {
  Lender input;
  nb::object received = handle.call(&Handle::dispatch, input.view(tokens, "x"), stream);
  handle.kept.input = std::move(input);
  return received;
}

void dispatch_send_only(BoundHandle& handle, nb::handle tokens, GivenStream stream) {
  Lender input;
  handle.call(&Handle::dispatch_send_only, input.view(tokens, "x"), stream);
  handle.kept.input = std::move(input);
}

void combine(BoundHandle& handle, nb::handle results, nb::handle out, GivenStream stream) {
  Lender input;
  Lender output;
  const TensorView x = input.view(results, "x");
  handle.call(&Handle::combine, x, output.view(out, "out"), stream);
  handle.kept.input = std::move(input);
  handle.kept.output = std::move(output);
}

void destroy_handle(BoundHandle& handle) {
  handle.call(&Handle::destroy);
  handle.kept.input = handle.kept.output = {};
}

}  // namespace

nb::object to_python(Received received) { return nb::cast(Delivery(std::move(received))); }

void bind_fleet(nb::module_& module) {
  nb::class_<Delivery>(module, "Received")
      .def_prop_ro("rows", &Delivery::field<&Received::rows>)
      .def_prop_ro("scales", &Delivery::field<&Received::scales>)
      .def_prop_ro("counts", &Delivery::field<&Received::counts>)
      .def_prop_ro("topk_ids", &Delivery::field<&Received::topk_ids>)
      .def_prop_ro("topk_weights", &Delivery::field<&Received::topk_weights>)
      .def_prop_ro("results", &Delivery::field<&Received::results>);

  nb::class_<BoundHandle>(module, "Handle")
      .def("dispatch", &dispatch, kOrNone, nb::arg())
      .def("dispatch_send_only", &dispatch_send_only, kOrNone, nb::arg())
      .def("dispatch_recv_only", method<BoundHandle>(&Handle::dispatch_recv_only))
      .def("combine", &combine, kOrNone, kOrNone, nb::arg())
      .def("complete", method<BoundHandle>(&Handle::complete))
      .def("destroy", &destroy_handle);

  nb::class_<BoundFleet> fleet(module, "Fleet");
  bind_collective(fleet);
  fleet.def("__init__", &make_fleet, nb::arg(), nb::arg(), nb::arg(), kOrNone)
      .def_static("abandon", &Fleet::abandon, nb::call_guard<nb::gil_scoped_release>())
      .def("create_handle", &create_handle, kOrNone, kOrNone, kOrNone, nb::arg())
      .def("destroy", method<BoundFleet>(&Fleet::destroy));

  module.def("validate_fleet", [](const FleetParams& params, const FleetOptions& options,
                                  nb::handle world_size) {
    validate_fleet(params, options, convert<int>(world_size, "world_size", "the number of ranks"));
  });
}

}  // namespace moe_ep::python
