// The steps of a call that move or compute data, on the CPU. They round where the GPU does.
#pragma once

#include "kernels/emulation/steps.h"
#include "kernels/job.h"

namespace moe_ep::kernels::cpu {

/// Writes pieces of this rank's tokens to each rank that holds one of their experts, or stages
/// them.
void send_rows(const Job& job, protocol::Range pieces);

/// Copies some of a block's rows to `Layout::pulled`.
void pull_rows(const Job& job, const protocol::Work& work, const protocol::Tile& block,
               protocol::Range tokens);

/// Computes a tile whose inputs have been acquired.
void run_tile(const Job& job, const protocol::Work& work, const protocol::Tile& tile);

/// Serves those of a worker's claims that have been posted, and returns whether any had.
bool fetch_rows(const protocol::Call& call, uint32_t epoch, int worker);

/// Sums the returned rows into pieces of the output, or fills these with NaN.
void combine(const Job& job, protocol::Range pieces, protocol::Arrived arrived);

}  // namespace moe_ep::kernels::cpu
