// The warp that holds the routing and draws a block's shares, while the others multiply.
//
// Every block draws until it finds no share, so a call takes a known number of tickets. The holder
// of the last readies the counter for the next call. The counter's upper half names the set of
// hand_over.cuh, which thus comes with the first ticket. With peers each block draws once more, so
// that the epoch advances only when all have read it.
#pragma once

#include "kernels/short/exchange.cuh"

namespace moe_ep::kernels::short_call {

inline constexpr uint32_t kSetUnit = 1 << 16;

MOE_EP_DEVICE int set_of(uint32_t count) { return static_cast<int>(count / kSetUnit % 2); }

template <class Steps>
class SchedulerWarp {
 public:
  /// Takes the first ticket, and fills in the head. Its round trips overlap.
  MOE_EP_DEVICE void begin(const Params& params) {
    const Call& call = params.job.call;
    take_ticket(call);
    const bool has_failed = comm::has_failed(call);
    const uint32_t stamp = kHasPeers<Steps> ? call.stamp() : 0;
    if constexpr (kHasPeers<Steps>) epoch_ = protocol::read_epoch(call);
    routing_ = Routing::read(params);
    head().route_weights[own_lane()] = routing_.weight;
    const uint32_t routed = __ballot_sync(kAllLanes, routing_.expert != protocol::kNoSlot);
    const uint32_t spoilt = __ballot_sync(kAllLanes, routing_.is_bad || has_failed);
    if (own_lane() == 0) {
      head().routed = routed;
      head().spoilt = spoilt;
      head().set = set_of(count_);
    }
    if constexpr (kHasPeers<Steps>) {
      const bool sends = ticket() == 0;
      // Offers that were never written hold the epoch 0, which comes round again.
      const bool is_short = !__any_sync(kAllLanes, has_failed || epoch_ == 0) &&
                            Offer::exchange(call, epoch_, stamp, routing_.expert, sends);
      head().owners[own_lane()] = static_cast<uint8_t>(call.owner_of(routing_.expert));
      routing_.expert = is_short ? head().list[own_lane()].expert : protocol::kNoSlot;
      if (own_lane() == 0) {
        head().is_short = is_short;
        head().sends = sends;
        head().failed = false;
      }
    }
    routing_.form_groups<Steps>(params);
    __syncwarp();
  }

  /// In place of `begin`, where a router has chosen the lane's expert after the first ticket.
  MOE_EP_DEVICE void begin_with(const Params& params, uint32_t expert) {
    routing_.expert = expert;
    routing_.form_groups<Steps>(params);
  }

  [[nodiscard]] MOE_EP_DEVICE uint32_t expert() const { return routing_.expert; }
  /// In lane 0.
  [[nodiscard]] MOE_EP_DEVICE int set() const { return set_of(count_); }

  MOE_EP_DEVICE void take_ticket(const Call& call) {
    if (own_lane() == 0) count_ = comm::fetch_increment_relaxed(call.counters().short_ticket);
  }

  /// Turns the ticket into a share.
  MOE_EP_DEVICE void draw(const Params& params, Share& share) const {
    share.draw<Steps>(params, routing_, ticket());
    // A call without routes has no shares, and leaves both sets as they are.
    if constexpr (!kHasPeers<Steps>) end_if_last(params.job.call, true, routing_.leaders != 0);
  }

  /// With peers, once the block has found no share.
  MOE_EP_DEVICE void leave(const Call& call) {
    take_ticket(call);
    end_if_last(call, head().is_short, head().is_short);
  }

  /// What the call has to do besides, and has spread over its shares.
  MOE_EP_DEVICE void do_chores(const Params& params, const Share& share) const {
    const Call& call = params.job.call;
    if constexpr (!kHasPeers<Steps>) {
      prepare_sets<Steps>(call, head().set, share.index, routing_.shares);
    }
    if (share.phase == Phase::kFc1 && share.index == 0 && call.batch.served != nullptr &&
        comm::holds(routing_.leaders, own_lane())) {
      comm::add_relaxed(call.batch.served[routing_.expert], __popc(routing_.members));
    }
  }

  /// That of the lane's octet, 0 or 1.
  MOE_EP_DEVICE static float own_factor(const Job& job, const Share& share) {
    if (!job.weight_layout.has_factors) return 1;
    const std::byte* factors = share.weights + job.weight_layout.of(share.phase).factors;
    return __ldg(reinterpret_cast<const float*>(factors) + own_lane() % 2);
  }

 private:
  [[nodiscard]] MOE_EP_DEVICE int ticket() const {
    return static_cast<int>(__shfl_sync(kAllLanes, count_, 0) % kSetUnit);
  }

  MOE_EP_DEVICE void end_if_last(const Call& call, bool is_short, bool used_set) const {
    const int tickets = (routing_.leaders != 0 ? 2 * routing_.shares : 0) +
                        (kHasPeers<Steps> ? 2 : 1) * call.workers;
    if (own_lane() != 0 || static_cast<int>(count_ % kSetUnit) != tickets - 1) return;
    const uint32_t next = (used_set ? 1 - head().set : head().set) * kSetUnit;
    comm::fetch_add_relaxed(call.counters().short_ticket, next - (count_ + 1));
    if (!is_short) return;
    if constexpr (kHasPeers<Steps>) call.counters().finished_epoch = epoch_;
    protocol::leave_workspace(call);
  }

  Routing routing_;
  uint32_t count_ = 0;  ///< In lane 0: what the counter held.
  uint32_t epoch_ = 0;
};

}  // namespace moe_ep::kernels::short_call
