// A lone rank's router, at the start of its short call.
//
// The first blocks multiply eight of the router's rows each, and hand the products over. Every
// block then chooses all routes for itself. A ticket for the rows would cost a round trip, so they
// go by the block's number. A block that waits too long computes all products itself: they have the
// same bits whoever writes them, and so no block depends on another's being resident.
#pragma once

#include "kernels/router/tile.cuh"
#include "kernels/short/hand_over.cuh"

namespace moe_ep::kernels::short_call {

/// Each of a block's warps calls the function of its role.
template <class Steps>
class RouterRoles {
 public:
  MOE_EP_DEVICE RouterRoles(const Params& params, const RouterJob& job)
      : params_(params), call_(params.job.call), job_(job) {}

  /// All but the scheduler warp.
  MOE_EP_DEVICE void multiply_or_choose() const {
    if (warp_id() < router::kWarps) {
      for_each_tile([&](int first_row) {
        room().tile.multiply(job_.product, 0, first_row, first_row + job_.trial.rows);
        meet<kSummed>();
        meet<kSummed>();
      });
    } else {
      choose(warp_id() - router::kWarps);
    }
  }

  /// The scheduler warp, while its first ticket is under way. `set()` waits for that.
  template <class SetOf>
  [[nodiscard]] MOE_EP_DEVICE Routing schedule(SetOf set) const {
    const RouterProduct& product = job_.product;
    const auto prefetch = [&](const void* start, int bytes) {
      router::prefetch_part(start, bytes, static_cast<int>(blockIdx.x), call_.workers);
    };
    if (job_.trial.spread != 0 || product.planes * product.hidden > Tile::kChannelsInFlight) {
      prefetch(product.matrix, 2 * product.planes * product.rows * product.hidden);
      prefetch(product.x, 2 * product.tokens * product.hidden);
    }
    if (job_.trial.when == 1) prefetch(job_.certain.start, job_.certain.bytes);
    const int own_set = set();
    stamp(1);
    if (own_lane() == 0) head().set = own_set;
    ptx::barrier_arrive<kSetKnown, kTeamThreads>();
    if (job_.trial.when == 2) prefetch(job_.certain.start, job_.certain.bytes);
    for_each_tile([&](int first_row) {
      meet<kSummed>();
#pragma unroll 1
      for (int item = own_lane(); item < product.tokens * router::kMmaRows; item += kWarpThreads) {
        const int token = item / router::kMmaRows;
        const int row = item % router::kMmaRows;
        if (row >= job_.trial.rows) continue;
        comm::store_after_fence(products(own_set, token)[first_row + row],
                                ~__float_as_uint(room().tile.sum(token, row)));
      }
      meet<kSummed>();
      stamp(2);
    });
    stamp(4);
    if (job_.trial.when == 3) prefetch(job_.certain.start, job_.certain.bytes);
    meet<kChosen>();
    stamp(5);
    Routing routing;
    if (own_lane() < product.tokens * call_.geometry.top_k) {
      routing.expert = room().ids[own_lane()];
      routing.weight = room().weights[own_lane()];
      if (blockIdx.x == 0) {
        job_.choose.routed.ids[own_lane()] = static_cast<int32_t>(routing.expert);
        job_.choose.routed.weights[own_lane()] = routing.weight;
      }
    }
    return routing;
  }

  MOE_EP_DEVICE void stamp(int index) const {  // TRIAL
    if (job_.trial.stamps != nullptr && own_lane() == 0)
      job_.trial.stamps[blockIdx.x * 8 + index] = ptx::cycles();
  }

 private:
  using Tile = router::Tile<kGroupTokens, router::kMmaRows, 8>;

  /// It lies where the rings will.
  struct Scratch {
    float products[kGroupTokens][protocol::kMostShortExperts + router::kMmaRows];
    Tile tile;
    uint32_t ids[kWarpThreads];
    float weights[kWarpThreads];
  };
  static_assert(sizeof(Scratch) <= kWarps<Steps> * Steps::kBytes * 2);
  static_assert(kBlockWarps<Steps> == router::kWarps + kGroupTokens + 1);

  /// The scheduler warp meets those that multiply at the first, and those that choose at the next
  /// two. All vote at the last.
  enum Meeting : uint8_t { kSummed = 1, kSetKnown, kChosen, kVote };
  static constexpr int kTeamThreads = router::kThreads + kWarpThreads;

  MOE_EP_DEVICE static Scratch& room() { return *in_shared<Scratch>(sizeof(Head)); }

  template <Meeting kMeeting>
  MOE_EP_DEVICE static void meet() {
    ptx::barrier_sync<kMeeting, kTeamThreads>();
  }
  MOE_EP_DEVICE static bool any_misses_products(bool misses) {
    return __any_sync(kAllLanes, ptx::barrier_any<kVote, kBlockThreads<Steps>>(misses)) != 0;
  }

  /// Inverted, so that zero means "not yet". No sum gives the NaN that this reserves.
  [[nodiscard]] MOE_EP_DEVICE uint32_t* products(int set, int token) const {
    return reinterpret_cast<uint32_t*>(Set::of<Steps>(call_, 0, set).tokens) +
           token * job_.product.rows;
  }

  /// The block's own, and then all of them if products are missing.
  template <class Body>
  MOE_EP_DEVICE void for_each_tile(Body body) const {
    int first = static_cast<int>(blockIdx.x);
    int stride = call_.workers;
    do {
#pragma unroll 1
      for (int tile = first; tile * job_.trial.rows < job_.product.rows; tile += stride) {
        body(tile * job_.trial.rows);
      }
      first = 0;
      stride = 1;
    } while (any_misses_products(false));
  }

  /// Copies a token's products to shared memory. Returns whether all had come within `polls`.
  /// With no poll, they are zeros.
  [[nodiscard]] MOE_EP_DEVICE bool receive_products(int set, int token, int polls) const {
    constexpr int kRun = 3;
    constexpr int kWarpRows = 4 * kWarpThreads;
    const int rows = job_.product.rows;
    bool is_whole = true;
#pragma unroll 1
    for (int first = 0; first < rows; first += kRun * kWarpRows) {
      const auto row_of = [&](int i) { return first + i * kWarpRows + 4 * own_lane(); };
      uint32_t words[kRun][4];
      bool gaps[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        words[i][0] = words[i][1] = words[i][2] = words[i][3] = ~0U;
        gaps[i] = row_of(i) < rows;
      }
      bool any = true;
#pragma unroll 1
      for (; any && polls > 0; polls -= any ? 1 : 0) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          ptx::load_relaxed_if(words[i], products(set, token) + row_of(i), gaps[i]);
        }
        any = false;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          gaps[i] &=
              smaller(smaller(words[i][0], words[i][1]), smaller(words[i][2], words[i][3])) == 0;
          any |= gaps[i];
        }
        any = __any_sync(kAllLanes, any) != 0;
      }
      is_whole &= !any;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (row_of(i) >= rows) continue;
        *reinterpret_cast<uint4*>(room().products[token] + row_of(i)) = {
            ~words[i][0], ~words[i][1], ~words[i][2], ~words[i][3]};
      }
    }
    __syncwarp();
    return is_whole;
  }

  /// A warp for each token. It first rehearses, which fetches its code while the rows load.
  MOE_EP_DEVICE void choose(int token) const {
    constexpr int kPatientPolls = 128;  // Some tens of microseconds.
    const bool has_token = token < job_.product.tokens;
    if (__builtin_expect(token > 0, 0)) prepare(token);
    int set = 0;
#pragma unroll 1
    for (int pass = 0;; ++pass) {
      const bool rehearses = pass == 0;
      const bool acts = has_token && (!rehearses || job_.trial.rehearse != 0);
      const bool misses = acts && !receive_products(set, token, rehearses ? 0 : kPatientPolls);
      if (pass == 1 && any_misses_products(misses)) {
        any_misses_products(false);  // The block has now written them all.
        continue;
      }
      if (acts) write_routes(token, rehearses);
      if (!rehearses) break;
      if (token == 0) stamp(3);
      meet<kSetKnown>();
      set = head().set;
    }
    ptx::barrier_arrive<kChosen, kTeamThreads>();
  }

  MOE_EP_DEVICE void write_routes(int token, bool rehearses) const {
    const ChooseExperts& rule = job_.choose;
    const float* own = room().products[token];
    const auto choices =
        rule.rule.num_experts <= ChooseExperts::kUsualExperts
            ? rule.choose<WarpLanes, ChooseExperts::kUsualExperts, false>(token, own, rehearses)
            : rule.choose<WarpLanes, protocol::kMostShortExperts, false>(token, own, rehearses);
    const int piece = own_lane() - rule.rule.top_k;
    if (own_lane() < call_.geometry.top_k) {
      const int route = token * call_.geometry.top_k + own_lane();
      room().ids[route] = piece < 0 ? choices.ids[0] : rule.first_shared_id + piece;
      room().weights[route] = piece < 0 ? choices.weights[0] : choices.gate;
    }
    if (job_.trial.chosen_kb > 0) {
      const int part = quotient(static_cast<int>(blockIdx.x), rule.rule.top_k);
      const int expert =
          __shfl_sync(kAllLanes, choices.ids[0], blockIdx.x - part * rule.rule.top_k);
      const int bytes = job_.trial.chosen_kb * 1024;
      const size_t expert_bytes = params_.job.weight_layout.expert_bytes;
      router::prefetch_part(params_.job.weights + expert * expert_bytes + part * bytes,
                            rehearses || token > 0 || (part + 1) * bytes > expert_bytes ? 0 : bytes,
                            0, 1);
    }
  }

  /// Brings the layer's parameters to the constant cache, and the products' lines to L2.
  MOE_EP_DEVICE void prepare(int warp) const {
    constexpr int kWords = (sizeof(Params) - sizeof(Call::channel)) / sizeof(uint32_t);
    const auto* words = reinterpret_cast<const uint32_t*>(&params_);
    // The load must have a use, and a prefetch does no harm.
    if (words[(warp - 1) * (kWords / (kGroupTokens - 1))] == 1U << 31)
      ptx::prefetch_to_l2(call_.local);
    if (warp < kGroupTokens - 1 || blockIdx.x != 0) return;
    const int bytes = job_.product.tokens * job_.product.rows * static_cast<int>(sizeof(float));
#pragma unroll 1
    for (int set = 0; set < 2; ++set) router::prefetch_part(products(set, 0), bytes, 0, 1);
    if (own_lane() == 0) protocol::enter_workspace(call_);
    __syncwarp();
  }

  const Params& params_;
  const Call& call_;
  const RouterJob& job_;
};

}  // namespace moe_ep::kernels::short_call
