// How a short call is cut up.
//
// One warp holds the whole routing, a route a lane. Routes to one expert form a group. Each phase
// is cut into shares, one a block, that hold neighbouring units of one group's matrix. A unit has
// two strips of 16 rows, for a team of one or two warps. Teams split a share's steps evenly.
#pragma once

#include "kernels/short/steps.cuh"

namespace moe_ep::kernels::short_call {

/// The last warp is the scheduler warp, which draws the shares.
template <class Steps>
inline constexpr int kBlockWarps = kHasPeers<Steps> ? kThreads / kWarpThreads : 17;
template <class Steps>
inline constexpr int kBlockThreads = kBlockWarps<Steps> * kWarpThreads;
template <class Steps>
inline constexpr int kTeamWarps = 2 / Steps::kStrips;
template <class Steps>
inline constexpr int kTeams = (kBlockWarps<Steps> - 1) / kTeamWarps<Steps>;
/// Those that multiply.
template <class Steps>
inline constexpr int kWarps = kTeams<Steps> * kTeamWarps<Steps>;
inline constexpr int kUnitRows = 2 * kWarpRows;
inline constexpr int kSlabUnits = kSlabRows / kUnitRows;
inline constexpr int kGroupTokens = 8;

/// Exact below 2^21, in a fifth of a division's instructions.
MOE_EP_DEVICE int quotient(int value, int divisor) {
  return static_cast<int>((static_cast<float>(value) + 0.5F) *
                          reciprocal(static_cast<float>(divisor)));
}

MOE_EP_DEVICE int count_below(uint32_t lanes) { return __popc(lanes & ((1U << own_lane()) - 1)); }

/// Lane k's view of route k.
struct Routing {
  uint32_t expert = protocol::kNoSlot;
  float weight = 0;
  bool is_bad = false;   ///< The id is neither an expert nor -1.
  uint32_t members = 0;  ///< Of its group.
  uint32_t leaders = 0;  ///< The first route of every group.
  int shares = 0;        ///< Of each phase.

  /// The rank's own routes.
  MOE_EP_DEVICE static Routing read(const Params& params) {
    const Call& call = params.job.call;
    Routing routing;
    if (own_lane() < call.batch.num_tokens * call.geometry.top_k) {
      const int64_t id = call.given_id(own_lane());
      routing.weight = call.batch.topk_weights[own_lane()];
      if (call.is_expert(id)) {
        routing.expert = static_cast<uint32_t>(id);
      } else if (id != -1) {
        comm::store_relaxed(call.batch.bad_id->id, id);
        routing.is_bad = true;
      }
    }
    return routing;
  }

  template <class Steps>
  MOE_EP_DEVICE void form_groups(const Params& params) {
    const int turn =
        quotient(count_below(__match_any_sync(kAllLanes, expert)), params.room.group_size);
    members = __match_any_sync(kAllLanes, expert << 8 | turn);
    leaders = __ballot_sync(kAllLanes, expert != protocol::kNoSlot && count_below(members) == 0);
    shares =
        kHasPeers<Steps> ? larger(params.job.call.workers, __popc(leaders)) : params.room.shares;
  }
};

struct Share {
  Phase phase;
  int index;  ///< In its phase.
  int tokens;
  int first_unit;
  int units;
  int team_steps;
  int expert;
  float factors[2];          ///< The matrix's, by octet. They come once the share is open.
  const std::byte* weights;  ///< The expert's, if packed.
  int routes[kGroupTokens];  ///< The group's lanes in the routing.

  /// By the warp that holds the routing.
  template <class Steps>
  MOE_EP_DEVICE void draw(const Params& params, const Routing& routing, int ticket) {
    const Job& job = params.job;
    const int groups = __popc(routing.leaders);
    const bool fc1 = ticket < routing.shares;
    const int own_index = fc1 ? ticket : ticket - routing.shares;
    if (groups == 0 || own_index >= routing.shares) {
      if (own_lane() == 0) phase = Phase::kEnd;
      return;
    }
    const int part = quotient(own_index, groups);
    const int group = own_index - part * groups;
    const bool leads =
        comm::holds(routing.leaders, own_lane()) && count_below(routing.leaders) == group;
    const uint32_t members = __reduce_or_sync(kAllLanes, leads ? routing.members : 0);
    if (comm::holds(members, own_lane())) routes[count_below(members)] = own_lane();
    if (!leads) return;
    phase = fc1 ? Phase::kFc1 : Phase::kFc2;
    const MatrixLayout& matrix = job.weight_layout.of(phase);
    index = own_index;
    const int parts = quotient(routing.shares - group + groups - 1, groups);
    tokens = __popc(members);
    first_unit = quotient(kSlabUnits * matrix.slabs * part, parts);
    units = quotient(kSlabUnits * matrix.slabs * (part + 1), parts) - first_unit;
    team_steps = ceil_div(units * matrix.steps, kTeams<Steps>);
    if constexpr (kInPlace<Steps>) expert = static_cast<int>(routing.expert);
    weights = job.weights + routing.expert * job.weight_layout.expert_bytes;
  }
};

/// The start of shared memory. The warps' rings follow it.
struct alignas(kLineBytes) Head {
  Share shares[2];  ///< The one at work, and the next.
  float route_weights[kWarpThreads];
  uint32_t routed;  ///< Bit k: route k has an expert.
  uint32_t spoilt;  ///< Bit k: its token's output is NaN, as its id is bad or the rank has failed.
  int set;          ///< See hand_over.cuh.
  // The rest is for ranks with peers, where the routes above are the rank's own.
  bool is_short;
  bool sends;  ///< This block holds the first ticket.
  bool failed;
  uint8_t owners[kWarpThreads];  ///< The rank that computes each of those.
  struct Listed {
    uint16_t expert;
    uint8_t source;
    uint8_t position;    ///< In its source's `topk_ids`.
  } list[kWarpThreads];  ///< The routes that this rank computes.
};

template <class T = std::byte>
MOE_EP_DEVICE T* in_shared(int offset) {
  extern __shared__ __align__(kOperandAlignment) std::byte shared_memory[];
  return reinterpret_cast<T*>(shared_memory + offset);
}

MOE_EP_DEVICE Head& head() { return *in_shared<Head>(0); }

/// A warp's way through its team's steps of a share.
template <class Steps>
struct Walk {
  int left = 0;
  int unit = 0;  ///< In the matrix.
  int step = 0;

  MOE_EP_DEVICE static Walk of(const Share& share, int steps) {
    const int start = warp_id() / kTeamWarps<Steps> * share.team_steps;
    const int units = quotient(start, steps);
    return {smaller(share.team_steps, share.units * steps - start), share.first_unit + units,
            start - units * steps};
  }

  MOE_EP_DEVICE static int first_strip() { return own_thread() / kWarpThreads % kTeamWarps<Steps>; }

  [[nodiscard]] MOE_EP_DEVICE Position position() const {
    if constexpr (Steps::kSpansHalves) {
      return {unit / kSlabUnits, first_strip(), unit % kSlabUnits, step};
    }
    const auto strip = static_cast<uint32_t>(2 * unit + first_strip());
    return {static_cast<int>(strip / 8), static_cast<int>(strip / 4 % 2),
            static_cast<int>(strip % 4), step};
  }
};

}  // namespace moe_ep::kernels::short_call
