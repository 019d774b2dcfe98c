// The first step of a call: this rank's routing goes to every rank, its tokens to those they need.
#pragma once

#include <cstdint>

#include "protocol/call.h"
#include "protocol/signals.h"

namespace moe_ep::protocol {

inline constexpr uint32_t kNoExpert = 0xffff;

MOE_EP_HD int expert_in(const IdGroup& group, int index) {
  return static_cast<int>(group.pairs[index / 2] >> (index % 2 * 16) & 0xffffU);
}

/// One group of this rank's own ids, from the caller's tensor. `bad_id` takes any id out of range.
MOE_EP_HD IdGroup read_own_ids(const Call& call, int group, int64_t& bad_id) {
  const int first = group * kGroupRoutes;
  const int count = call.batch.num_tokens * call.geometry.top_k - first;
  int64_t ids[kGroupRoutes];
  const auto load = [&](const auto* given) {
    MOE_EP_UNROLL
    for (int i = 0; i < kGroupRoutes; ++i) ids[i] = i < count ? given[i] : -1;
  };
  if (call.batch.ids_are_int64) {
    load(static_cast<const int64_t*>(call.batch.topk_ids) + first);
  } else {
    load(static_cast<const int32_t*>(call.batch.topk_ids) + first);
  }
  IdGroup result{};
  MOE_EP_UNROLL
  for (int i = 0; i < kGroupRoutes; ++i) {
    const bool valid = call.is_expert(ids[i]);
    if (!valid && ids[i] != -1) bad_id = ids[i];
    result.pairs[i / 2] |= (valid ? static_cast<uint32_t>(ids[i]) : kNoExpert) << (i % 2 * 16);
  }
  return result;
}

/// Few routes are counted straight from the caller's tensor, so that weights start loading at once.
/// Many are worth compacting first, as every worker reads them all.
MOE_EP_HD bool counts_own_ids_in_place(const Call& call) {
  return call.routing_sends.items <= kGroupsPerTicket / 2;
}

/// Each route's weight goes to the rank that holds its expert, for epilogues that apply it there.
MOE_EP_HD void send_route_weights(const Call& call, int group) {
  const int routes = call.batch.num_tokens * call.geometry.top_k;
  const int end = smaller(routes, (group + 1) * kGroupRoutes);
  MOE_EP_NO_UNROLL
  for (int position = group * kGroupRoutes; position < end; ++position) {
    const int64_t id = call.given_id(position);
    if (!call.is_expert(id)) continue;
    const int owner = static_cast<int>(id) / call.local_experts;
    call.route_weights(owner, call.rank)[position] = call.batch.topk_weights[position];
  }
}

template <class Team>
MOE_EP_HD void send_routing(const Call& call, uint32_t epoch, const Team& team, int ticket) {
  const Range groups = call.routing_sends.range(ticket);
  int64_t bad_id = 0;
  MOE_EP_NO_UNROLL
  for (int group = groups.begin + team.index(); group < groups.end; group += team.size()) {
    const IdGroup ids = read_own_ids(call, group, bad_id);
    MOE_EP_NO_UNROLL
    for (int peer = 0; peer < call.geometry.world_size; ++peer) {
      call.ids(peer, call.rank, epoch)[group] = ids;
    }
    if (call.sends_route_weights) send_route_weights(call, group);
  }
  if (bad_id != 0) store_relaxed(call.batch.bad_id->id, bad_id);
  if (call.geometry.world_size == 1 && counts_own_ids_in_place(call)) return;

  team.sync();
  if (team.index() != 0) return;
  const int tickets = call.routing_sends.tickets;
  uint32_t& sent = call.counters().routing_sent;
  if (tickets == 1 || static_cast<int>(fetch_add_acq_rel<Scope::kWorld>(sent, 1)) + 1 == tickets) {
    raise_flags(call, epoch, Awaited::kRouting, call.batch.num_tokens);
  }
}

/// Works through the sending tickets, from `ticket` on; `send_rows(Range)` copies pieces of tokens.
/// Waits for nothing. The same queue goes on with the list tickets: returns the first one drawn.
template <class Team, class SendRows>
MOE_EP_HD int send_inputs(const Call& call, uint32_t epoch, const Team& team, int ticket,
                          bool failed, SendRows send_rows) {
  Counters& counters = call.counters();
  const int first_row_ticket = call.routing_sends.tickets;
  const int tickets = first_row_ticket + call.row_sends.tickets;
  MOE_EP_NO_UNROLL
  for (; ticket < tickets; ticket = take_ticket(team, counters.input_ticket)) {
    // A failed rank no longer keeps step with its peers, so it could overwrite what they read.
    if (failed) continue;
    if (ticket < first_row_ticket) {
      send_routing(call, epoch, team, ticket);
      continue;
    }
    send_rows(call.row_sends.range(ticket - first_row_ticket));
    team.sync();
    if (team.index() == 0 &&
        arrive_for_peers(call, counters.rows_sent, 1, call.row_sends.tickets)) {
      raise_flags(call, epoch, Awaited::kRows, 0);
    }
  }
  return ticket - tickets;
}

/// Acquires every rank's tokens. The caller syncs the team afterwards.
template <class Team>
MOE_EP_HD void await_rows(const Call& call, uint32_t epoch, const Team& team) {
  if (call.layout.rows_in_place) return;
  await_all_ranks(call, epoch, team, Awaited::kRows, call.counters().rows_sent,
                  call.row_sends.tickets);
}

}  // namespace moe_ep::protocol
