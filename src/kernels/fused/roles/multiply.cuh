// Multiply: the eight compute warps run each tile's main loop and its epilogue.
//
// Waits for: an announced tile; each full stage.
// Publishes: each stage, on `empty`; each tile, on `finished`. It stores fc1's output in the
//   workspace, and fc2's on each token's own rank or in an outbox. The publish role releases both.
#pragma once

#include "kernels/fused/columns.cuh"
#include "kernels/fused/narrow_results.cuh"
#include "kernels/fused/start.cuh"

namespace moe_ep::kernels::fused {

template <class Format, class Engine, class Emulator, Reach kReach>
MOE_EP_DEVICE void multiply(const Params& params, bool warms_up) {
  if constexpr (kInPlace<Format> && Engine::kCopiesInBulk) {
    prefetch_parameters<kComputeWarps>(in_place(params).weights, params.job.call);
  }
  typename Engine::Cursor ring(params);
  TileCursor<Format> tiles;
  const auto finish = [&] {
    __syncwarp();
    if (ptx::elect_one()) tiles.entry().finished.arrive();
    tiles.advance();
  };
  if (kWarmsUp<Engine, Emulator> && !warms_up) {
    ring.wait_full();  // It has ended, but PTX wants a wait on every phase before the next begins.
    ring.release(0);
    ring.advance();
    finish();
  }
  for (;; finish()) {
    trace_compute<Format>(params, Activity::kAwaitTile);
    tiles.wait_announced();
    TileEntry<Format>& entry = tiles.entry();
    if (entry.tile.phase == Phase::kEnd) return;
    ring.shape(!kWarmsUp<Engine, Emulator> || !entry.is_warm_up());
    if (is_traced(params)) {
      ring.wait_full();
      trace_compute<Format>(params, Activity::kMultiply, &entry.tile);
    }
    Engine::template run_tile<Emulator>(params, entry, ring);
    if (uses_outbox<Format>(protocol::within<kReach>(params.job.call), entry.tile)) {
      narrow_results<Emulator>(params.job.call, entry);
    }
  }
}

}  // namespace moe_ep::kernels::fused
