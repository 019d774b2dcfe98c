// The words by which ranks signal to each other.
#pragma once

#include <cstdint>

#include "comm/report.h"
#include "core/host_device.h"

namespace moe_ep::comm {

inline constexpr int kMaxRanks = 64;        ///< That map each other, or that a mask covers.
inline constexpr int kMaxRanksInAll = 256;  ///< Of a mega layer that spans hosts.

/// Bit r stands for rank r.
using RankSet = uint64_t;

MOE_EP_HD bool holds(RankSet ranks, int rank) { return (ranks >> rank & 1U) != 0; }

/// What one peer has told this rank. A flag is {epoch, payload}, and there are two of each, by
/// epoch parity, because a peer may be one epoch ahead. Each path says what its flags mean.
struct alignas(64) Mailbox {
  static constexpr int kFlags = 3;

  uint64_t flags[kFlags][2];
  uint64_t notice;     ///< Not zero: a `FailureNotice`.
  uint64_t heartbeat;  ///< Changes while the peer waits for another rank.

  [[nodiscard]] MOE_EP_HD uint64_t& flag(int index, uint32_t epoch) {
    return flags[index][epoch & 1U];
  }
};
static_assert(sizeof(Mailbox) == 64);

MOE_EP_HD uint64_t flag_word(uint32_t epoch, uint32_t payload) {
  return uint64_t{epoch} << 32 | payload;
}

/// What a wait compares: a counter's value, or a flag's epoch.
MOE_EP_HD uint32_t progress_of(uint32_t counter) { return counter; }
MOE_EP_HD uint32_t progress_of(uint64_t flag) { return static_cast<uint32_t>(flag >> 32); }

/// A counter starts each call at 0 and may go on, whereas epochs wrap.
MOE_EP_HD bool has_reached(uint32_t counter, uint32_t count) { return counter >= count; }
MOE_EP_HD bool has_reached(uint64_t flag, uint32_t epoch) { return progress_of(flag) == epoch; }

/// What a rank that gave up leaves in its peers' mailboxes, so that they need not wait as long.
struct FailureNotice {
  Awaited awaited;
  int silent_rank;
  int reporter;

  [[nodiscard]] MOE_EP_HD uint64_t encode() const {
    return 1U << 24 | static_cast<uint32_t>(awaited) << 16 | silent_rank << 8 | reporter;
  }
  MOE_EP_HD static FailureNotice decode(uint64_t word) {
    return {static_cast<Awaited>(word >> 16 & 0xffU), static_cast<int>(word >> 8 & 0xffU),
            static_cast<int>(word & 0xffU)};
  }
};

}  // namespace moe_ep::comm
