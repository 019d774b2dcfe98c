// Writes this rank's tokens to their places: read once, and stored once for each bucket.
#pragma once

#include "kernels/emulation/steps.h"
#include "protocol/signals.h"
#include "transports/steps/codes.h"
#include "transports/steps/route.h"

namespace moe_ep::transports {

/// Rows and their routing go to `columns` of each owner's block.
template <bool kQuantises>
struct Send {
  static constexpr int kThreads = kWideThreads;
  Round round;
  Blocks to;
  Columns columns;
  bool delivers = false;  ///< The blocks are the ranks' deliveries, whose counts are known.

  [[nodiscard]] MOE_EP_HD int given_bytes() const {
    return kQuantises ? 2 * round.shape.hidden : columns.values.bytes;
  }
  [[nodiscard]] MOE_EP_HD int pieces() const { return ceil_div(given_bytes(), kPieceBytes); }

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    // A failed rank no longer keeps step with its peers, so it could overwrite what they read.
    if (!protocol::has_failed(round)) {
      for_each_token_piece(block, round.tokens, pieces(), [&](int token, int piece) {
        send_piece<typename Block::Lanes>(token, piece);
      });
    }
    if (delivers) clear_unused_routes(round, block);
  }

 private:
  template <class Lanes>
  MOE_EP_HD void send_piece(int token, int piece) const {
    const std::byte* given = round.x + static_cast<size_t>(token) * given_bytes();
    if constexpr (kQuantises) {
      constexpr int kStep = Lanes::kCount * Lanes::kChannels;
      constexpr int kRuns = kPieceBytes / 2 / kStep;
      const DispatchFormat format = round.shape.format;
      const int hidden = round.shape.hidden;
      const int first = piece * kRuns * kStep + Lanes::index() * Lanes::kChannels;
      Run<Lanes> runs[kRuns];
      MOE_EP_UNROLL
      for (int i = 0; i < kRuns; ++i) {
        runs[i] = kernels::emulation::load_run<Lanes>(reinterpret_cast<const uint16_t*>(given),
                                                      first + i * kStep, hidden);
      }
      Codes<Lanes> codes[kRuns];
      MOE_EP_UNROLL
      for (int i = 0; i < kRuns; ++i) codes[i] = Codes<Lanes>::of(format, runs[i]);
      for_each_place<Lanes>(token, piece, [&](std::byte* block, int row) {
        MOE_EP_UNROLL
        for (int i = 0; i < kRuns; ++i) {
          codes[i].store(format, columns.values.at(block, row), columns.scales.at(block, row),
                         first + i * kStep, hidden);
        }
      });
    } else {
      const auto chunks = Piece<Lanes>::load(given, piece, given_bytes());
      for_each_place<Lanes>(token, piece, [&](std::byte* block, int row) {
        chunks.store(columns.values.at(block, row), piece, given_bytes());
      });
    }
  }

  /// Calls `store(block, row)`. The first piece takes the routing along.
  template <class Lanes, class Store>
  MOE_EP_HD void for_each_place(int token, int piece, Store store) const {
    const auto places = Places<Lanes>::of(round, token, piece == 0);
    MOE_EP_NO_UNROLL
    for (int slot = 0; slot < round.top_k; ++slot) {
      const int owner = places.owners[slot];
      const int row = places.rows[slot];
      if (owner < 0 || round.is_masked(owner)) continue;
      store(to.of(owner), row);
      if (piece == 0 && columns.weights.bytes > 0) send_routing<Lanes>(token, owner, row);
    }
  }

  template <class Lanes>
  MOE_EP_HD void send_routing(int token, int owner, int row) const {
    const int experts = round.shape.local_experts();
    const int first = owner * experts;
    for (int slot = Lanes::index(); slot < round.top_k; slot += Lanes::kCount) {
      const int position = token * round.top_k + slot;
      const int64_t id = round.id_at(position);
      const bool local = id >= first && id < first + experts;
      store_route(round, columns, to.of(owner), row, slot,
                  local ? static_cast<int>(id) - first : -1, local ? round.weight_at(position) : 0);
    }
  }
};

}  // namespace moe_ep::transports
