// The split layer, and the built-in experts that it runs.
#include "moe_ep/split_layer.h"

#include <nanobind/stl/unique_ptr.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "bound.h"

namespace moe_ep::python {
namespace {

using BoundExperts = Bound<Experts, DispatchLayout>;

/// A layer keeps no Python object between calls, where the garbage collector could not see it.
struct SplitCall {
  nb::handle compute;
  Lender lender{};
};

/// It points to its call during `forward`.
using BoundLayer = Bound<SplitLayer, SplitCall*>;

void make_experts(BoundExperts* self, const Bootstrap& bootstrap, const FleetParams& params,
                  const FleetOptions& options, const WeightPack& weights,
                  const MegaConfig& config) {
  new (self) BoundExperts([&] { return Experts(bootstrap, params, options, weights, config); },
                          options.layout);
}

std::unique_ptr<BoundExperts> regrouped(const BoundExperts& earlier, const Bootstrap& bootstrap,
                                        const FleetOptions& options) {
  return std::make_unique<BoundExperts>([&] { return Experts(*earlier.core, bootstrap, options); },
                                        options.layout, earlier.turns);
}

/// On a kernel's context, whose tensors need not be a fleet's.
void run_experts(const BoundExperts& experts, nb::handle context, GivenStream stream) {
  Lender lender;
  const auto required = [&](const char* field) {
    const std::optional<TensorView> view = lender.field(context, field);
    if (!view) refuse(field, " is None. Pass the tensor that dispatch returned.");
    return *view;
  };
  Received received{.layout = experts.kept,
                    .rows = required("expert_tensors"),
                    .scales = lender.field(context, "expert_scales"),
                    .counts = required("expert_counts"),
                    .topk_ids = lender.field(context, "recv_topk_idx"),
                    .topk_weights = lender.field(context, "recv_topk_weights"),
                    .row_bound = read_field<int64_t>(context, "num_tokens", "M * W"),
                    .results = required("results")};
  if (const auto& scales = received.scales) {
    const bool by_32 = scales->dtype == DType::kFloat8E8M0;
    received.format = by_32 ? DispatchFormat::kMxfp8 : DispatchFormat::kFp8;
  }
  experts.call(&Experts::run, received, stream);
}

/// Without `experts`, each call brings a Python kernel, or None for the identity. The ranks
/// compare that kernel's `name`, and the settings of the experts that it has `wrapped`.
void make_split_layer(BoundLayer* self, const Bootstrap& bootstrap, const FleetParams& params,
                      const FleetOptions& options, std::optional<int> gpu,
                      const BoundExperts* experts, const std::string& name,
                      const BoundExperts* wrapped) {
  const auto kernel = [self](const Received& received, Stream stream) {
    auto& [compute, lender] = *self->kept;
    if (compute.is_none()) return identity_experts(received, stream);
    const nb::gil_scoped_acquire locked;
    return lender.view(compute(to_python(received)), "The result of compute");
  };
  new (self) BoundLayer([&] {
    if (experts != nullptr) return SplitLayer(bootstrap, params, options, experts->core);
    return SplitLayer(bootstrap, params, options, device_at(gpu), kernel,
                      {name, wrapped != nullptr ? wrapped->core : nullptr});
  });
}

/// If `timed`, returns the milliseconds of each stage.
nb::object split_forward(BoundLayer& layer, nb::handle hidden_states, nb::handle topk_ids,
                         nb::handle topk_weights, nb::handle output, GivenStream stream,
                         nb::handle payload, nb::handle compute, bool timed) {
  SplitCall call{compute};
  const auto [x, ids, weights, y] =
      call.lender.batch(hidden_states, topk_ids, topk_weights, output);
  const auto sent = call.lender.optional(payload, "The result of pack_dispatch_payload");
  SplitTimings timings;
  layer.turns.take([&] {
    layer.kept = &call;
    layer.core->forward(x, ids, weights, y, stream, sent, timed ? &timings : nullptr);
  });
  if (!timed) return nb::none();
  return nb::make_tuple(timings.dispatch_ms, timings.compute_ms, timings.combine_ms);
}

}  // namespace

void bind_split_layer(nb::module_& module) {
  nb::class_<BoundExperts> experts(module, "Experts");
  bind_held_weights(experts);
  experts.def("__init__", &make_experts)
      .def("regrouped", &regrouped)
      .def("missing_slots", method<BoundExperts>(&Experts::missing_slots))
      .def("run", &run_experts);

  nb::class_<BoundLayer> layer(module, "SplitLayer");
  bind_collective(layer);
  layer
      .def("__init__", &make_split_layer, nb::arg(), nb::arg(), nb::arg(), kOrNone, kOrNone,
           nb::arg("name") = "", nb::arg("wrapped") = nb::none())
      .def("forward", &split_forward, kOrNone, kOrNone, kOrNone, nb::arg(), nb::arg(), kOrNone,
           kOrNone, nb::arg())
      .def("raise_recorded_errors", method<BoundLayer>(&SplitLayer::raise_recorded_errors))
      .def("count_refusal", method<BoundLayer>(&SplitLayer::count_refusal))
      .def("fleet_bytes", method<BoundLayer>(&SplitLayer::fleet_bytes))
      .def("destroy", method<BoundLayer>(&SplitLayer::destroy));
}

}  // namespace moe_ep::python
