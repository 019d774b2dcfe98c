// Expands a share of a later tile's MXFP4 into the cache of protocol/cache.h.
#pragma once

#include "kernels/codecs/step.h"
#include "kernels/four_bit.h"
#include "kernels/sm90/wide.cuh"
#include "protocol/cache.h"

namespace moe_ep::kernels::sm90 {

/// Steps that follow each other, in the packed weights and in a slot.
struct Share {
  const Fp8Step* from = nullptr;
  std::byte* to = nullptr;
  uint32_t* word = nullptr;  ///< The slot's.
  int steps = 0;
};

/// A thread's part of a step. A warpgroup takes one half, and a quad a row of each octet.
///
/// Lanes 0 and 1 of the quad take the row's first two depths, and the others its last two. Each
/// loads the codes of every other thread, and trades with its neighbour for whole chunks.
template <class Codec>
struct StepPart {
  uint2 codes[2][2];  ///< By octet and thread.
  uint2 scales;       ///< By octet.

  MOE_EP_DEVICE static StepPart load(const Fp8Step& step, Seat seat) {
    const int thread = kWarpThreads * seat.warp + seat.lane();
    StepPart part;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& words = step.codes[seat.group][i / 2][(thread & ~2) + i % 2 * 2];
      part.codes[i / 2][i % 2] = __ldcs(reinterpret_cast<const uint2*>(&words) + seat.quad / 2);
    }
    part.scales = __ldcs(reinterpret_cast<const uint2*>(&step.scales[thread / 4]) + seat.group);
    return part;
  }

  /// Whether either row has more than one scale. A row of padding has none.
  [[nodiscard]] MOE_EP_DEVICE bool changes_scale() const {
    const auto changes = [](uint32_t word) { return word != 0 && (word & Codec::kSteadyRow) == 0; };
    return changes(scales.x) || changes(scales.y);
  }

  MOE_EP_DEVICE void store(std::byte* step, Seat seat) const {
    const int row = FragmentSeat{kWarpThreads * seat.warp + seat.lane()}.row(seat.group, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int octet = i / 2;
      const int depth = seat.quad / 2 * 2 + i % 2;
      Words<2> values[2];
#pragma unroll
      for (int thread = 0; thread < 2; ++thread) {
        const uint2 words = codes[octet][thread];
        values[thread] =
            Codec::expand(i % 2 == 0 ? words.x : words.y, octet == 0 ? scales.x : scales.y, depth);
        trade_words<1>(values[thread].at[0], values[thread].at[1], seat.quad % 2 == 1);
      }
      ptx::store_16(reinterpret_cast<uint64_t>(step) + (row + 8 * octet) * kLineBytes +
                        swizzled(seat.row, (2 * depth + seat.quad % 2) * kChunkBytes),
                    {values[0].at[0], values[0].at[1], values[1].at[0], values[1].at[1]});
    }
  }
};

/// All eight warps. The loop is not unrolled, since it runs only once for each fetch of its code.
template <class Codec>
MOE_EP_DEVICE void expand_share(const Share& share) {
  const int steps = __shfl_sync(kAllLanes, share.steps, 0);
  if (steps == 0) return;
  const Seat seat = Seat::here();
  const Fp8Step* from = share.from;
  std::byte* to = share.to;
  bool changes = false;
  auto next = StepPart<Codec>::load(*from, seat);
#pragma unroll 1
  for (int left = steps; left > 0; --left, to += kOperandStepBytes) {
    const auto part = next;
    if (left > 1) next = StepPart<Codec>::load(*++from, seat);
    changes |= part.changes_scale();
    part.store(to, seat);
  }
  if (__any_sync(kAllLanes, changes) != 0) protocol::CacheSlot::spoil(*share.word);
}

}  // namespace moe_ep::kernels::sm90
