// Expands a share of a later tile's MXFP4 into the cache of protocol/cache.h.
//
// An SM stores only about 20 bytes a cycle. So a wide tile spreads its share over its main loop, a
// step of one slab at a time, and the stores drain behind the products.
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

/// In shared memory. The scheduler warp fills it in once for each tile.
struct SharePlan {
  ptx::Mbarrier ready;
  Share share;
};

/// For each compute warp. A warpgroup takes one half of a step, and a quad two of its rows.
template <class Codec>
class Expander {
 public:
  MOE_EP_DEVICE Expander(SharePlan& plan, uint32_t parity)
      : plan_(plan), parity_(__shfl_sync(kAllLanes, parity, 0)) {}

  /// After a step of the main loop. It never waits for the plan.
  MOE_EP_DEVICE void after_step(int step) {
    if (left_ == 0 || (step + group_) % 2 == 0) return;  // One warpgroup multiplies meanwhile.
    if (left_ > 0) {
      expand();
    } else if (__all_sync(kAllLanes, plan_.ready.has_ended(parity_)) != 0) {
      begin();
    }
  }

  MOE_EP_DEVICE void finish() {
    if (left_ < 0) {
      plan_.ready.wait(parity_);
      begin();
    }
#pragma unroll 1
    while (left_ > 0) expand();
    // Not as they are met: an atomic in the main loop would cost it its uniform registers.
    if (__any_sync(kAllLanes, changing_ != 0) != 0) protocol::CacheSlot::spoil(*plan_.share.word);
  }

 private:
  static constexpr int kStepPairs = sizeof(Fp8Step) / sizeof(uint2);

  /// Lanes 0 and 1 of a quad take the first two depths of a row, and the others the last two. Each
  /// loads the codes of every other thread, and trades with its neighbour for a whole chunk.
  MOE_EP_DEVICE void begin() {
    const Share& share = plan_.share;
    left_ = __shfl_sync(kAllLanes, share.steps, 0);
    if (left_ == 0) return;
    const Seat seat = Seat::here();
    const int thread = kWarpThreads * seat.warp + seat.lane();
    next_codes_ =
        reinterpret_cast<const uint2*>(&share.from->codes[group_][0][thread & ~2]) + seat.quad / 2;
    next_scales_ = reinterpret_cast<const uint2*>(&share.from->scales[thread / 4]) + group_;
    to_ = reinterpret_cast<uint64_t>(share.to) + FragmentSeat{thread}.row(group_, 0) * kLineBytes +
          swizzled(seat.row, (seat.quad / 2 * 4 + seat.quad % 2) * kChunkBytes);
    load();
  }

  MOE_EP_DEVICE void load() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes_[i / 2][i % 2] = __ldcs(next_codes_ + 2 * (i / 2 * kSlabThreads + i % 2 * 2));
    }
    scales_ = __ldcs(next_scales_);
    next_codes_ += kStepPairs;
    next_scales_ += kStepPairs;
  }

  MOE_EP_DEVICE void expand() {
    const int lane = lane_id();
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const uint32_t scale = octet == 0 ? scales_.x : scales_.y;
      if ((scale & Codec::kSteadyRow) == 0) changing_ |= scale;  // A row of padding has 0.
      const uint32_t shifts = scale >> (lane & 2) * 4;
#pragma unroll
      for (int depth = 0; depth < 2; ++depth) {
        Words<2> values[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint2 words = codes_[octet][i];
          values[i] = Codec::expand(depth == 0 ? words.x : words.y, shifts, depth);
          trade_words<1>(values[i].at[0], values[i].at[1], lane % 2 == 1);
        }
        ptx::store_16((to_ ^ (2 * depth * kChunkBytes)) + 8 * octet * kLineBytes,
                      {values[0].at[0], values[0].at[1], values[1].at[0], values[1].at[1]});
      }
    }
    to_ += kOperandStepBytes;
    if (--left_ > 0) load();
  }

  SharePlan& plan_;
  uint32_t parity_;
  int group_ = Seat::here().group;
  int left_ = -1;          ///< Steps, once the plan is known.
  uint32_t changing_ = 0;  ///< Not 0 once a row with more than one scale has come.
  const uint2* next_codes_ = nullptr;
  const uint2* next_scales_ = nullptr;
  uint64_t to_ = 0;
  uint2 codes_[2][2] = {};  ///< By octet and thread.
  uint2 scales_{};          ///< By octet.
};

}  // namespace moe_ep::kernels::sm90
