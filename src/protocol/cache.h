// A cache of expanded weights, for calls in which many blocks take the same slabs.
//
// Tiles that take the same slabs have neighbouring tickets, and form a group. Each tile ends by
// expanding a share of a later group's weights into a slot. A tile that finds its own group's slot
// complete reads that, and any other expands its weights itself, to the same values. So nothing
// ever waits for the cache.
#pragma once

#include <cstdint>

#include "comm/atomics.h"
#include "protocol/layout.h"
#include "protocol/schedule.h"

namespace moe_ep::protocol {

/// A group's slot, which groups take in laps. Its word holds the lap, the shares that have been
/// written, and the tiles that are reading or writing.
struct CacheSlot {
  static constexpr uint32_t kUser = 1;
  static constexpr uint32_t kShare = 1U << 10;
  /// Some weights did not fit the cache's form. The slot then rests until the call ends, so a layer
  /// with many such weights soon stops writing them.
  static constexpr uint32_t kSpoilt = 1U << 17;
  static constexpr uint32_t kLap = 1U << 18;

  int index = -1;  ///< -1 if the group has none.
  uint32_t lap = 0;
  uint32_t shares = 0;

  MOE_EP_HD static CacheSlot of(const Group& group, int slots) {
    const int turn = quotient_of(group.first, kLeastCachedBlocks);
    const auto lap = static_cast<uint32_t>(quotient_of(turn, slots));
    const auto shares = static_cast<uint32_t>(group.tiles);
    if (group.tiles < kLeastCachedBlocks || shares >= kSpoilt / kShare || lap >= ~0U / kLap)
      return {};
    return {turn - static_cast<int>(lap) * slots, lap + 1, shares};
  }

  /// If so, it acquires the weights, which stay until `end_read`.
  [[nodiscard]] MOE_EP_HD bool begin_read(uint32_t& word) const {
    return enter(word, kShare, lap * kLap + shares * kShare);
  }
  MOE_EP_HD static void end_read(uint32_t& word) { comm::fetch_add_after_reads(word, -kUser); }

  /// Takes the slot over from an earlier lap, if that has no users.
  [[nodiscard]] MOE_EP_HD bool begin_write(uint32_t& word) const {
    MOE_EP_NO_UNROLL
    for (uint32_t seen = comm::load_relaxed(word);
         seen / kLap < lap && (seen & (kSpoilt | (kShare - 1))) == 0;) {
      seen = comm::replace_relaxed(word, seen, lap * kLap);
    }
    return enter(word, kSpoilt, lap * kLap);
  }
  MOE_EP_HD static void spoil(uint32_t& word) { comm::or_relaxed(word, kSpoilt); }
  MOE_EP_HD static void end_write(uint32_t& word) { comm::add_release(word, kShare - kUser); }

 private:
  /// Counts as a user if the word's fields from `lowest` up are as `expected`.
  MOE_EP_HD static bool enter(uint32_t& word, uint32_t lowest, uint32_t expected) {
    if (comm::fetch_add_after_reads(word, kUser) / lowest == expected / lowest) return true;
    comm::fetch_add_relaxed(word, -kUser);
    return false;
  }
};

// A worker has up to three tiles under way, and one share.
static_assert(4 * kMostWorkers <= CacheSlot::kShare);

}  // namespace moe_ep::protocol
