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

struct RouterJob {
  RouterProduct product;
  int scratch = 0;  ///< In a short call, its offset in shared memory.
  CertainWeights certain;
  ChooseExperts choose;
};

}  // namespace moe_ep::kernels
