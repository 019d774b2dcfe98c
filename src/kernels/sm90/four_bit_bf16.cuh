// 4-bit weights with bf16 activations: codes and scales expand in registers into wgmma's A operand.
#pragma once

#include "kernels/four_bit.h"
#include "kernels/sm90/engine.cuh"

namespace moe_ep::kernels::sm90 {

template <class Codec>
struct FourBitBf16 {
  using Step = typename Codec::Step;

  static constexpr ActivationFormat kActivation = ActivationFormat::kBf16;
  static constexpr int kSlabStepBytes = sizeof(Step);
  static constexpr int kSlabScaleBytes = 0;
  static constexpr int kMostTokens = 128;
  static constexpr int kMostColumns = kMostTokens;
  static constexpr int kLeastCapacity = kMostTokens;
  static constexpr int kBlockStep = 16;
  static constexpr int kNarrowFc1Percent = 50;
  static constexpr bool kHasSlowHalves = true;
  static constexpr int kWindowSlabs = 0;
  static constexpr int kMostStages = 10;

  struct Scratch {};

  MOE_EP_HD static int stage_bytes(int tokens) {
    return weight_bytes(kSlabStepBytes) + round_up(tokens, 16) * kLineBytes;
  }

  /// The next half, of this step or the next, expands while one is multiplied. No product stays in
  /// flight from step to step, or the compiler would serialise them all.
  template <int kColumns, class Format>
  MOE_EP_DEVICE static void multiply_columns(ColumnSums<Format>& sums, RingCursor<Format>& ring,
                                             int steps, bool gathered) {
    const Seat seat = Seat::here();
    const int thread = kWarpThreads * seat.warp + seat.lane();
    uint32_t weights[2][kStepDepths][4];
    Words<kStepDepths> codes[2];
    typename Step::Scales scales;
    const auto load = [&] {
      const Step& stored = ring.template slab<Step>(seat.group);
      scales = stored.scales[thread / 4];
      codes[0] = stored.codes[0][thread];
      codes[1] = stored.codes[1][thread];
    };
    const auto expand = [&](int half, const Words<kStepDepths>& words,
                            const typename Step::Scales& with) {
#pragma unroll
      for (int depth = 0; depth < kStepDepths; ++depth) {
        const Fragment fragment = Codec::expand(words.at[depth], with, half, depth);
#pragma unroll
        for (int i = 0; i < 4; ++i) weights[half][depth][i] = fragment.at[i];
      }
      wgmma::pin(weights[half]);
    };
    const auto multiply = [&](int half, wgmma::Operand tokens) {
      wgmma::begin();
#pragma unroll
      for (int depth = 0; depth < kStepDepths; ++depth) {
        wgmma::multiply<wgmma::Types::kBf16, kColumns>(sums[half], weights[half][depth],
                                                       tokens + depth * wgmma::kDepthBytes, true);
      }
      wgmma::commit();
    };

    ring.wait_operands(gathered);
    load();
    expand(0, codes[0], scales);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int stage = ring.stage();
      const auto tokens = wgmma::Operand::at(ring.tokens());
      const Words<kStepDepths> second_codes = codes[1];
      const typename Step::Scales second_scales = scales;
      ring.advance();
      if (step + 1 < steps) ring.wait_operands(gathered);
      load();  // Past the last step this is whatever the stage holds, for nobody.
      multiply(0, tokens);
      expand(1, second_codes, second_scales);
      multiply(1, tokens);
      wgmma::wait<1>();
      expand(0, codes[0], scales);
      wgmma::wait<0>();
      ring.release(stage);
    }
    wgmma::pin<kColumns / 2>(sums[0]);
    wgmma::pin<kColumns / 2>(sums[1]);
  }
};

}  // namespace moe_ep::kernels::sm90
