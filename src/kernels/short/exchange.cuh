// What the ranks of a short call send each other before their first product.
//
// A rank with few tokens sends every peer an offer: its routes and its stamp, in words that each
// hold the epoch, and so need no fence. The call is short if all ranks offer, with one stamp, and
// none gets more routes than a warp has lanes. Every rank sees all offers, so all decide alike. A
// rank that does not offer raises its routing flag instead, and the others then begin an ordinary
// call of the same epoch.
//
// A rank offers only once its last launch has ended. So no rank gets two calls ahead, and the set
// of hand_over.cuh that its peers will fill has been cleared.
#pragma once

#include "kernels/short/hand_over.cuh"

namespace moe_ep::kernels::short_call {

/// A lane's routes of one rank's offer.
class Offer {
 public:
  /// By the scheduler warp, whose lanes hold the rank's `own` experts. Returns whether the call is
  /// short, and has then filled in `Head::list`.
  MOE_EP_DEVICE static bool exchange(const Call& call, uint32_t epoch, uint32_t stamp, uint32_t own,
                                     bool sends) {
    const int source = own_lane() / kLanes;
    Offer offer;
#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      const uint32_t expert = __shfl_sync(kAllLanes, own, first_position() + i);
      offer.words_[i] =
          comm::flag_word(epoch, (source < call.world_size() ? expert : protocol::kNoSlot) << 16 |
                                     half_of(stamp, i));
    }
    bool agrees = true;
    if (source < call.world_size() && source != call.rank) {
      if (sends) offer.send(call, epoch, source);
      agrees = offer.await(call, epoch, source) && offer.has_stamp(stamp);
    }
    return __all_sync(kAllLanes, agrees) != 0 && offer.list(call, source);
  }

 private:
  static constexpr int kLanes = kWarpThreads / protocol::kMostShortRanks;
  static constexpr int kRoutes = protocol::kOfferedRoutes / kLanes;

  MOE_EP_DEVICE static int first_position() { return own_lane() % kLanes * kRoutes; }
  MOE_EP_DEVICE static uint32_t half_of(uint32_t stamp, int i) {
    return stamp >> i % 2 * 16 & 0xffffU;
  }
  MOE_EP_DEVICE static uint64_t* place(const Call& call, uint32_t epoch, int owner, int source) {
    return call.channel.window<uint64_t>(owner, call.layout.offers) +
           (((epoch & 1U) * call.world_size() + source) * protocol::kOfferedRoutes +
            first_position());
  }

  MOE_EP_DEVICE void send(const Call& call, uint32_t epoch, int peer) const {
#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      comm::store_after_fence(place(call, epoch, peer, call.rank)[i], words_[i]);
    }
  }

  /// False if the peer makes an ordinary call, or this rank has failed.
  MOE_EP_DEVICE bool await(const Call& call, uint32_t epoch, int peer) {
    const uint64_t* from = place(call, epoch, call.rank, peer);
    uint64_t flag = 0;
    const auto poll = [&] {
#pragma unroll
      for (int i = 0; i < kRoutes; i += 2) ptx::load_relaxed(words_[i], words_[i + 1], from + i);
      flag = comm::load_acquire(protocol::flag_from(call, peer, comm::Awaited::kRouting, epoch));
    };
    const auto is_whole = [&] {
      bool whole = true;
#pragma unroll
      for (const uint64_t word : words_) whole &= comm::has_reached(word, epoch);
      return whole;
    };
    comm::Deadline deadline;
    poll();
    if (!comm::poll_until(
            poll, [&] { return is_whole() || comm::has_reached(flag, epoch); },
            [&] { return comm::is_in_vain(call, peer, deadline, call.batch.timeout_ns); })) {
      comm::fail_on(call, comm::Awaited::kRouting, peer, epoch,
                    larger(comm::progress_of(flag), comm::progress_of(words_[0])));
    }
    return is_whole();
  }

  [[nodiscard]] MOE_EP_DEVICE bool has_stamp(uint32_t stamp) const {
    return (words_[0] & 0xffffU) == half_of(stamp, 0) && (words_[1] & 0xffffU) == half_of(stamp, 1);
  }

  [[nodiscard]] MOE_EP_DEVICE uint32_t expert(int i) const {
    return static_cast<uint32_t>(words_[i]) >> 16;
  }

  /// False if some rank gets too many routes.
  [[nodiscard]] MOE_EP_DEVICE bool list(const Call& call, int source) const {
    uint64_t loads = 0;  // A byte for each rank.
#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      if (expert(i) != protocol::kNoSlot) loads += uint64_t{1} << 8 * call.owner_of(expert(i));
    }
    const uint32_t most =
        __vmaxu4(__reduce_add_sync(kAllLanes, static_cast<uint32_t>(loads)),
                 __reduce_add_sync(kAllLanes, static_cast<uint32_t>(loads >> 32)));
    if (__vcmpgtu4(most, 0x01010101U * kWarpThreads) != 0) return false;
    head().list[own_lane()].expert = protocol::kNoSlot;
    __syncwarp();
    int index = WarpTeam::exclusive_sum(static_cast<int>(loads >> 8 * call.rank & 0xffU));
#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      const uint32_t local = expert(i) - call.rank * call.local_experts;
      if (local >= static_cast<uint32_t>(call.local_experts)) continue;
      head().list[index++] = {static_cast<uint16_t>(local), static_cast<uint8_t>(source),
                              static_cast<uint8_t>(first_position() + i)};
    }
    __syncwarp();
    return true;
  }

  uint64_t words_[kRoutes];  ///< The epoch, an expert, and half of the stamp.
};

/// One block. Hands each token over to the ranks that hold its experts.
template <class Steps>
MOE_EP_DEVICE void send_tokens(const Call& call) {
  constexpr int kChunks = 4;
  constexpr int kBlockChannels = kBlockThreads<Steps> * kLaneChannels;
  const int hidden = call.geometry.hidden;
  const int top_k = call.geometry.top_k;
#pragma unroll 1
  for (int token = 0; token < call.batch.num_tokens; ++token) {
    const bool routed =
        comm::holds(head().routed >> token * top_k, own_lane()) && own_lane() < top_k;
    const uint32_t owners =
        __reduce_or_sync(kAllLanes, routed ? 1U << head().owners[token * top_k + own_lane()] : 0);
#pragma unroll 1
    for (int first = own_thread() * kLaneChannels; first < hidden;
         first += kChunks * kBlockChannels) {
      uint4 chunks[kChunks];
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int channel = smaller(first + i * kBlockChannels, hidden - kLaneChannels);
        const uint4 own = ptx::load_streaming(static_cast<const uint16_t*>(call.batch.x) +
                                              (token * hidden + channel));
        chunks[i] = {handed(own.x), handed(own.y), handed(own.z), handed(own.w)};
      }
#pragma unroll 1
      for (uint32_t left = owners; left != 0; left &= left - 1) {
        uint16_t* to = Set::of<Steps>(call, __ffs(static_cast<int>(left)) - 1, head().set).tokens +
                       ((call.rank * call.layout.short_tokens + token) * hidden + first);
#pragma unroll
        for (int i = 0; i < kChunks; ++i) {
          if (first + i * kBlockChannels < hidden) {
            ptx::store_relaxed(to + i * kBlockChannels, chunks[i]);
          }
        }
      }
    }
    __syncwarp();
  }
}

}  // namespace moe_ep::kernels::short_call
