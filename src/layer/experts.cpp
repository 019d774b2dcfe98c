#include "layer/experts.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/inputs.h"
#include "core/limits.h"
#include "core/views.h"
#include "layer/config.h"
#include "layer/convert.h"
#include "layer/fit.h"
#include "layer/row_map.h"
#include "layer/saved_weights.h"
#include "transports/config.h"
#include "transports/launcher.h"

namespace moe_ep {
namespace {

using layer::Convert;

// The layouts that sum for each rank take this many rows a launch. That bounds their workspace, and
// still gives an expert far more rows than it takes to hide its weights' loads.
constexpr int kRowsAtOnce = 32768;

// Up to this many, the kernel looks at every row's ids, which spares the launch that maps them.
constexpr int kMostUnmappedRows = 2048;

// The fused kernel gathers rows whose stride is a multiple of this.
constexpr int kRowUnit = 2 * protocol::kWidthMultiple;

// No wait of these calls is on a peer.
constexpr double kTimeoutSeconds = 60;

/// The recipe of one rank's experts as a layer of their own, which is given rows.
layer::Recipe take_rows(layer::Recipe recipe, const transports::FleetShape& shape) {
  recipe.spec.rank = 0;
  layer::narrow_to_experts(recipe.spec.geometry, shape);
  return recipe;
}

Bootstrap group_of_one(const Bootstrap& bootstrap) {
  return {.group = concat("experts/", bootstrap.threads.get(), "/", bootstrap.group, "/",
                          bootstrap.rank)};
}

/// Comes before the fleet's own checks, which ask for less padding.
FleetParams with_checked_width(const FleetParams& fleet) {
  check_width("token_hidden_size", fleet.token_hidden_size, protocol::kWidthMultiple,
              protocol::kMaxWidth);
  return fleet;
}

layer::Recipe experts_recipe(const Bootstrap& bootstrap, const FleetParams& fleet,
                             const transports::FleetShape& shape, const WeightPack& weights,
                             MegaConfig config) {
  if (!config.emulation.quantize_input || config.emulation.combine != CombineRounding::kNone) {
    refuse("quantize_input is false or the combine is rounded, which only the mega path offers. ",
           "Use a MegaConfig, or leave both at their defaults.");
  }
  if (config.spare_slots != 0 || config.masks_ranks || config.capacity) {
    refuse("spare_slots, masks_ranks or capacity is set in the experts' config, where only the ",
           "mega path reads them. Leave them out; a fleet has the last two of its own.");
  }
  if (config.top_k == 0) config.top_k = 1;
  validate_config(fleet, config, 1);
  const Bootstrap place{
      .world_size = shape.capacity, .rank = bootstrap.rank, .device = bootstrap.device};
  return take_rows(layer::recipe_for_rank(place, fleet, weights, config), shape);
}

void check_view(const char* name, const std::optional<TensorView>& view, const Shape& shape,
                std::span<const DType> dtypes, Device device) {
  if (!view) refuse(name, " is missing. Pass what the dispatch delivered.");
  if (shape_of(*view) != shape) {
    refuse(name, " has shape ", shape_of(*view), ", but these experts were built for ", shape,
           ". Build them with the fleet's parameters and layout.");
  }
  check_dense(name, *view, dtypes, device, "layer");
}

/// Rows, scales, counts and results, for rows of `shape`.
void check_rows(const Received& received, const Shape& shape, Device device) {
  using enum DType;
  const DispatchFormat format = received.format;
  const bool plain = format == DispatchFormat::kAsGiven;
  check_view("expert_tensors", received.rows, shape, std::array{plain ? kBFloat16 : kFloat8E4M3},
             device);
  check_view("The room for results", received.results, shape, std::array{kBFloat16}, device);
  check_view("expert_counts", received.counts, {shape[0]}, std::array{kInt32}, device);
  require_aligned("expert_tensors", received.rows, transports::kChunkBytes);
  require_aligned("The room for results", received.results, transports::kChunkBytes);
  if (plain) return;
  check_view("expert_scales", received.scales,
             {shape[0], shape[1], ceil_div<int64_t>(shape[2], transports::scale_channels(format))},
             std::array{format == DispatchFormat::kMxfp8 ? kFloat8E8M0 : kFloat32}, device);
}

/// Into `received.results`.
void convert(const Received& received, Convert step, Stream stream) {
  const TensorView& rows = received.rows;
  step.in_use = {static_cast<const int*>(received.counts.data), static_cast<int>(rows.shape[0]),
                 static_cast<int>(rows.shape[1]),
                 received.layout == DispatchLayout::kHighThroughput};
  step.hidden = static_cast<int>(rows.shape[2]);
  step.format = received.format;
  step.rows = static_cast<const std::byte*>(rows.data);
  step.scales = received.scales ? static_cast<const std::byte*>(received.scales->data) : nullptr;
  step.to = static_cast<std::byte*>(received.results.data);
  const int64_t copies =
      received.layout == DispatchLayout::kExpertMajor ? std::min(step.in_use.groups, 8) : 1;
  transports::Launcher(rows.device)
      .run_wide(step, stream, received.row_bound * copies * step.pieces());
}

}  // namespace

void layer::narrow_to_experts(protocol::Geometry& geometry, const transports::FleetShape& shape) {
  geometry.world_size = 1;
  geometry.num_experts = shape.local_experts();
  // A lone rank's host knows its rows.
  geometry.rows = {.are_received = true,
                   .are_sorted = shape.by_expert(),
                   .are_mapped = !shape.by_expert() &&
                                 shape.bucket_rows() >
                                     (shape.world_size == 1 ? kRowsAtOnce : kMostUnmappedRows)};
  geometry.max_tokens =
      shape.by_expert() ? shape.bucket_rows() : std::min(shape.bucket_rows(), kRowsAtOnce);
  geometry.rows.launches = ceil_div(shape.bucket_rows(), geometry.max_tokens);
  if (shape.by_expert()) geometry.top_k = 1;
}

Experts::State::State(const Bootstrap& bootstrap, const FleetParams& fleet,
                      const FleetOptions& options, const WeightPack& weights,
                      const MegaConfig& given)
    : params(with_checked_width(fleet)),
      shape(transports::shape_of(fleet, options, bootstrap.world_size)),
      alone(group_of_one(bootstrap)),
      rank(bootstrap.rank),
      config(given),
      recipe(experts_recipe(bootstrap, fleet, shape, weights, config)) {
  kernels::KernelSpec& spec = recipe.spec;
  const gpu::DeviceGuard guard(spec.device);
  gpu::refuse_capture("Building experts", spec.device, bootstrap.stream);
  load_kernel(bootstrap.world_size);  // First, to refuse a GPU that has none.
  transports::Launcher(spec.device).load<Convert>();
  constants = {spec, std::exchange(config.emulation.constants, {}), bootstrap.stream};
  slots = {spec.geometry, 0, spec.device, bootstrap.stream, rank * shape.local_experts()};
  layer::require_fit(spec, slots, weights);
  experts = layer::pack_experts(recipe, weights, bootstrap.stream);
  named_kernel = kernels::make_kernel(spec);  // Packing may have changed the encoding.
  bad_id.emplace(spec.device, shape.local_experts());
  prepare_early(bootstrap.stream);
}

Experts::State::State(const State& earlier, const Bootstrap& bootstrap, const FleetOptions& options)
    : params(earlier.params),
      shape(transports::shape_of(params, options, bootstrap.world_size)),
      alone(group_of_one(bootstrap)),
      rank(bootstrap.rank),
      config(earlier.config),
      recipe(take_rows(earlier.recipe, shape)) {
  const kernels::KernelSpec& spec = recipe.spec;
  layer::require_rank(bootstrap);
  layer::require_same_gpu(bootstrap, spec.device);
  if (shape.layout != earlier.shape.layout) {
    refuse("The layout is ", shape.layout, ", but the experts were built for ",
           earlier.shape.layout, ". Keep it, or build new experts.");
  }
  const gpu::DeviceGuard guard(spec.device);
  earlier.wait(bootstrap.stream);
  bad_id.emplace(spec.device, shape.local_experts());
  load_kernel(bootstrap.world_size);
  constants = earlier.constants.regrouped(spec, bootstrap.stream);
  slots = {spec.geometry, 0, spec.device, bootstrap.stream, rank * shape.local_experts()};
  const int shift = rank * shape.local_experts() - earlier.rank * earlier.shape.local_experts();
  experts = layer::carry_over(recipe, earlier.experts, slots.inherit(earlier.slots, shift),
                              bootstrap.stream);
  prepare_early(bootstrap.stream);
}

void Experts::State::load_kernel(int world_size) {
  kernels::KernelSpec& spec = recipe.spec;
  // These kernels never wait for a peer, so ranks on one GPU may each ask for all of it.
  const int sharers = spec.device.type == DeviceType::kCpu ? world_size : 1;
  spec.workers = layer::choose_workers(spec.device, config.max_sms,
                                       std::max(1, gpu::processor_count(spec.device) / sharers));
  named_kernel = kernels::make_kernel(spec);
}

void Experts::State::prepare_early(Stream stream) {
  if (config.top_k != 0 || shape.by_expert()) prepare(std::max<int64_t>(config.top_k, 1), stream);
}

void Experts::State::require_weights() const {
  if (!slots.has_stale()) return;
  const int slot = slots.stale().front();
  refuse("Slot ", slot, " of rank ", rank, " has been given expert ",
         rank * shape.local_experts() + slot, ", but not its weights. Call update_weights for it.");
}

void Experts::State::prepare(int64_t top_k, Stream stream) {
  check_range("top_k", top_k, protocol::kMaxTopK);
  if (config.top_k != 0 && top_k != config.top_k) {
    refuse("topk_ids has ", top_k, " slots a token, but top_k is ", config.top_k,
           ". Pass that many, with -1 in unused ones.");
  }
  kernels::KernelSpec spec = recipe.spec;
  if (shape.by_expert() && top_k > 1 && spec.route_weighting != RouteWeighting::kInCombine) {
    refuse("top_k is ", top_k, ", but the expert-major layout can apply routing weights ",
           spec.route_weighting, " only for a top_k of 1. Use the rank-major layout or the ",
           "high-throughput algorithm.");
  }
  if (!shape.by_expert()) spec.geometry.top_k = static_cast<int>(top_k);
  if (runners.contains(spec.geometry.top_k)) return;

  const gpu::DeviceGuard guard(spec.device);
  gpu::refuse_capture("The first call with each top_k", spec.device, stream);
  Runner runner{kernels::make_kernel(spec)};
  if (spec.geometry.rows.are_mapped) {
    runner.kernel = layer::with_row_map(
        std::move(runner.kernel), spec,
        {nullptr, shape.counts(), static_cast<int>(shape.rows() / shape.counts()),
         shape.layout == DispatchLayout::kHighThroughput});
  }
  alone.stream = stream;
  world::Rendezvous::run(alone, "Experts", [&](world::Rendezvous& rendezvous) {
    runner.workspace = layer::Workspace::acquire(rendezvous, spec).item;
  });
  runners.emplace(spec.geometry.top_k, std::move(runner));
}

// The kernel may read rows that lie in `results`: it writes a row only once it has read it.
kernels::Batch Experts::State::bind_rows(const Received& received, Stream stream) {
  const kernels::KernelSpec& spec = recipe.spec;
  const bool wants_fp8 = spec.geometry.activation_format == ActivationFormat::kFp8;
  const bool plain = received.format == DispatchFormat::kAsGiven;
  const bool blocks = !plain && received.format != DispatchFormat::kMxfp8;
  const bool ready = wants_fp8 ? blocks : plain && !spec.emulation.rounds_activations();
  kernels::Batch batch{.x = received.rows.data,
                       .y = received.results.data,
                       .bad_id = bad_id->get(),
                       .x_scales = received.scales ? received.scales->data : nullptr,
                       .row_stride = shape.hidden * (plain ? 2 : 1)};
  if (ready && batch.row_stride % kRowUnit == 0) return batch;

  Convert step{.rules = spec.emulation};
  if (ready) {
    step.target = Convert::Target::kCodes;
  } else if (wants_fp8) {
    if (!row_scales) {
      gpu::refuse_capture("The first call that quantises rows", spec.device, stream);
      const size_t bytes =
          sizeof(float) * shape.rows() * ceil_div(shape.hidden, formats::kScaleBlock);
      row_scales = world::allocate({spec.device, bytes, 0, stream, "the rows' scales",
                                    "Quantise the rows in their dispatch."});
    }
    step.target = Convert::Target::kFp8;
    batch.x_scales = step.to_scales = row_scales.get();
  }
  convert(received, step, stream);
  batch.x = received.results.data;
  batch.row_stride = 2 * shape.hidden;
  return batch;
}

void Experts::State::run(const Received& received, Stream stream) {
  const kernels::KernelSpec& spec = recipe.spec;
  require_weights();
  if (received.layout != shape.layout) {
    refuse("The rows are in the ", received.layout, " layout, but the experts were built for ",
           shape.layout, ". Use one layout for both.");
  }
  const int64_t rows = shape.rows();
  check_rows(received, {shape.counts(), rows / shape.counts(), shape.hidden}, spec.device);
  int top_k = 1;
  if (!shape.by_expert()) {
    top_k = static_cast<int>(received.topk_ids ? received.topk_ids->shape[1] : 1);
    check_view("recv_topk_idx", received.topk_ids, {rows, top_k},
               std::array{DType::kInt32, DType::kInt64}, spec.device);
    prepare(top_k, stream);
  }
  if (!shape.by_expert() || spec.route_weighting != RouteWeighting::kInCombine) {
    check_view("recv_topk_weights", received.topk_weights, {rows, top_k},
               std::array{DType::kFloat32}, spec.device);
  }

  const gpu::DeviceGuard guard(spec.device);
  kernels::Batch batch = bind_rows(received, stream);
  slots.bind(batch);
  constants.bind(spec, {}, batch);
  if (received.topk_weights) batch.topk_weights = static_cast<float*>(received.topk_weights->data);
  const Runner& runner = runners.at(top_k);
  batch.row_counts = static_cast<const int32_t*>(received.counts.data);
  if (!shape.by_expert()) {
    batch.topk_ids = received.topk_ids.value().data;
    batch.ids_are_int64 = received.topk_ids.value().dtype == DType::kInt64;
    batch.num_tokens = static_cast<int>(std::min(received.row_bound, rows));
    if (batch.num_tokens <= 0) return;
  }
  runner.workspace->launch(*runner.kernel, {experts.memory.get()}, batch, kTimeoutSeconds, stream);
}

Experts::Experts(const Bootstrap& bootstrap, const FleetParams& fleet, const FleetOptions& options,
                 const WeightPack& weights, const MegaConfig& config)
    : state_(std::make_unique<State>(bootstrap, fleet, options, weights, config)) {}

Experts::Experts(const Experts& earlier, const Bootstrap& bootstrap, const FleetOptions& options) {
  const auto turn = earlier.state_->lock.take("update_topology");
  state_ = std::make_unique<State>(*earlier.state_, bootstrap, options);
}

Experts::~Experts() {
  if (!state_->lock.is_at_home()) {
    std::ignore = state_.release();
    return;
  }
  try {
    const gpu::DeviceGuard guard(state_->recipe.spec.device);
    for (const auto& [top_k, runner] : state_->runners) runner.workspace->wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a lost GPU runs nothing.
  }
}

void Experts::run(const Received& received, Stream stream) {
  const auto turn = state_->lock.take("run");
  state_->bad_id->before_call();
  state_->run(received, stream);
  state_->bad_id->after_call();
}

void Experts::State::serve(const std::shared_ptr<transports::FleetState>& fleet) {
  const auto turn = lock.take("Building a layer");
  std::erase_if(fleets,
                [&](const auto& other) { return other.expired() || other.lock() == fleet; });
  fleets.push_back(fleet);
}

void Experts::State::wait(Stream stream) const {
  gpu::refuse_capture("Reading or changing experts", recipe.spec.device, stream);
  for (const auto& [top_k, runner] : runners) runner.workspace->wait();
  gpu::synchronize(recipe.spec.device, stream);
}

void Experts::update_weights(const WeightPack& weights, std::span<const int> slots, Stream stream) {
  State& self = *state_;
  auto turn = self.lock.take("update_weights");
  const gpu::DeviceGuard guard(self.recipe.spec.device);
  const std::vector<int> chosen = self.slots.choose(slots, weights);
  self.wait(stream);
  layer::replace_experts(self.recipe, self.config, weights, chosen, self.experts, stream);
  const bool is_update = self.slots.renew(chosen);
  self.slots.mark_written(chosen, weights, stream);
  if (is_update) self.count_update(std::move(turn), stream);
}

void Experts::State::count_update(CallLock::Turn turn, Stream stream) {
  const auto served = fleets;
  turn.unlock();
  for (const auto& each : served) {
    if (const auto fleet = each.lock()) fleet->count(&comm::History::updates, stream);
  }
}

SavedWeights Experts::save_weights(Stream stream) {
  const State& self = *state_;
  const auto turn = self.lock.take("save_weights");
  const gpu::DeviceGuard guard(self.recipe.spec.device);
  self.wait(stream);
  return layer::save_experts(self.recipe, self.params, self.experts, self.slots, stream);
}

void Experts::load_weights(const SavedWeights& saved, Stream stream) {
  State& self = *state_;
  auto turn = self.lock.take("load_weights");
  const gpu::DeviceGuard guard(self.recipe.spec.device);
  self.wait(stream);
  if (layer::load_experts(self.recipe, self.params, saved, self.experts, self.slots, stream)) {
    self.count_update(std::move(turn), stream);
  }
}

OwnedWeightPack Experts::read_weights(std::span<const int> slots, Stream stream) {
  const State& self = *state_;
  const auto turn = self.lock.take("read_weights");
  const gpu::DeviceGuard guard(self.recipe.spec.device);
  self.wait(stream);
  return layer::read_experts(self.recipe.spec, self.experts, self.slots, slots, stream);
}

std::vector<int> Experts::missing_slots() const {
  const auto turn = state_->lock.take("missing_slots");
  return state_->slots.stale();
}

std::vector<int64_t> Experts::expert_load(bool reset, Stream stream) {
  State& self = *state_;
  const auto turn = self.lock.take("expert_load");
  const gpu::DeviceGuard guard(self.recipe.spec.device);
  self.wait(stream);
  std::vector<int64_t> load(self.shape.num_experts);
  std::ranges::copy(self.slots.load(reset, stream),
                    load.begin() + ptrdiff_t{self.rank} * self.shape.local_experts());
  return load;
}

LayerInfo Experts::describe() const {
  const auto turn = state_->lock.take("describe");
  LayerInfo info = layer::describe(state_->recipe, *state_->named_kernel, state_->experts);
  info.workspace_bytes = 0;
  for (const auto& [top_k, runner] : state_->runners)
    info.workspace_bytes += runner.workspace->bytes();
  info.peak_build_bytes =
      state_->experts.bytes + std::max(state_->experts.scratch_bytes, info.workspace_bytes);
  return info;
}

TensorView identity_experts(const Received& received, Stream stream) {
  if (received.format == DispatchFormat::kAsGiven) return received.rows;
  if (received.rows.ndim != 3) {
    refuse("expert_tensors has shape ", shape_of(received.rows), ". Pass three dimensions.");
  }
  check_width("The rows' width", received.rows.shape[2], protocol::kWidthMultiple,
              protocol::kMaxWidth);
  check_rows(received, shape_of(received.rows), received.rows.device);
  const gpu::DeviceGuard guard(received.rows.device);
  convert(received, {}, stream);
  return received.results;
}

}  // namespace moe_ep
