// With masks, a large call's results stay with the rank that computed them, until their token's
// rank fetches them. This is the holder's side; fetch.h has the other.
//
// A masked rank may wake at any time, so no row that it could write is ever read again. Rows of its
// own in every peer would take W times the memory. So ranks share the rows for a few tokens, until
// one of them is masked. Beyond that, only a rank itself writes to its returned rows.
//
// A held result lies in the row of a ring that matches its token's pulled row. Once its block has
// finished, the holder posts it in a queue of the token's rank, which fetches it and sends a
// receipt. The row is used again after that, or once that rank is overdue. Its tag then
// changes first, so that a late fetch is noticed.
#pragma once

#include <cstdint>

#include "protocol/call.h"
#include "protocol/schedule.h"
#include "protocol/signals.h"
#include "protocol/work.h"

namespace moe_ep::protocol {

/// An entry of a queue, or 0.
struct Post {
  uint64_t bits = 0;

  MOE_EP_HD static Post of(Route route, int row) {
    return {uint64_t{route.bits} << 32 | static_cast<uint32_t>(row + 1)};
  }
  [[nodiscard]] MOE_EP_HD Route route() const { return {static_cast<uint32_t>(bits >> 32)}; }
  [[nodiscard]] MOE_EP_HD int row() const { return static_cast<int>(bits & ~0U) - 1; }
};

/// Room for a post for each of the fetcher's routes.
MOE_EP_HD uint32_t queue_room(const Call& call) {
  return call.geometry.max_tokens * call.geometry.top_k;
}

/// The word after the last holds the number of posts, once the holder has raised its results flag.
MOE_EP_HD uint64_t* queue_of(const Call& call, int fetcher, int holder) {
  return call.channel.window<uint64_t>(fetcher, call.layout.held.queues) +
         static_cast<size_t>(holder) * (queue_room(call) + 1);
}

/// A flag, whose payload is the route that the row is for.
MOE_EP_HD uint64_t& tag_of(const Call& call, int holder, int row) {
  return call.channel.window<uint64_t>(holder, call.layout.held.tags)[row];
}

/// A flag.
MOE_EP_HD uint64_t& receipt_of(const Call& call, int holder, int fetcher, int row) {
  const int index = fetcher * call.layout.ring_rows + row;
  return call.channel.window<uint64_t>(holder, call.layout.held.receipts)[index];
}

// Held and fetched rows are returned rows of tokens past the pushed ones, so routes can name them.
MOE_EP_HD Route held_row(const Call& call, int holder, int row) {
  const int token = quotient_of(row, call.geometry.top_k);
  return Route::of(holder, call.layout.held.pushed_tokens + token,
                   row - token * call.geometry.top_k);
}
MOE_EP_HD Route fetched_row(const Call& call, Route route) {
  return Route::of(route.rank(), call.layout.held.first_fetched + route.token(), route.choice());
}

MOE_EP_HD bool holds_results(const AnyCall auto& call, const Work& work) {
  return call.masks_ranks() && work.schedule.holds;
}

/// Where the results of an fc2 tile go.
MOE_EP_HD const Route* destinations_of(const AnyCall auto& call, const Work& work,
                                       const Tile& tile) {
  return holds_results(call, work)
             ? call.template local_at<Route>(call.layout.held.destinations) + tile.buffer_row
             : call.list() + tile.first_row;
}

/// The ranks that get no more posts, and no results flag.
///
/// A missing receipt masks nobody. The rank may have raised its own results flags already, and then
/// its other peers will miss it only in their next call. All should mask it in the same one.
MOE_EP_HD RankSet unserved(const Call& call) {
  return left_out(call) | load_relaxed(call.counters().deserted);
}

/// Waits until the result in a row has been fetched, or else deserts its rank. One of an earlier
/// call has been, unless its rank is left out.
MOE_EP_HD void await_receipt(const Call& call, uint32_t epoch, int row) {
  const uint64_t tag = load_relaxed(tag_of(call, call.rank, row));
  const int peer = Route{static_cast<uint32_t>(tag)}.rank();
  if (!has_reached(tag, epoch) || holds(unserved(call), peer)) return;
  if (has_reached(await_peer(call, receipt_of(call, call.rank, peer, row), epoch, peer), epoch)) {
    return;
  }
  set_once_relaxed(call.counters().verdicts[peer].overdue, 1);
  mask(call.counters().deserted, peer);
}

/// Gives some of a block's results their destinations. The block's counter releases them.
template <class Team>
MOE_EP_HD void assign_rows(const Call& call, uint32_t epoch, const Team& team, const Work& work,
                           const Tile& block, Range tokens) {
  MOE_EP_NO_UNROLL
  for (int token = tokens.begin + team.index(); token < tokens.end && !has_failed(call);
       token += team.size()) {
    const int row = block.buffer_row + token;
    const Route route = call.list()[block.first_row + token];
    Route destination = route;
    if (has_mode(call, work, route.rank(), kFetches)) {
      destination = fetched_row(call, route);
      if (route.rank() != call.rank) {
        await_receipt(call, epoch, row);
        if (has_failed(call)) break;
        store_after_fence(receipt_of(call, call.rank, route.rank(), row), uint64_t{0});
        store_after_fence(tag_of(call, call.rank, row), flag_word(epoch, route.bits));
        destination = held_row(call, call.rank, row);
      }
    }
    call.local_at<Route>(call.layout.held.destinations)[row] = destination;
  }
  if (unserved(call) != 0) full_fence();  // A late fetch reads the tag after the row.
}

/// For a team that has acquired all the block's results.
template <class Team>
MOE_EP_HD void post_rows(const Call& call, const Team& team, const Work& work, const Tile& block) {
  if (has_failed(call)) return;
  const RankSet skipped = unserved(call) | RankSet{1} << call.rank;
  release_fence();
  MOE_EP_NO_UNROLL
  for (int token = team.index(); token < block.tokens; token += team.size()) {
    const Route route = call.list()[block.first_row + token];
    const int peer = route.rank();
    if (holds(skipped, peer) || !has_mode(call, work, peer, kFetches)) continue;
    const int place = take_ticket(call.counters().queues[peer].posted);
    store_after_fence(queue_of(call, peer, call.rank)[place],
                      Post::of(route, block.buffer_row + token).bits);
  }
}

/// For the thread that then raises the results flags.
MOE_EP_HD void end_queues(const Call& call, const Work& work, RankSet skipped) {
  MOE_EP_NO_UNROLL
  for (int peer = 0; peer < call.world_size(); ++peer) {
    if (peer == call.rank || holds(skipped, peer) || !has_mode(call, work, peer, kFetches))
      continue;
    store_after_fence(queue_of(call, peer, call.rank)[queue_room(call)],
                      uint64_t{load_relaxed(call.counters().queues[peer].posted)});
  }
}

}  // namespace moe_ep::protocol
