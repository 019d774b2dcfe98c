// bf16 weights in 12 bits, which expand in registers into wgmma's A operand.
#pragma once

#include "kernels/encodings/bf16_in_12_bits.h"
#include "kernels/sm90/four_bit_bf16.cuh"

namespace moe_ep::kernels::sm90 {

struct TwelveBitBf16 {
  using Step = encodings::Bf16In12Bits::Step;
  using Half = encodings::Bf16In12Bits::Half;

  static constexpr ActivationFormat kActivation = ActivationFormat::kBf16;
  static constexpr int kSlabStepBytes = sizeof(Step);
  static constexpr int kSlabScaleBytes = 0;
  static constexpr int kMostTokens = 160;
  static constexpr int kMostColumns = kMostTokens;
  static constexpr int kLeastCapacity = 128;
  static constexpr int kBlockStep = 16;
  static constexpr int kNarrowFc1Percent = 200;
  static constexpr bool kHasSlowHalves = false;
  static constexpr int kWindowSlabs = 6;
  static constexpr int kStageSteps = 1;
  static constexpr int kMostStages = 8;

  struct Scratch {
    Pool<const std::byte> pools[kComputeWarps];  ///< Of each warp's slab. Few steps need it.
  };

  MOE_EP_HD static int stage_bytes(int tokens) {
    return weight_bytes(kSlabStepBytes) + round_up(tokens, 16) * kLineBytes;
  }

  template <class Format>
  MOE_EP_DEVICE static Pool<const std::byte>& own_pool() {
    return control_block<Format>().scratch.pools[thread_id() / kWarpThreads];
  }

  template <class Format>
  MOE_EP_DEVICE static void begin_tile(const Job& job, const TileEntry<Format>& entry) {
    const Tile& tile = entry.tile;
    const int slab = tile.first_slab + Seat::here().group;
    if (lane_id() == 0)
      own_pool<Format>() = job.weight_layout.of(tile.phase).pool(job.weights_of(tile), slab);
    __syncwarp();
  }

  MOE_EP_DEVICE static void expand(uint32_t (&weights)[kStepDepths][4], const Half& half) {
#pragma unroll
    for (int depth = 0; depth < kStepDepths; ++depth) {
      const Fragment fragment = half.expand(depth);
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[depth][i] = fragment.at[i];
    }
    wgmma::pin(weights);
  }

  /// As for 4-bit weights, the next half expands while one is multiplied.
  template <int kColumns, class Format>
  MOE_EP_DEVICE static void multiply_columns(float (&sums)[2][kMostColumns / 2],
                                             RingCursor<Format>& ring, int steps, bool gathered) {
    const Seat seat = Seat::here();
    const int thread = kWarpThreads * seat.warp + seat.lane();
    // Past the last step this is whatever the stage holds, for nobody.
    const auto load = [&](int half, bool is_wanted) {
      return Half::load(
          ring.template slab<Step>(seat.group), half, thread,
          [&](bool is_marked) { return __any_sync(kAllLanes, is_marked && is_wanted) != 0; },
          [] { return own_pool<Format>(); });
    };
    uint32_t weights[2][kStepDepths][4];
    ring.wait_operands(gathered);
    expand(weights[0], load(0, true));
#pragma unroll 1
    for (; steps > 0; --steps) {
      const auto tokens = wgmma::Operand::at(ring.tokens());
      const int stage = ring.stage();
      multiply_expanded<kColumns>(sums[0], weights[0], tokens);
      expand(weights[1], load(1, true));
      multiply_expanded<kColumns>(sums[1], weights[1], tokens);
      ring.advance();
      if (steps > 1) ring.wait_operands(gathered);
      const Half next = load(0, steps > 1);
      wgmma::wait<1>();
      expand(weights[0], next);
      wgmma::wait<0>();
      ring.release(stage);
    }
    wgmma::pin<kColumns / 2>(sums[0]);
    wgmma::pin<kColumns / 2>(sums[1]);
  }
};

}  // namespace moe_ep::kernels::sm90
