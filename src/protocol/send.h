// The first step of a call: this rank's routing goes to every rank. Its tokens go to the ranks that
// need them or, if there are many, are staged for those to pull: see pull.h.
#pragma once

#include <cstdint>

#include "protocol/call.h"
#include "protocol/signals.h"
#include "protocol/slots.h"

namespace moe_ep::protocol {

/// `remap` for a group of routes from position `first` on.
MOE_EP_HD IdGroup remap_group(const Call& call, IdGroup ids, int first) {
  const Choices* choices = choices_of(call);
  if (call.masked() != 0) {
    // The group turns once around, so that no register needs an index.
    MOE_EP_NO_UNROLL
    for (int i = 0; i < kGroupRoutes; ++i) {
      const uint32_t slot = remap(call, ids.pairs[0] & kNoSlot, first + i);
      MOE_EP_UNROLL
      for (int j = 0; j < kGroupRoutes / 2; ++j) {
        ids.pairs[j] = ids.pairs[j] >> 16 |
                       (j + 1 < kGroupRoutes / 2 ? ids.pairs[(j + 1) % (kGroupRoutes / 2)] : slot)
                           << 16;
      }
    }
    return ids;
  }
  if (choices == nullptr) return ids;
  IdGroup slots{};
  MOE_EP_UNROLL
  for (int i = 0; i < kGroupRoutes; ++i) {
    const uint32_t id = ids.pairs[i / 2] >> (i % 2 * 16) & kNoSlot;
    const uint32_t slot = id == kNoSlot ? id : choices[id].slots[turn_of(call, first + i)];
    slots.pairs[i / 2] |= slot << (i % 2 * 16);
  }
  return slots;
}

/// The slots of one group of this rank's own routes.
MOE_EP_HD IdGroup read_own_ids(const Call& call, bool remaps, int group) {
  const int first = group * kGroupRoutes;
  const int count = call.batch.num_tokens * call.geometry.top_k - first;
  IdGroup result{};
  const auto read = [&](const auto* given) {
    MOE_EP_UNROLL
    for (int i = 0; i < kGroupRoutes; ++i) {
      const int64_t id = i < count ? int64_t{given[i]} : -1;
      result.pairs[i / 2] |= (call.is_expert(id) ? static_cast<uint32_t>(id) : kNoSlot)
                             << (i % 2 * 16);
    }
  };
  if (call.batch.ids_are_int64) {
    read(static_cast<const int64_t*>(call.batch.topk_ids) + first);
  } else {
    read(static_cast<const int32_t*>(call.batch.topk_ids) + first);
  }
  return remaps ? remap_group(call, result, first) : result;
}

template <class Team>
MOE_EP_HD void send_routing(const AnyCall auto& call, uint32_t epoch, bool remaps, const Team& team,
                            int ticket) {
  Range groups = call.routing_sends.range(ticket);
  if (call.row_map() != nullptr) {
    groups.end =
        smaller(groups.end, ceil_div(tokens_in_use(call) * call.geometry.top_k, kGroupRoutes));
  }
  const int end = smaller(tokens_in_use(call) * call.geometry.top_k, groups.end * kGroupRoutes);
  MOE_EP_NO_UNROLL
  for (int position = groups.begin * kGroupRoutes + team.index(); position < end;
       position += team.size()) {
    const int64_t id = call.given_id(position);
    if (!call.is_expert(id)) {
      if (id != -1) store_relaxed(call.batch.bad_id->id, id);
    } else if (call.sends_route_weights) {
      const uint32_t slot = slot_of(call, remaps, position);
      if (slot == kNoSlot) continue;
      call.route_weights(call.owner_of(slot), call.rank)[position] =
          call.batch.topk_weights[position];
    }
  }
  if (!call.has_peers()) return;

  const RankSet masked = remaps ? call.masked() : 0;
  const RankSet skipped = masked | RankSet{1} << call.rank;
  MOE_EP_NO_UNROLL
  for (int group = groups.begin + team.index(); group < groups.end; group += team.size()) {
    const IdGroup ids = read_own_ids(call, remaps, group);
    MOE_EP_NO_UNROLL
    for (int peer = 0; peer < call.world_size(); ++peer) {
      if (!holds(skipped, peer)) call.ids(peer, call.rank, epoch)[group] = ids;
    }
  }
  team.sync();
  const int tickets = call.routing_sends.tickets;
  if (team.index() == 0 &&
      (tickets == 1 || arrive_for_peers(call, call.counters().routing_sent, 1, tickets))) {
    raise_flags(call, epoch, Awaited::kRouting, tokens_in_use(call) | own_modes(call) << kModeShift,
                masked);
  }
}

/// The host has counted the tickets for all rows. Those in use are dealt among them.
MOE_EP_HD Split row_sends_in_use(const AnyCall auto& call) {
  if (call.row_map() == nullptr) return call.row_sends;
  return Split::of(tokens_in_use(call) * ceil_div(call.geometry.hidden, kSendChannels),
                   kPiecesPerTicket, call.row_sends.tickets);
}

/// Works through the sending tickets, from `ticket` on; `send_rows(Range)` copies pieces of tokens.
/// Waits for nothing.
template <class Team, class SendRows>
MOE_EP_HD void send_inputs(const AnyCall auto& call, uint32_t epoch, bool remaps, const Team& team,
                           int ticket, bool failed, SendRows send_rows) {
  Counters& counters = call.counters();
  const int first_row_ticket = call.routing_sends.tickets;
  const int tickets = first_row_ticket + call.row_sends.tickets;
  MOE_EP_NO_UNROLL
  for (; ticket < tickets; ticket = take_ticket(team, counters.input_ticket)) {
    // A failed rank no longer keeps step with its peers, so it could overwrite what they read.
    if (failed) continue;
    if (ticket < first_row_ticket) {
      send_routing(call, epoch, remaps, team, ticket);
      continue;
    }
    send_rows(row_sends_in_use(call).range(ticket - first_row_ticket));
    const RankSet masked = remaps ? call.masked() : 0;
    team.sync();
    if (team.index() == 0 &&
        arrive_for_peers(call, counters.rows_sent, 1, call.row_sends.tickets)) {
      raise_flags(call, epoch, Awaited::kRows, 0, masked);
    }
  }
}

/// Acquires every rank's tokens. The caller syncs the team afterwards.
template <class Team>
MOE_EP_HD void await_rows(const AnyCall auto& call, uint32_t epoch, const Team& team) {
  if (call.layout.rows_in_place) return;
  await_all_ranks(call, epoch, team, Awaited::kRows, call.counters().rows_sent,
                  call.row_sends.tickets);
}

}  // namespace moe_ep::protocol
