// The mega path's use of the channel: tickets, its three flags, and how a rank's workers agree on a
// silent peer. A `Call` is a `Link` of comm/channel.h.
#pragma once

#include <cstdint>

#include "protocol/call.h"

namespace moe_ep::protocol {

/// Numbers a workspace's calls. It is kept in the workspace, since a CUDA graph freezes arguments.
MOE_EP_HD uint32_t read_epoch(const Call& call) {
  return load_relaxed(call.counters().finished_epoch) + 1;
}

MOE_EP_HD int take_ticket(uint32_t& counter) {
  return static_cast<int>(fetch_increment_relaxed(counter));
}

template <class Team>
MOE_EP_HD int take_ticket(const Team& team, uint32_t& counter) {
  return team.share(team.index() == 0 ? take_ticket(counter) : 0);
}

/// A call has a flag for each of the first three `Awaited`:
///   kRouting   The peer's ids and routing weights are here. Payload: its token count, and
///              from bit `kModeShift` on its `Mode`s.
///   kRows      Its tokens are here, or staged.
///   kResults   Its experts' outputs are here, and it has read all our tokens. Payload: its stamp.
MOE_EP_HD uint64_t& flag_from(const Call& call, int peer, Awaited what, uint32_t epoch) {
  static_assert(static_cast<int>(Awaited::kResults) < Mailbox::kFlags);
  return mail_from(call, peer).flag(static_cast<int>(what), epoch);
}

/// How a rank's tokens and results travel in a call, if not by pushes.
enum Mode : uint8_t { kStages = 1, kFetches = 2 };
inline constexpr int kModeShift = 30;

MOE_EP_HD uint32_t own_modes(const AnyCall auto& call) {
  return (call.stages_rows ? kStages : 0) | (will_fetch(call) ? kFetches : 0);
}

/// The ranks that this call leaves out, as far as this worker has learnt.
MOE_EP_HD RankSet left_out(const AnyCall auto& call) {
  return call.masks_ranks() ? load_relaxed(call.counters().silent) : 0;
}

/// Releases all that this thread wrote or acquired to every rank but the `skipped`; pairs with
/// `await_flag`.
MOE_EP_HD void raise_flags(const Call& call, uint32_t epoch, Awaited what, uint32_t payload,
                           RankSet skipped) {
  release_fence();
  MOE_EP_NO_UNROLL
  for (int peer = 0; peer < call.world_size(); ++peer) {
    if (!holds(skipped, peer)) signal(call, peer, static_cast<int>(what), epoch, payload);
  }
}

/// Counts finished work whose writes may have gone to peers. True in the one thread that completes
/// the count and so has to tell them; it has acquired the writes of all who came before.
/// Causality order is transitive across scopes, so its one fence of world scope covers them all.
MOE_EP_HD bool arrive_for_peers(const AnyCall auto& call, uint32_t& counter, int amount,
                                int total) {
  if (!call.has_peers()) {
    add_release(counter, amount);
    return false;
  }
  return static_cast<int>(fetch_add_acq_rel(counter, amount)) + amount == total;
}

/// For one thread of a launch's first block. The host orders eager calls, but not the replays of
/// graphs, so this fails the rank if two overlap. The count passes below 0 if a launch's own
/// `leave_workspace` overtakes this.
MOE_EP_HD void enter_workspace(const Call& call) {
  if (static_cast<int>(fetch_add_relaxed(call.counters().running, 1)) <= 0) return;
  give_up(call, {Awaited::kOwnTurn, call.rank, call.rank}, 0, 0);
}

MOE_EP_HD void leave_workspace(const Call& call) {
  fetch_add_relaxed(call.counters().running, ~0U);
}

/// The end of a wait for a flag.
struct Answer {
  bool heard = false;
  uint32_t payload = 0;
};

/// For a worker that counts in `verdict`, and has given up on `flag`. Returns whether the peer is
/// silent. If not, the flag has come, and the worker counts again.
MOE_EP_HD bool agree_on_silence(uint32_t& verdict, uint64_t& flag, uint32_t epoch) {
  fetch_add_relaxed(verdict, ~0U);
  // Each of the others has seen the flag, or gives up too.
  MOE_EP_NO_UNROLL
  for (uint32_t polls = 1; progress_of(load_acquire(flag)) != epoch; ++polls) {
    if (set_once_relaxed(verdict, Verdicts::kSilent) >= Verdicts::kSilent) return true;
    pause_polling(polls);
  }
  return fetch_increment_relaxed(verdict) >= Verdicts::kSilent;
}

MOE_EP_HD uint32_t& verdict_on(const Call& call, Awaited what, int peer) {
  Verdicts& verdicts = call.counters().verdicts[peer];
  return what == Awaited::kRouting ? verdicts.routing : verdicts.results;
}

/// With masks. Returns `flag` once `peer` has raised it, or this rank has stopped waiting.
MOE_EP_HD uint64_t await_peer(const Call& call, uint64_t& flag, uint32_t epoch, int peer) {
  return await_unless_silent(call, flag, epoch, peer, call.batch.timeout_ns, [&] {
    return load_relaxed(call.counters().verdicts[peer].overdue) != 0 || has_failed(call) ||
           share_mismatch(call, peer);
  });
}

/// Waits for `flag`, or masks `peer`, which may have been found `silent` already. Workers must
/// agree on its routing, by which they cut the work, and on its results. One whose routing or rows
/// are missed gets no results flag, so it never takes the rows that were computed from stale
/// tokens.
MOE_EP_HD Answer hear_or_mask(const Call& call, uint64_t& flag, uint32_t epoch, Awaited what,
                              int peer, bool silent) {
  if (holds(call.masked(), peer)) return {};
  Verdicts& verdicts = call.counters().verdicts[peer];
  uint64_t word = silent ? 0 : await_peer(call, flag, epoch, peer);
  if (!silent && progress_of(word) != epoch) {
    set_once_relaxed(verdicts.overdue, 1);
    // A peer's results flag also releases its rows.
    const bool by_results = what == Awaited::kRows;
    uint64_t& decisive = by_results ? flag_from(call, peer, Awaited::kResults, epoch) : flag;
    uint32_t& verdict = verdict_on(call, what, peer);
    if (by_results) fetch_increment_relaxed(verdict);
    silent = agree_on_silence(verdict, decisive, epoch);
    word = load_acquire(flag);
  }
  if (!silent) return {true, static_cast<uint32_t>(word)};
  // No worker awaits the results before it has the verdict on the routing.
  if (what == Awaited::kRouting) set_once_relaxed(verdicts.results, Verdicts::kSilent);
  // A rank that has failed gives up on live peers too.
  if (!has_failed(call)) mask(call.counters().silent, peer);
  return {};
}

/// Acquires what `peer` released with `raise_flags`. Only with masks can it go unheard; a rank that
/// has failed gets a payload of 0.
MOE_EP_HD Answer await_flag(const AnyCall auto& call, uint32_t epoch, Awaited what, int peer) {
  uint64_t& flag = flag_from(call, peer, what, epoch);
  // These three round trips overlap.
  const RankSet masked = call.masked();
  const bool counts = call.masks_ranks() && what != Awaited::kRows;
  const uint32_t verdict = counts ? fetch_increment_relaxed(verdict_on(call, what, peer)) : 0;
  uint64_t word = load_acquire(flag);
  const bool silent = holds(masked, peer) || verdict >= Verdicts::kSilent;
  if (!silent) {
    word = poll_briefly(flag, epoch, word);
    if (progress_of(word) == epoch) return {true, static_cast<uint32_t>(word)};
  }
  if (call.masks_ranks()) return hear_or_mask(call, flag, epoch, what, peer, silent);
  return {true, static_cast<uint32_t>(
                    await_or_fail(call, flag, epoch, what, peer, call.batch.timeout_ns))};
}

/// Acquires the work that this rank's own workers count on `counter`.
MOE_EP_HD void await_count(const AnyCall auto& call, uint32_t& counter, uint32_t total) {
  if (has_reached(poll_briefly(counter, total, load_acquire(counter)), total)) return;
  await_or_fail(call, counter, total, Awaited::kLocalWork, call.rank, call.local_timeout_ns);
}

/// Waits for a step on every rank: for the peers' flags, and for this rank's own count, which is
/// complete one round trip sooner than its flag would be. Results with another call's stamp fail
/// the rank. The caller syncs the team afterwards.
template <class Team>
MOE_EP_HD void await_all_ranks(const AnyCall auto& call, uint32_t epoch, const Team& team,
                               Awaited what, uint32_t& own_counter, int own_total) {
  MOE_EP_NO_UNROLL
  for (int peer = team.index(); call.has_peers() && peer < call.world_size(); peer += team.size()) {
    if (peer == call.rank) continue;
    const uint32_t stamp = what == Awaited::kResults ? call.stamp() : 0;  // Loads during the wait.
    const Answer answer = await_flag(call, epoch, what, peer);
    if (what == Awaited::kResults && answer.heard) require_stamp(call, peer, stamp, answer.payload);
  }
  // On the GPU that is another warp, so the two waits do not take turns.
  if (team.index() == team.size() - 1) await_count(call, own_counter, own_total);
}

}  // namespace moe_ep::protocol
