// How a rank fetches the results that its peers hold. See hold.h.
//
// A worker has a few claims on each queue, which are tickets for its places. It serves whichever
// have been posted, and never waits for one. It does so beside its tiles, and until every rank has
// raised its results flag. So a holder's ring always drains, and one resident worker suffices.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/hold.h"

namespace moe_ep::protocol {

MOE_EP_HD bool fetches_results(const AnyCall auto& call, const Work& work) {
  return holds_results(call, work) && has_mode(call, work, call.rank, kFetches);
}

/// One of a worker's `HeldResults::claims`.
struct Claim {
  int worker;
  int index;

  [[nodiscard]] MOE_EP_HD int holder(const Call& call) const {
    const int peers = call.world_size() - 1;
    const int peer = index - quotient_of(index, peers) * peers;
    return peer < call.rank ? peer : peer + 1;
  }

  /// Draws the next place in its queue.
  MOE_EP_HD void renew(const Call& call) const {
    place(call) = take_ticket(call.counters().queues[holder(call)].claimed);
  }

  /// Acquires the post in its place, if there is one. A masked rank may have left any.
  [[nodiscard]] MOE_EP_HD Post look(const Call& call) const {
    const uint32_t own = place(call);
    const int from = holder(call);
    if (own >= queue_room(call) || holds(call.masked(), from) || has_failed(call)) return {};
    return {load_acquire(queue_of(call, call.rank, from)[own])};
  }

  /// If not, its results count as zero.
  [[nodiscard]] MOE_EP_HD bool is_wanted(const Call& call) const {
    return !holds(left_out(call), holder(call));
  }

  /// Once all reads of a wanted row have returned.
  MOE_EP_HD void settle(const Call& call, uint32_t epoch, Post post) const {
    const int from = holder(call);
    if (is_wanted(call)) {
      fence_on_cpu();
      if (load_acquire(tag_of(call, from, post.row())) == flag_word(epoch, post.route().bits)) {
        store_after_fence(receipt_of(call, from, call.rank, post.row()), flag_word(epoch, 0));
      } else {
        // The holder has given up on this rank, so its flag may never come.
        set_once_relaxed(call.counters().verdicts[from].overdue, 1);
        mask(call.counters().silent, from);
      }
    }
    store_after_fence(queue_of(call, call.rank, from)[place(call)], uint64_t{0});
    renew(call);
  }

  /// Releases so many settled rows to the combine.
  MOE_EP_HD void release(const Call& call, uint32_t rows) const {
    add_release(call.counters().queues[holder(call)].fetched, rows);
  }

 private:
  [[nodiscard]] MOE_EP_HD uint32_t& place(const Call& call) const {
    const int own = worker * call.layout.held.claims + index;
    return call.local_at<uint32_t>(call.layout.held.places)[own];
  }
};

/// A posted row, and where it belongs.
struct Fetch {
  const std::byte* from;
  std::byte* to;

  MOE_EP_HD static Fetch of(const Call& call, int holder, Post post) {
    const auto bytes_of = [&](Route row) {
      return call.returned_bytes(row.rank(), call.position(row));
    };
    return {bytes_of(held_row(call, holder, post.row())),
            bytes_of(fetched_row(call, post.route()))};
  }
};

/// After the results flags, acquires every fetched row, and any mask that a fetch has led to. The
/// caller syncs the team before and afterwards.
template <class Team>
MOE_EP_HD void await_fetched(const Call& call, const Team& team) {
  MOE_EP_NO_UNROLL
  for (int peer = team.index(); peer < call.world_size(); peer += team.size()) {
    if (peer == call.rank || holds(left_out(call), peer)) continue;
    const uint64_t posts = load_acquire(queue_of(call, call.rank, peer)[queue_room(call)]);
    await_count(call, call.counters().queues[peer].fetched, static_cast<uint32_t>(posts));
  }
}

}  // namespace moe_ep::protocol
