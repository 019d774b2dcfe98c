// Results that wait in L2 for their link, so that the compute warps do not.
//
// In a call that pulls, an fc2 tile stores to one of its SM's outboxes, and the scheduler warp
// forwards that at an even pace while later tiles run. A tile that finds none vacant stores
// straight to its tokens' ranks.
#pragma once

#include "kernels/fused/announced.cuh"
#include "kernels/fused/epilogue.cuh"
#include "kernels/fused/trace.cuh"

namespace moe_ep::kernels::fused {

/// Whether a call's tiles may be forwarded. Narrow returns use the outboxes in their own way.
template <class Format, class Engine>
MOE_EP_DEVICE bool may_forward(const protocol::AnyCall auto& call) {
  return Engine::kCopiesInBulk && call.has_peers() && !call.narrows_returns() &&
         !protocol::may_hold_results(call) && control_block<Format>().work.schedule.pulls &&
         blockIdx.x < protocol::kForwardingWorkers;
}

MOE_EP_DEVICE int first_row_of_outbox(const Call& call, uint32_t outbox) {
  return static_cast<int>(blockIdx.x * protocol::kOutboxes + outbox) * call.layout.outbox_rows;
}

/// For one thread of the weight warp. Gives an fc2 tile the next outbox, or else -1.
template <class Format>
MOE_EP_DEVICE int take_outbox(const Params& params, const Tile& tile) {
  Outboxes& boxes = pull_control<Format>(params).outboxes;
  const uint32_t outbox = boxes.used % protocol::kOutboxes;
  if (!boxes.vacant[outbox].has_ended(~(boxes.used / protocol::kOutboxes) & 1U)) return -1;
  boxes.tiles[outbox] = tile;
  ++boxes.used;
  return first_row_of_outbox(params.job.call, outbox);
}

/// The scheduler warp's errand: see `publish_between_errands`. Outboxes fill and empty in turn.
template <class Format>
class Forwarder {
 public:
  [[nodiscard]] MOE_EP_DEVICE bool is_busy() const { return waiting_ > 0; }
  [[nodiscard]] MOE_EP_DEVICE bool delays_flags() const { return is_busy(); }

  MOE_EP_DEVICE void begin_tile(const Params& params, const TileEntry<Format>& entry) {
    running_ = Announced<Format>::of(params.job.call, params.job, entry);
    has_outbox_ = entry.outbox_row >= 0;
  }
  MOE_EP_DEVICE void end_tile(const Params& params) {
    if (lane_id() == 0) running_.publish(params.job.call);
    if (has_outbox_) ++waiting_;
  }

  /// Sends a row for each lane.
  MOE_EP_DEVICE void run(const Params& params) {
    const Call& call = params.job.call;
    Outboxes& boxes = pull_control<Format>(params).outboxes;
    const Tile& tile = boxes.tiles[outbox_];
    if (token_ == 0) trace<Format>(params, Role::kPublish, Activity::kStore, &tile);
    const int left = __shfl_sync(kAllLanes, tile.tokens - token_, 0);
    const Route route{
        ptx::load_if(call.list() + tile.first_row + token_ + lane_id(), lane_id() < left)};
    // See `TileEntry::failed`.
    const int count = comm::has_failed(call) ? 0 : left;
    // Half a warp takes a row, a slab at a time.
    const int half = lane_id() / kRowLanes;
    const int channel = lane_id() % kRowLanes * (kChunkBytes / 2);
    const int first = tile.first_slab * kSlabRows;
    const int channels = smaller(tile.slabs * kSlabRows, call.geometry.hidden - first) - channel;
    const uint16_t* from = outbox_row(call, first_row_of_outbox(call, outbox_) + token_ + half);
    const auto own =
        reinterpret_cast<uint64_t>(protocol::RoutedRows::result_of(call, route) + first);
#pragma unroll 1
    for (int row = half; row - half < smaller(left, kWarpThreads); row += 2 * kPairsAtOnce) {
      uint4 chunks[kPairsAtOnce][2];
#pragma unroll
      for (int i = 0; i < 2 * kPairsAtOnce; ++i) {
        chunks[i / 2][i % 2] = ptx::load_once(from + channel + i / 2 * 2 * protocol::kTileChannels +
                                              i % 2 * kSlabRows);
      }
      from += 2 * kPairsAtOnce * protocol::kTileChannels;
#pragma unroll
      for (int i = 0; i < kPairsAtOnce; ++i) {
        const uint64_t to = __shfl_sync(kAllLanes, own, row + 2 * i) + 2 * channel;
#pragma unroll
        for (int slab = 0; slab < 2; ++slab) {
          if (row + 2 * i < count && slab * kSlabRows < channels) {
            ptx::store_16(to + 2 * slab * kSlabRows, chunks[i][slab]);
          }
        }
      }
    }
    token_ += kWarpThreads;
    if (left > kWarpThreads) return;
    trace<Format>(params, Role::kPublish, Activity::kAwaitTile);
    __syncwarp();
    if (lane_id() == 0) boxes.vacant[outbox_].arrive();
    outbox_ = (outbox_ + 1) % protocol::kOutboxes;
    token_ = 0;
    --waiting_;
  }

 private:
  static constexpr int kRowLanes = kWarpThreads / 2;
  static constexpr int kPairsAtOnce = 4;  ///< Of rows, as registers allow.

  Announced<Format> running_{};
  bool has_outbox_ = false;
  int waiting_ = 0;
  uint32_t outbox_ = 0;
  int token_ = 0;
};

}  // namespace moe_ep::kernels::fused
