#include "layer/config.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <vector>

#include "core/cuda_device.h"
#include "core/limits.h"
#include "core/text.h"
#include "formats/pack.h"
#include "layer/emulation.h"
#include "layer/placement.h"
#include "protocol/geometry.h"
#include "world/agreement.h"

namespace moe_ep {
namespace {

// Kernels index routes, and the padding of their last blocks, with 32-bit integers.
static_assert(int64_t{protocol::kMaxRanks} * protocol::kMaxTokensPerRank * protocol::kMaxTopK <=
              (int64_t{1} << 31) - (int64_t{1} << 20));

}  // namespace

void validate_config(const FleetParams& fleet, const MegaConfig& config, int world_size) {
  check_range("world_size", world_size, comm::kMaxRanksInAll);
  if (config.masks_ranks && world_size > protocol::kMaxRanks) {
    refuse("world_size is ", world_size, ", but a fault mask covers at most ", protocol::kMaxRanks,
           " ranks. Use fewer, or build the layer without fault tolerance.");
  }
  check_range("num_experts", fleet.num_experts, protocol::kMaxExperts);
  check_range("max_tokens_per_rank", fleet.max_tokens_per_rank, protocol::kMaxTokensPerRank);
  check_range("top_k", config.top_k, protocol::kMaxTopK);
  // Weights in place cannot be padded, nor can the tokens' codes that an emulation may be given.
  const bool pads = !config.weights_in_place && !layer::rules_of(config.emulation).any();
  const int multiple = pads ? 1 : protocol::kWidthMultiple;
  check_width("token_hidden_size", fleet.token_hidden_size, multiple, protocol::kMaxWidth);
  check_width("intermediate_size", config.intermediate_size, multiple, protocol::kMaxWidth);
  const int ranks = check_capacity(config.capacity, world_size);
  layer::check_spare_slots(config.spare_slots, fleet.num_experts, ranks);
  if (config.clamp && (std::isnan(*config.clamp) || *config.clamp <= 0)) {
    refuse("clamp is ", *config.clamp, ". Set it above 0, or leave it unset for no clamp.");
  }
  if (config.max_sms && *config.max_sms < 1) {
    refuse("max_sms is ", *config.max_sms, ". Set it to 1 or more, or leave it unset for all.");
  }
  check_timeout(config.timeout_s);
  layer::validate_emulation(config);
  if (config.weight_format) layer::activations_for(*config.weight_format, config);
}

namespace layer {

void check_spare_slots(int64_t spare_slots, int64_t num_experts, int world_size) {
  const int64_t most = std::min<int64_t>(num_experts, protocol::kMaxSlots / world_size) -
                       ceil_div<int64_t>(num_experts, world_size);
  if (spare_slots >= 0 && spare_slots <= most) return;
  refuse("spare_slots is ", spare_slots, ". With ", num_experts, " experts on ", world_size,
         " ranks, set it between 0 and ", most, ".");
}

void require_rank(const Bootstrap& bootstrap) {
  if (bootstrap.rank < 0 || bootstrap.rank >= bootstrap.world_size) {
    refuse("rank is ", bootstrap.rank, ". Set it between 0 and ", bootstrap.world_size - 1, ".");
  }
}

Recipe resolve(const Bootstrap& bootstrap, const FleetParams& fleet, const WeightPack& weights,
               const MegaConfig& config) {
  validate_config(fleet, config, bootstrap.world_size);
  return recipe_for_rank(bootstrap, fleet, weights, config);
}

namespace {

int spare_slots_of(const FleetParams& fleet, const MegaConfig& config, int ranks) {
  return static_cast<int>(config.spare_slots) + padding_slots(fleet.num_experts, ranks);
}

/// How many experts a rank's first pack has, and what to tell a caller that passes another number.
std::pair<int64_t, std::string> first_experts(const FleetParams& fleet, const MegaConfig& config,
                                              int ranks, int rank) {
  const auto [first, count] = share_of(static_cast<int>(fleet.num_experts), ranks, rank);
  const int64_t slots = fleet.num_experts / ranks + spare_slots_of(fleet, config, ranks);
  const std::string own = concat("this rank's experts only, ", first, " to ", first + count - 1);
  if (count == 0) {
    return {config.weights_in_place ? slots : 1,
            "placeholders to show the format, as this rank starts without experts"};
  }
  if (!config.weights_in_place || slots == count) return {count, own};
  return {slots, own + ", and its spare slots"};
}

}  // namespace

Recipe recipe_for_rank(const Bootstrap& bootstrap, const FleetParams& fleet,
                       const WeightPack& weights, const MegaConfig& config) {
  require_rank(bootstrap);
  const bool gated = config.activation != ActivationKind::kRelu2;
  const int ranks = config.capacity.value_or(bootstrap.world_size);
  const auto [experts, remedy] = first_experts(fleet, config, ranks, bootstrap.rank);
  const WeightFormat given = formats::validate_pack(
      weights, config.w13_order,
      {experts, fleet.token_hidden_size, config.intermediate_size, gated,
       concat("as num_experts is ", fleet.num_experts,
              config.capacity ? ", the topology capacity " : ", world_size ", ranks,
              ", intermediate_size ", config.intermediate_size, ", token_hidden_size ",
              fleet.token_hidden_size, " and activation ", config.activation,
              gated ? "" : ", which has no gate", ". Pass ", remedy, ", or correct the config.")});
  const bool has_biases = weights.w13_bias || weights.w2_bias;
  if (has_biases && config.route_weighting == RouteWeighting::kBeforeFc2) {
    refuse(weights.w2_bias ? "w2_bias" : "w13_bias",
           " is given, but route_weighting is before_fc2, "
           "which takes no biases. Use in_combine.");
  }
  std::optional<float> clamp = config.clamp;
  if (!clamp && config.activation == ActivationKind::kSwigluOai) clamp = kUsualOaiClamp;

  Device device = weights.w13.device;
  gpu::require_device(device);
  if (device.type == DeviceType::kCuda) device.index = bootstrap.device.value_or(device.index);
  gpu::require_device(device);
  const kernels::KernelSpec spec{
      .geometry = {.world_size = bootstrap.world_size,
                   .num_experts = static_cast<int>(fleet.num_experts),
                   .max_tokens = static_cast<int>(fleet.max_tokens_per_rank),
                   .top_k = static_cast<int>(config.top_k),
                   .hidden = static_cast<int>(fleet.token_hidden_size),
                   .intermediate = static_cast<int>(config.intermediate_size),
                   .spare_slots = spare_slots_of(fleet, config, ranks),
                   .absent_ranks = ranks - bootstrap.world_size,
                   .masks_ranks = config.masks_ranks},
      .rank = bootstrap.rank,
      .device = device,
      .activation = config.activation,
      .has_biases = has_biases,
      .w13_order = config.w13_order,
      .route_weighting = config.route_weighting,
      .clamp = clamp,
      .emulation = rules_of(config.emulation),
      .batch_invariant = config.batch_invariant,
      .has_placement = ranks > bootstrap.world_size,
  };
  return make_recipe(spec, weights, given, config);
}

void require_same_gpu(const Bootstrap& bootstrap, Device device) {
  if (device.type == DeviceType::kCuda && bootstrap.device.value_or(device.index) != device.index) {
    refuse("device is ", bootstrap.device.value_or(0), ", but the layer is on ", device,
           ". Keep it there, or build a new one.");
  }
}

Recipe regroup(Recipe recipe, const Bootstrap& bootstrap, const FleetParams& fleet,
               const MegaConfig& config) {
  validate_config(fleet, config, bootstrap.world_size);
  require_same_gpu(bootstrap, recipe.spec.device);
  protocol::Geometry& geometry = recipe.spec.geometry;
  geometry.world_size = bootstrap.world_size;
  const int ranks = config.capacity.value_or(bootstrap.world_size);
  geometry.absent_ranks = ranks - bootstrap.world_size;
  geometry.spare_slots = spare_slots_of(fleet, config, ranks);
  recipe.spec.rank = bootstrap.rank;
  recipe.spec.has_placement |= geometry.absent_ranks > 0;
  return recipe;
}

// On a GPU, ranks that took more than their share could not all run at once.
int choose_workers(Device device, std::optional<int> max_sms, int share) {
  const int most = device.type == DeviceType::kCuda ? share : protocol::kMostWorkers;
  return std::min({max_sms.value_or(share), most, protocol::kMostWorkers});
}

namespace {

// Left out are the order of w13, which describes one rank's source weights, and max_sms, timeout_s
// and the knobs, which change no result.
world::Fields shared_fields(const Recipe& recipe) {
  const kernels::KernelSpec& spec = recipe.spec;
  const protocol::Geometry& geometry = spec.geometry;
  const auto exactly = std::setprecision(std::numeric_limits<float>::max_digits10);
  return {
      {"num_experts", concat(geometry.num_experts)},
      {"max_tokens_per_rank", concat(geometry.max_tokens)},
      {"token_hidden_size", concat(spec.own_hidden())},
      {"intermediate_size", concat(spec.own_intermediate())},
      {"top_k", concat(geometry.top_k)},
      {"the shared expert's slots", concat(recipe.shared_slots)},
      {"spare_slots", concat(requested_spare_slots(geometry))},
      {"the topology capacity", concat(geometry.world_size + geometry.absent_ranks)},
      {"fault tolerance", geometry.masks_ranks ? "on" : "off"},
      {"weight_format", concat(spec.weight_format)},
      {"activation_format", recipe.may_expand ? "auto" : concat(geometry.activation_format)},
      {"activation", concat(spec.activation)},
      {"route_weighting", concat(spec.route_weighting)},
      {"clamp", spec.clamp ? concat(exactly, *spec.clamp) : "unset"},
      {"whether there are biases", concat(std::boolalpha, spec.has_biases)},
      {"batch_invariant", concat(std::boolalpha, spec.batch_invariant)},
      {"the activations' rounding", concat(spec.emulation.activations)},
      {"the combine's rounding", concat(spec.emulation.combine)},
      {"fc1_to_bf16", concat(std::boolalpha, spec.emulation.fc1_to_bf16)},
      {"quantize_input", concat(std::boolalpha, !spec.emulation.prequantized)},
      {"input_norm_const", concat(exactly, spec.emulation.input_norm_const)},
      {"fc1_activation_dequant_scale", concat(exactly, spec.emulation.fc1_input_scale)},
      {"fc2_activation_dequant_scale", concat(exactly, spec.emulation.fc2_input_scale)},
      {"the weights' device", spec.device.type == DeviceType::kCpu ? "cpu" : "cuda"},
  };
}

}  // namespace

void require_agreement(world::Rendezvous& rendezvous, const Recipe& recipe) {
  world::require_same(rendezvous, shared_fields(recipe));
}

std::optional<int> first_expanded_rank(world::Rendezvous& rendezvous, const Recipe& recipe) {
  const std::vector<std::string> choices =
      rendezvous.all_gather(concat(recipe.spec.encoding), "how it holds its weights");
  const auto found = std::ranges::find(choices, name_of(kernels::Encoding::kBf16));
  if (found == choices.end()) return std::nullopt;
  return static_cast<int>(found - choices.begin());
}

}  // namespace layer
}  // namespace moe_ep
