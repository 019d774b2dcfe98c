// Waits that leave out a silent rank, where others would fail.
//
// A masked rank is sent nothing and awaited by nobody. Whatever it may still write goes to memory
// that is kept for it alone, and is not read.
#pragma once

#include <cstdint>

#include "protocol/atomics.h"

namespace moe_ep::protocol {

/// Bit r stands for rank r.
using RankSet = uint64_t;

MOE_EP_HD bool holds(RankSet ranks, int rank) { return (ranks >> rank & 1U) != 0; }

/// Pulses put a deadline off, but not past this many timeouts: a call has three waits.
inline constexpr uint64_t kMostTimeouts = 8;

/// Polls until `peer` raises `flag` in `epoch`, has been silent for the timeout, or `is_settled()`.
/// Returns the flag as last read. See signals.h for `Link`, whose mailboxes also have a `pulse`.
///
/// A rank that waits for a dead one is late for all others, and must not be masked for that. So a
/// long wait sends pulses, and a peer whose pulse changes is not silent.
template <class Link, class IsSettled>
MOE_EP_HD uint64_t await_or_give_up(const Link& link, uint64_t& flag, uint32_t epoch, int peer,
                                    uint64_t timeout_ns, IsSettled is_settled) {
  uint64_t start_ns = 0;
  uint64_t heard_ns = 0;
  uint64_t pulsed_ns = 0;
  uint64_t checked_ns = 0;
  uint64_t last_pulse = 0;
  MOE_EP_NO_UNROLL
  for (uint32_t polls = 1;; ++polls) {
    if (const uint64_t word = load_acquire(flag); word >> 32 == epoch) return word;
    pause_polling(polls);
    if (polls % kPollsPerCheck != 0) continue;
    const uint64_t time_ns = now_ns();
    const uint64_t pulse = load_acquire(link.mailbox(link.rank, peer).pulse);
    if (start_ns == 0) start_ns = heard_ns = pulsed_ns = checked_ns = time_ns;
    // If this thread did not run, the whole job may have been suspended: that time does not count.
    if (const uint64_t gap_ns = time_ns - checked_ns; gap_ns > timeout_ns / 4) {
      const uint64_t lost_ns = gap_ns - timeout_ns / 4;
      start_ns += lost_ns;
      heard_ns += lost_ns;
    }
    if (pulse != last_pulse) heard_ns = time_ns;
    checked_ns = time_ns;
    last_pulse = pulse;
    if (is_settled() ||
        time_ns >= smaller(heard_ns, start_ns + (kMostTimeouts - 1) * timeout_ns) + timeout_ns) {
      return load_acquire(flag);  // It may have come while this thread slept.
    }
    if (time_ns < pulsed_ns + timeout_ns / 4) continue;
    pulsed_ns = time_ns;
    MOE_EP_NO_UNROLL
    for (int other = 0; other < link.world_size(); ++other) {
      if (other == peer || holds(link.masked(), other)) continue;
      store_after_fence(link.mailbox(other, link.rank).pulse, time_ns);
    }
  }
}

}  // namespace moe_ep::protocol
