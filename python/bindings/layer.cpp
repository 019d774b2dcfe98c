// The mega layer.
#include "moe_ep/layer.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>

#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>

#include "bound.h"

namespace moe_ep::python {
namespace {

/// Keeps the tensor that holds the packed weights, unless the layer holds them itself.
using Layer = Bound<MegaLayer, nb::object>;

constexpr uintptr_t kTokenAlignment = 16;

/// The members of a dict that are this library's knobs, checked. Others are other programs'.
Knobs own_knobs(nb::handle given) {
  const auto members = convert<nb::dict>(given, "knobs", "a dict");
  Knobs knobs;
  for (const std::string_view known : knob_names()) {
    const std::string name(known);
    if (!members.contains(name.c_str())) continue;
    knobs[name] = convert<int64_t>(members[name.c_str()], name.c_str(), "an integer");
  }
  validate_knobs(knobs);
  return knobs;
}

std::optional<int> to_capacity(nb::handle capacity) {
  return convert<std::optional<int>>(capacity, "The topology capacity", "a number of ranks");
}

void make_layer(Layer* self, const Bootstrap& bootstrap, const FleetParams& fleet,
                const WeightPack& weights, MegaConfig config, bool connect, bool masks_ranks,
                nb::handle capacity, bool weights_in_place, nb::handle shared_expert) {
  config.masks_ranks = masks_ranks;
  config.weights_in_place = weights_in_place;
  config.capacity = to_capacity(capacity);
  Lender lender;
  WeightPack beside;
  const WeightPack* shared = shared_expert.is_none() ? nullptr : &beside;
  if (shared != nullptr) read(shared_expert, lender, beside);
  new (self) Layer([&] {
    return connect ? MegaLayer(bootstrap, fleet, weights, config, shared)
                   : MegaLayer::prepare(bootstrap, fleet, weights, config, shared);
  });
}

std::vector<int> update_topology(const Layer& layer, const Bootstrap& bootstrap,
                                 nb::handle capacity) {
  return layer.call(&MegaLayer::update_topology, bootstrap, to_capacity(capacity));
}

void forward(const Layer& layer, nb::handle hidden_states, nb::handle topk_ids,
             nb::handle topk_weights, nb::handle output, GivenStream stream,
             const GivenExtras& extras) {
  Lender lender;
  const auto [x, ids, weights, y] = lender.batch(hidden_states, topk_ids, topk_weights, output);
  layer.call(&MegaLayer::forward, x, ids, weights, y, stream, extras);
}

/// `forward` for the usual call. False, with nothing sent, if an input must be copied first.
bool forward_in_place(const Layer& layer, nb::handle hidden_states, nb::handle topk_ids,
                      nb::handle topk_weights, nb::handle output, GivenStream stream) {
  Lender lender;
  const auto [x, ids, weights, y] = lender.batch(hidden_states, topk_ids, topk_weights, output);
  if (!is_dense(x) || !is_dense(ids) || !is_dense(weights) ||
      reinterpret_cast<uintptr_t>(x.data) % kTokenAlignment != 0) {
    return false;
  }
  layer.call(&MegaLayer::forward, x, ids, weights, y, stream, CallExtras{});
  return true;
}

/// The tracks as tuples, which bench/timeline.py describes.
nb::list trace(const Layer& layer, nb::handle hidden_states, nb::handle topk_ids,
               nb::handle topk_weights, nb::handle output, GivenStream stream, int events_per_track,
               std::function<void()> before_launch) {
  Lender lender;
  const auto [x, ids, weights, y] = lender.batch(hidden_states, topk_ids, topk_weights, output);
  const TraceOptions options{events_per_track, std::move(before_launch)};
  const Timeline timeline = layer.call(&MegaLayer::trace, x, ids, weights, y, stream, options);
  nb::list tracks;
  for (const Timeline::Track& track : timeline.tracks) {
    nb::list spans;
    for (const Timeline::Span& span : track.spans) {
      spans.append(nb::make_tuple(span.activity, span.start_ns, span.duration_ns, span.cycles,
                                  span.phase, span.expert, span.tokens, span.slabs,
                                  span.is_cached));
    }
    tracks.append(nb::make_tuple(track.worker, track.role, track.cut_short, spans));
  }
  return tracks;
}

/// The fields of backends/mega/tuning.py's `Tuning`, or None.
nb::object tune(const Layer& layer, const Bootstrap& bootstrap, nb::handle batch, nb::handle output,
                GivenStream stream, nb::handle search) {
  Lender lender;
  const auto [x, ids, weights, y] = lender.batch(
      batch.attr("hidden_states"), batch.attr("topk_ids"), batch.attr("topk_weights"), output);
  GivenExtras extras;
  read(batch, lender, extras);
  const TuneOptions options{read_field<int>(search, "warmup_calls", "a count"),
                            read_field<int>(search, "timed_calls", "a count"),
                            read_field<std::optional<int>>(search, "max_candidates", "a count"),
                            read_field<bool>(search, "keeps_blocks", "True or False")};
  const std::optional<Tuning> found =
      layer.call(&MegaLayer::tune, bootstrap, x, ids, weights, y, stream, extras, options);
  if (!found) return nb::none();
  return nb::make_tuple(found->best.knobs, found->best.p50_us, found->start.p50_us,
                        found->candidates);
}

void move_weights_into(Layer& layer, nb::handle storage, GivenStream stream) {
  Lender lender;
  layer.call(&MegaLayer::move_weights_into, lender.view(storage, "storage"), stream);
  layer.kept = nb::borrow(storage);
}

nb::dict rebalance(const Layer& layer, const Bootstrap& bootstrap,
                   std::optional<std::vector<int64_t>> load, double tolerance) {
  const Rebalancing done =
      layer.call(&MegaLayer::rebalance, bootstrap, RebalanceOptions{std::move(load), tolerance});
  nb::dict facts;
  facts["moved"] = done.moved;
  facts["imbalance_before"] = done.imbalance_before;
  facts["imbalance_after"] = done.imbalance_after;
  return facts;
}

// A call that is refused its turn leaves the layer alive, and so must leave it the storage.
void destroy(Layer& layer) {
  nb::object storage;
  layer.turns.take([&] {
    storage = std::move(layer.kept);
    layer.core->destroy();
  });
}

int count_shared_slots(int rank, int world_size, nb::handle capacity, const FleetParams& fleet,
                       const WeightPack& weights, MegaConfig config, const WeightPack& shared) {
  config.capacity = to_capacity(capacity);
  return shared_expert_slots({world_size, rank}, fleet, weights, config, shared);
}

void validate(const FleetParams& fleet, MegaConfig config, nb::handle world_size,
              nb::handle capacity) {
  config.capacity = to_capacity(capacity);
  validate_config(fleet, config, convert<int>(world_size, "world_size", "the number of ranks"));
}

}  // namespace

void bind_layer(nb::module_& module) {
  nb::class_<Layer> layer(module, "MegaLayer");
  bind_collective(layer);
  bind_held_weights(layer);
  layer
      .def("__init__", &make_layer, nb::arg("bootstrap"), nb::arg("fleet_params"),
           nb::arg("weights"), nb::arg("kernel_config"), nb::arg("connect"),
           nb::arg("masks_ranks") = false, nb::arg("capacity") = nb::none(),
           nb::arg("weights_in_place") = false, nb::arg("shared_expert") = nb::none())
      .def("connect", method<Layer>(&MegaLayer::connect))
      .def("update_topology", &update_topology, nb::arg(), kOrNone)
      .def("forward", &forward, kOrNone, kOrNone, kOrNone, nb::arg(), nb::arg(), kOrNone)
      .def("forward_in_place", &forward_in_place, kOrNone, kOrNone, kOrNone, nb::arg(), nb::arg())
      .def("trace", &trace)
      .def("set_knobs", method<Layer>(&MegaLayer::set_knobs))
      .def("tune", &tune)
      .def("update_shared_expert", method<Layer>(&MegaLayer::update_shared_expert))
      .def("move_weights_into", &move_weights_into, kOrNone, nb::arg())
      .def("set_placement", method<Layer>(&MegaLayer::set_placement))
      .def("rebalance", &rebalance, nb::arg(), kOrNone, nb::arg())
      .def("placement", method<Layer>(&MegaLayer::placement))
      .def("launch_early", method<Layer>(&MegaLayer::launch_early))
      .def("count_load", method<Layer>(&MegaLayer::count_load))
      .def("raise_recorded_errors", method<Layer>(&MegaLayer::raise_recorded_errors))
      .def("count_refusal", method<Layer>(&MegaLayer::count_refusal))
      .def("destroy", &destroy);

  module.attr("KNOBS") = nb::tuple(nb::cast(knob_names()));
  module.def("own_knobs", &own_knobs, kOrNone);
  module.def("packed_expert_bytes", &packed_expert_bytes);
  module.def("shared_expert_slots", &count_shared_slots, nb::arg(), nb::arg(), kOrNone, nb::arg(),
             nb::arg(), nb::arg(), nb::arg());
  module.def("validate_config", &validate, nb::arg("fleet_params"), nb::arg("kernel_config"),
             nb::arg("world_size"), nb::arg("capacity") = nb::none());
}

}  // namespace moe_ep::python
