// 4-bit weights with FP8 activations: codes expand in registers to e4m3, and each step's partial
// sums are scaled into fp32 by their row's and their token's scale.
#pragma once

#include "kernels/four_bit.h"
#include "kernels/sm90/fused.cuh"

#ifndef MOE_EP_NARROW
#define MOE_EP_NARROW 64
#endif

namespace moe_ep::kernels::sm90 {

template <class Codec>
struct FourBitFp8 {
  static constexpr ActivationFormat kActivation = ActivationFormat::kFp8;
  static constexpr int kSlabStepBytes = sizeof(Fp8Step);
  static constexpr int kSlabScaleBytes = 0;
  static constexpr int kMostTokens = 96;
  static constexpr int kMostColumns = kMostTokens;
  static constexpr int kLeastCapacity = kMostTokens;
  static constexpr int kBlockStep = 16;
  static constexpr int kMostStages = 10;

  struct alignas(16) Scratch {
    float token_scales[kMostStages][kMostTokens];
    float maxima[2][kMostColumns / kBatchTokens][kComputeWarps][kWarpThreads];  ///< By tile slot.
  };

  MOE_EP_HD static int stage_bytes(int tokens) {
    return weight_bytes(kSlabStepBytes) + round_up(tokens, 16) * kLineBytes;
  }

  /// A thread's part of one half of a step, ready to be multiplied.
  struct Expanded {
    uint32_t fragments[kStepDepths][4];
    float row_scales[2];

    MOE_EP_DEVICE void load(const Fp8Step& stored, int thread, int half) {
      const auto scales = reinterpret_cast<const Words<2>*>(&stored.scales[thread / 4])[half];
#pragma unroll
      for (int octet = 0; octet < 2; ++octet) {
        const Words<kStepDepths> codes = stored.codes[half][octet][thread];
        row_scales[octet] = Codec::row_scale(scales.at[octet]);
#pragma unroll
        for (int depth = 0; depth < kStepDepths; ++depth) {
          const Words<2> values = Codec::expand(codes.at[depth], scales.at[octet], depth);
          fragments[depth][octet] = values.at[0];
          fragments[depth][2 + octet] = values.at[1];
        }
      }
      wgmma::pin(fragments);
    }
  };

  template <int kColumns>
  MOE_EP_DEVICE static void multiply(float (&partial)[kColumns / 2], Expanded& weights,
                                     wgmma::Operand tokens, int depth) {
    wgmma::multiply<wgmma::Types::kE4m3, kColumns>(partial, weights.fragments[depth],
                                                   tokens + depth * wgmma::kDepthBytes, depth > 0);
  }

  template <int kColumns>
  MOE_EP_DEVICE static void add_scaled(float (&sums)[kMostColumns / 2],
                                       float (&partial)[kColumns / 2], const Expanded& weights,
                                       int stage, int quad) {
    const float* token_scales = control_block<FourBitFp8>().scratch.token_scales[stage];
    wgmma::pin<kColumns / 2>(partial);
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const float2 token = reinterpret_cast<const float2*>(token_scales)[4 * j + quad];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[4 * j + i] = fmaf(partial[4 * j + i] * weights.row_scales[i / 2],
                               i % 2 == 0 ? token.x : token.y, sums[4 * j + i]);
      }
    }
    wgmma::pin<kColumns / 2>(sums);
  }

  /// Narrow products are over so soon that waiting for them is the cost: both halves go at once.
  template <int kColumns>
  MOE_EP_DEVICE static void multiply_narrow(float (&sums)[2][kMostColumns / 2],
                                            RingCursor<FourBitFp8>& ring, int steps, bool gathered) {
    const Seat seat = Seat::here();
    const int thread = kWarpThreads * seat.warp + seat.lane();
    float partial[2][kColumns / 2];
    wgmma::leave_undefined(partial[0]);
    wgmma::leave_undefined(partial[1]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const auto tokens = wgmma::Operand::at(ring.tokens());
      Expanded weights[2];
      ring.wait_operands(gathered);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        weights[half].load(ring.template slab<Fp8Step>(seat.group), thread, half);
        wgmma::begin();
#pragma unroll
        for (int depth = 0; depth < kStepDepths; ++depth) {
          multiply<kColumns>(partial[half], weights[half], tokens, depth);
        }
        wgmma::commit();
      }
      wgmma::wait<1>();
      add_scaled<kColumns>(sums[0], partial[0], weights[0], ring.stage(), seat.quad);
      wgmma::wait<0>();
      add_scaled<kColumns>(sums[1], partial[1], weights[1], ring.stage(), seat.quad);
      ring.release(ring.stage());
    }
  }

  /// The next half, of this step or the next, expands while one is multiplied.
  template <int kColumns>
  MOE_EP_DEVICE static void multiply_columns(float (&sums)[2][kMostColumns / 2],
                                             RingCursor<FourBitFp8>& ring, int steps,
                                             bool gathered) {
    if constexpr (kColumns <= MOE_EP_NARROW) return multiply_narrow<kColumns>(sums, ring, steps, gathered);
    const Seat seat = Seat::here();
    const int thread = kWarpThreads * seat.warp + seat.lane();
    float partial[kColumns / 2];
    wgmma::leave_undefined(partial);
    Expanded weights[2];
    ring.wait_operands(gathered);
    weights[0].load(ring.template slab<Fp8Step>(seat.group), thread, 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int stage = ring.stage();
      const auto tokens = wgmma::Operand::at(ring.tokens());
      const Fp8Step* stored[2] = {nullptr, &ring.template slab<Fp8Step>(seat.group)};
      // Waiting here leaves the compiler one block in which to interleave the rest. Past the last
      // step, whatever the stage holds is expanded, for nobody.
      ring.advance();
      if (step + 1 < steps) ring.wait_operands(gathered);
      stored[0] = &ring.template slab<Fp8Step>(seat.group);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        wgmma::begin();
#pragma unroll
        for (int depth = 0; depth < kStepDepths; ++depth) {
          multiply<kColumns>(partial, weights[half], tokens, depth);
        }
        wgmma::commit();
        weights[1 - half].load(*stored[1 - half], thread, 1 - half);
        wgmma::wait<0>();
        add_scaled<kColumns>(sums[half], partial, weights[half], stage, seat.quad);
      }
      ring.release(stage);
    }
  }
};

}  // namespace moe_ep::kernels::sm90
