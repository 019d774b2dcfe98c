// The steps that move a round's rows: into the boxes, from them to the fused kernel, and its
// results into the boxes again. They fill the GPU and wait for nothing. See
// transports/steps/block.h.
#pragma once

#include <cstdint>

#include "kernels/codes.h"
#include "protocol/slots.h"
#include "relay/tables.h"
#include "transports/steps/block.h"

namespace moe_ep::relay {

using transports::ByChoice;
using transports::kPieceBytes;
using transports::Piece;
using transports::Segment;

/// Calls `body(index, first_channel)` for this lane's runs of a piece of a bf16 row.
template <class Lanes, class Body>
MOE_EP_HD void for_each_run(int piece, Body body) {
  constexpr int kStep = Lanes::kCount * Lanes::kChannels;
  MOE_EP_UNROLL
  for (int i = 0; i < kPieceBytes / 2 / kStep; ++i) {
    body(i, piece * (kPieceBytes / 2) + i * kStep + Lanes::index() * Lanes::kChannels);
  }
}

template <class Lanes>
using Runs = kernels::Run<Lanes>[kPieceBytes / 2 / (Lanes::kCount * Lanes::kChannels)];

/// Writes a record for each token and each host that it has routes on. A warp takes a token. Their
/// order in a box is left to chance, which changes no result.
struct Pack {
  static constexpr int kThreads = transports::kWideThreads;
  Tables tables;
  protocol::Call whole;  ///< The caller's batch, and the geometry of the whole group.
  uint32_t* failed;
  int round;
  protocol::Range tokens;

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    if (comm::load_relaxed(*failed) != 0) return;
    transports::for_each_token_piece(block, tokens.end - tokens.begin, 1, [&](int index, int) {
      pack<typename Block::Lanes>(tokens.begin + index);
    });
  }

 private:
  /// A relay in its upper half, and a slot within that host in its lower. -1: the route is unused.
  [[nodiscard]] MOE_EP_HD int hop_of(int position) const {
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
    const auto hops = ByChoice<Lanes, int>::of(
        top_k, [&](int choice) { return choice < top_k ? hop_of(first + choice) : -1; });
    const auto companies =
        ByChoice<Lanes, Company>::of(top_k, [&](int choice) { return company_of(hops, choice); });
    // A leader takes a record, in the upper half, and room for the results. Only calls that overlap
    // can find none.
    const auto taken = ByChoice<Lanes, int64_t>::of(top_k, [&](int choice) -> int64_t {
      if (hops.own(choice) < 0 || companies.own(choice).leader != choice) return -1;
      Counts& counts = tables.counts_of(hops.own(choice) >> 16, round);
      const int results = plan.by_route ? companies.own(choice).routes : 1;
      const int64_t record = comm::fetch_add_relaxed(counts.records, 1);
      const int64_t result = comm::fetch_add_relaxed(counts.results, results);
      return record < plan.most_tokens && result + results <= plan.most_results
                 ? record << 32 | result
                 : -1;
    });

    transports::Place* places =
        tables.places_of(round, top_k) + int64_t{token - tokens.begin} * top_k;
    for (int choice = Lanes::index(); choice < top_k; choice += Lanes::kCount) {
      const int64_t id = whole.given_id(first + choice);
      const bool is_bad = id != -1 && !whole.is_expert(id);
      if (is_bad) comm::store_relaxed(whole.batch.bad_id->id, id);
      places[choice] = {.bucket = static_cast<int16_t>(is_bad ? transports::kBadBucket : 0)};
    }
    ByChoice<Lanes, uintptr_t> records{};  // Those that need the row, at their leaders.
    MOE_EP_NO_UNROLL
    for (int leader = 0; leader < top_k; ++leader) {
      const int64_t room = taken[leader];
      const int relay = hops[leader] >> 16;
      if (room < 0) continue;
      const bool is_own = relay == tables.own();
      const Record& fields = is_own ? plan.own_record : plan.record;
      const auto index = static_cast<int>(room >> 32);
      std::byte* record = is_own ? tables.own_record(round, index)
                                 : tables.records_of(relay, round) + int64_t{index} * fields.bytes;
      for (int choice = Lanes::index(); choice < top_k; choice += Lanes::kCount) {
        const bool goes = hops.own(choice) >> 16 == relay;
        field_at<uint16_t>(record, fields.slots)[choice] =
            static_cast<uint16_t>(goes ? hops.own(choice) : protocol::kNoSlot);
        field_at<float>(record, fields.weights)[choice] = whole.batch.topk_weights[first + choice];
        if (goes && (plan.by_route || choice == leader)) {
          places[choice] = {static_cast<int16_t>(relay), 0,
                            static_cast<int>(room) + companies.own(choice).earlier};
        }
        if (choice != leader) continue;
        *field_at<int>(record, fields.first_result) = static_cast<int>(room);
        if (is_own) *field_at<int>(record, 0) = token;
        if (!is_own)
          records.at[Lanes::kCount == 1 ? choice : 0] = reinterpret_cast<uintptr_t>(record);
      }
    }
    write_row(token, records);
  }

  template <class Lanes>
  MOE_EP_HD void write_row(int token, const ByChoice<Lanes, uintptr_t>& records) const {
    const int hidden = whole.geometry.hidden;
    const auto* row = static_cast<const uint16_t*>(whole.batch.x) + int64_t{token} * hidden;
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
    for (int piece = 0; leaders != 0 && piece < ceil_div(2 * hidden, kPieceBytes); ++piece) {
      if (whole.geometry.activation_format == ActivationFormat::kBf16) {
        const auto chunks =
            Piece<Lanes>::load(reinterpret_cast<const std::byte*>(row), piece, 2 * hidden);
        for_each_record([&](std::byte* record) { chunks.store(record, piece, 2 * hidden); });
        continue;
      }
      Runs<Lanes> runs;
      for_each_run<Lanes>(
          piece, [&](int i, int first) { runs[i] = kernels::load_run<Lanes>(row, first, hidden); });
      for_each_run<Lanes>(piece, [&](int i, int first) {
        const auto codes = kernels::Codes<Lanes>::of(DispatchFormat::kFp8, runs[i]);
        for_each_record([&](std::byte* record) {
          codes.store(DispatchFormat::kFp8, record, record + tables.plan.record.scales, first,
                      hidden);
        });
      });
    }
  }
};

/// A step over the fused kernel's rows of one round.
struct OverRows {
  static constexpr int kThreads = transports::kWideThreads;
  Tables tables;
  int round;
  int hidden;
  int top_k;

  /// Calls `body(source, record, fields, row, piece)`. The rank's own source is `tables.sources`.
  template <class Block, class Body>
  MOE_EP_HD void for_each_piece(const Block& block, Body body) const {
    transports::for_each_piece(
        block, tables.sources + 1, ceil_div(2 * hidden, kPieceBytes),
        [&](int source) { return tables.segments[source]; },
        [&](Segment segment, int source, int index, int piece) {
          const bool is_own = source == tables.sources;
          const Record& fields = is_own ? tables.plan.own_record : tables.plan.record;
          std::byte* record = is_own ? tables.own_record(round, index)
                                     : tables.records_of(tables.relays + source, round) +
                                           int64_t{index} * fields.bytes;
          body(source, record, fields, segment.first_row + index, piece);
        });
  }
};

/// Makes the kernel's batch of the records.
///
/// FP8 rows become bf16 again, from which the kernel gets the very same codes and scales: a block's
/// largest value was a bf16, and so comes back exactly, and the others move by far less than a
/// code.
struct Gather : OverRows {
  const uint16_t* own_x;
  bool is_fp8;

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    using Lanes = typename Block::Lanes;
    for_each_piece(
        block, [&](int source, std::byte* record, const Record& fields, int row, int piece) {
          auto* to = reinterpret_cast<std::byte*>(tables.x + int64_t{row} * hidden);
          if (source == tables.sources) {
            const uint16_t* own = own_x + int64_t{*field_at<int>(record, 0)} * hidden;
            Piece<Lanes>::load(reinterpret_cast<const std::byte*>(own), piece, 2 * hidden)
                .store(to, piece, 2 * hidden);
          } else if (is_fp8) {
            Runs<Lanes> runs;
            for_each_run<Lanes>(piece, [&](int i, int first) {
              runs[i] = kernels::Codes<Lanes>::decode(DispatchFormat::kFp8, record,
                                                      record + fields.scales, first, hidden);
            });
            for_each_run<Lanes>(
                piece, [&](int i, int first) { kernels::store_run(runs[i], to, first, hidden); });
          } else {
            Piece<Lanes>::load(record, piece, 2 * hidden).store(to, piece, 2 * hidden);
          }
          if (piece != 0) return;
          if (Lanes::index() == 0)
            tables.first_results[row] = *field_at<int>(record, fields.first_result);
          for (int choice = Lanes::index(); choice < top_k; choice += Lanes::kCount) {
            const uint16_t slot = field_at<uint16_t>(record, fields.slots)[choice];
            tables.ids[row * top_k + choice] = slot == protocol::kNoSlot ? -1 : slot;
            tables.weights[row * top_k + choice] = field_at<float>(record, fields.weights)[choice];
          }
        });
  }
};

/// Copies the kernel's sums, or the result of each route, to where their sources expect them.
struct Scatter : OverRows {
  protocol::Call host;  ///< The kernel's.

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    using Chunks = Piece<typename Block::Lanes>;
    if (comm::has_failed(host)) return;
    const int bytes = 2 * hidden;
    for_each_piece(block, [&](int source, std::byte* /*record*/, const Record& /*fields*/, int row,
                              int piece) {
      std::byte* results = source == tables.sources
                               ? tables.own_results_of(round, hidden)
                               : tables.results_of(tables.relays + source, round);
      auto result = static_cast<uint32_t>(tables.first_results[row]);
      const auto add = [&](const uint16_t* from) {
        if (result >= static_cast<uint32_t>(tables.plan.most_results)) return;
        Chunks::load(reinterpret_cast<const std::byte*>(from), piece, from == nullptr ? 0 : bytes)
            .store(results + size_t{result++} * bytes, piece, bytes);
      };
      if (!tables.plan.by_route) return add(tables.y + int64_t{row} * hidden);
      MOE_EP_NO_UNROLL
      for (int position = row * top_k; position < (row + 1) * top_k; ++position) {
        const int slot = tables.ids[position];
        if (!host.is_expert(slot)) continue;
        const int owner = host.owner_of(slot);
        add(comm::holds(host.masked(), owner)
                ? nullptr
                : host.returned_row(host.rank, host.return_index(owner, position)));
      }
    });
  }
};

}  // namespace moe_ep::relay
