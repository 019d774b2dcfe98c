// The second step: from every rank's routing to this rank's schedule and expert lists.
//
// While routes are few, each worker counts them all by itself, which spares the workers a barrier
// before the weights start loading. The lists, which only the tokens' loads need, are built once.
#pragma once

#include <cstdint>

#include "protocol/call.h"
#include "protocol/row_source.h"
#include "protocol/schedule.h"
#include "protocol/send.h"
#include "protocol/signals.h"

namespace moe_ep::protocol {

static_assert(kMaxRanks * kMaxTokensPerRank / kLeastBlockCapacity * kMaxTopK + kMaxSlots <
              1 << BlockCount::kLightShift);

MOE_EP_HD int16_t ring_blocks_of(const Layout& layout, const Tiling& tiling) {
  return static_cast<int16_t>(quotient_of(layout.ring_rows, tiling.block_capacity));
}

/// In a worker's own memory.
struct Work {
  Schedule schedule;
  /// [W]: id groups that each rank brought. Then [W]: its `Mode`s.
  const int* source_groups = nullptr;
  Split lists;          ///< Of all ranks' id groups end to end, or of sorted rows.
  int kept_groups = 0;  ///< If not zero, there are no lists: see `KeptRoutes`.
};

MOE_EP_HD bool has_mode(const Call& call, const Work& work, int rank, Mode mode) {
  return (work.source_groups[call.world_size() + rank] & mode) != 0;
}

/// A worker with room for it keeps a short call's routing, and picks each tile's routes from that.
/// It then waits for no other worker's lists.
struct KeptRoutes {
  static constexpr int kMostGroups = 32;

  struct Origin {
    uint16_t rank;
    uint16_t group;
  };

  IdGroup ids[kMostGroups];
  Origin origins[kMostGroups];
};

/// The ints that a `Work` points into.
struct WorkTables {
  int* source_groups;
  int* source_modes;
  int* first_row;
  BlockCount* first_block;
  KeptRoutes* kept = nullptr;

  MOE_EP_HD static constexpr int size(int world_size, int local_experts) {
    return 2 * (world_size + local_experts + 1);
  }
  MOE_EP_HD static WorkTables at(int* storage, const Call& call) {
    int* source_modes = storage + call.world_size();
    int* first_row = source_modes + call.world_size();
    return {storage, source_modes, first_row,
            reinterpret_cast<BlockCount*>(first_row + call.local_experts + 1)};
  }
};

/// Reads all ranks' id groups as one sequence, at ascending indices.
class IdReader {
 public:
  MOE_EP_HD IdReader(const Call& call, uint32_t epoch, bool remaps, const int* source_groups)
      : call_(call), source_groups_(source_groups), epoch_(epoch), remaps_(remaps) {}

  MOE_EP_HD IdGroup read(int index) {
    MOE_EP_NO_UNROLL
    while (index - source_start_ >= source_groups_[source_]) {
      source_start_ += source_groups_[source_++];
    }
    group_ = index - source_start_;
    return source_ == call_.rank ? read_own_ids(call_, remaps_, group_)
                                 : call_.ids(call_.rank, source_, epoch_)[group_];
  }
  [[nodiscard]] MOE_EP_HD int source() const { return source_; }
  [[nodiscard]] MOE_EP_HD int group() const { return group_; }

 private:
  const Call& call_;
  const int* source_groups_;
  uint32_t epoch_;
  bool remaps_;
  int source_ = 0;
  int source_start_ = 0;
  int group_ = 0;
};

/// The local expert that a route goes to, or else the number of local experts.
MOE_EP_HD int local_expert_in(const Call& call, const IdGroup& ids, int index) {
  const uint32_t expert = ids.pairs[index / 2] >> (index % 2 * 16) & kNoSlot;
  return static_cast<int>(
      smaller<uint32_t>(expert - call.rank * call.local_experts, call.local_experts));
}

MOE_EP_HD int total_groups(const AnyCall auto& call, const int* source_groups) {
  int groups = 0;
  MOE_EP_NO_UNROLL
  for (int source = 0; source < call.world_size(); ++source) groups += source_groups[source];
  return groups;
}

/// Past this many id groups, counting them once, by ticket, is quicker than in every worker.
inline constexpr int kMostGroupsCountedAlone = 3 * kGroupsPerCount;

/// Adds a worker's share of the counts to the rank's, and replaces it with the whole.
template <class Team>
MOE_EP_HD void merge_counts(const AnyCall auto& call, const Team& team, int* counts,
                            int counted_tickets, int tickets) {
  if (counted_tickets > 0) {
    MOE_EP_NO_UNROLL
    for (int expert = team.index(); expert < call.local_experts; expert += team.size()) {
      if (counts[expert] != 0) fetch_add_relaxed(call.tally(expert).routes, counts[expert]);
    }
    team.sync();
  }
  if (team.index() == 0) {
    if (counted_tickets > 0) add_release(call.counters().routes_counted, counted_tickets);
    await_count(call, call.counters().routes_counted, tickets);
  }
  team.sync();
  MOE_EP_NO_UNROLL
  for (int expert = team.index(); expert < call.local_experts; expert += team.size()) {
    counts[expert] = static_cast<int>(load_relaxed(call.tally(expert).routes));
  }
  team.sync();
}

/// Waits for every rank's routing, and leaves each local expert's count in `tables.first_row`.
template <class Team>
MOE_EP_HD void count_routes(const AnyCall auto& call, uint32_t epoch, bool remaps, const Team& team,
                            const WorkTables& tables) {
  int* counts = tables.first_row;
  MOE_EP_NO_UNROLL
  for (int expert = team.index(); expert <= call.local_experts; expert += team.size()) {
    counts[expert] = ask_rows(call, [&](auto rows) { return rows.known_routes(call, expert); });
  }
  MOE_EP_NO_UNROLL
  for (int source = team.index(); source < call.world_size(); source += team.size()) {
    int groups = call.routing_sends.items;
    if (call.row_map() != nullptr) {
      groups = ceil_div(tokens_in_use(call) * call.geometry.top_k, kGroupRoutes);
    }
    uint32_t modes = own_modes(call);
    if (call.has_peers() && source != call.rank) {
      const uint32_t payload = await_flag(call, epoch, Awaited::kRouting, source).payload;
      const auto tokens = static_cast<int>(payload & ((1U << kModeShift) - 1));
      groups = ceil_div(tokens * call.geometry.top_k, kGroupRoutes);
      modes = payload >> kModeShift;
    }
    if (call.has_peers()) tables.source_modes[source] = static_cast<int>(modes);
    tables.source_groups[source] = groups;
  }
  // Every worker looks, so that none raises a results flag before the rank has failed.
  if (remaps && team.index() == team.size() - 1 && has_stale_slot(call)) {
    give_up(call, {Awaited::kFullSlots, call.rank, call.rank}, 0, 0);
  }
  team.sync();

  const int groups = total_groups(call, tables.source_groups);
  const bool alone = groups <= kMostGroupsCountedAlone;
  Split shares{groups, groups, 1};
  if (!alone) shares = Split::of(groups, kGroupsPerCount, call.workers);
  IdReader reader(call, epoch, remaps, tables.source_groups);
  int counted = 0;
  MOE_EP_NO_UNROLL
  for (int ticket = 0; !alone || counted == 0; ++counted) {
    if (!alone) {
      // A worker that missed a peer cuts the shares differently, and would count routes twice.
      const bool takes = team.index() == 0 && !has_failed(call);
      ticket = team.share(takes ? take_ticket(call.counters().count_ticket) : shares.tickets);
      if (ticket >= shares.tickets) break;
    }
    const Range share = shares.range(ticket);
    MOE_EP_NO_UNROLL
    for (int index = share.begin + team.index(); index < share.end; index += team.size()) {
      const IdGroup ids = reader.read(index);
      if (tables.kept != nullptr && groups <= KeptRoutes::kMostGroups) {
        tables.kept->ids[index] = ids;
        tables.kept->origins[index] = {static_cast<uint16_t>(reader.source()),
                                       static_cast<uint16_t>(reader.group())};
      }
      MOE_EP_UNROLL
      for (int i = 0; i < kGroupRoutes; ++i) team.increment(counts[local_expert_in(call, ids, i)]);
    }
  }
  team.sync();
  if (!alone) merge_counts(call, team, counts, counted, shares.tickets);
}

/// In a call that pulls, a worker may list with this many teams. It reads W ids for each it keeps.
inline constexpr int kListTeams = 3;

/// Turns the counts into the `Work`, which thread 0 writes. This team also has
/// `exclusive_sum(value)` and `maximum(value)`.
template <class Team>
MOE_EP_HD void divide_work(const AnyCall auto& call, const Tiling& tiling, const Team& team,
                           const WorkTables& tables, Work& work) {
  const int experts = call.local_experts;
  const int share = ceil_div(experts, team.size());
  const Range own{smaller(experts, team.index() * share),
                  smaller(experts, (team.index() + 1) * share)};
  int rows = 0;
  uint32_t blocks = 0;
  int most_routes = 0;
  MOE_EP_NO_UNROLL
  for (int expert = own.begin; expert < own.end; ++expert) {
    const int count = tables.first_row[expert];
    tables.first_row[expert] = rows;
    tables.first_block[expert] = {blocks};
    rows += count;
    blocks += BlockCount::of_expert(count, tiling.block_capacity).bits;
    most_routes = larger(most_routes, count);
  }
  const int rows_before = team.exclusive_sum(rows);
  const uint32_t blocks_before = team.exclusive_sum(blocks);
  most_routes = team.maximum(most_routes);
  int modes = 0;
  const bool may_pull = call.has_peers() && call.layout.pull_rows > 0;
  if (may_pull) {
    MOE_EP_NO_UNROLL
    for (int source = team.index(); source < call.world_size(); source += team.size()) {
      modes |= tables.source_modes[source];
    }
    modes = team.maximum(modes);
  }
  MOE_EP_NO_UNROLL
  for (int expert = own.begin; expert < own.end; ++expert) {
    tables.first_row[expert] += rows_before;
    tables.first_block[expert].bits += blocks_before;
  }
  if (team.index() == team.size() - 1) {
    tables.first_row[experts] = rows_before + rows;
    tables.first_block[experts] = {blocks_before + blocks};
  }
  team.sync();
  if (team.index() != 0) return;

  work.schedule.first_row = tables.first_row;
  work.schedule.first_block = tables.first_block;
  work.schedule.experts = experts;
  const int routes = tables.first_row[experts];
  const bool pulls = may_pull && (modes != 0 || routes > call.layout.unpulled_routes);
  work.schedule.pulls = pulls;
  if (call.masks_ranks()) work.schedule.holds = modes >= kFetches;
  work.schedule.ring_blocks = 0;
  if (pulls && routes > call.layout.ring_rows) {
    work.schedule.ring_blocks = ring_blocks_of(call.layout, tiling);
  }
  finish_schedule(work.schedule, tiling, most_routes);
  work.source_groups = tables.source_groups;
  const int items =
      call.geometry.rows.are_sorted ? routes : total_groups(call, tables.source_groups);
  const bool kept = tables.kept != nullptr && !call.geometry.rows.are_sorted && !pulls &&
                    items <= KeptRoutes::kMostGroups;
  work.kept_groups = kept ? items : 0;
  work.lists = {};
  if (!kept) work.lists = Split::of(items, kGroupsPerList, (pulls ? kListTeams : 1) * call.workers);
}

/// Appends a group's local routes to their experts' lists. The order within a list is left to
/// chance: a token's result does not depend on its place in a tile.
MOE_EP_HD void list_group(const Call& call, const Work& work, const IdGroup& ids, int source,
                          int group) {
  uint32_t places[kGroupRoutes] = {};
  MOE_EP_UNROLL
  for (int i = 0; i < kGroupRoutes; ++i) {
    const int expert = local_expert_in(call, ids, i);
    if (expert < call.local_experts) places[i] = fetch_add_relaxed(call.tally(expert).listed, 1);
  }
  int token = group * kGroupRoutes / call.geometry.top_k;
  int choice = group * kGroupRoutes % call.geometry.top_k;
  MOE_EP_UNROLL
  for (int i = 0; i < kGroupRoutes; ++i) {
    const int expert = local_expert_in(call, ids, i);
    if (expert < call.local_experts) {
      const int* first_row = work.schedule.first_row + expert;
      // Only after a failure can workers disagree on the counts.
      if (places[i] < static_cast<uint32_t>(first_row[1] - first_row[0])) {
        call.list()[first_row[0] + places[i]] = Route::of(source, token, choice);
      }
    }
    if (++choice == call.geometry.top_k) {
      choice = 0;
      ++token;
    }
  }
}

/// Nothing waits for these sums, which at the call's end would hold it up.
template <class Team>
MOE_EP_HD void count_served(const Call& call, const Team& team, const Schedule& schedule) {
  MOE_EP_NO_UNROLL
  for (int expert = team.index(); expert < call.local_experts; expert += team.size()) {
    const int routes = schedule.first_row[expert + 1] - schedule.first_row[expert];
    if (routes > 0) add_relaxed(call.batch.served[expert], routes);
  }
}

/// Works through the list tickets, from `ticket` on.
template <class Team>
MOE_EP_HD void build_lists(const Call& call, uint32_t epoch, bool remaps, const Team& team,
                           const Work& work, int ticket) {
  Counters& counters = call.counters();
  IdReader reader(call, epoch, remaps, work.source_groups);
  const bool counts_served = ticket == 0;
  MOE_EP_NO_UNROLL
  for (; ticket < work.lists.tickets; ticket = take_ticket(team, counters.list_ticket)) {
    const Range items = work.lists.range(ticket);
    MOE_EP_NO_UNROLL
    for (int index = items.begin + team.index(); index < items.end; index += team.size()) {
      if (call.geometry.rows.are_sorted) {
        call.list()[index] = SortedRows::listed(call, work.schedule.first_row, index);
        continue;
      }
      const IdGroup ids = reader.read(index);
      list_group(call, work, ids, reader.source(), reader.group());
    }
    team.sync();
    if (team.index() == 0) add_release(counters.lists_built, 1);  // Pairs with await_fc1_inputs.
  }
  if (counts_served && call.batch.served != nullptr) count_served(call, team, work.schedule);
}

}  // namespace moe_ep::protocol
