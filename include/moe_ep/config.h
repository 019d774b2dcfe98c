// What a layer computes and the limits it is built for.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "moe_ep/emulation.h"

namespace moe_ep {

/// How a checkpoint stores weights. weights.h gives each one's tensors.
enum class WeightFormat : uint8_t {
  kBf16,
  kFp8Block,
  kFp8Tensor,
  kMxfp8,
  kMxfp4,
  kNvfp4,
  kInt4,
  kFp8Channel,
  kInt8,
  kBf16In12Bits,  ///< bf16, which a layer then holds exactly in four fifths of the memory.
};

enum class ActivationFormat : uint8_t { kBf16, kFp8 };

/// With g the gate and u the up value, after any clamp.
enum class ActivationKind : uint8_t {
  kSwiglu,     ///< silu(g) * u
  kSwigluOai,  ///< g * sigmoid(1.702 g) * (u + 1)
  kRelu2,      ///< relu(u)^2. There is no gate: `w13` is [L, I, H].
  kSitu,       ///< 4 tanh(g / 4) * sigmoid(g) * 25 tanh(u / 25)
  kGeglu,      ///< gelu(g) * u, in gelu's tanh form
};

/// The clamp of kSwigluOai where none is given: that of gpt-oss, whose activation this is.
inline constexpr float kUsualOaiClamp = 7;

/// Where the gate and up rows lie in `w13`.
enum class W13Order : uint8_t { kGateUp, kUpGate, kInterleaved };

/// Where a route's weight is multiplied in.
enum class RouteWeighting : uint8_t {
  kInCombine,  ///< On the expert's bf16 output, in fp32.
  kBeforeFc2,  ///< On the fp32 activation, which is then rounded once, straight to fc2's input
               ///< type.
  kOnInput,    ///< On the token, before fc1.
};

struct FleetParams {
  int64_t num_experts = 0;
  int64_t max_tokens_per_rank = 0;
  /// A mega layer's tokens and outputs are rows of this many values, and then zeros up to a
  /// multiple of 32.
  int64_t token_hidden_size = 0;
};

struct MegaConfig {
  int64_t intermediate_size = 0;
  int64_t top_k = 0;
  /// Empty: as the weights are given. Weights in any other format are converted to this one, and
  /// `describe` reports the error. INT4 gets groups of 128 for FP8 activations, else of 32.
  std::optional<WeightFormat> weight_format;
  std::optional<ActivationFormat> activation_format;  ///< Empty: FP8 for FP8 weights, else bf16.
  ActivationKind activation = ActivationKind::kSwiglu;
  std::optional<float> clamp;  ///< gate <= clamp and |up| <= clamp. Empty: 7 for kSwigluOai.
  W13Order w13_order = W13Order::kGateUp;
  RouteWeighting route_weighting = RouteWeighting::kInCombine;
  std::optional<int> max_sms;  ///< SMs (worker threads on the CPU) that the layer may take.
  double timeout_s = 60.0;     ///< Deadline of every wait on a peer.
  Emulation emulation;
  int64_t spare_slots = 0;   ///< Room on each rank for replicas of experts. See placement.h.
  bool masks_ranks = false;  ///< A silent rank is left out, and the call goes on. See faults.h.
  /// Shares out the experts as if there were this many ranks. Those of the absent ranks add zero,
  /// unless a placement gives them slots.
  std::optional<int> capacity;
  /// A token's bits depend on neither the other tokens nor the number of ranks. Without this,
  /// Hopper sums a call of up to 8 tokens a rank in another order, which is quicker.
  bool batch_invariant = false;
  /// The layer keeps no weights. Each call passes them in `CallExtras`, with an expert for every
  /// slot, and kernels read them where they lie. For bf16, and for e4m3 with float32 scales.
  bool weights_in_place = false;
};

/// The enumerator in snake case: "fp8_block", "swiglu_oai", "gate_up", "on_input".
[[nodiscard]] std::string_view name_of(WeightFormat format);
[[nodiscard]] std::string_view name_of(ActivationFormat format);
[[nodiscard]] std::string_view name_of(ActivationKind kind);
[[nodiscard]] std::string_view name_of(W13Order order);
[[nodiscard]] std::string_view name_of(RouteWeighting weighting);

/// The inverses of `name_of`. An unknown name is a ConfigError that lists the choices.
[[nodiscard]] WeightFormat parse_weight_format(std::string_view name);
[[nodiscard]] ActivationKind parse_activation(std::string_view name);
[[nodiscard]] W13Order parse_w13_order(std::string_view name);
[[nodiscard]] RouteWeighting parse_route_weighting(std::string_view name);

/// Also takes "auto", which gives the empty value.
[[nodiscard]] std::optional<ActivationFormat> parse_activation_format(std::string_view name);

/// Throws ConfigError unless a layer on `world_size` ranks can have these sizes and options. Layers
/// call it themselves; call it first to refuse a request before loading its weights.
void validate_config(const FleetParams& fleet, const MegaConfig& config, int world_size);

}  // namespace moe_ep
