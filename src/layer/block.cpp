#include "moe_ep/block.h"

#include <array>
#include <exception>

#include "core/arena.h"
#include "core/inputs.h"
#include "core/text.h"
#include "core/views.h"
#include "formats/format.h"
#include "layer/block_steps.h"
#include "layer/config.h"
#include "layer/router_checks.h"
#include "transports/launcher.h"

namespace moe_ep {
namespace {

/// A lone rank with one expert. No option rounds it further than it is.
MegaLayer layer_of_its_own(const Bootstrap& bootstrap, const FleetParams& fleet,
                           const WeightPack& shared, const MegaConfig& routed) {
  const W13Order order = shared.w13_order.value_or(routed.w13_order);
  const formats::Format& format = formats::format_info(format_of(shared, order));
  const Formula formula = shared.formula.value_or(
      Formula{routed.activation, routed.clamp, routed.route_weighting == RouteWeighting::kOnInput});
  return {{.group = concat("shared expert of rank ", bootstrap.rank, " of ", bootstrap.group),
           .device = bootstrap.device,
           .stream = bootstrap.stream},
          {1, fleet.max_tokens_per_rank, fleet.token_hidden_size},
          shared,
          {.intermediate_size = formats::sizes_of(shared, format)[1].columns,
           .top_k = 1,
           .activation = formula.activation,
           .clamp = formula.clamp,
           .w13_order = order,
           .route_weighting = formula.apply_weight_on_input ? RouteWeighting::kOnInput
                                                            : RouteWeighting::kInCombine,
           .max_sms = routed.max_sms,
           .timeout_s = routed.timeout_s,
           .batch_invariant = routed.batch_invariant}};
}

void require_fit(const FleetParams& fleet, const BlockWeights& weights, const RouterConfig& rule,
                 const MegaConfig& config) {
  const auto require_equal = [](const char* field, int64_t of_router, int64_t of_layer) {
    if (of_router == of_layer) return;
    refuse(field, " is ", of_router, " in the router, but ", of_layer,
           " in the layer. Make them equal.");
  };
  require_equal("num_experts", rule.num_experts, fleet.num_experts);
  require_equal("top_k", rule.top_k, config.top_k);
  require_equal("The hidden size", weights.router.weight.shape[1], fleet.token_hidden_size);
  if (weights.router.shared_gate && !weights.shared) {
    refuse("shared_gate is given without a shared expert. Pass both, or leave it out.");
  }
  if (config.weights_in_place || !config.emulation.quantize_input) {
    refuse("weights_in_place is set, or quantize_input is not. A block takes neither; use a ",
           "BlockRouter and a MegaLayer.");
  }
}

}  // namespace

struct Block::Scratch {
  Routes routes;
  TensorView products;
  std::optional<Routes> shared_routes;
  TensorView shared_output;
  size_t bytes = 0;
};

Block::Block(const Bootstrap& bootstrap, const FleetParams& fleet, const BlockWeights& weights,
             const RouterConfig& rule, const MegaConfig& config)
    : fleet_(fleet) {
  int slots = 0;
  try {
    device_ = layer::resolve(bootstrap, fleet, weights.experts, config).spec.device;
    require_fit(fleet, weights, rule, config);
    if (const auto& shared = weights.shared) {
      slots = shared_expert_slots(bootstrap, fleet, weights.experts, config, *shared);
      if (slots == 0) shared_ = layer_of_its_own(bootstrap, fleet, *shared, config);
    }
    router_.emplace(rule, weights.router, slots, device_, bootstrap.stream);
    const gpu::DeviceGuard guard(device_);
    transports::Launcher(device_).load<layer::AddShared>();
  } catch (const std::exception& error) {
    MegaLayer::abandon(bootstrap, error.what());
    throw;
  }
  MegaConfig whole = config;
  whole.top_k = columns_ = config.top_k + slots;
  experts_.emplace(bootstrap, fleet, weights.experts, whole,
                   slots > 0 ? &*weights.shared : nullptr);
  experts_->launch_early(true);
}

Block::Scratch Block::lay_out(int64_t tokens, std::byte* memory) const {
  Arena arena;
  const auto take = [&](DType dtype, int64_t columns) {
    const size_t offset = arena.take(tokens * columns * element_bytes(dtype));
    return dense_view(memory == nullptr ? nullptr : memory + offset, dtype, device_,
                      {tokens, columns});
  };
  Scratch scratch{{take(DType::kInt32, columns_), take(DType::kFloat32, columns_)},
                  take(DType::kFloat32, router_->product_columns())};
  if (shared_) {
    scratch.shared_routes = {take(DType::kInt32, 1), take(DType::kFloat32, 1)};
    scratch.shared_output = take(DType::kBFloat16, fleet_.token_hidden_size);
  }
  scratch.bytes = arena.size();
  return scratch;
}

size_t Block::scratch_bytes(int64_t tokens) const {
  if (tokens < 0) refuse("tokens is ", tokens, ". Pass 0 or more.");
  check_token_count("The call", tokens, fleet_.max_tokens_per_rank, "block");
  return lay_out(tokens, nullptr).bytes;
}

Routes Block::forward(const TensorView& hidden_states, const TensorView& output,
                      const TensorView& scratch, Stream stream, GivenRouting given) {
  const int64_t tokens = hidden_states.shape[0];
  const bool layer_routes = tokens <= router_->few_tokens() && !shared_ && !given.products &&
                            !given.logits && !given.topk_ids && !given.topk_weights;
  Scratch parts;
  try {
    const auto bytes = static_cast<int64_t>(scratch_bytes(tokens));
    check_dense("scratch", scratch, std::array{DType::kUInt8}, device_, "block");
    require_aligned("scratch", scratch, sizeof(kernels::Bf16Chunk));
    if (scratch.ndim != 1 || scratch.shape[0] < bytes || overlap(scratch, hidden_states) ||
        overlap(scratch, output)) {
      refuse("scratch has shape ", shape_of(scratch), ". Pass at least [", bytes,
             "], apart from hidden_states and output.");
    }
    parts = lay_out(tokens, static_cast<std::byte*>(scratch.data));
    if (tokens > router_->few_tokens() && !given.products && router_->needs_products(given)) {
      router_->multiply(hidden_states, given.products.emplace(parts.products), stream);
    }
    if (!layer_routes)
      router_->route(hidden_states, given, parts.routes, parts.shared_routes, stream);
    if (const auto& routes = parts.shared_routes) {
      shared_->forward(hidden_states, routes->topk_ids, routes->topk_weights, parts.shared_output,
                       stream);
    }
  } catch (const ConfigError&) {
    experts_->count_refusal(stream);  // Or the peers would take the next call for this one.
    throw;
  }
  const auto add_shared = [&] {
    if (!shared_ || tokens == 0) return;
    const layer::AddShared add{static_cast<kernels::Bf16Chunk*>(output.data),
                               static_cast<const kernels::Bf16Chunk*>(parts.shared_output.data),
                               tokens * fleet_.token_hidden_size / kernels::Bf16Chunk::kChannels};
    const gpu::DeviceGuard guard(device_);
    transports::Launcher(device_).run_wide(add, stream, ceil_div<int64_t>(add.chunks, 32));
  };
  try {
    experts_->forward(hidden_states, parts.routes.topk_ids, parts.routes.topk_weights, output,
                      stream, {.router = layer_routes ? &*router_ : nullptr});
  } catch (const RoutingError&) {  // The call has been made.
    add_shared();
    throw;
  }
  add_shared();
  return parts.routes;
}

void Block::check(Stream stream) {
  experts_->check(stream);
  if (shared_) shared_->check(stream);
}

void Block::update_shared_expert(const WeightPack& shared, Stream stream) {
  if (shared_) return shared_->update_weights(shared, {}, stream);
  experts_->update_shared_expert(shared, stream);
}

}  // namespace moe_ep
