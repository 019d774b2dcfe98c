// Waits with a deadline. See channel.h for `Link`.
//
// A wait that fails returns like one that succeeds, and so does every later wait of the rank. The
// call therefore drains through its ordinary steps, on stale but in-bounds data. `has_failed` then
// keeps every result from being returned, and turns the output into NaN.
#pragma once

#include <cstdint>

#include "comm/failure.h"

namespace moe_ep::comm {

/// A wait looks at the clock once in this many polls.
inline constexpr uint32_t kPollsPerCheck = 64;

/// Calls `poll()` until `has_come()`, and returns false if `should_stop()` comes first. One more
/// poll follows that, since the awaited may have come while this thread was not running.
template <class Poll, class HasCome, class ShouldStop>
MOE_EP_HD bool poll_until(Poll poll, HasCome has_come, ShouldStop should_stop) {
  bool stops = false;
  MOE_EP_NO_UNROLL
  for (uint32_t polls = 1;; ++polls) {
    if (has_come()) return true;
    if (stops) return false;
    pause_polling(polls);
    if (polls % kPollsPerCheck == 0) stops = should_stop();
    poll();
  }
}

/// Counts from its first use, so that a short wait never reads the clock.
struct Deadline {
  uint64_t end_ns = 0;

  MOE_EP_HD bool has_passed(uint64_t timeout_ns) {
    const uint64_t time_ns = now_ns();
    if (end_ns == 0) end_ns = time_ns + timeout_ns;
    return time_ns >= end_ns;
  }
};

/// Heartbeats put a deadline off, but not past this many timeouts: a call has three waits.
inline constexpr uint64_t kMostTimeouts = 8;

/// How long a peer has been silent. A rank that waits for a dead one is late for all others, and
/// must not be masked for that. So a long wait sends heartbeats, and each ends a silence.
struct Silence {
  uint64_t start_ns = 0;
  uint64_t heard_ns = 0;
  uint64_t checked_ns = 0;

  /// `heard`: a heartbeat has come since the last call.
  MOE_EP_HD bool is_too_long(uint64_t time_ns, uint64_t timeout_ns, bool heard) {
    if (start_ns == 0) start_ns = heard_ns = checked_ns = time_ns;
    // If this thread did not run, the whole job may have been suspended: that time does not count.
    if (const uint64_t gap_ns = time_ns - checked_ns; gap_ns > timeout_ns / 4) {
      const uint64_t lost_ns = gap_ns - timeout_ns / 4;
      start_ns += lost_ns;
      heard_ns += lost_ns;
    }
    if (heard) heard_ns = time_ns;
    checked_ns = time_ns;
    return time_ns >= smaller(heard_ns, start_ns + (kMostTimeouts - 1) * timeout_ns) + timeout_ns;
  }
};

/// Paces the heartbeats of one wait: four in each timeout.
struct Heartbeats {
  uint64_t sent_ns = 0;

  MOE_EP_HD bool is_due(uint64_t time_ns, uint64_t timeout_ns) {
    if (sent_ns == 0) sent_ns = time_ns;
    if (time_ns < sent_ns + timeout_ns / 4) return false;
    sent_ns = time_ns;
    return true;
  }
};

/// Polls a few times more, if `word` had not reached `expected` when it was last `seen`.
///
/// Most waits end here. Keeping it apart from the deadlines saves jumps, and on the GPU each jump
/// into code that has not run yet waits for memory.
template <class Word>
MOE_EP_HD Word poll_briefly(Word& word, uint32_t expected, Word seen) {
  MOE_EP_NO_UNROLL
  for (uint32_t polls = 1; !has_reached(seen, expected) && polls < kPollsPerCheck; ++polls) {
    pause_polling(polls);
    seen = load_acquire(word);
  }
  return seen;
}

/// Acquires a counter or flag once it reaches `expected`, unless `should_stop()` comes first.
/// Returns it as last read.
template <class Word, class ShouldStop>
MOE_EP_HD Word poll_word(Word& word, uint32_t expected, ShouldStop should_stop) {
  Word seen = load_acquire(word);
  poll_until([&] { seen = load_acquire(word); }, [&] { return has_reached(seen, expected); },
             should_stop);
  return seen;
}

/// Whether a wait for `writer` should end: either rank has failed, or the deadline has passed.
template <class Link>
MOE_EP_HD bool is_in_vain(const Link& link, int writer, Deadline& deadline, uint64_t timeout_ns) {
  return has_failed(link) || notice_from(link, writer) != 0 || deadline.has_passed(timeout_ns);
}

/// Fails the rank after such a wait.
template <class Link>
MOE_EP_HD void fail_on(const Link& link, Awaited what, int writer, uint32_t expected,
                       uint32_t observed) {
  if (has_failed(link)) return;
  const uint64_t told = notice_from(link, writer);  // Read again, to spare the loop two registers.
  give_up(link, told != 0 ? FailureNotice::decode(told) : FailureNotice{what, writer, link.rank},
          expected, observed);
}

/// Waits for a counter or flag that `writer` advances, and returns it. If the deadline passes or
/// the writer has failed, the rank fails, and this returns 0.
template <class Link, class Word>
MOE_EP_HD Word await_or_fail(const Link& link, Word& word, uint32_t expected, Awaited what,
                             int writer, uint64_t timeout_ns) {
  Deadline deadline;
  const Word last =
      poll_word(word, expected, [&] { return is_in_vain(link, writer, deadline, timeout_ns); });
  if (has_reached(last, expected)) return last;
  fail_on(link, what, writer, expected, progress_of(last));
  return 0;
}

/// With masks. Waits until `peer` raises `flag` in `epoch`, has been silent for the timeout, or
/// `is_settled()`, and sends heartbeats meanwhile. Returns the flag as last read.
template <class Link, class IsSettled>
MOE_EP_HD uint64_t await_unless_silent(const Link& link, uint64_t& flag, uint32_t epoch, int peer,
                                       uint64_t timeout_ns, IsSettled is_settled) {
  Silence silence;
  Heartbeats heartbeats;
  uint64_t last_heartbeat = 0;
  return poll_word(flag, epoch, [&] {
    const uint64_t time_ns = now_ns();
    const uint64_t heartbeat = load_acquire(mail_from(link, peer).heartbeat);
    const bool is_silent = silence.is_too_long(time_ns, timeout_ns, heartbeat != last_heartbeat);
    last_heartbeat = heartbeat;
    if (is_settled() || is_silent) return true;
    if (!heartbeats.is_due(time_ns, timeout_ns)) return false;
    MOE_EP_NO_UNROLL
    for (int other = 0; other < link.world_size(); ++other) {
      if (other != peer && !holds(link.masked(), other)) send_heartbeat(link, other, time_ns);
    }
    return false;
  });
}

}  // namespace moe_ep::comm
