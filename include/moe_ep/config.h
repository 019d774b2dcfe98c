// What a layer computes and the limits it is built for.
#pragma once

#include <cstdint>
#include <optional>

namespace moe_ep {

enum class WeightFormat : uint8_t { kBf16, kFp8Block };

enum class ActivationFormat : uint8_t { kBf16, kFp8 };

/// Where the gate and up rows lie in `w13`.
enum class W13Order : uint8_t { kGateUp, kUpGate, kInterleaved };

/// Where a route's weight is multiplied in.
enum class RouteWeighting : uint8_t {
  kInCombine,  ///< On the expert's bf16 output, in fp32.
  kBeforeFc2,  ///< On the fp32 activation, which is then rounded once, straight to fc2's input type.
};

struct FleetParams {
  int64_t num_experts = 0;
  int64_t max_tokens_per_rank = 0;
  int64_t token_hidden_size = 0;
};

struct MegaConfig {
  int64_t intermediate_size = 0;
  int64_t top_k = 0;
  std::optional<WeightFormat> weight_format;          ///< Empty: as the weights are given.
  std::optional<ActivationFormat> activation_format;  ///< Empty: FP8 for FP8 weights, else bf16.
  std::optional<float> clamp;                         ///< gate <= clamp and |up| <= clamp.
  W13Order w13_order = W13Order::kGateUp;
  RouteWeighting route_weighting = RouteWeighting::kInCombine;
  std::optional<int> max_sms;  ///< SMs (worker threads on the CPU) that the layer may take.
  double timeout_s = 60.0;     ///< Deadline of every wait on a peer.
};

}  // namespace moe_ep
