// MXFP4 with FP8 activations, in calls of many tokens: fc1's products run on through the four steps
// that share a token's scale, and only then are scaled into fp32.
//
// A longer span would be faster still, but the products' own sums have only 14 bits.
#pragma once

#include "kernels/sm90/four_bit_fp8.cuh"

namespace moe_ep::kernels::sm90 {

template <class Codec>
struct FourBitSpans : FourBitFp8<Codec> {
  using Usual = FourBitFp8<Codec>;

  /// A tile holds all the stages of a span at once.
  static constexpr int kSpanSteps = protocol::kSpanChannels / kLineBytes;

  /// fc2's tokens change their scale in every step, and so do a few rows of weights.
  MOE_EP_DEVICE static void multiply_tile(const Tile& tile, ColumnSums<FourBitSpans>& sums,
                                          RingCursor<FourBitSpans>& ring, int steps) {
    constexpr int kLeast = 2;  // Large calls have few narrower tiles.
    const bool gathered = tile.is_gathered;
    if (__any_sync(kAllLanes, tile.phase != Phase::kFc1 || has_changing_rows(ring))) {
      return multiply_at_width<FourBitSpans, kLeast>(tile.tokens, sums, [&](auto columns) {
        Usual::template multiply_columns<decltype(columns)::value>(sums, ring, steps, gathered);
      });
    }
    multiply_at_width<FourBitSpans, kLeast>(tile.tokens, sums, [&](auto columns) {
      multiply_spans<decltype(columns)::value>(sums, ring, steps, gathered);
    });
  }

  /// In the warpgroup's slab.
  MOE_EP_DEVICE static bool has_changing_rows(const RingCursor<FourBitSpans>& ring) {
    const Seat seat = Seat::here();
    ring.wait_full();
    const bool changes = !Usual::are_steady(ring.template slab<Fp8Step>(seat.group),
                                            kWarpThreads * seat.warp + seat.lane());
    return seat.group == 0 ? ptx::barrier_any<kFirstGroupBarrier, kGroupThreads>(changes)
                           : ptx::barrier_any<kSecondGroupBarrier, kGroupThreads>(changes);
  }

  /// One half runs through a span, and then the other, since there are registers for one partial
  /// sum. Expanding the next weights behind the products would take more, and was no faster.
  template <int kColumns>
  MOE_EP_DEVICE static void multiply_spans(ColumnSums<FourBitSpans>& sums,
                                           RingCursor<FourBitSpans>& ring, int steps,
                                           bool gathered) {
    const auto& scratch = control_block<FourBitSpans>().scratch;
    float partial[kColumns / 2];
    wgmma::clear<kColumns / 2>(partial);
    Usual::keep_first_scales(ring);
    const Seat seat = Seat::here();
    const int thread = kWarpThreads * seat.warp + seat.lane();
#pragma unroll 1
    for (; steps > 0; steps -= kSpanSteps) {
      const RingCursor<FourBitSpans> first = ring;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ring = first;
        int stage = 0;
#pragma unroll 1
        for (int step = 0; step == 0 || step < smaller(+kSpanSteps, steps); ++step) {
          if (half == 0) ring.wait_operands(gathered);
          typename Usual::Expanded weights;
          weights.load(ring.template slab<Fp8Step>(seat.group), thread, half);
          weights.multiply(partial, wgmma::Operand::at(ring.tokens()), step > 0);
          if (half == 1 && step > 0) ring.release(stage);
          stage = ring.stage();
          ring.advance();
          wgmma::wait<0>();
        }
        const auto* scales =
            reinterpret_cast<const Words<4>*>(scratch.token_scales[stage]) + seat.quad;
        wgmma::pin<kColumns / 2>(partial);
        Words<4> four;
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i) {
          if (i % 8 == 0) four = scales[i / 8 * 4];
          sums[half][i] = fmaf(partial[i], Usual::scale_of_sum(four, i), sums[half][i]);
        }
        wgmma::pin<kColumns / 2>(sums[half]);
        if (half == 1) ring.release(stage);
      }
    }
    Usual::template scale_steady_rows<kColumns>(sums);
  }
};

}  // namespace moe_ep::kernels::sm90
