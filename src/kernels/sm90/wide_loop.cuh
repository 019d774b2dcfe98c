// The main loop of FP8 tiles with tokens as rows. wide.cuh has their epilogues.
//
// Its formats have `kTokensByWeights`, the operands' types, and `weight_scales(stage, slab, seat)`.
#pragma once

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

template <int kSlabs, class Format>
MOE_EP_DEVICE void multiply_wide(WideSums& sums, RingCursor<Format>& ring, int steps,
                                 bool gathered) {
  const auto& scratch = control_block<Format>().scratch;
  const Seat seat = Seat::here();
  float partial[kSlabRows / 2];
  wgmma::leave_undefined(partial);
  const int own_tokens = weight_bytes(kOperandStepBytes) + seat.group * wgmma::kRows * kLineBytes;
  auto next = wgmma::Operand::at(ring.weights());
  for (auto& slab : sums) wgmma::clear<kSlabRows / 2>(slab);
  ring.wait_operands(gathered);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int stage = ring.stage();
    const auto weights = next;
    const auto tokens = weights + own_tokens;
    float token_scales[2];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      wgmma::begin();
      multiply_step<Format::kTokensByWeights, kSlabRows>(partial, tokens,
                                                         weights + slab * kOperandStepBytes);
      wgmma::commit();
      if (slab == 0) {
        token_scales[0] = scratch.token_scales[stage][Format::scale_place(wide_token(seat, 0))];
        token_scales[1] = scratch.token_scales[stage][Format::scale_place(wide_token(seat, 1))];
      }
      const float2 weight = Format::weight_scales(stage, slab, seat);
      const float scales[4] = {token_scales[0] * weight.x, token_scales[1] * weight.x,
                               token_scales[0] * weight.y, token_scales[1] * weight.y};
      if (slab == kSlabs - 1) {  // Behind the products, where it takes no time.
        ring.advance();
        next = wgmma::Operand::at(ring.weights());
        if (step + 1 < steps) ring.wait_operands(gathered);
      }
      wgmma::wait<0>();
      if (slab == kSlabs - 1) ring.release(stage);
      wgmma::pin<kSlabRows / 2>(partial);
#pragma unroll
      for (int i = 0; i < kSlabRows / 2; ++i) {
        sums[slab][i] = fmaf(partial[i], scales[i / 2 % 4], sums[slab][i]);
      }
      wgmma::pin<kSlabRows / 2>(sums[slab]);
    }
  }
}

/// All eight warps. `scale(fragments)` comes between the loop and the epilogue.
template <class Format, class Scale>
MOE_EP_DEVICE void run_wide_tile(const Params& params, const TileEntry<Format>& entry,
                                 RingCursor<Format>& ring, Scale scale) {
  const int steps = params.job.weight_layout.of(entry.tile.phase).steps;
  const bool gathered = entry.tile.is_gathered && !kOffloadsFence<Format>;
  __builtin_assume(steps > 0);  // Spares the sums a second clearing.
  WideSums sums;
  if (entry.tile.slabs == 2) {
    multiply_wide<2>(sums, ring, steps, gathered);
  } else {
    multiply_wide<1>(sums, ring, steps, gathered);
  }
  trace_compute<Format>(params, Activity::kStore, &entry.tile);
  scale(WideFragments{sums, entry.tile.slabs});
  finish_wide_tile(params, entry, sums);
}

}  // namespace moe_ep::kernels::sm90
