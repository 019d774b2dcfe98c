// Turns a ticket into a tile of work.
//
// An expert's routes are cut into token blocks, its matrices into slabs of weight rows. A tile
// multiplies one block by one or two slabs. A tile's ticket comes after those of all that it needs,
// so the oldest unfinished tile can always run, and one resident worker suffices.
//
// A light expert has one block, and waits for its weights; a heavy one waits for its products. When
// loads are uneven, the two kinds take turns, so that memory and tensor cores are busy at once.
//
// In a call that pulls (pull.h), a block's place in the ring is used again, so the fc2 tiles of one
// block come before any tile of the next in that place.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"

namespace moe_ep::protocol {

/// How a back end wants its work cut.
struct Tiling {
  int block_capacity = 0;  ///< Most tokens in a block; a multiple of `block_step`.
  int block_step = 0;      ///< Blocks are as even as multiples of this allow.
  int fc1_slabs = 0;
  int fc2_slabs = 0;
  /// Work that fits in this many wide fc1 tiles takes one slab a tile, so that more workers load.
  int narrow_fc1_below = 0;
  int narrow_tail = 0;     ///< The last tiles, this many, are halved so that workers end together.
  int narrow_to_fill = 0;  ///< So are enough to make this many fc2 tiles in all.
  int patch_blocks = 0;   ///< Blocks that walk an expert's slabs together, sharing them through L2.
  int fc2_lag_tiles = 0;  ///< fc1 tiles between a block's own and its fc2, at least.
  int mix_tickets = 1;    ///< In a call that pulls, this many in a row are of one phase.
};

enum class Experts : uint8_t { kAll, kHeavy, kLight };

/// Counts blocks, and in the same word the light experts among them. Words add like numbers.
struct BlockCount {
  static constexpr int kLightShift = 23;
  /// Past this, their count wraps.
  static constexpr int kMostLight = (1 << (32 - kLightShift)) - 1;

  uint32_t bits = 0;

  MOE_EP_HD static BlockCount of_expert(int routes, int capacity) {
    if (routes > capacity) return {static_cast<uint32_t>(ceil_div(routes, capacity))};
    return {routes > 0 ? 1U << kLightShift | 1U : 0U};
  }
  [[nodiscard]] MOE_EP_HD int of(Experts experts) const {
    const auto all = static_cast<int>(bits & ((1U << kLightShift) - 1));
    const auto light = static_cast<int>(bits >> kLightShift);
    return experts == Experts::kLight ? light : all - (experts == Experts::kHeavy ? light : 0);
  }
};

/// The tiles of some experts, which have an order of their own.
struct Series {
  Experts experts = Experts::kAll;
  int blocks = 0;
  int round_blocks = 0;
  int lead = 0;  ///< fc1 tiles before the first fc2 tile, in a call that pulls.
};

/// Tickets in a turn of the side series. Few patches are cut by that, and many turns are in flight.
inline constexpr int kTurnTickets = 24;

/// What every worker derives, alike, from the routing.
struct Schedule {
  const int* first_row = nullptr;           ///< [L + 1]: each local expert's start in the list.
  const BlockCount* first_block = nullptr;  ///< [L + 1]
  int experts = 0;
  bool pulls = false;
  bool holds = false;       ///< See hold.h. Such a call pulls.
  int16_t ring_blocks = 0;  ///< Places in the ring, or 0 if the buffers hold all the call's rows.
  int blocks = 0;
  int most_tokens = 0;    ///< In any block.
  int fc1_width = 0;      ///< Slabs a tile.
  int fc1_tiles = 0;      ///< A block.
  int fc2_tiles = 0;      ///< A block.
  Series main;            ///< It ends the order.
  Series side;            ///< It has no more blocks than `main`, and often none.
  int turn_period = 0;    ///< From the start of one of its turns to the next. Even, for pairs.
  int whole_tickets = 0;  ///< Later tickets are half tiles.
  int tickets = 0;
};

enum class Phase : uint8_t { kFc1, kFc2, kEnd };

struct Tile {
  Phase phase = Phase::kEnd;
  bool shares_weights = false;  ///< Other blocks read the same slabs.
  bool is_gathered = false;     ///< Its tokens lie as they were sent, and not in a `BlockBuffer`.
  uint8_t cache_slot = 0;       ///< 1 + the slot that its weights come from, or 0. See cache.h.
  int expert = 0;
  int block = 0;
  int first_row = 0;   ///< In the list,
  int buffer_row = 0;  ///< and in a `BlockBuffer`.
  int tokens = 0;
  int first_slab = 0;
  int slabs = 0;  ///< 0 for the second half of a tile that has only one slab.
};

/// A ring must hold two patches, the lag, a run of fc1 tickets and a few blocks more. So each of
/// those may take this much.
MOE_EP_HD int ring_quarter(int ring_blocks) { return ring_blocks / 4 - 2; }

/// Completes a schedule that is filled in up to `ring_blocks`.
/// `most_routes` is the busiest expert's count.
MOE_EP_HD void finish_schedule(Schedule& schedule, const Tiling& tiling, int most_routes) {
  const BlockCount total = schedule.first_block[schedule.experts];
  const int blocks = total.of(Experts::kAll);
  const bool narrow = blocks * ceil_div(tiling.fc1_slabs, 2) <= tiling.narrow_fc1_below;
  const int fc1_tiles = narrow ? tiling.fc1_slabs : ceil_div(tiling.fc1_slabs, 2);
  const int fc2_tiles = ceil_div(tiling.fc2_slabs, 2);
  schedule.blocks = blocks;
  schedule.most_tokens = smaller(most_routes, tiling.block_capacity);
  schedule.fc1_width = narrow ? 1 : 2;
  schedule.fc1_tiles = fc1_tiles;
  schedule.fc2_tiles = fc2_tiles;

  const auto cut_tail = [&](const Series& main) {
    // At least a round's worth of fc2 tiles ends the order.
    const int wanted = larger(tiling.narrow_tail, tiling.narrow_to_fill - blocks * fc2_tiles);
    const int halved = smaller(main.round_blocks * fc2_tiles, wanted);
    schedule.main = main;
    schedule.whole_tickets = blocks * (fc1_tiles + fc2_tiles) - halved;
    schedule.tickets = schedule.whole_tickets + 2 * halved;
  };
  cut_tail({Experts::kAll, blocks, blocks, blocks * fc1_tiles});
  schedule.side.blocks = 0;
  const bool wraps = schedule.ring_blocks > 0;
  int lag = tiling.fc2_lag_tiles;
  if (wraps) lag = smaller(lag, ring_quarter(schedule.ring_blocks) * fc1_tiles);
  // A run of fc2 tickets gets this far ahead of an even mix.
  if (schedule.pulls) lag = larger(lag, ceil_div(tiling.mix_tickets * fc1_tiles, fc2_tiles));
  if (blocks * fc1_tiles <= lag) return;  // A short call is spared the divisions.

  const int most_blocks = ceil_div(most_routes, tiling.block_capacity);
  const int patch = smaller(tiling.patch_blocks, most_blocks);
  // Where the phases mix, only whole blocks of the lag are sure to end the order.
  const int round = patch + (schedule.pulls ? lag : lag + fc1_tiles - 1) / fc1_tiles;
  const auto series = [&](Experts experts) {
    const int own = total.of(experts);
    return Series{experts, own, smaller(own, round),
                  smaller(own * fc1_tiles, patch * fc1_tiles + round_up(lag, 2))};
  };
  const int light = total.of(Experts::kLight);
  if (most_blocks <= 2 || light == 0 || wraps || schedule.experts > BlockCount::kMostLight + 1) {
    cut_tail(series(Experts::kAll));
    return;
  }
  const bool mostly_light = 2 * light > blocks;
  cut_tail(series(mostly_light ? Experts::kLight : Experts::kHeavy));
  schedule.side = series(mostly_light ? Experts::kHeavy : Experts::kLight);
  const int turns = ceil_div(schedule.side.blocks * (fc1_tiles + fc2_tiles), kTurnTickets);
  schedule.turn_period = larger(schedule.whole_tickets / turns / 2 * 2, kTurnTickets);
}

/// For values that are not negative. It spares the GPU the handling of signs.
MOE_EP_HD int quotient_of(int value, int divisor) {
  return static_cast<int>(static_cast<uint32_t>(value) / static_cast<uint32_t>(divisor));
}

/// Finds the one of `experts` whose blocks, of `tiles` tiles each, hold their tile `index`.
struct Bisection {
  MOE_EP_HD static int expert_of(const Schedule& schedule, Experts experts, int tiles, int index) {
    return segment_by(schedule.experts, index / tiles,
                      [&](int expert) { return schedule.first_block[expert].of(experts); });
  }
};

/// A tile's place among all tiles of its series and phase.
struct Place {
  Experts experts;
  Phase phase;
  int index;
};

/// The phases alternate in rounds, fc2 one round behind: 1a, 1b 2a, 1c 2b, 2c. A round holds at
/// least a patch, so fc2 never overtakes the fc1 that it needs.
MOE_EP_HD Place place_in_rounds(const Schedule& schedule, const Series& series, int order) {
  const int fc1_round = series.round_blocks * schedule.fc1_tiles;
  const int fc2_round = series.round_blocks * schedule.fc2_tiles;
  const int fc1_total = series.blocks * schedule.fc1_tiles;
  if (order < fc1_round) return {series.experts, Phase::kFc1, order};
  const int round = quotient_of(order - fc1_round, fc1_round + fc2_round);
  const int fc1_issued = smaller(fc1_total, (round + 2) * fc1_round);
  const int fc1_index = order - round * fc2_round;
  return fc1_index < fc1_issued ? Place{series.experts, Phase::kFc1, fc1_index}
                                : Place{series.experts, Phase::kFc2, order - fc1_issued};
}

/// After fc1's lead the phases mix evenly, `unit` tickets at a time. A round of fc2 alone would
/// return results faster than a link takes them.
MOE_EP_HD Place place_in_mix(const Schedule& schedule, const Series& series, int order, int unit) {
  if (order < series.lead) return {series.experts, Phase::kFc1, order};
  const int period = schedule.fc1_tiles + schedule.fc2_tiles;
  const int units = quotient_of(order - series.lead, unit);
  const int periods = quotient_of(units, period);
  const int share = (units - periods * period) * schedule.fc1_tiles + period - 1;
  const int fc1_units = quotient_of(share, period);
  const bool is_fc1 = share + schedule.fc1_tiles >= (fc1_units + 1) * period;
  const int fc1_before = series.lead + (periods * schedule.fc1_tiles + fc1_units) * unit +
                         (is_fc1 ? order - series.lead - units * unit : 0);
  const int fc1_total = series.blocks * schedule.fc1_tiles;
  return is_fc1 && fc1_before < fc1_total
             ? Place{series.experts, Phase::kFc1, fc1_before}
             : Place{series.experts, Phase::kFc2, order - smaller(fc1_before, fc1_total)};
}

MOE_EP_HD Place place_of(const Schedule& schedule, const Tiling& tiling, int order, bool pulls) {
  Series series = schedule.main;
  if (schedule.side.blocks > 0) {
    const int side_tiles = schedule.side.blocks * (schedule.fc1_tiles + schedule.fc2_tiles);
    const int turn = quotient_of(order, schedule.turn_period);
    const int in_turn = order - turn * schedule.turn_period;
    const int side_order =
        smaller(turn * kTurnTickets + smaller(in_turn, kTurnTickets), side_tiles);
    const bool aside = in_turn < kTurnTickets && side_order < side_tiles;
    if (aside) series = schedule.side;
    order = aside ? side_order : order - side_order;
  }
  return pulls ? place_in_mix(schedule, series, order, tiling.mix_tickets)
               : place_in_rounds(schedule, series, order);
}

/// A tile among those of a patch.
struct Spot {
  int column;
  int block;
};

/// Neighbouring tickets take the same slabs for the blocks of a patch.
MOE_EP_HD Spot spot_at(int index, int blocks) {
  const int column = quotient_of(index, blocks);
  return {column, index - column * blocks};
}

/// Likewise, two columns at a time. A short last block, and one left without a match, each give
/// both their tiles to one pair, whose workers then take equally long.
MOE_EP_HD Spot paired_spot_at(int index, int blocks, bool ends_short) {
  const int matched = (blocks - (ends_short ? 1 : 0)) / 2 * 2;
  const auto [columns, place] = spot_at(index, 2 * blocks);
  if (place >= 2 * matched) return {2 * columns + place % 2, place / 2};
  return place < matched ? Spot{2 * columns, place} : Spot{2 * columns + 1, place - matched};
}

/// All of an expert's routes, as if they were one block.
MOE_EP_HD Tile whole_expert(const Schedule& schedule, Phase phase, int expert) {
  const int first_row = schedule.first_row[expert];
  return {.phase = phase,
          .expert = expert,
          .block = schedule.first_block[expert].of(Experts::kAll),
          .first_row = first_row,
          .tokens = schedule.first_row[expert + 1] - first_row};
}

/// Cuts an expert's routes into blocks of `least` steps, of which the first `longer` have one more.
struct BlockCut {
  int step;
  int steps;
  int least;
  int longer;

  MOE_EP_HD static BlockCut of(int routes, int blocks, int step) {
    const int steps = quotient_of(routes - 1, step) + 1;
    const int least = quotient_of(steps, blocks);
    return {step, steps, least, steps - least * blocks};
  }
  /// From the whole expert to one of its blocks.
  MOE_EP_HD void narrow(Tile& tile, int block) const {
    const int start = (block * least + smaller(block, longer)) * step;
    tile.block += block;
    tile.first_row += start;
    tile.tokens = smaller(tile.tokens - start, (least + (block < longer ? 1 : 0)) * step);
  }
};

MOE_EP_HD int buffer_row_of(const Schedule& schedule, const Tiling& tiling, const Tile& tile) {
  const int places = schedule.ring_blocks;
  if (places == 0) return tile.first_row;
  return (tile.block - quotient_of(tile.block, places) * places) * tiling.block_capacity;
}

/// The tiles of a patch that take the same slabs, unless workers are paired.
struct Group {
  int first = 0;  ///< A `Place::index`.
  int tiles = 1;
};

MOE_EP_HD bool has_tile(const Schedule& schedule, const Place& place) {
  return place.index < schedule.first_block[schedule.experts].of(place.experts) *
                           (place.phase == Phase::kFc1 ? schedule.fc1_tiles : schedule.fc2_tiles);
}

/// The tile in a place, or for a `half` of 0 or more one of its halves. On the GPU no load of the
/// tile can start before this ends, so it divides as little as it can.
///
/// `paired` workers take tickets 2n and 2n + 1 together, and gain if those name the same slabs.
/// That needs an even `patch_blocks` and `mix_tickets`, and an even number of tiles in each phase
/// of a block. The two tiles are then of one phase.
template <class Search = Bisection, bool kMayPull = true>
MOE_EP_HD Tile tile_in(const Schedule& schedule, const Tiling& tiling, const Place& place, int half,
                       bool paired, Group& group) {
  const bool pulls = kMayPull && schedule.pulls;
  const bool fc1 = place.phase == Phase::kFc1;
  const int tiles = fc1 ? schedule.fc1_tiles : schedule.fc2_tiles;
  Tile tile = whole_expert(schedule, place.phase,
                           Search::expert_of(schedule, place.experts, tiles, place.index));
  const BlockCount before = schedule.first_block[tile.expert];
  const int blocks = schedule.first_block[tile.expert + 1].of(Experts::kAll) - tile.block;
  int column = place.index - before.of(place.experts) * tiles;
  if (blocks > 1) {
    int patch_start = 0;
    int patch_size = blocks;
    if (blocks > tiling.patch_blocks) {
      const int patches = quotient_of(blocks - 1, tiling.patch_blocks) + 1;
      int patch = quotient_of(blocks - 1, patches) + 1;
      if (paired) patch += patch % 2;
      patch_start = quotient_of(column, patch * tiles) * patch;
      patch_size = smaller(patch, blocks - patch_start);
    }
    const BlockCut cut = BlockCut::of(tile.tokens, blocks, tiling.block_step);
    const int in_patch = column - patch_start * tiles;
    const int lacking = cut.steps * cut.step - tile.tokens;  // In the last block.
    const bool ends_short =
        patch_start + patch_size == blocks && 2 * lacking >= cut.least * cut.step;
    const Spot spot =
        paired ? paired_spot_at(in_patch, patch_size, ends_short) : spot_at(in_patch, patch_size);
    column = spot.column;
    group = {place.index - spot.block, patch_size};
    tile.shares_weights = true;
    cut.narrow(tile, patch_start + spot.block);
  }
  tile.is_gathered = fc1 && !pulls;
  tile.buffer_row = pulls ? buffer_row_of(schedule, tiling, tile) : tile.first_row;

  const int width = fc1 ? schedule.fc1_width : 2;
  tile.first_slab = column * width + (half < 0 ? 0 : half % 2);
  tile.slabs =
      smaller(half < 0 ? width : 1, (fc1 ? tiling.fc1_slabs : tiling.fc2_slabs) - tile.first_slab);
  return tile;
}

template <class Search = Bisection, bool kMayPull = true>
MOE_EP_HD Tile tile_at(const Schedule& schedule, const Tiling& tiling, int ticket, bool paired,
                       Group& group) {
  if (ticket >= schedule.tickets) return {};
  const int half = ticket - schedule.whole_tickets;
  const int order = half < 0 ? ticket : schedule.whole_tickets + half / 2;
  const Place place = place_of(schedule, tiling, order, kMayPull && schedule.pulls);
  return tile_in<Search, kMayPull>(schedule, tiling, place, half, paired, group);
}

/// Where line `line` of a block's first token lies in a `BlockBuffer`, in lines. The block's other
/// tokens follow it, so one bulk copy loads that line of them all.
MOE_EP_HD size_t line_of(const Tile& tile, int lines, int line) {
  return static_cast<size_t>(tile.buffer_row) * lines + static_cast<size_t>(line * tile.tokens);
}

}  // namespace moe_ep::protocol
