// How Hopper moves and multiplies a tile: bulk copies and wgmma. See `Engine` in fused/body.cuh.
//
// Its formats also have:
//   kSlabScaleBytes        what is loaded with one step of one slab
//   multiply_columns<N>    the main loop
//   run_wide_tile          for blocks past kMostColumns, if there are any
#pragma once

#include "kernels/fused/body.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace moe_ep::kernels::sm90 {

using namespace fused;

// A thread starts with 168 registers. Fewer than 56 would slow the token gather.
inline constexpr int kComputeRegisters = 224;
inline constexpr int kLoadRegisters = 56;

/// Runs `Format::multiply_columns` at the least width that holds the tile's tokens.
template <class Format, int kLeast = 0, int kMost = Format::kMostColumns / 16>
MOE_EP_DEVICE void multiply_at_width(int tokens, ColumnSums<Format>& sums, RingCursor<Format>& ring,
                                     int steps, bool gathered) {
  constexpr auto kWidthOf = [](int sixteens) { return sixteens == 0 ? 8 : 16 * sixteens; };
  if constexpr (kLeast == kMost) {
    constexpr int kColumns = kWidthOf(kLeast);
    wgmma::clear<kColumns / 2>(sums[0]);
    wgmma::clear<kColumns / 2>(sums[1]);
    Format::template multiply_columns<kColumns>(sums, ring, steps, gathered);
    if constexpr (Format::kActivation == ActivationFormat::kFp8) {
      // Sums that are never set hold registers through the loop, where partial sums need them.
#pragma unroll
      for (int i = kColumns / 2; i < Format::kMostColumns / 2; ++i) sums[0][i] = sums[1][i] = 0;
    }
  } else {
    constexpr int kMiddle = (kLeast + kMost) / 2;
    if (tokens <= kWidthOf(kMiddle)) {
      multiply_at_width<Format, kLeast, kMiddle>(tokens, sums, ring, steps, gathered);
    } else {
      multiply_at_width<Format, kMiddle + 1, kMost>(tokens, sums, ring, steps, gathered);
    }
  }
}

/// All eight warps: multiplies one tile as its steps arrive, and stores the result.
template <class Emulator, class Format>
MOE_EP_DEVICE void run_column_tile(const Params& params, const TileSlot<Format>& slot,
                                   RingCursor<Format>& ring) {
  constexpr bool kFp8 = Format::kActivation == ActivationFormat::kFp8;
  const Job& job = params.job;
  const int steps = job.weight_layout.of(slot.tile.phase).steps;
  const bool has_slab = Seat::here().group < slot.tile.slabs;
  ColumnSums<Format> sums;
  wgmma::leave_undefined(sums[0]);
  wgmma::leave_undefined(sums[1]);
  if (has_slab) {
    multiply_at_width<Format>(slot.tile.tokens, sums, ring, steps, slot.tile.phase == Phase::kFc1);
  } else {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_full();
      ring.release(ring.stage());
    }
    if constexpr (kFp8) {
      wgmma::clear<Format::kMostColumns / 2>(sums[0]);
      wgmma::clear<Format::kMostColumns / 2>(sums[1]);
    }
  }
  store_column_tile<Emulator>(params, slot, sums, has_slab);
}

template <class Format>
struct Engine {
  using Cursor = RingCursor<Format>;
  using WeightCursor = Cursor;

  static constexpr bool kCopiesInBulk = true;

  MOE_EP_DEVICE static void init_barriers() { ptx::fence_async_shared(); }
  MOE_EP_DEVICE static void begin_loading() { ptx::lower_registers<kLoadRegisters>(); }
  MOE_EP_DEVICE static void begin_tiles() { ptx::raise_registers<kComputeRegisters>(); }

  /// Small blocks leave room for more stages. A format's limit keeps about 100 KB of weights in
  /// flight: more gained nothing, and delayed the first tokens by up to 5 us.
  MOE_EP_DEVICE static void shape_ring(const Params& params) {
    Control<Format>& control = control_block<Format>();
    control.stage_bytes = Format::stage_bytes(control.plan.schedule.most_tokens);
    control.stages = smaller(Format::kMostStages, params.ring_bytes / control.stage_bytes);
  }

  /// Loads a tile's weights, and returns the next ticket. The whole warp runs the loop, which lets
  /// the compiler keep it in uniform registers: at 4 bits it has only 600 cycles a step.
  MOE_EP_DEVICE static int load_tile_weights(const Job& job, const Tile& tile,
                                             RingCursor<Format>& ring) {
    const auto agreed = [](auto value) { return __shfl_sync(kAllLanes, value, 0); };
    const MatrixLayout& matrix = job.weight_layout.of(tile.phase);
    const auto expert = reinterpret_cast<uint64_t>(job.weights_of(tile));
    uint64_t codes = agreed(expert + matrix.codes_at(tile.first_slab, 0));
    uint64_t scales = agreed(expert + matrix.scales_at(tile.first_slab, 0));
    const int steps = agreed(matrix.steps);
    const int slabs = agreed(tile.slabs);
    const int scale_stride = agreed(matrix.slabs) * Format::kSlabScaleBytes;
    const uint64_t policy =
        agreed(tile.shares_weights ? ptx::evict_normal_policy() : ptx::evict_first_policy());
    int ticket = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      // Early enough to hide the round trip, and no earlier, which would unbalance the SMs.
      if (step == steps - 1 && lane_id() == 0) {
        ticket = protocol::take_ticket(job.call.counters().tile_ticket);
      }
      __syncwarp();
      ring.wait_empty();
      if (ptx::elect_one()) {
        ring.full().arrive_expecting_bytes(slabs *
                                           (Format::kSlabStepBytes + Format::kSlabScaleBytes));
        ptx::copy_bulk(ring.weights(), codes, Format::kSlabStepBytes, ring.full(), policy);
        if (slabs == 2) {
          ptx::copy_bulk(ring.weights() + Format::kSlabStepBytes,
                         codes + steps * Format::kSlabStepBytes, Format::kSlabStepBytes,
                         ring.full(), policy);
        }
        if constexpr (Format::kSlabScaleBytes > 0) {
          const auto* to = control_block<Format>().scratch.weight_scales[ring.stage()];
          ptx::copy_bulk(ptx::shared_address(to), scales, slabs * Format::kSlabScaleBytes,
                         ring.full(), ptx::evict_normal_policy());
        }
      }
      codes += Format::kSlabStepBytes;
      scales += scale_stride;
    }
    return ticket;
  }

  /// Loads an fc2 tile's tokens, which fc1 left in order and swizzled.
  MOE_EP_DEVICE static void copy_middle(const Params& params, const Tile& tile,
                                        RingCursor<Format>& ring) {
    const Call& call = params.job.call;
    const int tokens = tile.tokens;
    const bool first_warp = warp_id() == kFirstTokenThread / kWarpThreads;
    size_t line = protocol::middle_line(tile, call.layout.middle_lines, 0);
#pragma unroll 1
    for (int step = 0; step < call.layout.middle_lines; ++step, ring.advance(), line += tokens) {
      ring.wait_empty();
      if (first_warp && ptx::elect_one()) {
        ring.full().expect_bytes(tokens * kLineBytes);
        ptx::copy_bulk(
            ring.tokens(),
            reinterpret_cast<uint64_t>(call.local + call.layout.middle + line * kLineBytes),
            tokens * kLineBytes, ring.full(), ptx::evict_normal_policy());
      }
      if constexpr (Format::kActivation == ActivationFormat::kFp8) {
        float* scales = control_block<Format>().scratch.token_scales[ring.stage()];
#pragma unroll 1
        for (int token = TokenTeam::index(); token < tokens; token += kTokenThreads) {
          ptx::copy_4(ptx::shared_address(scales + token),
                      call.local_at<float>(call.layout.middle_scales) + line + token);
        }
      }
      ring.full().arrive_after_copies();
    }
  }

  template <class Emulator>
  MOE_EP_DEVICE static void run_tile(const Params& params, const TileSlot<Format>& slot,
                                     Cursor& ring) {
    if (Format::kMostColumns == Format::kMostTokens || slot.tile.tokens <= Format::kMostColumns) {
      run_column_tile<Emulator>(params, slot, ring);
    } else if constexpr (Format::kMostColumns < Format::kMostTokens) {
      Format::run_wide_tile(params, slot, ring);
    }
  }
};

}  // namespace moe_ep::kernels::sm90
