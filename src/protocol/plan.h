// The second step: from every rank's routing to this rank's schedule and expert lists.
//
// Each worker counts all routes by itself, which spares the workers a meeting before the weights
// start loading. The lists, which only the tokens' loads need, are built once, by ticket.
#pragma once

#include <cstdint>

#include "protocol/call.h"
#include "protocol/schedule.h"
#include "protocol/send.h"
#include "protocol/signals.h"

namespace moe_ep::protocol {

/// In a worker's own memory.
struct Plan {
  Schedule schedule;
  const int* source_groups = nullptr;  ///< [W]: id groups that each rank brought.
  Split lists;                         ///< Of all ranks' id groups, end to end.
};

/// The ints that a plan points into.
struct PlanTables {
  int* source_groups;
  int* first_row;
  int* first_block;

  MOE_EP_HD static int size(int world_size, int local_experts) {
    return world_size + 2 * (local_experts + 1);
  }
  MOE_EP_HD static PlanTables at(int* storage, const Call& call) {
    int* first_row = storage + call.geometry.world_size;
    return {storage, first_row, first_row + call.local_experts + 1};
  }
};

/// Reads all ranks' id groups as one sequence, at ascending indices.
class IdReader {
 public:
  MOE_EP_HD IdReader(const Call& call, uint32_t epoch, const int* source_groups)
      : call_(call), source_groups_(source_groups), epoch_(epoch) {}

  MOE_EP_HD IdGroup read(int index) {
    seek(index);
    if (source_ != call_.rank || !counts_own_ids_in_place(call_)) return read_sent();
    int64_t reported_by_sender = 0;
    return read_own_ids(call_, group_, reported_by_sender);
  }

  MOE_EP_HD void seek(int index) {
    MOE_EP_NO_UNROLL
    while (index - source_start_ >= source_groups_[source_]) {
      source_start_ += source_groups_[source_++];
    }
    group_ = index - source_start_;
  }
  [[nodiscard]] MOE_EP_HD IdGroup read_sent() const {
    return call_.ids(call_.rank, source_, epoch_)[group_];
  }
  [[nodiscard]] MOE_EP_HD int source() const { return source_; }
  [[nodiscard]] MOE_EP_HD int group() const { return group_; }

 private:
  const Call& call_;
  const int* source_groups_;
  uint32_t epoch_;
  int source_ = 0;
  int source_start_ = 0;
  int group_ = 0;
};

/// The local expert that a route goes to, or -1.
MOE_EP_HD int local_expert_in(const Call& call, const IdGroup& ids, int index) {
  const int expert = expert_in(ids, index) - call.rank * call.local_experts;
  return expert >= 0 && expert < call.local_experts ? expert : -1;
}

MOE_EP_HD int total_groups(const Call& call, const int* source_groups) {
  int groups = 0;
  MOE_EP_NO_UNROLL
  for (int source = 0; source < call.geometry.world_size; ++source) groups += source_groups[source];
  return groups;
}

template <class Team>
MOE_EP_HD void count_group(const Call& call, const Team& team, const IdGroup& ids, int* counts) {
  MOE_EP_UNROLL
  for (int i = 0; i < kGroupRoutes; ++i) {
    const int expert = local_expert_in(call, ids, i);
    if (expert >= 0) team.increment(counts[expert]);
  }
}

/// Waits for every rank's routing, and leaves each local expert's count in `tables.first_row`.
template <class Team>
MOE_EP_HD void count_routes(const Call& call, uint32_t epoch, const Team& team,
                            const PlanTables& tables) {
  int* counts = tables.first_row;
  MOE_EP_NO_UNROLL
  for (int expert = team.index(); expert < call.local_experts; expert += team.size()) {
    counts[expert] = 0;
  }
  team.sync();

  const bool in_place = counts_own_ids_in_place(call);
  const int own_groups = in_place ? call.routing_sends.items : 0;
  MOE_EP_NO_UNROLL
  for (int group = team.index(); group < own_groups; group += team.size()) {
    int64_t reported_by_sender = 0;
    count_group(call, team, read_own_ids(call, group, reported_by_sender), counts);
  }
  MOE_EP_NO_UNROLL
  for (int source = team.index(); source < call.geometry.world_size; source += team.size()) {
    const bool counted = in_place && source == call.rank;
    const uint32_t tokens = counted ? 0 : await_flag(call, epoch, Awaited::kRouting, source);
    tables.source_groups[source] =
        ceil_div(static_cast<int>(tokens) * call.geometry.top_k, kGroupRoutes);
  }
  team.sync();

  const int groups = total_groups(call, tables.source_groups);
  if (groups == 0) return;
  constexpr int kLoadsInFlight = 8;
  IdReader reader(call, epoch, tables.source_groups);
  MOE_EP_NO_UNROLL
  for (int first = team.index(); first < groups; first += kLoadsInFlight * team.size()) {
    IdGroup ids[kLoadsInFlight];
    MOE_EP_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * team.size() >= groups) break;
      reader.seek(first + i * team.size());
      ids[i] = reader.read_sent();
    }
    MOE_EP_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * team.size() >= groups) break;
      count_group(call, team, ids[i], counts);
    }
  }
  team.sync();
}

/// Turns the counts into the plan, which thread 0 writes. This team also has `exclusive_sum(value)`
/// and `maximum(value)`.
template <class Team>
MOE_EP_HD void make_plan(const Call& call, const Tiling& tiling, const Team& team,
                         const PlanTables& tables, Plan& plan) {
  const int experts = call.local_experts;
  const int share = ceil_div(experts, team.size());
  const Range own{smaller(experts, team.index() * share),
                  smaller(experts, (team.index() + 1) * share)};
  int rows = 0;
  int blocks = 0;
  int most_routes = 0;
  MOE_EP_NO_UNROLL
  for (int expert = own.begin; expert < own.end; ++expert) {
    const int count = tables.first_row[expert];
    tables.first_row[expert] = rows;
    tables.first_block[expert] = blocks;
    rows += count;
    blocks += count <= tiling.block_capacity ? smaller(count, 1)
                                             : ceil_div(count, tiling.block_capacity);
    most_routes = larger(most_routes, count);
  }
  const int rows_before = team.exclusive_sum(rows);
  const int blocks_before = team.exclusive_sum(blocks);
  most_routes = team.maximum(most_routes);
  MOE_EP_NO_UNROLL
  for (int expert = own.begin; expert < own.end; ++expert) {
    tables.first_row[expert] += rows_before;
    tables.first_block[expert] += blocks_before;
  }
  if (team.index() == team.size() - 1) {
    tables.first_row[experts] = rows_before + rows;
    tables.first_block[experts] = blocks_before + blocks;
  }
  team.sync();
  if (team.index() != 0) return;

  plan.schedule.first_row = tables.first_row;
  plan.schedule.first_block = tables.first_block;
  plan.schedule.experts = experts;
  finish_schedule(plan.schedule, tiling, most_routes);
  if (counts_own_ids_in_place(call)) tables.source_groups[call.rank] = call.routing_sends.items;
  plan.source_groups = tables.source_groups;
  plan.lists = Split::of(total_groups(call, tables.source_groups), kGroupsPerTicket, call.workers);
}

/// Appends a group's local routes to their experts' lists. The order within a list is left to
/// chance: a token's result does not depend on its place in a tile.
MOE_EP_HD void list_group(const Call& call, const Plan& plan, const IdGroup& ids, int source,
                          int group) {
  uint32_t places[kGroupRoutes] = {};
  MOE_EP_UNROLL
  for (int i = 0; i < kGroupRoutes; ++i) {
    const int expert = local_expert_in(call, ids, i);
    if (expert >= 0) places[i] = fetch_add_relaxed(call.cursor(expert), 1);
  }
  int token = group * kGroupRoutes / call.geometry.top_k;
  int slot = group * kGroupRoutes % call.geometry.top_k;
  MOE_EP_UNROLL
  for (int i = 0; i < kGroupRoutes; ++i) {
    const int expert = local_expert_in(call, ids, i);
    if (expert >= 0) {
      const int* first_row = plan.schedule.first_row + expert;
      // Only after a failure can workers disagree on the counts.
      if (places[i] < static_cast<uint32_t>(first_row[1] - first_row[0])) {
        call.list()[first_row[0] + places[i]] = Route::of(source, token, slot);
      }
    }
    if (++slot == call.geometry.top_k) {
      slot = 0;
      ++token;
    }
  }
}

/// Works through the list tickets, from the one that `send_inputs` returned.
template <class Team>
MOE_EP_HD void build_lists(const Call& call, uint32_t epoch, const Team& team, const Plan& plan,
                           int ticket) {
  Counters& counters = call.counters();
  const int send_tickets = call.routing_sends.tickets + call.row_sends.tickets;
  IdReader reader(call, epoch, plan.source_groups);
  MOE_EP_NO_UNROLL
  for (; ticket < plan.lists.tickets;
       ticket = take_ticket(team, counters.input_ticket) - send_tickets) {
    const Range groups = plan.lists.range(ticket);
    MOE_EP_NO_UNROLL
    for (int index = groups.begin + team.index(); index < groups.end; index += team.size()) {
      const IdGroup ids = reader.read(index);
      list_group(call, plan, ids, reader.source(), reader.group());
    }
    team.sync();
    if (team.index() == 0) add_release(counters.lists_built, 1);  // Pairs with await_fc1_inputs.
  }
}

}  // namespace moe_ep::protocol
