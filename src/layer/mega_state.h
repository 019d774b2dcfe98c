// What a mega layer holds, and how it joins a group.
#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <utility>

#include "core/cuda_device.h"
#include "core/inputs.h"
#include "core/text.h"
#include "layer/across_hosts.h"
#include "layer/config.h"
#include "layer/emulation.h"
#include "layer/fit.h"
#include "layer/migration.h"
#include "layer/packed_experts.h"
#include "layer/shared_experts.h"
#include "layer/slots.h"
#include "layer/tuning.h"
#include "layer/workspace.h"
#include "moe_ep/layer.h"

namespace moe_ep {

struct MegaLayer::State {
  State(const Bootstrap& bootstrap, const FleetParams& fleet, const WeightPack& weights,
        const MegaConfig& options, const WeightPack* shared)
      : config(options),
        recipe(layer::resolve(bootstrap, fleet, weights, options)),
        limits{fleet, options.top_k, spec.device, layer::token_codes(spec.emulation),
               spec.hidden_padding} {
    const gpu::DeviceGuard guard(spec.device);
    gpu::refuse_capture("Building a layer", spec.device, bootstrap.stream);
    if (shared != nullptr) {
      recipe.shared_slots = layer::require_shared_slots(recipe, config, *shared);
      recipe.shared_given = layer::given_fields(*shared);
      layer::require_room_for_shared(recipe);
    }
    load_kernel(gpu::processor_count(spec.device));  // First, to refuse a GPU that has none.
    constants = {spec, std::exchange(config.emulation.constants, {}), bootstrap.stream};
    slots = {spec.geometry, spec.rank, spec.device, bootstrap.stream, 0, recipe.shared_slots};
    layer::require_fit(spec, slots, weights);
    pack(weights, bootstrap.stream);
    if (shared != nullptr) layer::write_shared(recipe, config, *shared, experts, bootstrap.stream);
    bad_id = std::make_shared<comm::BadIdRecord>(spec.device, spec.geometry.num_experts);
  }

  /// `earlier` in another group, not yet connected. Its device is current, and it is idle.
  State(const State& earlier, const Bootstrap& bootstrap, const MegaConfig& options)
      : config(options),
        recipe(layer::regroup(earlier.recipe, bootstrap, earlier.limits.fleet, config)),
        limits(earlier.limits),
        knobs(earlier.knobs),
        constants(earlier.constants.regrouped(spec, bootstrap.stream)),
        slots(spec.geometry, spec.rank, spec.device, bootstrap.stream, 0, recipe.shared_slots),
        bad_id(earlier.bad_id),
        counts_load(earlier.counts_load),
        launches_early(earlier.launches_early) {
    layer::require_room_for_shared(recipe);
    experts = layer::carry_over(recipe, earlier.experts, slots.inherit(earlier.slots, 0),
                                bootstrap.stream);
    peak_bytes = experts.bytes + experts.scratch_bytes;
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;

  // Once this rank's calls have ended no peer writes to it, so there is no barrier here.
  ~State() {
    if (!workspace) return;
    try {
      const gpu::DeviceGuard guard(spec.device);
      workspace->wait();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a lost GPU runs nothing.
    }
  }

  void load_kernel(int worker_share) {
    spec.workers = layer::choose_workers(spec.device, config.max_sms, worker_share);
    const kernels::KernelSpec launched = layer::launch_spec(recipe);
    kernel = across ? across->relay().make_kernel(launched) : kernels::make_kernel(launched);
    default_tiling = kernel->tiling();
    turn(knobs);
  }

  void turn(const Knobs& to) { kernel->tiling() = layer::apply_knobs(to, default_tiling, spec); }

  void pack(const WeightPack& weights, Stream stream) {
    experts = layer::pack_experts(recipe, weights, stream);
    peak_bytes = experts.bytes + experts.scratch_bytes;
  }

  // Ranks exchange activations and experts in one format, so all hold bf16 if one has to.
  void follow_expanded_rank(world::Rendezvous& rendezvous, const WeightPack* weights) {
    const std::optional<int> rank = layer::first_expanded_rank(rendezvous, recipe);
    if (!rank || spec.encoding == kernels::Encoding::kBf16) return;
    const std::string reason = concat("Rank ", *rank,
                                      spec.weight_format == WeightFormat::kMxfp8
                                          ? " cannot fold its mxfp8 scales for FP8 activations."
                                          : " has weights that do not fit in 12 bits.");
    if (weights == nullptr) {
      refuse(reason, " This rank has packed its own, and its source weights are gone. Set ",
             recipe.plain_option(), " on every rank.");
    }
    recipe.expand();
    experts = {};
    pack(*weights, rendezvous.bootstrap().stream);
    experts.why_expanded = reason;
  }

  // Changes nothing that `connected` sees: a peer may still fail after this returns. `weights` is
  // null if the source is no longer at hand.
  layer::Workspace::Acquired join(world::Rendezvous& rendezvous, const WeightPack* weights) {
    if (rendezvous.rank() != spec.rank || rendezvous.world_size() != spec.geometry.world_size) {
      refuse("connect was given rank ", rendezvous.rank(), " of ", rendezvous.world_size(),
             ", but the layer was prepared as rank ", spec.rank, " of ", spec.geometry.world_size,
             ". Pass the same rank and world_size to both.");
    }
    const gpu::DeviceGuard guard(spec.device);
    gpu::refuse_capture("Connecting a layer", spec.device, rendezvous.bootstrap().stream);
    layer::require_agreement(rendezvous, recipe);
    if (recipe.may_expand) follow_expanded_rank(rendezvous, weights);
    const world::Hosts hosts = world::Hosts::gather(rendezvous);
    layer::require_supported_on(hosts, spec);
    const kernels::KernelSpec launched = layer::launch_spec(recipe);
    layer::Workspace::Acquired acquired =
        hosts.count() == 1 ? layer::Workspace::acquire(rendezvous, launched)
                           : layer::AcrossHosts::acquire(rendezvous, launched, hosts);
    across = std::dynamic_pointer_cast<layer::AcrossHosts>(acquired.item);
    id = acquired.item->enrol(rendezvous);
    name = rendezvous.all_gather(world::random_token(), "a name for its layer").front();
    const int worker_share = acquired.item->worker_share();
    spec.sharers = gpu::processor_count(spec.device) / worker_share;
    load_kernel(worker_share);
    return acquired;
  }

  void adopt(const layer::Workspace::Acquired& acquired, Stream stream) {
    const gpu::DeviceGuard guard(spec.device);
    workspace = acquired.item;
    if (slots.is_placed()) workspace->expect_placements(stream);
    if (!acquired.reused) peak_bytes = std::max(peak_bytes, experts.bytes + workspace->bytes());
  }

  /// The device must be current.
  void wait(const char* function, Stream stream) const {
    gpu::refuse_capture(function, spec.device, stream);
    if (workspace) return workspace->wait(stream);
    gpu::synchronize(spec.device, stream);
  }

  [[nodiscard]] bool follows_placements() const {
    return layer::launch_spec(recipe).may_remap() || across;
  }

  /// Throws ConfigError if a graph holds a kernel that would not follow a placement.
  void require_movable(const char* function) const {
    if (!was_captured || follows_placements()) return;
    refuse(function, " was called on a layer that a graph has captured with fixed experts. ",
           "Build it with spare_slots, or call ", function, " once before the capture.");
  }

  /// Makes later calls follow the slots' placement.
  void follow_placement(Stream stream) {
    const bool has_kernel = follows_placements();
    spec.has_placement = true;
    if (!has_kernel) load_kernel(spec.workers);
    if (workspace) workspace->expect_placements(stream);
  }

  void throw_if_failed(const char* function) const { workspace->failure().raise(function); }

  MegaConfig config;
  layer::Recipe recipe;
  kernels::KernelSpec& spec = recipe.spec;
  InputLimits limits;
  std::shared_ptr<layer::AcrossHosts> across;  ///< The workspace, if the group spans hosts.
  std::unique_ptr<kernels::Kernel> kernel;
  protocol::Tiling default_tiling;
  Knobs knobs;
  layer::PackedExperts experts;
  layer::Constants constants;
  layer::Slots slots;
  std::shared_ptr<comm::BadIdRecord> bad_id;
  comm::LayerId id;
  std::string name;  ///< The same on every rank, and unique.
  layer::Migration migration;
  protocol::Trace trace;  ///< Empty outside `MegaLayer::trace`.
  size_t peak_bytes = 0;
  bool was_captured = false;
  bool counts_load = true;
  bool launches_early = false;
  std::shared_ptr<layer::Workspace> workspace;  ///< Null until connected.
};

}  // namespace moe_ep
