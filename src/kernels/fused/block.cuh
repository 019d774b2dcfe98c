// What the warps of one thread block share: their roles, teams and shared memory.
#pragma once

#include <cstdint>

#include "kernels/fused/ptx.cuh"
#include "kernels/job.h"
#include "kernels/short/room.h"
#include "protocol/work.h"

namespace moe_ep::kernels::fused {

using protocol::Activity;
using protocol::BlockBuffer;
using protocol::Call;
using protocol::Reach;
using protocol::Role;
using protocol::Route;
using protocol::Tile;
using ptx::kAllLanes;
using ptx::kWarpThreads;

// Two warpgroups compute. The third schedules, and then parts into the roles below.
inline constexpr int kGroupThreads = 128;
inline constexpr int kComputeThreads = 2 * kGroupThreads;
inline constexpr int kComputeWarps = kComputeThreads / kWarpThreads;
inline constexpr int kThreads = kComputeThreads + kGroupThreads;
inline constexpr int kWeightWarp = kComputeWarps;
inline constexpr int kSchedulerWarp = kComputeWarps + 1;
inline constexpr int kPullWarp = kComputeWarps + 3;
inline constexpr int kFirstScheduleThread = kSchedulerWarp * kWarpThreads;
inline constexpr int kFirstTokenThread = (kComputeWarps + 2) * kWarpThreads;
inline constexpr int kTokenThreads = kThreads - kFirstTokenThread;

inline constexpr int kOperandAlignment = 1024;

/// The part of a stage that holds weights.
MOE_EP_HD constexpr int weight_bytes(int slab_bytes) {
  return round_up(2 * slab_bytes, kOperandAlignment);
}

enum Barrier : uint8_t {
  kComputeBarrier = 1,
  kScheduleBarrier,
  kTokenBarrier,
  kListedBarrier,
  kOpeningBarrier,
  kPulledBarrier,
  kFetchBarrier,
  kFirstGroupBarrier,
  kSecondGroupBarrier
};

struct Params {
  int ring_offset = 0;  ///< In shared memory, past the control block and the schedule's tables.
  int ring_bytes = 0;
  short_call::Room room;
  Job job;
};

/// What a thread has read of the call when it takes its role.
struct Start {
  uint32_t epoch;
  bool failed;
  bool remaps;
  int ticket = 0;  ///< In a role's first thread: its first input, tile or list ticket.
};

MOE_EP_DEVICE int thread_id() { return static_cast<int>(ptx::thread_index()); }
MOE_EP_DEVICE int lane_id() { return static_cast<int>(ptx::thread_index() % kWarpThreads); }

/// Through a shuffle, which tells the compiler that the whole warp agrees.
MOE_EP_DEVICE int warp_id() {
  return static_cast<int>(__shfl_sync(kAllLanes, ptx::thread_index() / kWarpThreads, 0));
}

/// Whether a format's thread blocks work in pairs. See sm90/pair.cuh.
template <class Format>
inline constexpr bool kPairs = requires(typename Format::Scratch scratch) { scratch.pair; };

/// Whether a format's weights may come from protocol/cache.h. See sm90/four_bit_cached.cuh.
template <class Format>
inline constexpr bool kHasCache = requires { typename Format::Uses; };

MOE_EP_DEVICE bool is_second_of_pair() { return blockIdx.x % 2 == 1; }

/// The first block of a pair draws for both.
template <class Format>
MOE_EP_DEVICE int draw_tile_ticket(const Job& job) {
  if (kPairs<Format> && is_second_of_pair()) return 0;
  return protocol::take_ticket(job.call.counters().tile_ticket);
}

/// Whole warps that meet at a named barrier. See protocol/call.h.
template <int kFirstThread, int kSize, Barrier kBarrier>
struct Warps {
  int* word = nullptr;  ///< Shared memory for `share`.

  MOE_EP_DEVICE static int index() { return thread_id() - kFirstThread; }
  MOE_EP_DEVICE static constexpr int size() { return kSize; }
  MOE_EP_DEVICE static void sync() { ptx::barrier_sync<kBarrier, kSize>(); }
  MOE_EP_DEVICE static void increment(int& count) { atomicAdd(&count, 1); }
  [[nodiscard]] MOE_EP_DEVICE int share(int value) const {
    if (index() == 0) *word = value;
    sync();
    const int shared = *word;
    sync();
    return shared;
  }
};

using ComputeTeam = Warps<0, kComputeThreads, kComputeBarrier>;
using ScheduleTeam = Warps<kFirstScheduleThread, kThreads - kFirstScheduleThread, kScheduleBarrier>;
using TokenTeam = Warps<kFirstTokenThread, kTokenThreads, kTokenBarrier>;

struct WarpTeam {
  MOE_EP_DEVICE static int index() { return lane_id(); }
  MOE_EP_DEVICE static constexpr int size() { return kWarpThreads; }
  MOE_EP_DEVICE static void sync() { __syncwarp(); }
  MOE_EP_DEVICE static int share(int value) { return __shfl_sync(kAllLanes, value, 0); }
  MOE_EP_DEVICE static int maximum(int value) { return __reduce_max_sync(kAllLanes, value); }
  template <class Number>
  MOE_EP_DEVICE static Number exclusive_sum(Number value) {
    Number sum = value;
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const Number below = __shfl_up_sync(kAllLanes, sum, distance);
      if (index() >= distance) sum += below;
    }
    return sum - value;
  }
};

/// Whether a format's weights may have them. See `WeightLayout`.
template <class Format>
inline constexpr bool kTakesRowFactors = requires { requires Format::kRowFactors; };

/// A tile that the weight warp has taken. There are two, so loads run one tile ahead of the sums.
template <class Format>
struct TileEntry {
  ptx::Mbarrier announced;  ///< By the weight warp.
  ptx::Mbarrier
      finished;  ///< By the compute warps, and the scheduler warp once it has read `tile`.
  Tile tile;
  int outbox_row;  ///< Where fc2's results go, or -1 if straight to their ranks.
  // These land with the tile's first step.
  Route routes[Format::kMostTokens];
  /// Not zero if the rank had failed when the tile's inputs were awaited. The routes may then be an
  /// earlier call's, whose rows a peer could still be combining, so nothing may be returned.
  uint32_t failed;
  /// The matrix's by octet, if the layout has them; and then those of the tile's rows.
  alignas(8) float factors[2 + (kTakesRowFactors<Format> ? 2 * kSlabRows : 0)];

  /// The last route stands in for the padding.
  [[nodiscard]] MOE_EP_DEVICE int route_index(int token) const {
    return larger(smaller(token, tile.tokens - 1), 0);
  }
  [[nodiscard]] MOE_EP_DEVICE bool is_warm_up() const { return tile.tokens == 0; }
};

/// The start of shared memory. The schedule's tables follow it, and then the ring of stages. A
/// stage holds the next steps of a tile: those of one slab, of the other, and of the tokens.
template <class Format>
struct Control {
  ptx::Mbarrier landed[Format::kMostStages];  ///< By the weights, if the format has a window.
  ptx::Mbarrier full[Format::kMostStages];    ///< By the token threads, and else the weights too.
  ptx::Mbarrier empty[Format::kMostStages];   ///< By the compute warps.
  TileEntry<Format> entries[2];
  ptx::Mbarrier scheduled;
  protocol::Work work;
  uint32_t epoch;
  uint8_t later_steps[2];  ///< By phase. See `plan_early_draws`.
  int16_t stages;
  int stage_bytes;
  int early_tickets;  ///< Those after which every worker gets a few more.
  int tickets_taken;  ///< Set with the last tile, which is none.
  int last_ticket;
  int compute_word;
  int schedule_word;
  int traced_events[protocol::kRoles];
  // Not [[no_unique_address]]: with it, nvcc 13.0 steps a Control* by twice its size.
  typename Format::Scratch scratch;
};

template <class Format>
MOE_EP_DEVICE Control<Format>& control_block() {
  extern __shared__ __align__(kOperandAlignment) std::byte shared_memory[];
  return *reinterpret_cast<Control<Format>*>(shared_memory);
}

/// See outboxes.cuh.
struct Outboxes {
  ptx::Mbarrier vacant[protocol::kOutboxes];
  Tile tiles[protocol::kOutboxes];
  uint32_t used;

  MOE_EP_DEVICE void init() {
    for (ptx::Mbarrier& barrier : vacant) barrier.init(1);
    used = 0;
  }
};

/// In shared memory, just before the ring, if the layer may pull.
struct PullControl {
  static constexpr int kMostPieces = 16;  ///< In flight.

  ptx::Mbarrier landed[kMostPieces];
  // What the compute warps are to copy next. No tokens end the opening.
  Tile block;
  protocol::Range tokens;
  Outboxes outboxes;
  // In a call that holds results. See roles/fetch.cuh.
  ptx::Mbarrier all_posted;
  ptx::Mbarrier fetched;
  uint32_t fetch_parity;
  Tile running;

  MOE_EP_DEVICE void init_fetches() {
    all_posted.init(1);
    fetched.init(1);
    fetch_parity = 0;
  }
};

template <class Format>
MOE_EP_DEVICE PullControl& pull_control(const Params& params) {
  auto* ring = reinterpret_cast<std::byte*>(&control_block<Format>()) + params.ring_offset;
  return reinterpret_cast<PullControl*>(ring)[-1];
}

/// One role's place in the ring.
template <class Format>
class RingCursor {
 public:
  /// Good for the first stage alone, until `shape(true)`.
  MOE_EP_DEVICE explicit RingCursor(const Params& params)
      : start_(ptx::shared_address(&control_block<Format>()) + params.ring_offset) {}

  /// Called for every tile, so that the shape holds no registers between tiles.
  MOE_EP_DEVICE void shape(bool scheduled) {
    stages_ = scheduled ? control_block<Format>().stages : 2;
    stage_bytes_ = scheduled ? control_block<Format>().stage_bytes : 0;
  }

  [[nodiscard]] MOE_EP_DEVICE int stages() const { return stages_; }
  [[nodiscard]] MOE_EP_DEVICE int stage() const { return stage_; }
  [[nodiscard]] MOE_EP_DEVICE uint32_t weights() const { return start_ + stage_ * stage_bytes_; }
  [[nodiscard]] MOE_EP_DEVICE uint32_t slab_address(int index) const {
    return weights() + index * kSlabBytes;
  }
  [[nodiscard]] MOE_EP_DEVICE uint32_t tokens(int step = 0) const {
    const uint32_t all_tokens = larger(stage_bytes_ - weight_bytes(kSlabBytes), 0);
    return weights() + weight_bytes(kSlabBytes) + step * (all_tokens / Format::kStageSteps);
  }
  /// For ordinary loads.
  template <class Step>
  [[nodiscard]] MOE_EP_DEVICE const Step& slab(int index, int step = 0) const {
    return static_cast<const Step*>(__cvta_shared_to_generic(slab_address(index)))[step];
  }
  [[nodiscard]] MOE_EP_DEVICE ptx::Mbarrier& full() const {
    return control_block<Format>().full[stage_];
  }

  /// Where the weights' bytes are counted.
  [[nodiscard]] MOE_EP_DEVICE ptx::Mbarrier& landed() const {
    return Format::kWindowSlabs > 0 ? control_block<Format>().landed[stage_] : full();
  }

  /// Stands for all the token threads, however few `Team` has.
  template <class Team>
  MOE_EP_DEVICE void arrive_after_copies() const {
#pragma unroll
    for (int i = 0; i < kTokenThreads; i += Team::size()) full().arrive_after_copies();
  }

  MOE_EP_DEVICE void wait_tokens() const { full().wait(parity_); }
  MOE_EP_DEVICE void wait_full() const {
    if constexpr (Format::kWindowSlabs > 0) landed().wait(parity_);
    wait_tokens();
  }
  /// Waits for the weights of `steps` ago, or of as long ago as the ring reaches.
  MOE_EP_DEVICE void wait_landed(int steps) const {
    const int stage = stage_ - smaller(steps, stages_);
    control_block<Format>().landed[stage < 0 ? stage + stages_ : stage].wait(stage < 0 ? parity_ ^ 1
                                                                                       : parity_);
  }
  MOE_EP_DEVICE void wait_empty() const { control_block<Format>().empty[stage_].wait(parity_ ^ 1); }

  /// Waits for a step that wgmma will read. Tokens may have been `gathered` by ordinary copies,
  /// and not fenced yet.
  MOE_EP_DEVICE void wait_operands(bool gathered) const {
    wait_full();
    if (gathered) ptx::fence_async_shared();
  }

  /// Called by every compute warp, once for each stage.
  MOE_EP_DEVICE static void release(int stage) {
    __syncwarp();
    if (ptx::elect_one()) control_block<Format>().empty[stage].arrive();
  }

  MOE_EP_DEVICE void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  static constexpr int kSlabBytes = Format::kStageSteps * Format::kSlabStepBytes;

  uint32_t start_;
  int stages_ = 2;
  int stage_bytes_ = 0;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

/// One role's place in the sequence of tiles.
template <class Format>
class TileCursor {
 public:
  [[nodiscard]] MOE_EP_DEVICE TileEntry<Format>& entry() const {
    return control_block<Format>().entries[turn_ & 1U];
  }
  [[nodiscard]] MOE_EP_DEVICE TileEntry<Format>& last_entry() const {
    return control_block<Format>().entries[~turn_ & 1U];
  }
  MOE_EP_DEVICE void wait_announced() const { entry().announced.wait(parity()); }
  MOE_EP_DEVICE void wait_finished() const { entry().finished.wait(parity()); }
  MOE_EP_DEVICE void wait_vacant() const { entry().finished.wait(parity() ^ 1); }
  MOE_EP_DEVICE void advance() { ++turn_; }
  [[nodiscard]] MOE_EP_DEVICE uint32_t parity() const { return turn_ >> 1 & 1U; }

 private:
  uint32_t turn_ = 0;
};

}  // namespace moe_ep::kernels::fused
