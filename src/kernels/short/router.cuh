// A lone rank's router, at the start of its short call.
//
// The first blocks multiply eight of the router's rows each, and hand the products over. Every
// block then chooses all routes for itself. A ticket for the rows would cost a round trip, so they
// go by the block's number. A block that waits too long computes all products itself: they have the
// same bits whoever writes them, and so no block depends on another's being resident.
//
// No weight loads until the experts are known, so the way there is short: a thread takes an expert,
// each warp sorts its own, and the scheduler warp merges them. It weighs the routes during fc1.
#pragma once

#include "kernels/router/tile.cuh"
#include "kernels/short/hand_over.cuh"

namespace moe_ep::kernels::short_call {

template <class Steps>
class Router {
 public:
  MOE_EP_DEVICE Router(const Params& params, const RouterJob& job)
      : params_(params), call_(params.job.call), job_(job) {}

  /// The whole block. `set()` waits for the scheduler warp's ticket.
  template <class SetOf>
  MOE_EP_DEVICE void sort_experts(SetOf set) const {
    const int idle = warp_id() - router::kWarps;
    if (__builtin_expect(idle >= 0 && idle < router::kWarps, 0)) prepare(idle);
    int tile = static_cast<int>(blockIdx.x);
    int stride = call_.workers;
#pragma unroll 1
    for (bool is_last_try = false;; is_last_try = true, tile = 0, stride = 1) {
      send_products(tile, stride, set);
      const bool misses = sort_products() && !is_last_try;
      if (!__any_sync(kAllLanes, __syncthreads_or(misses ? 1 : 0))) break;
    }
    // Any earlier, these would hold up the products and the code.
    if (warp_id() == 0) prefetch(job_.certain.start, job_.certain.bytes);
  }

  /// Then the scheduler warp. Returns the expert of the lane's route.
  [[nodiscard]] MOE_EP_DEVICE uint32_t merge() const {
    const RouterConfig& rule = job_.choose.rule;
    const bool has_list = own_lane() * kWarpThreads < rule.num_experts;
    uint32_t own = protocol::kNoSlot;
#pragma unroll 1
    for (int token = 0; token < job_.product.tokens; ++token) {
      const int own_choice = own_lane() - token * call_.geometry.top_k;
      if (own_choice >= rule.top_k && own_choice < call_.geometry.top_k) {
        own = rule.num_experts + own_choice - rule.top_k;
      }
      auto* list = room().lists + token * rule.top_k;
      const int column = smaller(own_lane(), kSortingWarps);
      uint2 best = has_list ? list[0][column] : uint2{};
#pragma unroll 1
      for (int choice = 0; choice < rule.top_k; ++choice) {
        const uint2 next = list[1][column];
        const bool is_best = best.x == __reduce_max_sync(kAllLanes, best.x);
        const uint32_t id = __reduce_min_sync(kAllLanes, is_best ? best.y : ~0U);
        if (own_choice == choice) own = id;
        if (is_best && best.y == id) {
          best = next;
          ++list;
        }
      }
    }
    return own;
  }

  /// The scheduler warp, before any share is finished. Fills in the head, and the caller's routes.
  MOE_EP_DEVICE void weigh(uint32_t expert) const {
    const bool has_failed = comm::has_failed(call_);
    const int columns = call_.geometry.top_k;
    float weight = 0;
#pragma unroll 1
    for (int token = 0; token < job_.product.tokens; ++token) {
      const auto id =
          static_cast<int>(__shfl_sync(kAllLanes, expert, token * columns + own_lane()));
      const auto choices =
          job_.choose.weigh<WarpLanes, protocol::kMostShortExperts>(room().products[token], {{id}});
      const int choice = own_lane() - token * columns;
      const float routed = __shfl_sync(kAllLanes, choices.weights[0], choice);
      if (choice >= 0 && choice < columns) {
        weight = choice < job_.choose.rule.top_k ? routed : choices.gate;
      }
    }
    const bool has_route = expert != protocol::kNoSlot;
    head().route_weights[own_lane()] = weight;
    const uint32_t routed = __ballot_sync(kAllLanes, has_route);
    const uint32_t spoilt = __ballot_sync(kAllLanes, has_failed);
    if (own_lane() == 0) {
      head().routed = routed;
      head().spoilt = spoilt;
    }
    if (blockIdx.x == 0 && has_route) {
      job_.choose.routed.ids[own_lane()] = static_cast<int32_t>(expert);
      job_.choose.routed.weights[own_lane()] = weight;
    }
    __syncwarp();
  }

 private:
  using Tile = router::Tile<kGroupTokens, router::kMmaRows, 8>;

  static constexpr int kSortingWarps = protocol::kMostShortExperts / kWarpThreads;
  static constexpr int kMostRows = protocol::kMostShortExperts + router::kMmaRows;

  struct alignas(16) Scratch {
    float products[protocol::kMostRoutedTokens][kMostRows];
    uint32_t keys[kSortingWarps][kWarpThreads];
    /// [token * K + place][warp]: a key and its expert. The padding spreads them over the banks.
    uint2 lists[kWarpThreads + 1][kSortingWarps + 1];
    Tile tile;
  };
  static_assert(sizeof(Scratch) <= kRouterBytes && kMostRows <= kBlockThreads<Steps>);

  [[nodiscard]] MOE_EP_DEVICE Scratch& room() const { return *in_shared<Scratch>(job_.scratch); }

  /// Inverted, so that zero means "not yet". No sum gives the NaN that this reserves.
  [[nodiscard]] MOE_EP_DEVICE uint32_t* products(int set, int token) const {
    return reinterpret_cast<uint32_t*>(Set::of<Steps>(call_, 0, set).tokens) +
           token * job_.product.rows;
  }

  MOE_EP_DEVICE void prefetch(const void* start, int bytes) const {
    router::prefetch_part(start, bytes, static_cast<int>(blockIdx.x), call_.workers);
  }

  /// For the eight warps that do not multiply. They fill the caches with what comes next.
  MOE_EP_DEVICE void prepare(int warp) const {
    constexpr int kWords = (sizeof(Params) - sizeof(Call::channel)) / sizeof(uint32_t);
    const RouterProduct& product = job_.product;
    if (warp == 0) {
      prefetch(product.x, 2 * product.tokens * product.hidden);
      prefetch(product.matrix, 2 * product.planes * product.rows * product.hidden);
    } else if (warp < 3) {
      prefetch(products(warp - 1, 0),
               product.tokens * product.rows * static_cast<int>(sizeof(float)));
    }
    // The load must have a use, and a prefetch does no harm.
    if (reinterpret_cast<const uint32_t*>(&params_)[warp * (kWords / router::kWarps)] == 1U << 31) {
      ptx::prefetch_to_l2(call_.local);
    }
    if (blockIdx.x == 0 && own_thread() == kSortingWarps * kWarpThreads - 1) {
      protocol::enter_workspace(call_);
    }
    __syncwarp();
  }

  /// Those of some tiles, or of none. The head has the set afterwards.
  template <class SetOf>
  MOE_EP_DEVICE void send_products(int tile, int stride, SetOf set) const {
    const RouterProduct& product = job_.product;
#pragma unroll 1
    do {
      const int first_row = tile * router::kMmaRows;
      const bool has_rows = first_row < product.rows;
      if (warp_id() < router::kWarps && has_rows) room().tile.multiply(product, 0, first_row);
      if (warp_id() == kSortingWarps && own_lane() == 0) head().set = set();
      __syncthreads();
      const int token = own_thread() / router::kMmaRows;
      const int row = own_thread() % router::kMmaRows;
      if (has_rows && token < product.tokens) {
        comm::store_after_fence(products(head().set, token)[first_row + row],
                                ~__float_as_uint(room().tile.sum(token, row)));
      }
      __syncthreads();
      tile += stride;
    } while (tile * router::kMmaRows < product.rows);
  }

  /// Fills in the products and the lists. Returns whether the thread's products were overdue.
  [[nodiscard]] MOE_EP_DEVICE bool sort_products() const {
    constexpr int kPatientPolls = 64;  // Some tens of microseconds.
    const RouterConfig& rule = job_.choose.rule;
    const int row = own_thread();
    const int warp = warp_id();
    const int lane = own_lane();
    const ChooseExperts::Biases biases = job_.choose.biases_of(row);
    int polls = kPatientPolls;
#pragma unroll 1
    for (int token = 0; token < job_.product.tokens && warp * kWarpThreads < job_.product.rows;
         ++token) {
      const uint32_t* place = products(head().set, token) + smaller(row, job_.product.rows - 1);
      uint32_t word = 0;
#pragma unroll 1
      do {
        asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(place) : "memory");
      } while (__any_sync(kAllLanes, word == 0) && --polls > 0);
      if (row < kMostRows) room().products[token][row] = __uint_as_float(~word);
      if (warp * kWarpThreads >= rule.num_experts) continue;
      const bool is_expert = row < rule.num_experts;
      const uint32_t key = is_expert ? job_.choose.key_of(__uint_as_float(~word), biases) : 0;
      room().keys[warp][lane] = key;
      __syncwarp();
      int rank = 0;
#pragma unroll 2
      for (int first = 0; first < kWarpThreads; first += 4) {
        const auto others = *reinterpret_cast<const Words<4>*>(&room().keys[warp][first]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {  // Of equals, the first wins.
          rank +=
              (uint64_t{others.at[i]} << 32 | lane) > (uint64_t{key} << 32 | (first + i)) ? 1 : 0;
        }
      }
      if (rank < rule.top_k)
        room().lists[token * rule.top_k + rank][warp] = {key, static_cast<uint32_t>(row)};
      __syncwarp();
    }
    return polls <= 0;
  }

  const Params& params_;
  const Call& call_;
  const RouterJob& job_;
};

}  // namespace moe_ep::kernels::short_call
