// The last steps: what a tile waits for and publishes, the combine, and leaving the call.
//
// Each block of tokens has a counter. In a call that pulls, it first counts rows up to `kPulled`.
// Then it counts the block's fc1 tiles. In a ring, or if results are held, it counts fc2's slabs
// too.
#pragma once

#include <cstdint>

#include "protocol/call.h"
#include "protocol/fetch.h"
#include "protocol/schedule.h"
#include "protocol/signals.h"
#include "protocol/work.h"

namespace moe_ep::protocol {

/// Acquires the lists and every rank's pushed or staged tokens. Once a worker is enough.
template <class Team>
MOE_EP_HD void await_fc1_inputs(const AnyCall auto& call, uint32_t epoch, const Team& team,
                                const Work& work) {
  await_rows(call, epoch, team);
  if (team.index() == team.size() - 1 && work.lists.tickets > 0) {
    await_count(call, call.counters().lists_built, work.lists.tickets);
  }
  team.sync();
}

/// More than a block has rows. Its last pull makes up the difference.
inline constexpr int kPulled = 256;

/// Whether a finished tile counts on its block.
MOE_EP_HD bool is_counted(Phase phase, bool in_ring) { return phase == Phase::kFc1 || in_ring; }

/// Releases an fc1 tile's part of `intermediate`, or ends an fc2 tile's reads of it. The second
/// takes no fence, which would wait for the results to cross their link.
MOE_EP_HD void publish_tile(const Call& call, Phase phase, int block, int slabs) {
  if (phase == Phase::kFc1) {
    add_release(call.block_progress(block), 1);
  } else {
    fetch_add_after_reads(call.block_progress(block), slabs);
  }
}

/// A pulled block's counter after its last tile.
MOE_EP_HD int finished_count(const Schedule& schedule, const Tiling& tiling) {
  return kPulled + schedule.fc1_tiles + tiling.fc2_slabs;
}

/// In a call that holds results, for a team that has acquired a tile's output. Whoever ends a block
/// posts it.
template <class Team>
MOE_EP_HD void publish_held_tile(const Call& call, const Tiling& tiling, const Team& team,
                                 const Work& work, const Tile& tile) {
  const int amount = tile.phase == Phase::kFc1 ? 1 : tile.slabs;
  if (amount == 0) return;
  const int before =
      team.share(team.index() == 0
                     ? static_cast<int>(fetch_add_acq_rel(call.block_progress(tile.block), amount))
                     : 0);
  team.sync();
  if (before + amount == finished_count(work.schedule, tiling)) post_rows(call, team, work, tile);
}

/// Acquires a tile's tokens, and its part of the list through those who read that before. Not for a
/// tile that is gathered.
MOE_EP_HD void await_block(const AnyCall auto& call, const Work& work, const Tile& tile,
                           bool pulls) {
  await_count(call, call.block_progress(tile.block),
              (pulls ? kPulled : 0) + (tile.phase == Phase::kFc2 ? work.schedule.fc1_tiles : 0));
}

/// Reports the `finished` tickets of a worker that has drawn `last_ticket` and found no tile.
///
/// The first ticket past the tiles counts as well, and its holder waits for all tokens. So even a
/// rank without tiles sends its results flag only when its peers have stopped writing its `rows`.
template <class Team>
MOE_EP_HD void publish_tiles(const AnyCall auto& call, uint32_t epoch, const Team& team,
                             const Work& work, int finished, int last_ticket) {
  if (last_ticket == work.schedule.tickets) {
    if (call.has_peers()) await_rows(call, epoch, team);
    team.sync();
    ++finished;
  }
  if (team.index() != 0 || finished == 0) return;
  if (!arrive_for_peers(call, call.counters().tiles_done, finished, work.schedule.tickets + 1)) {
    return;
  }
  const uint32_t stamp = call.stamp();
  const RankSet skipped = holds_results(call, work) ? unserved(call) : left_out(call);
  if (has_failed(call)) return;
  if (holds_results(call, work)) end_queues(call, work, skipped);
  raise_flags(call, epoch, Awaited::kResults, stamp, skipped);
}

/// Acquires all that the ranks have pushed or posted.
template <class Team>
MOE_EP_HD void await_results(const AnyCall auto& call, uint32_t epoch, const Team& team,
                             const Work& work) {
  await_all_ranks(call, epoch, team, Awaited::kResults, call.counters().tiles_done,
                  work.schedule.tickets + 1);
  team.sync();
}

/// What a combine may read.
struct Arrived {
  bool valid = false;   ///< If not, the output must be NaN.
  RankSet missing = 0;  ///< Ranks whose results count as zero.
};

/// How a worker leaves a call.
struct Leaving {
  bool is_last = false;    ///< It has acquired all that the others did.
  bool heard_all = false;  ///< If so, the mask stays as it is.
};

/// Works through the combine tickets. `combine(Range, wait)` sums pieces of tokens; before it reads
/// a returned row, the whole team calls `wait()`, which gives an `Arrived`.
///
/// Some worker always waits here for every rank. So no rank gets two calls ahead of another, and
/// once a call has ended no peer still writes to this rank.
///
/// Every worker draws one ticket too many, which tells who is the last.
template <class Team, class Combine>
MOE_EP_HD Leaving combine_results(const AnyCall auto& call, uint32_t epoch, const Team& team,
                                  const Work& work, Combine combine) {
  Counters& counters = call.counters();
  const Split combines =
      call.row_map() == nullptr ? call.combines : split_combine(call, tokens_in_use(call));
  bool heard_all = false;
  const auto wait = [&] {
    await_results(call, epoch, team, work);
    if (fetches_results(call, work)) {  // A late fetch masks a rank even if its flag has come.
      await_fetched(call, team);
      team.sync();
    }
    const Arrived arrived{!has_failed(call), left_out(call)};
    heard_all = arrived.missing == 0;
    return arrived;
  };
  MOE_EP_NO_UNROLL
  for (uint32_t drawn = team.index() == 0 ? fetch_add_acq_rel(counters.combine_ticket, 1) : 0;;
       drawn = team.index() == 0 ? fetch_add_after_reads(counters.combine_ticket, 1) : 0) {
    const int ticket = team.share(static_cast<int>(drawn));
    if (ticket >= combines.tickets) {
      return {ticket == combines.tickets + call.workers - 1, heard_all};
    }
    combine(combines.range(ticket), wait);
    if (call.masks_ranks()) team.sync();  // `leave_call` changes the mask that combining reads.
  }
}

/// Readies the counters for the next call. For the last worker alone.
template <class Team>
MOE_EP_HD void leave_call(const AnyCall auto& call, uint32_t epoch, const Team& team,
                          const Work& work, Leaving leaving) {
  Counters& counters = call.counters();
  MOE_EP_NO_UNROLL
  for (int expert = team.index(); expert < call.local_experts; expert += team.size()) {
    call.tally(expert) = {};
  }
  MOE_EP_NO_UNROLL
  for (int peer = team.index(); call.masks_ranks() && peer < call.world_size();
       peer += team.size()) {
    counters.verdicts[peer] = {};
    counters.queues[peer] = {};
  }
  MOE_EP_NO_UNROLL
  for (int block = team.index(); block < work.schedule.blocks; block += team.size()) {
    call.block_progress(block) = 0;
  }
  if (team.index() != 0) return;
  if (may_hold_results(call)) {
    counters.fetch_offset = fetch_offset(call);
    counters.deserted = 0;
  }
  if (call.masks_ranks() && !leaving.heard_all && counters.silent != counters.masked) {
    counters.masked = counters.silent;
    report_masked(call, counters.masked);
  }
  counters.finished_epoch = epoch;
  counters.input_ticket = counters.count_ticket = counters.list_ticket = counters.tile_ticket = 0;
  counters.pull_ticket = counters.combine_ticket = 0;
  counters.routing_sent = counters.rows_sent = counters.routes_counted = 0;
  counters.lists_built = counters.tiles_done = 0;
}

}  // namespace moe_ep::protocol
