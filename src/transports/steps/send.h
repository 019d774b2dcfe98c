// Writes this rank's tokens to their places: read once, and stored once for each bucket.
#pragma once

#include "comm/failure.h"
#include "kernels/lanes.h"
#include "transports/steps/route.h"

namespace moe_ep::transports {

/// Of a row of `round.x`.
MOE_EP_HD int given_bytes(const Round& round) {
  return round.shape.format == DispatchFormat::kAsGiven ? round.delivered.values.bytes
                                                        : 2 * round.shape.hidden;
}

/// A warp reads a piece of a token, and calls `for_each_place(store)`. Each `store(block, row)`
/// writes it to `columns` there.
template <bool kQuantises, class Lanes, class ForEachPlace>
MOE_EP_HD void write_piece(const Round& round, const Columns& columns, int token, int piece,
                           ForEachPlace for_each_place) {
  const int bytes = given_bytes(round);
  const std::byte* given = round.x + static_cast<size_t>(token) * bytes;
  if constexpr (kQuantises) {
    constexpr int kStep = Lanes::kCount * Lanes::kChannels;
    constexpr int kRuns = kPieceBytes / 2 / kStep;
    const DispatchFormat format = round.shape.format;
    const int hidden = round.shape.hidden;
    const int first = piece * kRuns * kStep + Lanes::index() * Lanes::kChannels;
    Run<Lanes> runs[kRuns];
    MOE_EP_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      runs[i] = kernels::load_run<Lanes>(reinterpret_cast<const uint16_t*>(given),
                                         first + i * kStep, hidden);
    }
    Codes<Lanes> codes[kRuns];
    MOE_EP_UNROLL
    for (int i = 0; i < kRuns; ++i) codes[i] = Codes<Lanes>::of(format, runs[i]);
    for_each_place([&](std::byte* block, int row) {
      MOE_EP_UNROLL
      for (int i = 0; i < kRuns; ++i) {
        codes[i].store(format, columns.values.at(block, row), columns.scales.at(block, row),
                       first + i * kStep, hidden);
      }
    });
  } else {
    const auto chunks = Piece<Lanes>::load(given, piece, bytes);
    for_each_place([&](std::byte* block, int row) {
      chunks.store(columns.values.at(block, row), piece, bytes);
    });
  }
}

/// Rows and their routing go to `columns` of each owner's block.
template <bool kQuantises>
struct Send {
  static constexpr int kThreads = kWideThreads;
  Round round;
  Blocks to;
  Columns columns;
  bool delivers = false;  ///< The blocks are the ranks' deliveries, whose counts are known.

  [[nodiscard]] MOE_EP_HD int pieces() const { return ceil_div(given_bytes(round), kPieceBytes); }

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    using Lanes = typename Block::Lanes;
    // A failed rank no longer keeps step with its peers, so it could overwrite what they read.
    if (!comm::has_failed(round)) {
      for_each_token_piece(block, round.tokens, pieces(), [&](int token, int piece) {
        write_piece<kQuantises, Lanes>(round, columns, token, piece, [&](auto store) {
          for_each_place<Lanes>(token, piece, store);
        });
      });
    }
    if (delivers) clear_unused_routes(round, block);
  }

 private:
  /// Calls `store(block, row)`. The first piece takes the routing along.
  template <class Lanes, class Store>
  MOE_EP_HD void for_each_place(int token, int piece, Store store) const {
    const auto places =
        Places<Lanes>::of(round, token, buckets_of<Lanes>(round, token), piece == 0);
    MOE_EP_NO_UNROLL
    for (int choice = 0; choice < round.top_k; ++choice) {
      const int owner = places.owners[choice];
      const int row = places.rows[choice];
      if (owner < 0 || round.is_masked(owner)) continue;
      const bool by_token = columns.tokens.bytes > 0;
      store(to.of(owner), by_token ? token : row);
      if (piece == 0 && by_token && Lanes::index() == 0) {
        *reinterpret_cast<int32_t*>(columns.tokens.at(to.of(owner), row)) = token;
      }
      if (piece == 0 && columns.weights.bytes > 0) {
        store_routing<Lanes>(round, token, owner, columns, to.of(owner), row);
      }
    }
  }
};

}  // namespace moe_ep::transports
