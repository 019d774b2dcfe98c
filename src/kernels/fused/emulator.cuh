// The kernels that emulate narrow formats: a tuned format's products, between the steps of
// kernels/emulation/, which the CPU back end runs too. See fused_moe.cuh.
#pragma once

#include "kernels/emulation/steps.h"
#include "kernels/fused/fused_moe.cuh"

namespace moe_ep::kernels::fused {

/// A format with bf16 activations, in small blocks. That leaves registers for the rounding, and
/// room to stage a tile.
template <class Tuned>
struct SmallBlocks : Tuned {
  static constexpr int kMostTokens = protocol::kLeastBlockCapacity;
  static constexpr int kMostColumns = kMostTokens;
  static constexpr int kLeastCapacity = kMostTokens;

  struct Scratch : Tuned::Scratch {
    float staged[2][kMostTokens][kFc1SlabChannels];  ///< An fc1 tile's activations, by warpgroup.
  };
};

template <class Format>
struct Emulating {
  /// With FP8 activations the tiles are the tuned ones.
  static constexpr bool kRoundsTiles = Format::kActivation == ActivationFormat::kBf16;

  /// These three return false where the layer's rules leave the step as it is.
  MOE_EP_DEVICE static bool send_rows(const Job& job, protocol::Range pieces) {
    if (!job.emulation.rewrites_rows()) return false;
#pragma unroll 1
    for (int piece = pieces.begin + warp_id(); piece < pieces.end; piece += kComputeWarps) {
      if constexpr (kRoundsTiles) {
        emulation::send_rounded<WarpLanes>(job, piece);
      } else {
        emulation::send_fp8_blocks<WarpLanes>(job, piece);
      }
    }
    return true;
  }

  template <class Wait>
  MOE_EP_DEVICE static bool combine(const Job& job, protocol::Range pieces, const Wait& wait) {
    if (!job.emulation.emulates_returns()) return false;
    // Each thread reads the failure flag for itself, and lanes must agree before they shuffle.
    protocol::Arrived arrived = wait();
    arrived.valid = __all_sync(kAllLanes, arrived.valid) != 0;
#pragma unroll 1
    for (int piece = pieces.begin + warp_id(); piece < pieces.end; piece += kComputeWarps) {
      combine_piece<WarpLanes>(job, piece, arrived);
    }
    return true;
  }

  /// All eight warps, with or without a slab. A block's channels are spread over rows and warps, so
  /// they meet in shared memory.
  MOE_EP_DEVICE static bool store_intermediate(const Job& job, const Tile& tile,
                                               const ColumnSums<Format>& sums) {
    if (tile.phase != Phase::kFc1 || !job.emulation.rounds_activations()) return false;
    const Seat seat = Seat::here();
    const bool has_slab = seat.group < tile.slabs;
    auto& staged = control_block<Format>().scratch.staged[seat.group];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int channel =
          SlabRow::of(64 * half + 16 * seat.warp + seat.row).fc1_channel(ActivationFormat::kBf16);
#pragma unroll
      for (int i = 0; i < Format::kMostTokens / 4; ++i) {
        const int token = i / 2 * 8 + 2 * seat.quad + i % 2;
        const bool is_summed = has_slab && token < tile.tokens;
        staged[token][channel] = is_summed ? sums[half][i / 2 * 4 + i % 2] : 0.0F;
      }
    }
    ComputeTeam::sync();

    // With a gate, a slab makes the line of its own number. A warp takes four tokens at a time.
    constexpr int kLineLanes = kLineBytes / kChunkBytes;
    std::byte* lines = intermediate_at(job.call, tile, tile.first_slab + seat.group);
    const int chunk = seat.lane() % kLineLanes;
#pragma unroll 1
    for (int first = 4 * seat.warp; has_slab && first < tile.tokens; first += 16) {
      const int token = first + seat.lane() / kLineLanes;
      Run<WarpLanes> run{};
      run.map([&](float, int i) { return staged[token][chunk * WarpLanes::kChannels + i]; });
      emulation::round_intermediate(job, tile, run);
      std::byte* to = lines + token * kLineBytes + swizzled(token, chunk * kChunkBytes);
      if (token < tile.tokens) *reinterpret_cast<Bf16Chunk*>(to) = Bf16Chunk::of(run.at);
    }
    ComputeTeam::sync();  // The next tile stages in the same place.
    return true;
  }

  template <class Fragments>
  MOE_EP_DEVICE static void finish_gemm(const Job& job, const Tile& tile, Fragments fragments) {
    if (!job.emulation.rounds_activations()) return;
    const auto result = emulation::GemmResult::of(job, tile);
    fragments.for_each_pair([&](float& first, float& second) {
      result.finish(first);
      result.finish(second);
    });
  }
};

}  // namespace moe_ep::kernels::fused
