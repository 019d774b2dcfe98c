// Fetch: in a large call with masks, the scheduler warp copies the results that peers hold, between
// its tiles. The compute warps take over once all ranks have finished. See protocol/fetch.h.
//
// Waits for: the results flags, in the compute warps.
// Publishes: a receipt for each row, and the rows, on their queue's counter.
#pragma once

#include "kernels/fused/block.cuh"
#include "kernels/weight_layout.h"
#include "protocol/progress.h"

namespace moe_ep::kernels::fused {

/// For a warp, whose lanes each serve a claim. A lane has `kAtOnce` chunks in flight.
template <int kAtOnce>
class Fetcher {
 public:
  /// Lanes take turns between this claim and the one whose index differs by `other`.
  MOE_EP_DEVICE Fetcher(int claim, int other) : claim_(claim), other_(other) {}

  /// Copies a piece of a row. Returns false if none was posted.
  MOE_EP_DEVICE bool fetch_some(const Call& call, uint32_t epoch) {
    if (waiting_ == 0) {
      claim_ ^= other_;
      post_ = claim_ < call.layout.held.claims ? claim().look(call) : protocol::Post{};
      if (__any_sync(kAllLanes, post_.bits != 0) == 0) return false;
      waiting_ = __ballot_sync(kAllLanes, post_.bits != 0 && claim().is_wanted(call));
      __syncwarp();
    }
    if (waiting_ != 0) copy_piece(call);
    if (waiting_ != 0) return true;
    __syncwarp();
    if (post_.bits != 0) {
      comm::full_fence();
      claim().settle(call, epoch, post_);
    }
    __syncwarp();
    return true;
  }

 private:
  static constexpr int kWarpBytes = kWarpThreads * kChunkBytes;

  [[nodiscard]] MOE_EP_DEVICE protocol::Claim claim() const {
    return {static_cast<int>(blockIdx.x), claim_};
  }

  MOE_EP_DEVICE void copy_piece(const Call& call) {
    const int lane = __ffs(static_cast<int>(waiting_)) - 1;
    const auto [from, to] =
        protocol::Fetch::of(call, __shfl_sync(kAllLanes, claim().holder(call), lane),
                            {__shfl_sync(kAllLanes, post_.bits, lane)});
    const int first = copied_ + lane_id() * kChunkBytes;
    const int left = call.layout.return_bytes - first;
    uint4 chunks[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      chunks[i] = i * kWarpBytes < left ? ptx::load_once(from + first + i * kWarpBytes) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i * kWarpBytes < left) *reinterpret_cast<uint4*>(to + first + i * kWarpBytes) = chunks[i];
    }
    copied_ += kAtOnce * kWarpBytes;
    if (copied_ < call.layout.return_bytes) return;
    copied_ = 0;
    waiting_ &= waiting_ - 1;
  }

  int claim_;
  int other_;
  protocol::Post post_;
  uint32_t waiting_ = 0;  ///< The lanes whose rows are yet to be copied.
  int copied_ = 0;        ///< Bytes of the first of those.
};

/// For a warp that serves all its block's claims, with as much in flight as a loader's registers
/// hold.
struct LoneFetcher : Fetcher<8> {
  MOE_EP_DEVICE explicit LoneFetcher(const Call& call)
      : Fetcher(lane_id(), call.layout.held.claims > kWarpThreads ? kWarpThreads : 0) {}
};

/// The scheduler warp's errand in a call that holds results. See `publish_between_errands`.
template <class Format>
class Holder {
 public:
  MOE_EP_DEVICE Holder(const Call& call, uint32_t epoch)
      : epoch_(epoch),
        fetches_(__any_sync(kAllLanes, protocol::fetches_results(call, work())) != 0),
        fetcher_(call) {
#pragma unroll 1
    for (int claim = lane_id(); fetches_ && claim < call.layout.held.claims;
         claim += kWarpThreads) {
      protocol::Claim{static_cast<int>(blockIdx.x), claim}.renew(call);
    }
    __syncwarp();
  }

  [[nodiscard]] MOE_EP_DEVICE bool is_busy() const { return fetches_; }
  [[nodiscard]] MOE_EP_DEVICE static bool delays_flags() { return false; }
  MOE_EP_DEVICE void run(const Params& params) { fetcher_.fetch_some(params.job.call, epoch_); }

  MOE_EP_DEVICE void begin_tile(const Params& params, const TileEntry<Format>& entry) const {
    if (lane_id() == 0) pull_control<Format>(params).running = entry.tile;
  }
  MOE_EP_DEVICE void end_tile(const Params& params) const {
    const Tile& tile = pull_control<Format>(params).running;
    if (tile.tokens > 0) {  // Or it was the warm-up.
      protocol::publish_held_tile(params.job.call, params.job.tiling, WarpTeam{}, work(), tile);
    }
    __syncwarp();
  }

 private:
  MOE_EP_DEVICE static const protocol::Work& work() { return control_block<Format>().work; }

  uint32_t epoch_;
  bool fetches_;
  LoneFetcher fetcher_;
};

/// For the scheduler warp, after its tiles. A row that it leaves half copied is begun again.
template <class Format>
MOE_EP_DEVICE void fetch_until_relieved(const Params& params, uint32_t epoch) {
  LoneFetcher fetcher(params.job.call);
  __syncwarp();
#pragma unroll 1
  while (__all_sync(kAllLanes, pull_control<Format>(params).all_posted.has_ended(0)) == 0) {
    fetcher.fetch_some(params.job.call, epoch);
  }
  ptx::barrier_arrive<kFetchBarrier, kComputeThreads + kWarpThreads>();
}

/// For the compute warps, which share the block's claims.
template <class Format>
MOE_EP_DEVICE void fetch_the_rest(const Params& params) {
  constexpr int kAtOnce = 16;
  const Call& call = params.job.call;
  const Control<Format>& control = control_block<Format>();
  protocol::await_results(call, control.epoch, ComputeTeam{}, control.work);
  if (thread_id() == 0) pull_control<Format>(params).all_posted.arrive();
  ptx::barrier_sync<kFetchBarrier, kComputeThreads + kWarpThreads>();
  Fetcher<kAtOnce> fetcher(warp_id() + lane_id() * kComputeWarps, 0);
#pragma unroll 1
  while (fetcher.fetch_some(call, control.epoch)) {
  }
  ComputeTeam::sync();  // Or a warp could draw a ticket once the counters have been cleared.
}

}  // namespace moe_ep::kernels::fused
