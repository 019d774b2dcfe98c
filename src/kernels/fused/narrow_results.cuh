// Results that return in a narrow format.
//
// A block of channels is spread over several warps, whose runs would also be too short for a link.
// So an fc2 tile stores bf16 in its block's outbox, which stays in L2. Each warp then takes whole
// tokens from there, and sends all the tile's channels of one in a single run.
#pragma once

#include "kernels/fused/lane_values.cuh"
#include "kernels/returns.h"

namespace moe_ep::kernels::fused {

template <class Format>
MOE_EP_DEVICE bool uses_outbox(const protocol::AnyCall auto& call, const Tile& tile) {
  const bool is_wide = Format::kMostColumns < Format::kMostTokens &&
                       tile.tokens > Format::kMostColumns;  // See sm90/wide.cuh.
  return call.narrows_returns() &&
         __any_sync(kAllLanes,
                    tile.phase == Phase::kFc2 &&
                        !(is_wide && call.geometry.return_format == CombineRounding::kFp8));
}

/// All eight warps, after the tile's epilogue.
template <class Emulator, class Format>
MOE_EP_DEVICE void narrow_results(const Call& call, const TileEntry<Format>& entry) {
  static_assert(kWarpChannels == protocol::kTileChannels);
  constexpr int kAtOnce = kEmulates<Emulator> ? 1 : 8;
  const auto format = kEmulates<Emulator> ? call.geometry.return_format : CombineRounding::kFp8;
  const Tile& tile = entry.tile;
  const int tokens = __shfl_sync(kAllLanes, entry.failed == 0 ? tile.tokens : 0, 0);
  const int first = tile.first_slab * kSlabRows + lane_id() * kLaneChannels;
  const int end = smaller((tile.first_slab + tile.slabs) * kSlabRows, call.geometry.hidden);
  ComputeTeam::sync();
#pragma unroll 1
  for (int base = warp_id(); base < tokens; base += kAtOnce * kComputeWarps) {
    uint4 chunks[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int token = smaller(base + i * kComputeWarps, tokens - 1);
      chunks[i] = ptx::load_streaming(outbox_row(call, entry.outbox_row + token) +
                                      lane_id() * kLaneChannels);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int token = base + i * kComputeWarps;
      const auto [values] = LaneValues::of(chunks[i], first < end ? 1 : 0);
      Run<WarpLanes> run{};
      run.map([&](float /*zero*/, int channel) { return values[channel]; });
      // Without a branch for each token, behind which its shuffles would wait for the last one's.
      ReturnedRow::of(call, format, entry.routes[entry.route_index(token)])
          .store(run, first, token < tokens ? end : 0);
    }
  }
  ComputeTeam::sync();  // The next tile stores in the same place.
}

}  // namespace moe_ep::kernels::fused
