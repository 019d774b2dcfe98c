// How the blocks of a short call pass values on: fc1's to fc2, fc2's to the combine, and
// between ranks the tokens to fc1.
//
// A value is its own flag, which spares a fence and a counter. It is stored with its bits inverted,
// so that zero, a NaN that no rounding gives, means "not yet". Calls take two sets of values in
// turn, and each clears the other set for the next.
#pragma once

#include "comm/wait.h"
#include "kernels/short/share.cuh"

namespace moe_ep::kernels::short_call {

/// One rank's set of values. See `Layout::hand_over`.
struct Set {
  uint16_t* intermediate;
  uint16_t* results;
  uint16_t* tokens;  ///< On a lone rank, the products of router.cuh.

  template <class Steps>
  MOE_EP_DEVICE static Set of(const Call& call, int owner, int set) {
    const protocol::Layout& layout = call.layout;
    uint16_t* start = (kHasPeers<Steps> ? call.channel.window<uint16_t>(owner, layout.hand_over)
                                        : call.local_at<uint16_t>(layout.hand_over)) +
                      set * layout.hand_over_values;
    uint16_t* results = start + layout.short_routes * call.geometry.intermediate;
    return {start, results,
            results + layout.short_tokens * call.geometry.top_k * call.geometry.hidden};
  }
  template <class Steps>
  MOE_EP_DEVICE static Set own(const Call& call) {
    return of<Steps>(call, call.rank, head().set);
  }
};

/// One warp, for each of some parts. Clears its part of the other set, and brings its part of this
/// one to L2.
template <class Steps>
MOE_EP_DEVICE void prepare_sets(const Call& call, int set, int part, int parts) {
#pragma unroll 1
  for (int value = part * kWarpChannels + own_lane() * kLaneChannels;
       value < call.layout.hand_over_values; value += parts * kWarpChannels) {
    *reinterpret_cast<uint4*>(Set::of<Steps>(call, call.rank, 1 - set).intermediate + value) = {};
    ptx::prefetch_to_l2(Set::of<Steps>(call, call.rank, set).intermediate + value);
  }
}

/// Into a whole word, since PTX promises nothing of a race between accesses of different sizes.
MOE_EP_DEVICE void hand_over(uint16_t* outputs, uint32_t index, float value) {
  ptx::or_relaxed(outputs + (index & ~1U), (ptx::to_bf16x2(value, 0) ^ 0xffffU) << index % 2 * 16);
}

/// A pair of values as it is stored. A caller's NaN may have the bits that are reserved.
MOE_EP_DEVICE uint32_t handed(uint32_t pair) { return ~__vminu2(pair, 0xfffefffeU); }

/// Neighbouring pairs of values that a thread awaits.
template <int kPairs>
struct Parcel {
  const uint16_t* place;
  uint32_t bits[kPairs];

  MOE_EP_DEVICE static Parcel at(const uint16_t* place, bool wanted) {
    Parcel parcel{place};
#pragma unroll
    for (uint32_t& pair : parcel.bits) pair = wanted ? 0 : ~0U;
    return parcel;
  }
  [[nodiscard]] MOE_EP_DEVICE bool has_gap() const {
    uint32_t least = bits[0];
#pragma unroll
    for (int i = 1; i < kPairs; ++i) least = __vminu2(least, bits[i]);
    return least << 16 == 0 || least >> 16 == 0;
  }
  /// Zeros if it was not wanted, and NaN for a value that never came.
  [[nodiscard]] MOE_EP_DEVICE uint32_t pair(int i) const { return ~bits[i]; }
  [[nodiscard]] MOE_EP_DEVICE float value(int i) const {
    return i % 2 == 0 ? ptx::low_bf16(pair(i / 2)) : ptx::high_bf16(pair(i / 2));
  }
};

/// Waits for the parcels to fill, or for the rank to fail. Rank `writer_of(i)` fills parcel i, and
/// is blamed for not sending `what`.
template <class Steps, int kPairs, int kCount, class WriterOf>
MOE_EP_DEVICE void receive(const Call& call, Parcel<kPairs> (&parcels)[kCount], comm::Awaited what,
                           WriterOf writer_of) {
  bool gaps[kCount];
  const auto poll = [&] {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      ptx::load_relaxed_if(parcels[i].bits, parcels[i].place, gaps[i]);
    }
  };
  const auto have_come = [&] {
    bool any = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      gaps[i] = parcels[i].has_gap();
      any |= gaps[i];
    }
    return !any;
  };
  comm::Deadline deadline;
  comm::Deadline own_deadline;
  int writer = call.rank;
  const auto should_stop = [&] {
#pragma unroll
    for (int i = 0; kHasPeers<Steps> && i < kCount; ++i) {
      if (gaps[i]) writer = writer_of(i);
    }
    if (writer != call.rank) return comm::is_in_vain(call, writer, deadline, call.batch.timeout_ns);
    return own_deadline.has_passed(call.local_timeout_ns) || comm::has_failed(call);
  };
  if (comm::poll_until(poll, have_come, should_stop)) return;
  if constexpr (kHasPeers<Steps>) {
    head().failed = true;
    comm::fail_on(call, writer == call.rank ? comm::Awaited::kLocalWork : what, writer, 0, 0);
  } else {
    comm::record_failure(call, {comm::Awaited::kLocalWork, call.rank, call.rank}, 0, 0);
  }
}

}  // namespace moe_ep::kernels::short_call
