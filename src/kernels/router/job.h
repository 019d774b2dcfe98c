// What a launch needs to route a few tokens.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/router/choose_experts.h"

namespace moe_ep::kernels {

/// Tokens times a router's matrix, summed in fp32.
struct RouterProduct {
  static constexpr int kRowMultiple = 8;

  /// bf16 [planes, rows, hidden]. A weight is the sum of its planes, so three hold any float32.
  const uint16_t* matrix = nullptr;
  int planes = 0;
  int rows = 0;
  int hidden = 0;
  const uint16_t* x = nullptr;
  int tokens = 0;
};

/// Weights that the layer needs whatever the routing, for L2 to take while HBM would be idle.
struct CertainWeights {
  static constexpr size_t kMostBytes = 8 << 20;  ///< What HBM delivers while tokens are routed.

  const std::byte* start = nullptr;
  int bytes = 0;
};

/// The first bytes of each expert, likewise, where the tokens choose many of the experts.
struct LikelyWeights {
  static constexpr int kMostBytes = 8 << 20;  ///< Of all together.

  const std::byte* start = nullptr;
  size_t stride = 0;
  int experts = 0;
  int bytes = 0;
};

struct Trial {  // TRIAL
  int when = 3, chosen_kb = 0, rows = 8, apart = 0, spread = 0, rehearse = 32;
  uint32_t* stamps = nullptr;
};

struct RouterJob {
  RouterProduct product;
  int scratch = 0;  ///< In a short call, its offset in shared memory.
  Trial trial;
  LikelyWeights likely;
  CertainWeights certain;
  ChooseExperts choose;
};

}  // namespace moe_ep::kernels
