// The steps of a call that move or compute data, on the CPU. They round where the GPU does.
#pragma once

#include "kernels/emulation/steps.h"
#include "kernels/job.h"

namespace moe_ep::kernels::cpu {

/// One thread holds whole blocks of channels. See emulation/rules.h.
struct OneLane {
  static constexpr int kCount = 1;
  static constexpr int kChannels = formats::kScaleBlock;

  static int index() { return 0; }
  static uint32_t largest(uint32_t bits, int /*channels*/) { return bits; }
};

/// Writes pieces of this rank's tokens to each rank that holds one of their experts.
void send_rows(const Job& job, protocol::Range pieces);

/// Computes a tile whose inputs have been acquired.
void run_tile(const Job& job, const protocol::Tile& tile);

/// Sums the returned rows into pieces of the output, or fills these with NaN.
void combine(const Job& job, protocol::Range pieces, bool results_are_valid);

}  // namespace moe_ep::kernels::cpu
