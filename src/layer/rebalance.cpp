// MegaLayer::rebalance: count, plan and move.
#include <algorithm>
#include <functional>
#include <sstream>

#include "core/call_lock.h"
#include "layer/mega_state.h"
#include "layer/placement.h"
#include "layer/saved_weights.h"
#include "world/agreement.h"

namespace moe_ep {
namespace {

void require_options(const RebalanceOptions& options, int experts) {
  if (options.load && std::ssize(*options.load) != experts) {
    refuse("load has ", options.load->size(), " entries, but num_experts is ", experts,
           ". Pass a count for each expert.");
  }
  layer::validate_load(options.load.value_or(std::vector<int64_t>(1)), options.tolerance);
}

void require_no_mask(FaultMask& faults, Stream stream) {
  const std::vector<int32_t> active = faults.active(stream);
  const auto masked = std::ranges::find(active, 0);
  if (masked == active.end()) return;
  refuse("rebalance needs every rank, but rank ", masked - active.begin(), " is masked. Readmit ",
         "it with resynchronize, or go on without it through update_topology.");
}

/// Collective.
void require_same_load(world::Rendezvous& rendezvous, const RebalanceOptions& options) {
  const std::string own = options.load ? join(*options.load) : "";
  const std::vector<std::string> loads = rendezvous.all_gather(own, "the load that it was given");
  const auto other = std::ranges::adjacent_find(loads, std::not_equal_to{});
  if (other == loads.end()) return;
  refuse("The ranks disagree: load differs between ranks ", other - loads.begin(), " and ",
         other - loads.begin() + 1,
         ". Pass every rank the sum of all ranks' counts, or leave it out.");
}

/// Collective.
std::vector<int64_t> sum_over_ranks(world::Rendezvous& rendezvous, std::span<const int64_t> own) {
  std::vector<int64_t> sums(own.size());
  for (const std::string& text : rendezvous.all_gather(join(own, " "), "its experts' load")) {
    std::istringstream counts(text);
    for (int64_t& sum : sums) {
      int64_t count = 0;
      counts >> count;
      sum += count;
    }
  }
  return sums;
}

/// Collective. Experts may come from any rank, so each now reports the worst errors of all.
void share_errors(world::Rendezvous& rendezvous, layer::PackedExperts& experts) {
  const std::string own = concat(experts.conversion_error, " ", experts.packing_error);
  for (const std::string& text : rendezvous.all_gather(own, "its weights' errors")) {
    double conversion = 0;
    double packing = 0;
    std::istringstream(text) >> conversion >> packing;
    experts.conversion_error = std::max(experts.conversion_error, conversion);
    experts.packing_error = std::max(experts.packing_error, packing);
  }
}

}  // namespace

// All work on the GPU ends within the rendezvous. After it, a peer that shares the GPU may replay a
// graph, behind which freeing the inbox or loading a kernel would stall.
Rebalancing MegaLayer::rebalance(const Bootstrap& bootstrap, const RebalanceOptions& options) {
  const auto turn = take_turn("rebalance");
  Rebalancing result;
  world::Rendezvous::run(bootstrap, "rebalance", [&](world::Rendezvous& rendezvous) {
    State& self = state("rebalance");
    const kernels::KernelSpec& spec = self.spec;
    const Stream stream = bootstrap.stream;
    const bool has_peers = spec.geometry.world_size > 1;
    const gpu::DeviceGuard guard(spec.device);
    if (bootstrap.rank != spec.rank || bootstrap.world_size != spec.geometry.world_size) {
      refuse("rebalance was given rank ", bootstrap.rank, " of ", bootstrap.world_size,
             ", but this is rank ", spec.rank, " of ", spec.geometry.world_size,
             ". Pass the group's bootstrap.");
    }
    if (!self.workspace) refuse("rebalance was called before the layer connected. Call warmup.");
    if (spec.geometry.world_size > protocol::kMaxRanks) {
      refuse("rebalance was called on ", spec.geometry.world_size, " ranks, but it plans for at ",
             "most ", protocol::kMaxRanks, ". Pass a placement of your own to set_placement.");
    }
    if (self.config.weights_in_place) {
      refuse("rebalance was called on a layer with weights_in_place, which holds no weights to ",
             "move. Build it without that, or use plan_placement with current, and set_placement.");
    }
    if (const char* constant = self.constants.in_use()) {
      refuse(constant, " has been given by slot, and would stay behind when its expert moves. Use ",
             "plan_placement with current, and set_placement, and pass it with each call.");
    }
    require_options(options, spec.geometry.num_experts);
    if (has_peers) self.require_movable("rebalance");
    self.wait("rebalance", stream);
    self.throw_if_failed("rebalance");
    if (self.config.masks_ranks) require_no_mask(self.workspace->faults(), stream);
    world::require_same(
        rendezvous, {{"the layer", self.name},
                     {"the weights' layout", layer::packed_layout(self.recipe, self.limits.fleet)},
                     {"tolerance", concat(options.tolerance)}});
    require_same_load(rendezvous, options);

    const layer::Migration::Site site{spec.rank,
                                      spec.device,
                                      stream,
                                      self.experts.memory.get(),
                                      kernels::packed_expert_bytes(spec),
                                      self.slots};
    self.migration.settle(rendezvous, site);
    self.slots.require_weights();
    const Placement before = self.slots.placement();
    const std::vector<int64_t> load =
        options.load ? *options.load : sum_over_ranks(rendezvous, self.slots.load(false, stream));
    if (has_peers) {
      // Even if nothing moves, so that a graph that is captured next can follow a later call.
      self.slots.place_filled(before, stream);
      self.follow_placement(stream);
      const Placement target = layer::revise_placement(load, before, options.tolerance);
      world::require_same(rendezvous, {{"the plan's hash", layer::digest(target)}});
      if (target != before) share_errors(rendezvous, self.experts);
      result.moved = self.migration.move_to(target, rendezvous, site);
    }
    result.imbalance_before = layer::imbalance(load, before);
    result.imbalance_after = layer::imbalance(load, self.slots.placement());
    std::ignore = self.slots.load(true, stream);
  });
  return result;
}

}  // namespace moe_ep
