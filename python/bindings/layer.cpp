// The mega layer. Every call that can wait releases the GIL: the rank that it waits for may be
// another Python thread.
#include "moe_ep/layer.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include "bindings.h"
#include "core/cuda_device.h"
#include "faults.h"
#include "records.h"
#include "saved_weights.h"

namespace moe_ep::python {
namespace {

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

class Layer {
 public:
  Layer(const Bootstrap& bootstrap, nb::handle fleet_params, nb::handle weights,
        nb::handle kernel_config, bool connect, bool masks_ranks, nb::handle capacity,
        bool weights_in_place, nb::handle shared_expert) {
    const FleetParams fleet = to_fleet_params(fleet_params);
    Lender lender;
    MegaConfig config = to_mega_config(kernel_config, lender);
    config.masks_ranks = masks_ranks;
    config.weights_in_place = weights_in_place;
    config.capacity = to_capacity(capacity);
    const BorrowedPack source = borrow_pack(weights);
    const BorrowedPack beside =
        shared_expert.is_none() ? BorrowedPack{} : borrow_pack(shared_expert);
    const WeightPack* shared = shared_expert.is_none() ? nullptr : &beside.pack;
    const nb::gil_scoped_release unlocked;
    layer_ = std::make_unique<MegaLayer>(
        connect ? MegaLayer(bootstrap, fleet, source.pack, config, shared)
                : MegaLayer::prepare(bootstrap, fleet, source.pack, config, shared));
  }
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;

  ~Layer() { turns_.drop(layer_); }

  void connect(const Bootstrap& bootstrap) {
    use([&] { layer_->connect(bootstrap); });
  }

  std::vector<int> update_topology(const Bootstrap& bootstrap, nb::handle capacity) {
    const std::optional<int> ranks = to_capacity(capacity);
    return turns_.take([&] { return layer_->update_topology(bootstrap, ranks); });
  }

  void forward(nb::handle hidden_states, nb::handle topk_ids, nb::handle topk_weights,
               nb::handle output, uintptr_t stream, nb::handle other_tensors) {
    const BorrowedTensor x = borrow_tensor(hidden_states, "hidden_states");
    const BorrowedTensor ids = borrow_tensor(topk_ids, "topk_ids");
    const BorrowedTensor weights = borrow_tensor(topk_weights, "topk_weights");
    const BorrowedTensor y = borrow_tensor(output, "output");
    Lender lender;
    const CallExtras extras =
        other_tensors.is_none() ? CallExtras{} : lender.borrow_extras(other_tensors);
    use([&] {
      layer_->forward(x.view, ids.view, weights.view, y.view, to_stream(stream), extras);
    });
  }

  /// `forward` for the usual call. False, with nothing sent, if an input must be copied first.
  bool forward_in_place(nb::handle hidden_states, nb::handle topk_ids, nb::handle topk_weights,
                        nb::handle output, uintptr_t stream) {
    const BorrowedTensor x = borrow_tensor(hidden_states, "hidden_states");
    const BorrowedTensor ids = borrow_tensor(topk_ids, "topk_ids");
    const BorrowedTensor weights = borrow_tensor(topk_weights, "topk_weights");
    const BorrowedTensor y = borrow_tensor(output, "output");
    if (!is_dense(x.view) || !is_dense(ids.view) || !is_dense(weights.view) ||
        reinterpret_cast<uintptr_t>(x.view.data) % kTokenAlignment != 0) {
      return false;
    }
    use([&] { layer_->forward(x.view, ids.view, weights.view, y.view, to_stream(stream)); });
    return true;
  }

  /// The tracks as tuples, which bench/timeline.py describes.
  nb::list trace(nb::handle hidden_states, nb::handle topk_ids, nb::handle topk_weights,
                 nb::handle output, uintptr_t stream, int events_per_track,
                 std::function<void()> before_launch) {
    const BorrowedTensor x = borrow_tensor(hidden_states, "hidden_states");
    const BorrowedTensor ids = borrow_tensor(topk_ids, "topk_ids");
    const BorrowedTensor weights = borrow_tensor(topk_weights, "topk_weights");
    const BorrowedTensor y = borrow_tensor(output, "output");
    const TraceOptions options{events_per_track, std::move(before_launch)};
    Timeline timeline;
    use([&] {
      timeline = layer_->trace(x.view, ids.view, weights.view, y.view, to_stream(stream), options);
    });
    nb::list tracks;
    for (const Timeline::Track& track : timeline.tracks) {
      nb::list spans;
      for (const Timeline::Span& span : track.spans) {
        spans.append(nb::make_tuple(span.activity, span.start_ns, span.duration_ns, span.cycles,
                                    span.phase, span.expert, span.tokens, span.slabs));
      }
      tracks.append(nb::make_tuple(track.worker, track.role, track.cut_short, spans));
    }
    return tracks;
  }

  void set_knobs(const Knobs& knobs) {
    use([&] { layer_->set_knobs(knobs); });
  }

  /// The fields of backends/mega/tuning.py's `Tuning`, or None.
  nb::object tune(const Bootstrap& bootstrap, nb::handle batch, nb::handle output, uintptr_t stream,
                  nb::handle search) {
    Lender lender;
    const auto input = [&](const char* field) {
      return borrow_tensor(nb::getattr(batch, field), field);
    };
    const BorrowedTensor x = input("hidden_states");
    const BorrowedTensor ids = input("topk_ids");
    const BorrowedTensor weights = input("topk_weights");
    const BorrowedTensor y = borrow_tensor(output, "output");
    const CallExtras extras = lender.borrow_extras(batch);
    const TuneOptions options{read_field<int>(search, "warmup_calls", "a count"),
                              read_field<int>(search, "timed_calls", "a count"),
                              read_field<std::optional<int>>(search, "max_candidates", "a count"),
                              read_field<bool>(search, "keeps_blocks", "True or False")};
    std::optional<Tuning> found;
    use([&] {
      found = layer_->tune(bootstrap, x.view, ids.view, weights.view, y.view, to_stream(stream),
                           extras, options);
    });
    if (!found) return nb::none();
    return nb::make_tuple(found->best.knobs, found->best.p50_us, found->start.p50_us,
                          found->candidates);
  }

  void update_weights(nb::handle weights, nb::handle slots, uintptr_t stream) {
    const BorrowedPack source = borrow_pack(weights);
    const std::vector<int> chosen = to_slots(slots);
    use([&] { layer_->update_weights(source.pack, chosen, to_stream(stream)); });
  }

  void update_shared_expert(nb::handle weights, uintptr_t stream) {
    const BorrowedPack source = borrow_pack(weights);
    use([&] { layer_->update_shared_expert(source.pack, to_stream(stream)); });
  }

  void move_weights_into(nb::handle storage, uintptr_t stream) {
    const BorrowedTensor place = borrow_tensor(storage, "storage");
    use([&] { layer_->move_weights_into(place.view, to_stream(stream)); });
    storage_ = nb::borrow(storage);
  }

  void set_placement(const Bootstrap& bootstrap, const Placement& placement) {
    use([&] { layer_->set_placement(bootstrap, placement); });
  }

  nb::dict rebalance(const Bootstrap& bootstrap, std::optional<std::vector<int64_t>> load,
                     double tolerance) {
    const RebalanceOptions options{std::move(load), tolerance};
    const Rebalancing done = turns_.take([&] { return layer_->rebalance(bootstrap, options); });
    nb::dict facts;
    facts["moved"] = done.moved;
    facts["imbalance_before"] = done.imbalance_before;
    facts["imbalance_after"] = done.imbalance_after;
    return facts;
  }

  BoundWeights<MegaLayer> weights() { return {turns_, *layer_}; }

  Placement placement() {
    return turns_.take([&] { return layer_->placement(); });
  }

  std::vector<int64_t> expert_load(bool reset, uintptr_t stream) {
    return turns_.take([&] { return layer_->expert_load(reset, to_stream(stream)); });
  }

  void launch_early(bool early) {
    use([&] { layer_->launch_early(early); });
  }

  void count_load(bool counts) {
    use([&] { layer_->count_load(counts); });
  }

  BoundMask faults() {
    return {turns_, [this]() -> FaultMask& { return layer_->faults(); }};
  }

  void check(uintptr_t stream) {
    use([&] { layer_->check(to_stream(stream)); });
  }

  void raise_recorded_errors() {
    use([&] { layer_->raise_recorded_errors(); });
  }

  void resynchronize(const Bootstrap& bootstrap) {
    use([&] { layer_->resynchronize(bootstrap); });
  }

  void count_refusal(uintptr_t stream) {
    use([&] { layer_->count_refusal(to_stream(stream)); });
  }

  void destroy() {
    const nb::object storage = std::move(storage_);
    use([&] { layer_->destroy(); });
  }

  nb::dict describe() {
    LayerInfo info;
    use([&] { info = layer_->describe(); });
    return to_facts(info);
  }

 private:
  template <class Call>
  void use(const Call& call) {
    turns_.take(call);
  }

  Turns turns_;
  nb::object storage_;  ///< Holds the packed weights, unless the layer does.
  std::unique_ptr<MegaLayer> layer_;
};

}  // namespace

void bind_layer(nb::module_& module) {
  nb::class_<Layer> layer(module, "MegaLayer");
  bind_saved_weights(layer);
  layer
      .def(nb::init<const Bootstrap&, nb::handle, nb::handle, nb::handle, bool, bool, nb::handle,
                    bool, nb::handle>(),
           nb::arg("bootstrap"), nb::arg("fleet_params"), nb::arg("weights"),
           nb::arg("kernel_config"), nb::arg("connect"), nb::arg("masks_ranks") = false,
           nb::arg("capacity") = nb::none(), nb::arg("weights_in_place") = false,
           nb::arg("shared_expert") = nb::none())
      .def_static("abandon", &MegaLayer::abandon, nb::arg("bootstrap"), nb::arg("reason"),
                  nb::call_guard<nb::gil_scoped_release>())
      .def("connect", &Layer::connect, nb::arg("bootstrap"))
      .def("update_topology", &Layer::update_topology, nb::arg(), nb::arg().none())
      .def("forward", &Layer::forward, nb::arg().none(), nb::arg().none(), nb::arg().none(),
           nb::arg(), nb::arg(), nb::arg().none())
      .def("forward_in_place", &Layer::forward_in_place, nb::arg().none(), nb::arg().none(),
           nb::arg().none(), nb::arg(), nb::arg())
      .def("trace", &Layer::trace)
      .def("set_knobs", &Layer::set_knobs)
      .def("tune", &Layer::tune)
      .def("update_weights", &Layer::update_weights, nb::arg(), nb::arg().none(), nb::arg())
      .def("update_shared_expert", &Layer::update_shared_expert)
      .def("move_weights_into", &Layer::move_weights_into, nb::arg().none(), nb::arg())
      .def("set_placement", &Layer::set_placement)
      .def("rebalance", &Layer::rebalance, nb::arg(), nb::arg().none(), nb::arg())
      .def("placement", &Layer::placement)
      .def("expert_load", &Layer::expert_load)
      .def("launch_early", &Layer::launch_early)
      .def("count_load", &Layer::count_load)
      .def("faults", &Layer::faults, nb::keep_alive<0, 1>())
      .def("check", &Layer::check, nb::arg("stream"))
      .def("raise_recorded_errors", &Layer::raise_recorded_errors)
      .def("resynchronize", &Layer::resynchronize)
      .def("count_refusal", &Layer::count_refusal)
      .def("describe", &Layer::describe)
      .def("destroy", &Layer::destroy);

  module.attr("KNOBS") = nb::tuple(nb::cast(knob_names()));
  module.def("own_knobs", &own_knobs, nb::arg().none());
  module.def("card_name", [](int index) { return gpu::card_name({DeviceType::kCuda, index}); });
  module.def("packed_expert_bytes",
             [](nb::handle fleet_params, nb::handle weights, nb::handle kernel_config) {
               Lender lender;
               return packed_expert_bytes(to_fleet_params(fleet_params), borrow_pack(weights).pack,
                                          to_mega_config(kernel_config, lender));
             });
  module.def(
      "shared_expert_slots",
      [](int rank, int world_size, nb::handle capacity, nb::handle fleet_params, nb::handle weights,
         nb::handle kernel_config, nb::handle shared) {
        Lender lender;
        MegaConfig config = to_mega_config(kernel_config, lender);
        config.capacity = to_capacity(capacity);
        return shared_expert_slots({.world_size = world_size, .rank = rank},
                                   to_fleet_params(fleet_params), borrow_pack(weights).pack, config,
                                   borrow_pack(shared).pack);
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def(
      "validate_config",
      [](nb::handle fleet_params, nb::handle kernel_config, nb::handle world_size,
         nb::handle capacity) {
        Lender lender;
        const FleetParams fleet = to_fleet_params(fleet_params);
        MegaConfig config = to_mega_config(kernel_config, lender);
        config.capacity = to_capacity(capacity);
        validate_config(fleet, config,
                        convert<int>(world_size, "world_size", "the number of ranks"));
      },
      nb::arg("fleet_params"), nb::arg("kernel_config"), nb::arg("world_size"),
      nb::arg("capacity") = nb::none());
}

}  // namespace moe_ep::python
