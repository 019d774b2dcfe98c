#include <tuple>
#include <utility>

#include "core/call_lock.h"
#include "core/cuda_device.h"
#include "core/inputs.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "kernels/router/job.h"
#include "layer/in_place.h"
#include "layer/mega_state.h"
#include "layer/placement.h"
#include "layer/saved_weights.h"
#include "layer/timeline.h"
#include "layer/tuning.h"
#include "moe_ep/layer.h"
#include "world/agreement.h"

namespace moe_ep {
namespace {

constexpr const char* kConstruction = "MegaLayer";

constexpr int kMaxEventsPerTrack = 1 << 20;

/// Refuses a router of other experts, and tells it where the shared expert lies.
void fit_router(kernels::RouterJob& job, const layer::Recipe& recipe, const std::byte* weights) {
  const protocol::Geometry& geometry = recipe.spec.geometry;
  const kernels::ChooseExperts& choose = job.choose;
  if (choose.rule.num_experts != geometry.num_experts ||
      choose.shared_slots != recipe.shared_slots) {
    refuse("The router has ", choose.rule.num_experts, " experts and ", choose.shared_slots,
           " shared slots, but the layer has ", geometry.num_experts, " and ", recipe.shared_slots,
           ". Make them equal.");
  }
  if (recipe.shared_slots == 0) return;
  const size_t bytes = kernels::packed_expert_bytes(recipe.spec);
  job.certain = {
      weights + (geometry.slots() * bytes),
      static_cast<int>(std::min(recipe.shared_slots * bytes, kernels::CertainWeights::kMostBytes))};
}

}  // namespace

size_t packed_expert_bytes(const FleetParams& fleet, const WeightPack& weights,
                           const MegaConfig& config) {
  return kernels::packed_expert_bytes(layer::resolve({}, fleet, weights, config).spec);
}

MegaLayer::MegaLayer(const Bootstrap& bootstrap, const FleetParams& fleet,
                     const WeightPack& weights, const MegaConfig& config, const WeightPack* shared)
    : lock_(std::make_shared<CallLock>()) {
  layer::Workspace::Acquired acquired;
  world::Rendezvous::run(bootstrap, kConstruction, [&](world::Rendezvous& rendezvous) {
    state_ = std::make_unique<State>(bootstrap, fleet, weights, config, shared);
    acquired = state_->join(rendezvous, &weights);
  });
  state_->adopt(acquired, bootstrap.stream);
}

MegaLayer MegaLayer::prepare(const Bootstrap& bootstrap, const FleetParams& fleet,
                             const WeightPack& weights, const MegaConfig& config,
                             const WeightPack* shared) {
  return MegaLayer(std::make_unique<State>(bootstrap, fleet, weights, config, shared));
}

void MegaLayer::connect(const Bootstrap& bootstrap) {
  const auto turn = take_turn("connect");
  State& self = state("connect");
  if (self.workspace) refuse("connect was called on a layer that is connected. Call it once.");
  layer::Workspace::Acquired acquired;
  world::Rendezvous::run(bootstrap, kConstruction, [&](world::Rendezvous& rendezvous) {
    acquired = self.join(rendezvous, nullptr);
  });
  self.adopt(acquired, bootstrap.stream);
}

std::vector<int> MegaLayer::update_topology(const Bootstrap& bootstrap,
                                            std::optional<int> capacity) {
  const auto turn = take_turn("update_topology");
  const State& self = state("update_topology");
  const gpu::DeviceGuard guard(self.spec.device);
  std::unique_ptr<State> moved;
  layer::Workspace::Acquired acquired;
  // The steps are those of construction, which is how new ranks take part.
  world::Rendezvous::run(bootstrap, kConstruction, [&](world::Rendezvous& rendezvous) {
    self.wait("update_topology", bootstrap.stream);
    MegaConfig config = self.config;
    if (capacity) config.capacity = capacity;
    moved = std::make_unique<State>(self, bootstrap, config);
    acquired = moved->join(rendezvous, nullptr);
  });
  moved->adopt(acquired, bootstrap.stream);
  state_ = std::move(moved);
  return state_->slots.stale();
}

void MegaLayer::abandon(const Bootstrap& bootstrap, std::string_view reason) noexcept {
  world::abandon(bootstrap, reason);
}

MegaLayer::MegaLayer(std::unique_ptr<State> state)
    : lock_(std::make_shared<CallLock>()), state_(std::move(state)) {}
MegaLayer::MegaLayer(MegaLayer&&) noexcept = default;

MegaLayer& MegaLayer::operator=(MegaLayer&& other) noexcept {
  MegaLayer earlier(std::move(other));
  std::swap(lock_, earlier.lock_);
  std::swap(state_, earlier.state_);
  return *this;
}

MegaLayer::~MegaLayer() {
  if (lock_ && !lock_->is_at_home()) std::ignore = state_.release();
}

CallLock::Turn MegaLayer::take_turn(const char* function) const {
  return lock_ ? lock_->take(function) : CallLock::Turn();
}

MegaLayer::State& MegaLayer::state(const char* function) const {
  if (!state_) refuse(function, " was called on a destroyed layer. Build a new one.");
  return *state_;
}

void MegaLayer::forward(const TensorView& hidden_states, const TensorView& topk_ids,
                        const TensorView& topk_weights, const TensorView& output, Stream stream,
                        const CallExtras& extras) {
  const auto turn = take_turn("forward");
  const State& self = state("forward");
  self.bad_id->before_call();
  try {
    launch(hidden_states, topk_ids, topk_weights, output, stream, extras);
  } catch (const ConfigError&) {
    count_refusal(stream);
    throw;
  }
  if (self.spec.device.type == DeviceType::kCpu) self.throw_if_failed("forward");
  self.bad_id->after_call();
}

void MegaLayer::count_refusal(Stream stream) {
  const auto turn = take_turn("count_refusal");
  const State& self = state("count_refusal");
  const gpu::DeviceGuard guard(self.spec.device);
  if (self.workspace) self.workspace->count(&comm::History::refusals, stream);
}

void MegaLayer::launch(const TensorView& hidden_states, const TensorView& topk_ids,
                       const TensorView& topk_weights, const TensorView& output, Stream stream,
                       const CallExtras& extras) {
  State& self = *state_;
  if (!self.workspace) refuse("forward was called on a layer that is only prepared. Call connect.");
  self.throw_if_failed("forward");
  const int num_tokens =
      validate_inputs(self.limits, hidden_states, topk_ids, topk_weights, output, extras.scales);

  const gpu::DeviceGuard guard(self.spec.device);
  kernels::Batch batch{
      .num_tokens = num_tokens,
      .x = hidden_states.data,
      .topk_ids = topk_ids.data,
      .ids_are_int64 = topk_ids.dtype == DType::kInt64,
      .launches_early = self.launches_early,
      .layer = *self.id | (self.config.weights_in_place ? comm::kWeightsInPlace : 0),
      .topk_weights = static_cast<const float*>(topk_weights.data),
      .y = output.data,
      .bad_id = self.bad_id->get(),
      .trace = self.trace,
  };
  if (const auto& scales = extras.scales) {
    batch.x_scales = scales->data;
    batch.x_scale_bytes = scales->shape[1] * static_cast<int64_t>(element_bytes(scales->dtype));
  }
  const auto in_place = layer::weights_of_call(self.recipe, self.slots, extras.weights, stream);
  self.slots.bind(batch);
  if (!self.counts_load) batch.served = nullptr;
  self.constants.bind(self.spec, extras.constants, batch);
  kernels::Weights weights{self.experts.memory.get(), in_place ? &*in_place : nullptr};
  std::optional<kernels::RouterJob> router;
  if (extras.router != nullptr) {
    router = extras.router->job_for(hidden_states, {topk_ids, topk_weights});
    fit_router(*router, self.recipe, weights.packed);
    if (self.kernel->can_route(*router, batch)) {
      weights.router = &*router;
    } else {
      extras.router->launch(*router, stream);
    }
  }
  self.was_captured |=
      self.workspace->launch(*self.kernel, weights, batch, self.config.timeout_s, stream);
}

void MegaLayer::check(Stream stream) {
  const auto turn = take_turn("check");
  const State& self = state("check");
  if (!self.workspace) return;
  const gpu::DeviceGuard guard(self.spec.device);
  self.wait("check", stream);
  self.throw_if_failed("check");
  self.bad_id->raise();
}

void MegaLayer::raise_recorded_errors() {
  const auto turn = take_turn("raise_recorded_errors");
  const State& self = state("raise_recorded_errors");
  if (self.workspace) self.throw_if_failed("forward");
  self.bad_id->raise();
}

void MegaLayer::resynchronize(const Bootstrap& bootstrap) {
  const auto turn = take_turn("resynchronize");
  const State& self = state("resynchronize");
  const gpu::DeviceGuard guard(self.spec.device);
  if (self.workspace) self.workspace->resynchronize(bootstrap, self.config.timeout_s);
}

Timeline MegaLayer::trace(const TensorView& hidden_states, const TensorView& topk_ids,
                          const TensorView& topk_weights, const TensorView& output, Stream stream,
                          const TraceOptions& options) {
  const auto turn = take_turn("trace");
  State& self = state("trace");
  const int capacity = options.events_per_track;
  if (capacity < 2 || capacity > kMaxEventsPerTrack) {
    refuse("events_per_track is ", capacity, ". Pass 2 to ", kMaxEventsPerTrack, ".");
  }
  const Device device = self.spec.device;
  const gpu::DeviceGuard guard(device);
  gpu::refuse_capture("trace", device, stream);
  const size_t count = static_cast<size_t>(self.spec.workers) * protocol::kRoles * capacity;
  const size_t bytes = count * sizeof(protocol::TraceEvent);
  const world::Buffer records =
      world::allocate({device, bytes, bytes, stream, "the trace", "Lower events_per_track."});
  if (options.before_launch) options.before_launch();
  self.trace = {reinterpret_cast<protocol::TraceEvent*>(records.get()), capacity};
  try {
    forward(hidden_states, topk_ids, topk_weights, output, stream);
  } catch (...) {
    self.trace = {};
    throw;
  }
  self.trace = {};
  check(stream);
  std::vector<protocol::TraceEvent> events(count);
  gpu::copy(device, events.data(), records.get(), bytes, stream);
  return layer::decode_timeline(events, capacity);
}

void MegaLayer::set_knobs(const Knobs& knobs) {
  const auto turn = take_turn("set_knobs");
  State& self = state("set_knobs");
  validate_knobs(knobs);
  self.knobs = knobs;
  self.turn(knobs);
}

std::optional<Tuning> MegaLayer::tune(const Bootstrap& bootstrap, const TensorView& hidden_states,
                                      const TensorView& topk_ids, const TensorView& topk_weights,
                                      const TensorView& output, Stream stream,
                                      const CallExtras& extras, const TuneOptions& options) {
  const auto turn = take_turn("tune");
  State& self = state("tune");
  const Device device = self.spec.device;
  const gpu::DeviceGuard guard(device);
  const auto tiling_of = [&](const Knobs& knobs) {
    return layer::apply_knobs(knobs, self.default_tiling, self.spec);
  };
  const auto time_calls = [&](const Knobs& knobs, int calls) {
    set_knobs(knobs);
    gpu::Stopwatch stopwatch(device, stream);
    for (int call = 0; call < calls; ++call) {
      launch(hidden_states, topk_ids, topk_weights, output, stream, extras);
      stopwatch.lap();
    }
    std::vector<double> times = stopwatch.milliseconds();
    self.throw_if_failed("tune");
    return times;
  };
  std::optional<Tuning> tuning;
  world::Rendezvous::run(bootstrap, "tune", [&](world::Rendezvous& rendezvous) {
    gpu::refuse_capture("Tuning the knobs", device, stream);
    const int tokens =
        validate_inputs(self.limits, hidden_states, topk_ids, topk_weights, output, extras.scales);
    const layer::Subject subject{self.knobs, tokens > 0, tiling_of, time_calls};
    tuning = layer::search_knobs(rendezvous, subject, options);
  });
  if (tuning) set_knobs(tuning->best.knobs);
  return tuning;
}

void MegaLayer::update_weights(const WeightPack& weights, std::span<const int> slots,
                               Stream stream) {
  const auto turn = take_turn("update_weights");
  State& self = state("update_weights");
  const gpu::DeviceGuard guard(self.spec.device);
  const std::vector<int> chosen = self.slots.choose(slots, weights, self.was_captured);
  self.wait("update_weights", stream);
  layer::replace_experts(self.recipe, self.config, weights, chosen, self.experts, stream);
  if (slots.empty()) self.slots.outdate_others(chosen);
  const bool is_update = self.slots.renew(chosen);
  self.slots.mark_written(chosen, weights, stream);
  if (self.workspace && is_update) self.workspace->count(&comm::History::updates, stream);
}

void MegaLayer::update_shared_expert(const WeightPack& shared, Stream stream) {
  const auto turn = take_turn("update_shared_expert");
  State& self = state("update_shared_expert");
  const gpu::DeviceGuard guard(self.spec.device);
  self.wait("update_shared_expert", stream);
  layer::write_shared(self.recipe, self.config, shared, self.experts, stream);
  if (self.workspace) self.workspace->count(&comm::History::updates, stream);
}

void MegaLayer::set_placement(const Bootstrap& bootstrap, const Placement& placement) {
  const auto turn = take_turn("set_placement");
  State& self = state("set_placement");
  const gpu::DeviceGuard guard(self.spec.device);
  world::Rendezvous::run(bootstrap, "set_placement", [&](world::Rendezvous& rendezvous) {
    layer::validate_placement("placement", placement, self.spec.geometry);
    self.slots.require_settled();
    self.require_movable("set_placement");
    self.wait("set_placement", bootstrap.stream);
    world::require_same(
        rendezvous, {{"the layer", self.name}, {"the placement's hash", layer::digest(placement)}});
  });
  self.follow_placement(bootstrap.stream);
  self.slots.place(placement, bootstrap.stream);
  if (self.workspace) self.workspace->forget_history(bootstrap.stream);
}

SavedWeights MegaLayer::save_weights(Stream stream) {
  const auto turn = take_turn("save_weights");
  const State& self = state("save_weights");
  const gpu::DeviceGuard guard(self.spec.device);
  self.wait("save_weights", stream);
  return layer::save_experts(self.recipe, self.limits.fleet, self.experts, self.slots, stream);
}

void MegaLayer::load_weights(const SavedWeights& saved, Stream stream) {
  const auto turn = take_turn("load_weights");
  State& self = state("load_weights");
  const gpu::DeviceGuard guard(self.spec.device);
  self.wait("load_weights", stream);
  const bool is_update =
      layer::load_experts(self.recipe, self.limits.fleet, saved, self.experts, self.slots, stream);
  if (self.workspace && is_update) self.workspace->count(&comm::History::updates, stream);
}

OwnedWeightPack MegaLayer::read_weights(std::span<const int> slots, Stream stream) {
  const auto turn = take_turn("read_weights");
  const State& self = state("read_weights");
  const gpu::DeviceGuard guard(self.spec.device);
  self.wait("read_weights", stream);
  return layer::read_experts(self.spec, self.experts, self.slots, slots, stream);
}

void MegaLayer::move_weights_into(const TensorView& storage, Stream stream) {
  const auto turn = take_turn("move_weights_into");
  State& self = state("move_weights_into");
  const gpu::DeviceGuard guard(self.spec.device);
  if (self.was_captured) {
    refuse("move_weights_into was called on a layer that a graph has captured, with the address ",
           "of its weights. Call it before the capture.");
  }
  self.wait("move_weights_into", stream);
  layer::move_experts(self.spec, storage, self.experts, stream);
}

std::vector<int64_t> MegaLayer::expert_load(bool reset, Stream stream) {
  const auto turn = take_turn("expert_load");
  State& self = state("expert_load");
  const gpu::DeviceGuard guard(self.spec.device);
  self.wait("expert_load", stream);
  return self.slots.load(reset, stream);
}

void MegaLayer::launch_early(bool early) {
  const auto turn = take_turn("launch_early");
  state("launch_early").launches_early = early;
}

void MegaLayer::count_load(bool counts) {
  const auto turn = take_turn("count_load");
  state("count_load").counts_load = counts;
}

Placement MegaLayer::placement() const {
  const auto turn = take_turn("placement");
  return state("placement").slots.placement();
}

FaultMask& MegaLayer::faults() {
  const auto turn = take_turn("faults");
  const State& self = state("faults");
  if (!self.config.masks_ranks) world::refuse_faults("layer");
  if (!self.workspace)
    refuse("The layer is only prepared, and has no fault mask yet. Call connect.");
  return self.workspace->faults();
}

LayerInfo MegaLayer::describe() const {
  const auto turn = take_turn("describe");
  const State& self = state("describe");
  LayerInfo info = layer::describe(self.recipe, *self.kernel, self.experts);
  info.knobs = self.knobs;
  info.peak_build_bytes = self.peak_bytes;
  if (self.across) {
    info.workspace_bytes = self.across->bytes();
    info.hosts = self.across->relay().hosts().count();
    info.network = self.across->relay().proxy().network().description;
  }
  return info;
}

bool MegaLayer::connected() const {
  const auto turn = take_turn("connected");
  return state_ && state_->workspace;
}

void MegaLayer::destroy() {
  const auto turn = take_turn("destroy");
  const std::unique_ptr<State> self = std::move(state_);
  if (!self || !self->workspace) return;
  const gpu::DeviceGuard guard(self->spec.device);
  self->workspace->wait();
  self->workspace->failure().raise_if_new("destroy");
  self->bad_id->raise();
}

}  // namespace moe_ep
