// The steps on either side of a wire.
//
// What one rank sends another lies in a box: a header, then a record for each row, by bucket and
// token. Where boxes travel whole, it lists the rows' tokens instead, and has a record for each
// token. Results come back in the order of the rows. A rank reads its own box where it wrote it.
// The boxes to and from a masked rank are left alone.
#pragma once

#include <cstdint>

#include "comm/failure.h"
#include "transports/steps/move.h"
#include "transports/steps/sum.h"

namespace moe_ep::transports::all_to_all {

using comm::Awaited;

struct Boxes {
  Blocks outgoing;
  std::byte* inbox = nullptr;
  size_t stride = 0;
  bool are_proxied = false;

  /// NCCL sends a failed rank's boxes too. A proxy sends no more, but may not yet have read the
  /// last.
  [[nodiscard]] MOE_EP_HD bool may_write(const Round& round) const {
    return !are_proxied || !comm::has_failed(round);
  }

  [[nodiscard]] MOE_EP_HD std::byte* to(int owner) const { return outgoing.of(owner); }
  [[nodiscard]] MOE_EP_HD std::byte* from(int source, int rank) const {
    return source == rank ? to(rank) : inbox + source * stride;
  }
};

/// A header is the signature, a dispatch's stamp, then the rows of each of the owner's buckets.
MOE_EP_HD uint32_t& signature_in(std::byte* box) { return *reinterpret_cast<uint32_t*>(box); }
MOE_EP_HD uint32_t& stamp_in(std::byte* box) { return reinterpret_cast<uint32_t*>(box)[1]; }
MOE_EP_HD int* counts_in(std::byte* box) { return reinterpret_cast<int*>(box) + 2; }

/// One block. Fails the rank unless every header is new and of this call.
template <class Block>
MOE_EP_HD void check_headers(const Round& round, const Boxes& boxes, const Block& block,
                             Awaited step, uint32_t signature) {
  for (int source = block.index(); source < round.shape.world_size; source += block.size()) {
    if (round.is_masked(source)) continue;
    uint32_t& theirs = signature_in(boxes.from(source, round.rank));
    if (source != round.rank && theirs != signature) {
      comm::give_up(round, {theirs == 0 ? step : Awaited::kSameCall, source, round.rank}, 0, 0);
    } else if (step == Awaited::kRouting) {
      comm::require_stamp(round, source, round.stamp(), stamp_in(boxes.from(source, round.rank)));
    }
    theirs = 0;  // So that an exchange that was aborted cannot pass for the next one.
  }
  block.sync();
}

struct DispatchHeaders {
  static constexpr int kThreads = kCountThreads;
  Round round;
  Boxes boxes;
  uint32_t signature = 0;
  int* records = nullptr;  ///< [W], for the host: how many go to each rank, or come from it.
};

/// Writes them.
struct Announce : DispatchHeaders {
  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    const int buckets = round.shape.local_buckets();
    int* first_rows = round.tables.first_rows;
    count_sent(round, block, [&](int bucket, int rows) { first_rows[bucket] = rows; });
    block.sync();
    for (int owner = block.index(); owner < round.shape.world_size; owner += block.size()) {
      if (round.is_masked(owner)) continue;
      const bool writes = boxes.may_write(round);
      if (writes) {
        signature_in(boxes.to(owner)) = signature;
        stamp_in(boxes.to(owner)) = round.stamp();
      }
      records[owner] = scan(
          buckets, [&](int bucket) { return first_rows[owner * buckets + bucket]; },
          [&](int bucket, int earlier, int rows) {
            if (writes) counts_in(boxes.to(owner))[bucket] = rows;
            first_rows[owner * buckets + bucket] = earlier;
          });
    }
  }
};

/// Reads them.
struct Admit : DispatchHeaders {
  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    check_headers(round, boxes, block, Awaited::kRouting, signature);
    const bool failed = comm::has_failed(round);
    const auto rows_of = [&](int source, int bucket) {
      return failed || round.is_masked(source) ? 0
                                               : counts_in(boxes.from(source, round.rank))[bucket];
    };
    for (int source = block.index(); source < round.shape.world_size; source += block.size()) {
      records[source] =
          scan(round.shape.local_buckets(), [&](int bucket) { return rows_of(source, bucket); });
    }
    count_received(round, block, rows_of);
  }
};

/// Copies records into the delivery.
struct Unpack {
  static constexpr int kThreads = kWideThreads;
  Round round;
  Boxes boxes;
  Columns records;

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    using Lanes = typename Block::Lanes;
    const Columns& delivered = round.delivered;
    const int bytes = records.values.bytes;
    for_each_received(round, block, bytes, [&](int source, int record, int row, int piece) {
      const std::byte* box = boxes.from(source, round.rank);
      if (records.tokens.bytes > 0) {
        // After an aborted exchange, the list may hold anything.
        const auto token = *reinterpret_cast<const uint32_t*>(records.tokens.at(box, record));
        record = static_cast<int>(smaller<uint32_t>(token, round.shape.max_tokens - 1));
      }
      Piece<Lanes>::load(records.values.at(box, record), piece, bytes)
          .store(delivered.values.at(round.delivery, row), piece, bytes);
      if (piece != 0) return;
      const auto copy = [&](const Column& from, const Column& to) {
        for (int i = Lanes::index(); i < from.bytes; i += Lanes::kCount) {
          to.at(round.delivery, row)[i] = from.at(box, record)[i];
        }
      };
      copy(records.scales, delivered.scales);
      copy(records.ids, delivered.ids);
      copy(records.weights, delivered.weights);
    });
    clear_unused_routes(round, block);
  }
};

/// Writes the headers of a combine, or checks them once it has been summed.
struct Seal {
  static constexpr int kThreads = kWideThreads;
  Round round;
  Boxes boxes;
  uint32_t signature = 0;
  Results results;
  bool checks = false;

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    if (checks) {
      check_headers(round, boxes, block, Awaited::kResults, signature);
      spoil_if_failed(round, results, block);
      return;
    }
    if (!boxes.may_write(round)) return;
    // A failed rank has no results, and its peers must not take stale ones.
    const uint32_t word = comm::has_failed(round) ? 0 : signature;
    for (int owner = block.index(); owner < round.shape.world_size; owner += block.size()) {
      if (!round.is_masked(owner)) signature_in(boxes.to(owner)) = word;
    }
  }
};

}  // namespace moe_ep::transports::all_to_all
