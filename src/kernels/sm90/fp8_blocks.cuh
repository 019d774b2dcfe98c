// Block FP8: weights with a scale per 128x128, e4m3 tokens with one per 128 channels.
//
// FP8 products accumulate with too few bits, and the scales change with every step. So each step
// goes into partial sums, which are then scaled into fp32. One warpgroup scales while the other
// multiplies, as long as nothing makes them wait for each other.
#pragma once

#include "kernels/sm90/fused.cuh"
#include "kernels/sm90/wide.cuh"

namespace moe_ep::kernels::sm90 {

/// Issues one step's four products into `partial`.
template <wgmma::Types kTypes, int kColumns>
MOE_EP_DEVICE void multiply_step(float (&partial)[kColumns / 2], wgmma::Operand rows,
                                 wgmma::Operand columns) {
#pragma unroll
  for (int byte = 0; byte < kLineBytes; byte += wgmma::kDepthBytes) {
    wgmma::multiply<kTypes, kColumns>(partial, rows + byte, columns + byte, byte > 0);
  }
}

template <bool kE5m2>
struct Fp8Block {
  static constexpr auto kWeightsByTokens = kE5m2 ? wgmma::Types::kE5m2ByE4m3 : wgmma::Types::kE4m3;
  static constexpr auto kTokensByWeights = kE5m2 ? wgmma::Types::kE4m3ByE5m2 : wgmma::Types::kE4m3;

  static constexpr ActivationFormat kActivation = ActivationFormat::kFp8;
  static constexpr int kSlabStepBytes = kOperandStepBytes;
  static constexpr int kSlabScaleBytes = kScalesPerStep * sizeof(float);
  static constexpr int kMostTokens = 128;
  static constexpr int kMostColumns = 96;
  static constexpr int kLeastCapacity = kMostTokens;
  static constexpr int kBlockStep = kMostTokens;
  static constexpr int kMostStages = 6;

  struct alignas(16) Scratch {
    float2 weight_scales[kMostStages][2][kScalesPerStep / 2];  ///< [stage][slab][], by octet.
    float token_scales[kMostStages][kMostTokens];
    float maxima[2][kMostColumns / kBatchTokens][kComputeWarps][kWarpThreads];  ///< By tile slot.
  };

  MOE_EP_HD static int stage_bytes(int tokens) {
    const int padded = tokens > kMostColumns ? kMostTokens : round_up(tokens, 16);
    return 2 * kSlabStepBytes + padded * kLineBytes;
  }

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
          multiply_step<kWeightsByTokens, kColumns>(partial[i], weights + (first + i) * wgmma::kRows * kLineBytes,
                                  tokens);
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

  template <int kSlabs, bool kTurns>
  MOE_EP_DEVICE static void multiply_wide(WideSums& sums, RingCursor<Fp8Block>& ring, int steps,
                                          bool gathered) {
    const Scratch& scratch = control_block<Fp8Block>().scratch;
    const Seat seat = Seat::here();
    float partial[kSlabRows / 2];
    wgmma::leave_undefined(partial);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const auto weights = wgmma::Operand::at(ring.weights());
      const auto tokens = wgmma::Operand::at(ring.tokens() + seat.group * wgmma::kRows * kLineBytes);
      float token_scales[2];
      ring.wait_operands(gathered);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        Turns{seat.group, kTurns}.take();
        wgmma::begin();
        multiply_step<kTokensByWeights, kSlabRows>(partial, tokens, weights + slab * kSlabStepBytes);
        wgmma::commit();
        Turns{seat.group, kTurns}.pass();
        if (slab == 0) {
          token_scales[0] = scratch.token_scales[ring.stage()][wide_token(seat, 0)];
          token_scales[1] = scratch.token_scales[ring.stage()][wide_token(seat, 1)];
        }
        const float2 weight = scratch.weight_scales[ring.stage()][slab][seat.quad / 2];
        const float scales[4] = {token_scales[0] * weight.x, token_scales[1] * weight.x,
                                 token_scales[0] * weight.y, token_scales[1] * weight.y};
        wgmma::wait<0>();
        if (slab == kSlabs - 1) ring.release(ring.stage());
        wgmma::pin<kSlabRows / 2>(partial);
#pragma unroll
        for (int i = 0; i < kSlabRows / 2; ++i) {
          sums[slab][i] = fmaf(partial[i], scales[i / 2 % 4], sums[slab][i]);
        }
        wgmma::pin<kSlabRows / 2>(sums[slab]);
      }
    }
  }

  /// A thread's part of one step of a wide tile's tokens.
  struct WideTokens {
    uint32_t fragments[kStepDepths][4];
    float scales[2];

    MOE_EP_DEVICE void load(const RingCursor<Fp8Block>& ring, uint32_t place, int token) {
      ring.wait_full();
#pragma unroll
      for (int depth = 0; depth < kStepDepths; ++depth) {
        ptx::load_matrices(fragments[depth], ring.tokens() + (place ^ depth * wgmma::kDepthBytes));
      }
      const float* stage_scales = control_block<Fp8Block>().scratch.token_scales[ring.stage()];
      scales[0] = stage_scales[token];
      scales[1] = stage_scales[token + 8];
    }
  };

  template <int kSlabs, int kWidth>
  MOE_EP_DEVICE static void multiply_wide_rs(WideSums& sums, RingCursor<Fp8Block>& ring, int steps) {
    constexpr int kBuffers = kSlabRows / kWidth;
    constexpr int kParts = kSlabs * kBuffers;
    const Scratch& scratch = control_block<Fp8Block>().scratch;
    const Seat seat = Seat::here();
    const int token = wide_token(seat, 0);
    const int row = token - seat.row + seat.lane() % 16;
    const uint32_t place = row * kLineBytes + swizzled(seat.lane(), seat.lane() / 16 * kChunkBytes);
    float partial[kBuffers][kWidth / 2];
#pragma unroll
    for (auto& buffer : partial) wgmma::leave_undefined(buffer);
    WideTokens tokens;
    tokens.load(ring, place, token);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto weights = wgmma::Operand::at(ring.weights());
      const auto issue = [&](int part) {
        Turns{seat.group, true}.take();
        wgmma::begin();
#pragma unroll
        for (int depth = 0; depth < kStepDepths; ++depth) {
          wgmma::multiply<kTokensByWeights, kWidth>(
              partial[part % kBuffers], tokens.fragments[depth],
              weights + (part * kWidth * kLineBytes + depth * wgmma::kDepthBytes), depth > 0);
        }
        wgmma::commit();
        Turns{seat.group, true}.pass();
      };
      if constexpr (kBuffers == 2) issue(0);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (part + kBuffers - 1 < kParts) issue(part + kBuffers - 1);
        const int slab = part / kBuffers;
        const float2 weight = scratch.weight_scales[ring.stage()][slab][seat.quad / 2];
        const float scales[4] = {tokens.scales[0] * weight.x, tokens.scales[1] * weight.x,
                                 tokens.scales[0] * weight.y, tokens.scales[1] * weight.y};
        if (part < kParts - 1) {
          wgmma::wait<kBuffers - 1>();
        } else {
          wgmma::wait<0>();
          ring.release(ring.stage());
          ring.advance();
          if (step + 1 < steps) tokens.load(ring, place, token);
        }
        wgmma::pin<kWidth / 2>(partial[part % kBuffers]);
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) {
          float& sum = sums[slab][part % kBuffers * (kWidth / 2) + i];
          sum = fmaf(partial[part % kBuffers][i], scales[i / 2 % 4], sum);
        }
        wgmma::pin<kSlabRows / 2>(sums[slab]);
      }
    }
  }

  MOE_EP_DEVICE static void run_wide_tile(const Params& params, const TileSlot<Fp8Block>& slot,
                                          RingCursor<Fp8Block>& ring) {
    const Job& job = params.job;
    const int steps = job.weight_layout.of(slot.tile.phase).steps;
    const bool gathered = slot.tile.phase == Phase::kFc1 && (params.experiment & 1) == 0;
    WideSums sums = {};
    if (slot.tile.slabs == 1) {
      multiply_wide<1, false>(sums, ring, steps, gathered);
    } else if ((params.experiment & 8) != 0) {
      multiply_wide<2, true>(sums, ring, steps, gathered);
    } else if ((params.experiment & 16) != 0) {
      multiply_wide_rs<2, 128>(sums, ring, steps);
    } else {
      multiply_wide<2, false>(sums, ring, steps, gathered);
    }
    trace<Fp8Block>(params, thread_id() / 128, 3);
    finish_wide_tile(job, slot, sums);
  }
};

}  // namespace moe_ep::kernels::sm90
