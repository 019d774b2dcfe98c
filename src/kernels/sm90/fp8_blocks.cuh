// Block FP8: weights with a scale per 128x128, e4m3 tokens with one per 128 channels.
//
// FP8 products accumulate with too few bits, and the scales change with every step. So each step
// goes into partial sums, which are then scaled into fp32. A wide step takes about 1,300 cycles:
// 1,024 of products and one for each FFMA. Tokens in registers, 64-column products in a pipeline
// and warpgroups taking turns all measured the same or worse.
#pragma once

#include "kernels/sm90/engine.cuh"
#include "kernels/sm90/wide_loop.cuh"

namespace moe_ep::kernels::sm90 {

template <bool kE5m2, bool kPaired = false, Storage kWhere = Storage::kPacked>
struct Fp8Block {
  static constexpr Storage kStorage = kWhere;
  static constexpr auto kWeightsByTokens = kE5m2 ? wgmma::Types::kE5m2ByE4m3 : wgmma::Types::kE4m3;
  static constexpr auto kTokensByWeights = kE5m2 ? wgmma::Types::kE4m3ByE5m2 : wgmma::Types::kE4m3;

  static constexpr ActivationFormat kActivation = ActivationFormat::kFp8;
  static constexpr int kSlabStepBytes = kOperandStepBytes;
  static constexpr int kSlabScaleBytes = kScalesPerStep * sizeof(float);
  static constexpr int kMostTokens = 128;
  static constexpr int kMostColumns = 96;
  static constexpr int kUnsetColumns = 0;
  static constexpr int kLeastCapacity = kMostTokens;
  static constexpr int kBlockStep = kMostTokens;
  static constexpr int kNarrowFc1Percent = 0;
  static constexpr bool kHasSlowHalves = false;
  static constexpr int kWindowSlabs = 4;
  static constexpr int kStageSteps = 1;
  static constexpr int kMostStages = 6;
  static constexpr bool kRowFactors = true;

  struct alignas(16) LoneScratch {
    float2 weight_scales[kMostStages][2][kScalesPerStep / 2];  ///< [stage][slab][], by octet.
    float token_scales[kMostStages][kMostTokens];
    float maxima[2][kMostColumns / kBatchTokens][kComputeWarps][kWarpThreads];  ///< By tile entry.
  };
  /// Only pairs offload their fence. A lone block mostly waits for L2 anyway.
  struct PairedScratch : LoneScratch {
    ptx::Mbarrier gathered[kMostStages];
    PairMailbox pair;
  };
  using Scratch = std::conditional_t<kPaired, PairedScratch, LoneScratch>;

  MOE_EP_HD static int stage_bytes(int tokens) {
    const int padded = tokens > kMostColumns ? kMostTokens : round_up(tokens, 16);
    return 2 * kSlabStepBytes + padded * kLineBytes;
  }

  MOE_EP_DEVICE static int scale_place(int token) { return token; }

  template <int kColumns>
  MOE_EP_DEVICE static void multiply_columns(float (&sums)[2][kMostColumns / 2],
                                             RingCursor<Fp8Block>& ring, int steps, bool gathered) {
    constexpr int kHalvesAtOnce = kColumns <= 64 ? 2 : 1;  // As registers allow.
    const Scratch& scratch = control_block<Fp8Block>().scratch;
    const Seat seat = Seat::here();
    float partial[kHalvesAtOnce][kColumns / 2];
#pragma unroll
    for (auto& half : partial) wgmma::leave_undefined(half);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const auto weights = wgmma::Operand::at(ring.weights() + seat.group * kSlabStepBytes);
      const auto tokens = wgmma::Operand::at(ring.tokens());
      float scales[kColumns / 2];
      ring.wait_operands(gathered);
#pragma unroll
      for (int first = 0; first < 2; first += kHalvesAtOnce) {
        wgmma::begin();
#pragma unroll
        for (int i = 0; i < kHalvesAtOnce; ++i) {
          multiply_step<kWeightsByTokens, kColumns>(
              partial[i], weights + (first + i) * wgmma::kRows * kLineBytes, tokens);
        }
        wgmma::commit();
        if (first == 0) {
          const float2 weight = scratch.weight_scales[ring.stage()][seat.group][seat.row / 4];
          const auto* pairs = reinterpret_cast<const float2*>(scratch.token_scales[ring.stage()]);
#pragma unroll
          for (int j = 0; j < kColumns / 8; ++j) {
            const float2 token = pairs[4 * j + seat.quad];
            scales[4 * j] = token.x * weight.x;
            scales[4 * j + 1] = token.y * weight.x;
            scales[4 * j + 2] = token.x * weight.y;
            scales[4 * j + 3] = token.y * weight.y;
          }
        }
        wgmma::wait<0>();
        if (first + kHalvesAtOnce == 2) ring.release(ring.stage());
#pragma unroll
        for (int i = 0; i < kHalvesAtOnce; ++i) {
          wgmma::pin<kColumns / 2>(partial[i]);
#pragma unroll
          for (int c = 0; c < kColumns / 2; ++c) {
            sums[first + i][c] = fmaf(partial[i][c], scales[c], sums[first + i][c]);
          }
          wgmma::pin<kColumns / 2>(sums[first + i]);
        }
      }
    }
  }

  MOE_EP_DEVICE static float2 weight_scales(int stage, int slab, Seat seat) {
    return control_block<Fp8Block>().scratch.weight_scales[stage][slab][seat.quad / 2];
  }

  MOE_EP_DEVICE static void run_wide(const Params& params, const TileEntry<Fp8Block>& entry,
                                     RingCursor<Fp8Block>& ring) {
    run_wide_tile(params, entry, ring, [](WideFragments /*fragments*/) {});
  }
};

}  // namespace moe_ep::kernels::sm90
