// How Hopper's scheduler warp fetches held results: by bulk copies, through the shared memory that
// the ring and the puller leave. See `Copier` in fused/roles/fetch.cuh.
#pragma once

#include "kernels/fused/roles/fetch.cuh"
#include "kernels/sm90/puller.cuh"

namespace moe_ep::kernels::sm90 {

/// A round takes as many whole rows as fit, or a piece of one.
template <class Format>
class BulkCopier {
 public:
  static constexpr int kLeastBytes = 8 * 1024;

  MOE_EP_DEVICE uint32_t copy_some(const Params& params, uint32_t waiting, protocol::Fetch own) {
    const int row_bytes = params.job.call.layout.return_bytes;
    const int spare = spare_bytes<Format>(params);
    const int room = (spare - BulkPuller<Format>::room(params)) / kLineBytes * kLineBytes;
    const int bytes = smaller(room, row_bytes - copied_);
    const int offset = __popc(waiting & ((1U << lane_id()) - 1)) * smaller(room, row_bytes);
    const bool takes_part = comm::holds(waiting, lane_id()) && offset + bytes <= room;
    const uint32_t lanes = __ballot_sync(kAllLanes, takes_part);
    const uint32_t place = ptx::shared_address(&control_block<Format>()) + params.ring_offset +
                           params.ring_bytes - spare + offset;
    PullControl& control = pull_control<Format>(params);
    if (is_loading_) {
      if (!has_landed(control)) return waiting;
      if (takes_part) ptx::store_bulk(own.to + copied_, place, bytes);
      copied_ = copied_ + bytes < row_bytes ? copied_ + bytes : 0;
      return copied_ == 0 ? waiting & ~lanes : waiting;
    }
    ptx::wait_bulk_stores<true>();
    ptx::fence_async_global();  // Ordinary stores wrote the rows.
    if (lane_id() == 0) control.fetched.arrive_expecting_bytes(__popc(lanes) * bytes);
    __syncwarp();
    if (takes_part) {
      ptx::copy_bulk(place, reinterpret_cast<uint64_t>(own.from + copied_), bytes, control.fetched,
                     ptx::evict_first_policy());
    }
    is_loading_ = true;
    return waiting;
  }

  MOE_EP_DEVICE void stop(const Params& params) {
#pragma unroll 1
    while (is_loading_ && !has_landed(pull_control<Format>(params))) {
    }
    ptx::wait_bulk_stores<false>();
    ptx::fence_async_global();
  }

 private:
  /// Ends the round's loads, if so.
  MOE_EP_DEVICE bool has_landed(PullControl& control) {
    if (__all_sync(kAllLanes, control.fetched.has_ended(control.fetch_parity)) == 0) return false;
    __syncwarp();
    if (lane_id() == 0) control.fetch_parity ^= 1U;
    __syncwarp();
    is_loading_ = false;
    return true;
  }

  int copied_ = 0;  ///< Bytes of the first row that waits.
  bool is_loading_ = false;
};

}  // namespace moe_ep::kernels::sm90
