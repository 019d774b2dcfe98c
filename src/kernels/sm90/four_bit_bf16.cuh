// 4-bit or 8-bit weights with bf16 activations: codes and scales expand in registers into wgmma's
// A operand.
#pragma once

#include "kernels/four_bit.h"
#include "kernels/sm90/engine.cuh"

namespace moe_ep::kernels::sm90 {

/// Issues the products of one half of a step.
template <int kColumns, int kSize>
MOE_EP_DEVICE void multiply_expanded(float (&sums)[kSize], uint32_t (&weights)[kStepDepths][4],
                                     wgmma::Operand tokens) {
  wgmma::begin();
#pragma unroll
  for (int depth = 0; depth < kStepDepths; ++depth) {
    wgmma::multiply<wgmma::Types::kBf16, kColumns>(sums, weights[depth],
                                                   tokens + depth * wgmma::kDepthBytes, true);
  }
  wgmma::commit();
}

template <class Codec>
struct FourBitBf16 {
  using Step = typename Codec::Step;
  using Codes = typename Step::Codes;

  static constexpr bool kHasBytes = std::is_same_v<Step, ByteStep>;

  static constexpr ActivationFormat kActivation = ActivationFormat::kBf16;
  static constexpr int kSlabStepBytes = sizeof(Step);
  static constexpr int kSlabScaleBytes = 0;
  static constexpr int kMostTokens = 128;
  static constexpr int kMostColumns = kMostTokens;
  static constexpr int kMostNarrow = 96;
  static constexpr int kUnsetColumns = kMostNarrow;
  static constexpr int kLeastCapacity = kMostTokens;
  static constexpr int kBlockStep = 16;
  static constexpr int kNarrowFc1Percent = 50;
  static constexpr bool kHasSlowHalves = true;
  static constexpr int kWindowSlabs = 0;
  static constexpr int kStageSteps = kHasBytes ? 1 : 2;  // Short steps' barriers count.
  static constexpr int kMostStages = 10;
  static constexpr bool kRowFactors = kHasBytes;

  struct Scratch {};

  MOE_EP_HD static int stage_bytes(int tokens) {
    return weight_bytes(kStageSteps * kSlabStepBytes) +
           kStageSteps * round_up(tokens, 16) * kLineBytes;
  }

  MOE_EP_DEVICE static void expand(uint32_t (&weights)[kStepDepths][4], const Codes& codes,
                                   const typename Step::Scales& scales, int half) {
#pragma unroll
    for (int depth = 0; depth < kStepDepths; ++depth) {
      const Fragment fragment = Codec::expand(codes.at[depth], scales, half, depth);
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[depth][i] = fragment.at[i];
    }
    wgmma::pin(weights);
  }

  /// A narrow tile has registers for all four halves of a stage, so it waits once a stage.
  template <int kColumns, class Format>
  MOE_EP_DEVICE static void multiply_narrow(ColumnSums<Format>& sums, RingCursor<Format>& ring,
                                            int steps, bool gathered) {
    const Seat seat = Seat::here();
    const int thread = kWarpThreads * seat.warp + seat.lane();
    uint32_t weights[4][kStepDepths][4];
    Codes codes[4];
    typename Step::Scales scales[2];
    const auto load = [&](int step) {
      const Step& stored = ring.template slab<Step>(seat.group, step);
      scales[step] = stored.scales[thread / 4];
      codes[2 * step] = stored.load(0, thread);
      codes[2 * step + 1] = stored.load(1, thread);
    };
    const auto expand_half = [&](int i) { expand(weights[i], codes[i], scales[i / 2], i % 2); };

    ring.wait_operands(gathered);
    load(0);
    load(1);
    expand_half(0);
    expand_half(1);
#pragma unroll 1
    for (; steps > 1; steps -= 2) {
      const RingCursor<Format> own = ring;
      ring.advance();
      const auto multiply = [&](int i) {
        multiply_expanded<kColumns>(sums[i % 2], weights[i], wgmma::Operand::at(own.tokens(i / 2)));
      };
      multiply(0);
      multiply(1);
      expand_half(2);
      expand_half(3);
      if (steps > 2) ring.wait_operands(gathered);
      load(0);
      load(1);
      multiply(2);
      multiply(3);
      wgmma::wait<2>();
      expand_half(0);
      expand_half(1);
      wgmma::hold(own.stage());
      wgmma::wait<0>();
      ring.release(own.stage());
    }
#pragma unroll 1
    for (; steps > 0; --steps) {  // An odd one.
      multiply_expanded<kColumns>(sums[0], weights[0], wgmma::Operand::at(ring.tokens(0)));
      multiply_expanded<kColumns>(sums[1], weights[1], wgmma::Operand::at(ring.tokens(0)));
      wgmma::wait<0>();
      ring.release(ring.stage());
      ring.advance();
    }
    wgmma::pin<kColumns / 2>(sums[0]);
    wgmma::pin<kColumns / 2>(sums[1]);
  }

  template <int kColumns, class Format>
  MOE_EP_DEVICE static void multiply_columns(ColumnSums<Format>& sums, RingCursor<Format>& ring,
                                             int steps, bool gathered) {
    if constexpr (kStageSteps == 2 && kColumns <= kMostNarrow &&
                  Format::kMostTokens == kMostTokens) {
      multiply_narrow<kColumns>(sums, ring, steps, gathered);
    } else {
      multiply_by_halves<kColumns>(sums, ring, steps, gathered);
    }
  }

  /// The next half, of this step or the next, expands while one is multiplied. No product stays in
  /// flight from step to step, or the compiler would serialise them all.
  template <int kColumns, class Format>
  MOE_EP_DEVICE static void multiply_by_halves(ColumnSums<Format>& sums, RingCursor<Format>& ring,
                                               int steps, bool gathered) {
    const Seat seat = Seat::here();
    const int thread = kWarpThreads * seat.warp + seat.lane();
    uint32_t weights[2][kStepDepths][4];
    Codes codes[2];
    typename Step::Scales scales;
    const auto load = [&](const RingCursor<Format>& at, int step) {
      const Step& stored = at.template slab<Step>(seat.group, step);
      scales = stored.scales[thread / 4];
      codes[0] = stored.load(0, thread);
      codes[1] = stored.load(1, thread);
    };

    ring.wait_operands(gathered);
    load(ring, 0);
    expand(weights[0], codes[0], scales, 0);
#pragma unroll 1
    for (; steps > 0; steps -= kStageSteps) {
      const RingCursor<Format> own = ring;
      ring.advance();
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step) {
        if (step > 0 && step >= steps) break;
        const auto tokens = wgmma::Operand::at(own.tokens(step));
        const Codes second_codes = codes[1];
        const typename Step::Scales second_scales = scales;
        // Past the last step this is whatever the stage holds, for nobody.
        if (step + 1 < kStageSteps) {
          load(own, step + 1);
        } else {
          if (steps > kStageSteps) ring.wait_operands(gathered);
          load(ring, 0);
        }
        multiply_expanded<kColumns>(sums[0], weights[0], tokens);
        expand(weights[1], second_codes, second_scales, 1);
        multiply_expanded<kColumns>(sums[1], weights[1], tokens);
        wgmma::wait<1>();
        expand(weights[0], codes[0], scales, 0);
        wgmma::wait<0>();
      }
      ring.release(own.stage());
    }
    wgmma::pin<kColumns / 2>(sums[0]);
    wgmma::pin<kColumns / 2>(sums[1]);
  }
};

/// Larger blocks expand the weights less often. They have a kernel of their own, since their code
/// costs decode up to 6%.
template <class Usual>
struct LargeBlocks : Usual {
  static constexpr int kMostTokens = 160;
  static constexpr int kMostColumns = kMostTokens;
};

}  // namespace moe_ep::kernels::sm90
