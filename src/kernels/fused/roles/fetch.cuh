// Fetch: in a large call with masks, the scheduler warp copies the results that peers hold, between
// its tiles. The compute warps take over once all ranks have finished. See protocol/fetch.h.
//
// Waits for: the results flags, in the compute warps.
// Publishes: a receipt for each row, and the rows, on their queue's counter.
//
// A `Copier` is for a warp, whose lanes each have a row. It has:
//   copy_some(params, waiting, own)   goes on with the rows of the `waiting` lanes, without waiting
//                                     for long. Returns those that it has yet to read
//   stop(params)                      ends its reads, and orders its writes before the lane's next
#pragma once

#include "kernels/fused/block.cuh"
#include "kernels/weight_layout.h"
#include "protocol/progress.h"

namespace moe_ep::kernels::fused {

/// Copies through registers, a row at a time.
class DirectCopier {
 public:
  static constexpr int kLeastBytes = 0;

  MOE_EP_DEVICE uint32_t copy_some(const Params& params, uint32_t waiting, protocol::Fetch own) {
    const int row_bytes = params.job.call.layout.return_bytes;
    const int first = copied_ + lane_id() * kChunkBytes;
    const auto first_of_row = [&](const std::byte* row) {
      const int lane = __ffs(static_cast<int>(waiting)) - 1;
      return __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(row), lane) + first;
    };
    const auto* from =
        reinterpret_cast<const std::byte*>(first_of_row(own.from));  // NOLINT(*-int-to-ptr)
    const uint64_t to = first_of_row(own.to);
    const auto is_in_row = [&](int i) { return i * kWarpBytes < row_bytes - first; };
    uint4 chunks[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      chunks[i] = is_in_row(i) ? ptx::load_once(from + i * kWarpBytes) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (is_in_row(i)) ptx::store_16(to + i * kWarpBytes, chunks[i]);
    }
    __syncwarp();
    copied_ += kAtOnce * kWarpBytes;
    if (copied_ < row_bytes) return waiting;
    copied_ = 0;
    return waiting & (waiting - 1);
  }

  MOE_EP_DEVICE static void stop(const Params& /*params*/) {}

 private:
  static constexpr int kAtOnce = 16;
  static constexpr int kWarpBytes = kWarpThreads * kChunkBytes;

  int copied_ = 0;  ///< Bytes of the first row that waits.
};

/// For a warp, whose lanes each serve a claim.
template <class Copier>
class Fetcher {
 public:
  /// Lanes take turns between this claim and the one whose index differs by `other`.
  MOE_EP_DEVICE Fetcher(int claim, int other) : claim_(claim), other_(other) {}

  /// For a warp that serves all its block's claims.
  MOE_EP_DEVICE explicit Fetcher(const Call& call)
      : Fetcher(lane_id(), call.layout.held.claims > kWarpThreads ? kWarpThreads : 0) {}

  /// Returns false if nothing was posted.
  MOE_EP_DEVICE bool fetch_some(const Params& params, uint32_t epoch) {
    const Call& call = params.job.call;
    if (waiting_ == 0) {
      if (other_ != 0) turn();
      post_ = claim_ < call.layout.held.claims ? claim().look(call) : protocol::Post{};
      if (__any_sync(kAllLanes, post_.bits != 0) == 0) return false;
      waiting_ = __ballot_sync(kAllLanes, post_.bits != 0 && claim().is_wanted(call));
      row_ = protocol::Fetch::of(call, claim().holder(call), post_);
      __syncwarp();
    }
    if (waiting_ != 0) waiting_ = copier_.copy_some(params, waiting_, row_);
    if (waiting_ == 0 && post_.bits != 0) {
      claim().settle(call, epoch, post_);
      ++settled_[0];
    }
    __syncwarp();
    return true;
  }

  /// A row that is half copied is begun again by whoever takes over.
  MOE_EP_DEVICE void stop(const Params& params) {
    copier_.stop(params);
#pragma unroll 1
    for (int i = 0; i < 2; ++i, turn()) {
      if (settled_[0] != 0) claim().release(params.job.call, settled_[0]);
    }
    __syncwarp();
  }

 private:
  [[nodiscard]] MOE_EP_DEVICE protocol::Claim claim() const {
    return {static_cast<int>(blockIdx.x), claim_};
  }
  MOE_EP_DEVICE void turn() {
    const uint32_t settled = settled_[0];
    settled_[0] = settled_[1];
    settled_[1] = settled;
    claim_ ^= other_;
  }

  Copier copier_;
  int claim_;
  int other_;
  uint32_t settled_[2] = {};  ///< By either claim. Releasing each would take a fence.
  protocol::Post post_;
  protocol::Fetch row_{};
  uint32_t waiting_ = 0;  ///< The lanes whose rows are yet to be read.
};

/// The scheduler warp's errand in a call that holds results. See `publish_between_errands`.
template <class Format, class Engine>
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
  MOE_EP_DEVICE void run(const Params& params) { fetcher_.fetch_some(params, epoch_); }
  MOE_EP_DEVICE void stop(const Params& params) { fetcher_.stop(params); }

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
  Fetcher<typename Engine::Copier> fetcher_;
};

/// For the scheduler warp, after its tiles.
template <class Format, class Engine>
MOE_EP_DEVICE void fetch_until_relieved(const Params& params, uint32_t epoch) {
  Fetcher<typename Engine::Copier> fetcher(params.job.call);
  __syncwarp();
#pragma unroll 1
  while (__all_sync(kAllLanes, pull_control<Format>(params).all_posted.has_ended(0)) == 0) {
    fetcher.fetch_some(params, epoch);
  }
  fetcher.stop(params);
  ptx::barrier_arrive<kFetchBarrier, kComputeThreads + kWarpThreads>();
}

/// For the compute warps, which share the block's claims.
template <class Format>
MOE_EP_DEVICE void fetch_the_rest(const Params& params) {
  const Control<Format>& control = control_block<Format>();
  protocol::await_results(params.job.call, control.epoch, ComputeTeam{}, control.work);
  if (thread_id() == 0) pull_control<Format>(params).all_posted.arrive();
  ptx::barrier_sync<kFetchBarrier, kComputeThreads + kWarpThreads>();
  Fetcher<DirectCopier> fetcher(warp_id() + lane_id() * kComputeWarps, 0);
#pragma unroll 1
  while (fetcher.fetch_some(params, control.epoch)) {
  }
  fetcher.stop(params);
  ComputeTeam::sync();  // Or a warp could draw a ticket once the counters have been cleared.
}

}  // namespace moe_ep::kernels::fused
