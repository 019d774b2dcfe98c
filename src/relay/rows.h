// The stages that move rows: into the boxes, from them to the fused kernel, and its
// results into the boxes again. They wait for nothing. See step.h and transports/steps/block.h.
#pragma once

#include <cstdint>

#include "protocol/slots.h"
#include "relay/pieces.h"
#include "relay/tables.h"
#include "transports/steps/block.h"

namespace moe_ep::relay {

using transports::ByChoice;
using transports::Segment;

/// Writes a record for each token and each host that it has routes on. A warp takes a token. Their
/// order in a box is left to chance, which changes no result.
struct Pack {
  const Tables& tables;
  const protocol::Call& whole;  ///< The caller's batch, and the geometry of the whole group.
  const Schedule& schedule;
  int chunk;

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    const protocol::Range tokens = schedule.chunk(chunk);
    transports::for_each_token_piece(block, tokens.end - tokens.begin, 1, [&](int index, int) {
      pack<typename Block::Lanes>(tokens.begin + index);
    });
  }

 private:
  static constexpr int kBadHop = -2;

  /// A relay in its upper half, and a slot within that host in its lower. -1: the route is unused.
  [[nodiscard]] MOE_EP_HD int hop_of(int position) const {
    if (const int64_t id = whole.given_id(position); id != -1 && !whole.is_expert(id)) {
      comm::store_relaxed(whole.batch.bad_id->id, id);
      return kBadHop;
    }
    const uint32_t slot = protocol::slot_of(whole, /*remaps=*/true, position);
    if (slot == protocol::kNoSlot) return -1;
    const int owner = whole.owner_of(slot);
    const Address address = tables.addresses[owner];
    int relay = address.first_relay;
    const int end = relay + address.relays;
    while (whole.masks_ranks() && relay < end &&
           comm::holds(whole.masked(), tables.partners[relay].rank)) {
      if (++relay == end) return -1;
    }
    return relay << 16 |
           (static_cast<int>(slot) + (address.local_rank - owner) * whole.local_experts);
  }

  /// A route among those of its token that go to the same host.
  struct Company {
    int leader = 0;  ///< The first of them.
    int earlier = 0;
    int routes = 0;
  };

  template <class Lanes>
  [[nodiscard]] MOE_EP_HD Company company_of(const ByChoice<Lanes, int>& hops, int choice) const {
    Company company;
    MOE_EP_NO_UNROLL
    for (int other = whole.geometry.top_k - 1; other >= 0; --other) {
      if (hops[other] >> 16 != hops.own(choice) >> 16) continue;
      company.leader = other;
      company.earlier += other < choice ? 1 : 0;
      ++company.routes;
    }
    return company;
  }

  template <class Lanes>
  MOE_EP_HD void pack(int token) const {
    const Plan& plan = tables.plan;
    const int top_k = whole.geometry.top_k;
    const int first = token * top_k;
    const int own_round = schedule.own_round_of(token);
    const auto hops = ByChoice<Lanes, int>::of(
        top_k, [&](int choice) { return choice < top_k ? hop_of(first + choice) : -1; });
    const auto companies =
        ByChoice<Lanes, Company>::of(top_k, [&](int choice) { return company_of(hops, choice); });
    // A leader takes a record, in the upper half, and room for the results. Only calls that overlap
    // can find none.
    const auto taken = ByChoice<Lanes, int64_t>::of(top_k, [&](int choice) -> int64_t {
      if (hops.own(choice) < 0 || companies.own(choice).leader != choice) return -1;
      const int relay = hops.own(choice) >> 16;
      const bool is_own = relay == tables.own();
      Counts& counts = is_own ? tables.own_counts[own_round] : tables.counts_of(relay, chunk);
      const protocol::Range room =
          is_own ? schedule.own(own_round) : protocol::Range{0, plan.most_tokens};
      const int results = plan.by_route ? companies.own(choice).routes : 1;
      const int64_t record = int64_t{room.begin} + comm::fetch_add_relaxed(counts.records, 1);
      const int64_t result = plan.by_route ? int64_t{room.begin} * top_k +
                                                 comm::fetch_add_relaxed(counts.results, results)
                                           : record;
      return record < room.end && result + results <= int64_t{room.end} * plan.token_results
                 ? record << 32 | result
                 : -1;
    });

    ByChoice<Lanes, transports::Place> places{};
    int visits = 0;
    bool has_bad_id = false;
    ByChoice<Lanes, uintptr_t> records{};  // Those that need the row, at their leaders.
    MOE_EP_NO_UNROLL
    for (int leader = 0; leader < top_k; ++leader) {
      const int64_t room = taken[leader];
      const int hop = hops[leader];
      const int relay = hop >> 16;
      has_bad_id |= hop == kBadHop;
      if (room < 0) continue;
      const bool is_own = relay == tables.own();
      const Record& fields = is_own ? plan.own_record : plan.record;
      const auto index = static_cast<int>(room >> 32);
      std::byte* record = is_own ? tables.own_record(index) : tables.record(relay, chunk, index);
      const int first_result = static_cast<int>(room) + (is_own ? 0 : tables.first_result(chunk));
      for (int choice = Lanes::index(); choice < top_k; choice += Lanes::kCount) {
        const bool goes = hops.own(choice) >> 16 == relay;
        field_at<uint16_t>(record, fields.slots)[choice] =
            static_cast<uint16_t>(goes ? hops.own(choice) : protocol::kNoSlot);
        field_at<float>(record, fields.weights)[choice] = whole.batch.topk_weights[first + choice];
        if (plan.by_route ? goes : choice == visits) {
          places.at[Lanes::kCount == 1 ? choice : 0] = {
              static_cast<int16_t>(relay), 0,
              first_result + (plan.by_route ? companies.own(choice).earlier : 0)};
        }
        if (choice != leader) continue;
        *field_at<int>(record, fields.first_result) = static_cast<int>(room);
        if (is_own) *field_at<int>(record, 0) = token;
        if (!is_own)
          records.at[Lanes::kCount == 1 ? choice : 0] = reinterpret_cast<uintptr_t>(record);
      }
      ++visits;
    }
    for (int i = Lanes::index(); i < plan.token_places; i += Lanes::kCount) {
      tables.places[token * plan.token_places + i] =
          has_bad_id ? transports::Place{.bucket = transports::kBadBucket} : places.own(i);
    }
    write_row(token, records);
  }

  template <class Lanes>
  MOE_EP_HD void write_row(int token, const ByChoice<Lanes, uintptr_t>& records) const {
    const int hidden = whole.geometry.hidden;
    const auto* row = static_cast<const std::byte*>(whole.batch.x) + int64_t{token} * 2 * hidden;
    uint32_t leaders = 0;
    MOE_EP_NO_UNROLL
    for (int choice = 0; choice < whole.geometry.top_k; ++choice) {
      leaders |= (records[choice] != 0 ? 1U : 0U) << choice;
    }
    const auto for_each_record = [&](auto write) {
      MOE_EP_NO_UNROLL
      for (uint32_t choice = 0, left = leaders; left != 0; ++choice, left >>= 1) {
        if ((left & 1U) != 0)
          write(reinterpret_cast<std::byte*>(records[static_cast<int>(choice)]));
      }
    };
    MOE_EP_NO_UNROLL
    for (int piece = 0; leaders != 0 && piece * kPieceChannels < hidden; ++piece) {
      const auto values = Bf16Piece<Lanes>::load(row, piece, 2 * hidden);
      if (whole.geometry.activation_format == ActivationFormat::kBf16) {
        for_each_record([&](std::byte* record) { values.store(record, piece, 2 * hidden); });
        continue;
      }
      const auto codes = Fp8Piece<Lanes>::of(values, piece, hidden, whole.has_spans);
      for_each_record(
          [&](std::byte* record) { codes.store(record, tables.plan.record, piece, hidden); });
    }
  }
};

/// A stage over the fused kernel's rows of one round.
struct OverRows {
  const Tables& tables;
  const protocol::Call& host;  ///< The kernel's.
  const Schedule& schedule;
  int round;

  /// Calls `body(source, index, row, piece)` for the first `sources`. The rank's own is
  /// `tables.sources`.
  template <class Block, class Body>
  MOE_EP_HD void for_each_piece(const Block& block, int sources, Body body) const {
    transports::for_each_piece(
        block, sources, ceil_div(host.geometry.hidden, kPieceChannels),
        [&](int source) { return tables.segments[source]; },
        [&](Segment segment, int source, int index, int piece) {
          body(source, index, segment.first_row + index, piece);
        });
  }

  [[nodiscard]] MOE_EP_HD int chunk() const { return larger(round - schedule.lead, 0); }
};

/// Makes the kernel's batch of the records.
///
/// FP8 rows become bf16 again, from which the kernel gets the very same codes and scales: a block's
/// largest value was a bf16, and so comes back exactly, and the others move by far less than a
/// code.
struct Gather : OverRows {
  const uint16_t* own_x;

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    using Lanes = typename Block::Lanes;
    const int hidden = host.geometry.hidden;
    const int top_k = host.geometry.top_k;
    for_each_piece(block, tables.sources + 1, [&](int source, int index, int row, int piece) {
      const bool is_own = source == tables.sources;
      const Record& fields = is_own ? tables.plan.own_record : tables.plan.record;
      std::byte* record = is_own ? tables.own_record(schedule.own(round).begin + index)
                                 : tables.record(tables.relays + source, chunk(), index);
      // These loads come first, so that they share the row's trip to the box.
      const int choices = piece == 0 ? top_k : 0;
      const int first_result = piece == 0 ? *field_at<int>(record, fields.first_result) : 0;
      const auto slots = ByChoice<Lanes, int>::of(choices, [&](int choice) {
        return choice < choices ? field_at<uint16_t>(record, fields.slots)[choice] : 0;
      });
      const auto weights = ByChoice<Lanes, float>::of(choices, [&](int choice) {
        return choice < choices ? field_at<float>(record, fields.weights)[choice] : 0;
      });
      auto* to = reinterpret_cast<std::byte*>(tables.x + int64_t{row} * hidden);
      if (is_own) {
        const int token = *field_at<int>(record, 0);  // If calls overlap, it may be the other's.
        const auto* own = reinterpret_cast<const std::byte*>(own_x + int64_t{token} * hidden);
        Bf16Piece<Lanes>::load(own, piece, token < schedule.tokens ? 2 * hidden : 0)
            .store(to, piece, 2 * hidden);
      } else if (host.geometry.activation_format == ActivationFormat::kFp8) {
        Fp8Piece<Lanes>::load(record, fields, piece, hidden).store_in_bf16(to, piece, hidden);
      } else {
        Bf16Piece<Lanes>::load(record, piece, 2 * hidden).store(to, piece, 2 * hidden);
      }
      for (int choice = Lanes::index(); choice < choices; choice += Lanes::kCount) {
        const int slot = slots.own(choice);
        if (choice == 0) tables.first_results[row] = first_result;
        tables.ids[row * top_k + choice] = slot == int{protocol::kNoSlot} ? -1 : slot;
        tables.weights[row * top_k + choice] = weights.own(choice);
      }
    });
  }
};

/// Copies the kernel's sums, or the result of each route, to where their sources expect them. Not
/// for a round that `Plan::sums_into_box`.
struct Scatter : OverRows {
  const std::byte* sums;  ///< The kernel's `y` in that round.

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    using Chunks = Bf16Piece<typename Block::Lanes>;
    const Plan& plan = tables.plan;
    const int bytes = plan.result_bytes;
    const int top_k = host.geometry.top_k;
    const int sources = tables.sources + (plan.by_route ? 1 : 0);  // See `Tables::output_of`.
    const uint32_t first_row = protocol::may_hold_results(host) ? host.counters().fetch_offset : 0;
    for_each_piece(block, sources, [&](int source, int /*index*/, int row, int piece) {
      const bool is_own = source == tables.sources;
      std::byte* results =
          is_own ? tables.own_results
                 : tables.channel.block + tables.results_offset(tables.relays + source, chunk());
      const auto room =
          static_cast<uint32_t>(is_own ? schedule.tokens * top_k : plan.most_results());
      auto result = static_cast<uint32_t>(tables.first_results[row]);
      const auto add = [&](const void* from) {
        if (result >= room) return;
        Chunks::load(static_cast<const std::byte*>(from), piece, from == nullptr ? 0 : bytes)
            .store(results + size_t{result++} * bytes, piece, bytes);
      };
      if (!plan.by_route) return add(sums + int64_t{row} * bytes);
      MOE_EP_NO_UNROLL
      for (int position = row * top_k; position < (row + 1) * top_k; ++position) {
        const int slot = tables.ids[position];
        if (!host.is_expert(slot)) continue;
        const int owner = host.owner_of(slot);
        add(comm::holds(host.masked(), owner)
                ? nullptr
                : host.returned_row(host.rank, first_row + host.return_index(owner, position)));
      }
    });
  }
};

}  // namespace moe_ep::relay
