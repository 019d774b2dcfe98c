// 4-bit weights with FP8 activations: codes expand in registers to e4m3, and each step's partial
// sums are scaled into fp32 by their row's and their token's scale. As in block FP8, every
// instruction in the loop adds to its time, so a scale that never changes is applied after it.
#pragma once

#include "kernels/four_bit.h"
#include "kernels/sm90/engine.cuh"

namespace moe_ep::kernels::sm90 {

template <class Codec>
struct FourBitFp8 {
  static constexpr ActivationFormat kActivation = ActivationFormat::kFp8;
  static constexpr int kSlabStepBytes = sizeof(Fp8Step);
  static constexpr int kSlabScaleBytes = 0;
  // Scaling rows in the loop takes the registers of 32 tokens.
  static constexpr int kMostTokens = Codec::kSteadyRow != 0 ? 128 : 96;
  static constexpr int kMostColumns = kMostTokens;
  static constexpr int kLeastCapacity = kMostTokens;
  static constexpr int kBlockStep = 16;
  static constexpr int kNarrowFc1Percent = 0;
  static constexpr bool kHasSlowHalves = true;
  static constexpr int kWindowSlabs = 0;
  static constexpr int kMostStages = 6;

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
    Words<2> scales;  ///< By octet.

    MOE_EP_DEVICE void load_scales(const Fp8Step& stored, int thread, int half) {
      scales = reinterpret_cast<const Words<2>*>(&stored.scales[thread / 4])[half];
    }

    MOE_EP_DEVICE void load(const Fp8Step& stored, int thread, int half) {
      load_scales(stored, thread, half);
#pragma unroll
      for (int octet = 0; octet < 2; ++octet) {
        const Words<kStepDepths> codes = stored.codes[half][octet][thread];
#pragma unroll
        for (int depth = 0; depth < kStepDepths; ++depth) {
          const Words<2> values = Codec::expand(codes.at[depth], scales.at[octet], depth);
          fragments[depth][octet] = values.at[0];
          fragments[depth][2 + octet] = values.at[1];
        }
      }
      wgmma::pin(fragments);
    }

    template <int kColumns, int kSize>
    MOE_EP_DEVICE void multiply(float (&partial)[kSize], wgmma::Operand tokens) {
      wgmma::begin();
#pragma unroll
      for (int depth = 0; depth < kStepDepths; ++depth) {
        wgmma::multiply<wgmma::Types::kE4m3, kColumns>(
            partial, fragments[depth], tokens + depth * wgmma::kDepthBytes, depth > 0);
      }
      wgmma::commit();
    }

    /// Multiplies in the scales of the steady rows, or of the others.
    template <int kCount, int kSize>
    MOE_EP_DEVICE void scale_rows(float (&values)[kSize], bool steady) const {
      const auto factor = [&](int octet) {
        const bool applies = ((scales.at[octet] & Codec::kSteadyRow) != 0) == steady;
        return applies ? Codec::row_scale(scales.at[octet]) : 1.0F;
      };
      const float factors[2] = {factor(0), factor(1)};
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] *= factors[i / 2 % 2];
    }

    /// Adds the partial sums of `kColumns` tokens, from token `kFirst` on.
    template <int kColumns, int kFirst = 0, int kSize>
    MOE_EP_DEVICE void add(float (&sums)[kMostColumns / 2], float (&partial)[kSize],
                           const float2* token_scales) const {
      wgmma::pin<kColumns / 2>(partial);
      const bool steady = (scales.at[0] & scales.at[1] & Codec::kSteadyRow) != 0;
      if (kColumns <= 16 || Codec::kSteadyRow == 0 || !__all_sync(kAllLanes, steady)) {
        scale_rows<kColumns / 2>(partial, false);
        wgmma::pin<kColumns / 2>(partial);
      }
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        const float2 token = token_scales[kFirst / 2 + i / 4 * 4];
        float& sum = sums[kFirst / 2 + i];
        sum = fmaf(partial[i], i % 2 == 0 ? token.x : token.y, sum);
      }
      wgmma::pin<(kFirst + kColumns) / 2>(sums);
    }
  };

  template <int kColumns>
  MOE_EP_DEVICE static void multiply_columns(float (&sums)[2][kMostColumns / 2],
                                             RingCursor<FourBitFp8>& ring, int steps,
                                             bool gathered) {
    // As registers allow: both halves in flight, or one, or one in two parts.
    constexpr int kPartials = kColumns <= 64 ? 2 : 1;
    constexpr int kPart = kColumns <= 96 ? kColumns : 64;
    constexpr int kRest = kColumns - kPart;
    const Scratch& scratch = control_block<FourBitFp8>().scratch;
    const Seat seat = Seat::here();
    const int thread = kWarpThreads * seat.warp + seat.lane();
    float partial[kPartials][kPart / 2];
#pragma unroll
    for (auto& half : partial) wgmma::leave_undefined(half);
#pragma unroll 1
    for (int left = steps;; ring.advance()) {
      const auto tokens = wgmma::Operand::at(ring.tokens());
      const Fp8Step& stored = ring.template slab<Fp8Step>(seat.group);
      const auto* token_scales =
          reinterpret_cast<const float2*>(scratch.token_scales[ring.stage()]) + seat.quad;
      Expanded weights[2];
      const auto finish = [&](int half) {
        auto& own = partial[half % kPartials];
        weights[half].template add<kPart>(sums[half], own, token_scales);
        if constexpr (kRest > 0) {
          weights[half].template multiply<kRest>(own, tokens + kPart * kLineBytes);
          if (half == 0) weights[1].load(stored, thread, 1);
          wgmma::wait<0>();
          weights[half].template add<kRest, kPart>(sums[half], own, token_scales);
        }
      };
      ring.wait_operands(gathered);
      weights[0].load(stored, thread, 0);
      weights[0].template multiply<kPart>(partial[0], tokens);
      if constexpr (kRest == 0) weights[1].load(stored, thread, 1);
      if constexpr (kPartials == 2) weights[1].template multiply<kPart>(partial[1], tokens);
      wgmma::wait<kPartials - 1>();
      finish(0);
      if constexpr (kPartials == 1) weights[1].template multiply<kPart>(partial[0], tokens);
      wgmma::wait<0>();
      finish(1);
      if (--left == 0) break;
      ring.release(ring.stage());
    }
#pragma unroll
    for (int half = 0; Codec::kSteadyRow != 0 && half < 2; ++half) {
      Expanded last;  // Read again, so that the loop need not keep it.
      last.load_scales(ring.template slab<Fp8Step>(seat.group), thread, half);
      last.template scale_rows<kColumns / 2>(sums[half], true);
    }
    ring.release(ring.stage());
    ring.advance();
  }
};

}  // namespace moe_ep::kernels::sm90
