// Two thread blocks of a cluster that work as a pair.
//
// They take tickets 2n and 2n + 1. If those name the same weights, each block loads one slab for
// both. A full tile then draws a third less from L2, whose rate would otherwise bound it.
#pragma once

#include <climits>

#include "kernels/fused/block.cuh"

namespace moe_ep::kernels::sm90 {

using namespace fused;

/// What the partner's weight warp has told this one. It is never more than one word ahead.
struct PairMailbox {
  ptx::Mbarrier told[2];
  uint64_t words[2];

  /// For all threads of both blocks.
  MOE_EP_DEVICE void init() {
    if (thread_id() < 2) told[thread_id()].init(1);
    ptx::sync_cluster();
  }
};

/// The weight warp's place in the ring, and its dealings with the partner. Both warps make the same
/// exchanges even if a failure has left their schedules apart, so these waits need no deadline.
template <class Format>
class PairedCursor : public RingCursor<Format> {
 public:
  using RingCursor<Format>::RingCursor;

  MOE_EP_DEVICE int own_ticket(int drawn) {
    if (has_parted_) return INT_MAX;
    const auto partners = static_cast<int>(exchange(drawn));
    return __shfl_sync(kAllLanes, is_second_of_pair() ? 2 * partners + 1 : 2 * drawn, 0);
  }

  /// Follows every `own_ticket`. The blocks part once either has found no more tiles. The next
  /// `own_ticket` comes before the tile's `later` steps.
  MOE_EP_DEVICE void compare(const Tile& tile, int later) {
    shares_ = false;
    if (has_parted_) return;
    const bool ends = tile.phase == Phase::kEnd;
    // A shared slab lands in the same place in both blocks.
    const uint32_t place =
        ((control_block<Format>().stage_bytes * 16 + this->stages()) * 16 + this->stage()) * 2 +
        (later > 0 ? 1 : 0);
    const uint32_t slabs =
        (tile.expert * 1024 + tile.first_slab) * 8 + tile.slabs * 2 + static_cast<int>(tile.phase);
    const uint64_t own = ends ? 0 : uint64_t{place} << 32 | slabs;
    const uint64_t partners = exchange(own);
    has_parted_ = __any_sync(kAllLanes, own == 0 || partners == 0);
    shares_ = __all_sync(kAllLanes, own == partners && tile.slabs == 2);
  }

  [[nodiscard]] MOE_EP_DEVICE bool shares_weights() const { return shares_; }

  /// Waits until the stage is empty wherever this block's loads will land.
  MOE_EP_DEVICE void wait_empty() {
    RingCursor<Format>::wait_empty();
    if (shares_) exchange(0);
  }

 private:
  MOE_EP_DEVICE uint64_t exchange(uint64_t word) {
    PairMailbox& mailbox = control_block<Format>().scratch.pair;
    const uint32_t index = turn_ % 2;
    __syncwarp();
    if (ptx::elect_one()) {
      mailbox.told[index].arrive_expecting_bytes(sizeof(word));
      ptx::store_to_block(is_second_of_pair() ? 0 : 1, mailbox.words[index], word,
                          mailbox.told[index]);
    }
    mailbox.told[index].wait(turn_++ / 2 % 2);
    return mailbox.words[index];
  }

  bool has_parted_ = false;
  bool shares_ = false;
  uint32_t turn_ = 0;
};

/// A format whose loop takes any `Format`, in pairs.
template <class Lone>
struct Paired : Lone {
  struct Scratch : Lone::Scratch {
    PairMailbox pair;
  };
};

}  // namespace moe_ep::kernels::sm90
