// How a short call uses a block's shared memory.
#pragma once

namespace moe_ep::kernels::short_call {

/// What a router takes, after all of a `Room`.
inline constexpr int kRouterBytes = 15 * 1024;

struct Room {
  int shares = 0;      ///< Of each phase, at most. 0 if the call is not short.
  int group_size = 0;  ///< Routes at most.
  int ring_steps = 0;  ///< For each warp.
  int row_bytes = 0;   ///< From one token to the next.
  // Offsets.
  int tokens = 0;
  int token_scales = 0;  ///< float [steps][kGroupTokens]
  int maxima = 0;        ///< float [pieces][kGroupTokens], if tokens have spans.
  int partials = 0;      ///< `Partial` [unit + team]
};

}  // namespace moe_ep::kernels::short_call
