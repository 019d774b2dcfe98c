// The order in which tickets hand out tiles.
#include "protocol/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "protocol/pull.h"

namespace moe_ep::protocol::schedule_test {
namespace {

constexpr Tiling kGpuLike{.block_capacity = 128,
                          .block_step = 8,
                          .fc1_slabs = 32,
                          .fc2_slabs = 56,
                          .narrow_fc1_below = 66,
                          .narrow_tail = 66,
                          .patch_blocks = 16,
                          .fc2_lag_tiles = 264};

/// How a call's rows reach its tiles.
struct Rows {
  bool are_pulled = false;
  int16_t ring_blocks = 0;
};

/// Each block is pulled once, as its tiles know it. In a ring, a tile's ticket comes after all that
/// the pulls up to its own wait for, and a pair's first ticket too.
void check_pulls(const Schedule& schedule, const Tiling& tiling, const std::vector<Tile>& tiles) {
  std::vector<Tile> pulled(schedule.blocks);
  for (int index = 0; index < schedule.blocks; ++index) {
    const Tile block = pulled_block_at(schedule, tiling, index);
    ASSERT_EQ(pulled.at(block.block).tokens, 0);
    ASSERT_TRUE(schedule.ring_blocks == 0 || block.block == index);
    pulled[block.block] = block;
  }
  std::vector<int> fc2_tiles(schedule.blocks + 1);
  int vacated = 0;
  for (size_t ticket = 0; ticket < tiles.size(); ++ticket) {
    const Tile& tile = tiles[ticket];
    const Tile& block = pulled.at(tile.block);
    ASSERT_EQ(std::tie(tile.first_row, tile.buffer_row, tile.tokens),
              std::tie(block.first_row, block.buffer_row, block.tokens));
    if (schedule.ring_blocks == 0) continue;
    ASSERT_EQ(tile.buffer_row, tile.block % schedule.ring_blocks * tiling.block_capacity);
    ASSERT_LT(tile.block, vacated + schedule.ring_blocks) << "ticket " << ticket;
    // No pull waits for a block whose tiles are halved.
    if (std::cmp_greater_equal(ticket, schedule.whole_tickets)) {
      ASSERT_GE(tile.block + schedule.ring_blocks, schedule.blocks);
    }
    if (tile.phase == Phase::kFc2) ++fc2_tiles[tile.block];
    while (ticket % 2 == 1 && fc2_tiles[vacated] >= schedule.fc2_tiles) ++vacated;
  }
}

/// Every tile for experts with these numbers of routes, in the order of their tickets.
std::vector<Tile> tiles_of(const Tiling& tiling, const std::vector<int>& loads, bool paired = false,
                           Rows rows = {}) {
  std::vector<int> first_row{0};
  std::vector<BlockCount> first_block(1);
  for (const int load : loads) {
    first_row.push_back(first_row.back() + load);
    first_block.push_back(
        {first_block.back().bits + BlockCount::of_expert(load, tiling.block_capacity).bits});
  }
  Schedule schedule{
      first_row.data(), first_block.data(), static_cast<int>(loads.size()), rows.are_pulled, false,
      rows.ring_blocks};
  finish_schedule(schedule, tiling, std::ranges::max(loads));
  std::vector<Tile> tiles(schedule.tickets);
  // The cache relies on a group's tiles taking the same weights.
  struct Members {
    Tile first;
    int seen = 0;
  };
  std::map<std::pair<Phase, int>, Members> groups;
  for (int ticket = 0; ticket < schedule.tickets; ++ticket) {
    Group group;
    const Tile& tile = tiles[ticket] = tile_at(schedule, tiling, ticket, paired, group);
    if (!paired && group.tiles > 1 && ticket < schedule.whole_tickets) {
      Members& members = groups[{tile.phase, group.first}];
      if (members.seen++ == 0) members.first = tile;
      EXPECT_LE(members.seen, group.tiles);
      EXPECT_EQ(std::tie(tile.expert, tile.first_slab),
                std::tie(members.first.expert, members.first.first_slab));
    }
    EXPECT_LE(tile.tokens, schedule.most_tokens);
    // Or one worker of a pair could wait for the other's tile, which waits for the pair to move on.
    EXPECT_TRUE(!paired || tile.phase == tiles[ticket - ticket % 2].phase) << "ticket " << ticket;
  }
  for (const int ticket : {schedule.tickets, schedule.tickets + 131}) {
    Group group;
    EXPECT_EQ(tile_at(schedule, tiling, ticket, paired, group).phase, Phase::kEnd);
  }

  // fc2 waits for exactly this many of its block's tiles.
  std::vector<int> fc1_tiles(schedule.blocks);
  for (const Tile& tile : tiles) fc1_tiles.at(tile.block) += tile.phase == Phase::kFc1 ? 1 : 0;
  EXPECT_EQ(std::ranges::count(fc1_tiles, schedule.fc1_tiles), schedule.blocks);
  if (rows.are_pulled) check_pulls(schedule, tiling, tiles);
  return tiles;
}

void check_order(const Tiling& tiling, const std::vector<int>& loads, bool paired = false,
                 Rows rows = {}) {
  struct Block {
    Tile first;
    std::array<std::vector<int>, 2> visits;  // By phase and slab.
  };
  const auto is_complete = [](const std::vector<int>& visits) {
    return std::ranges::count(visits, 1) == std::ssize(visits);
  };
  std::vector<Block> blocks;
  for (const Tile& tile : tiles_of(tiling, loads, paired, rows)) {
    ASSERT_NE(tile.phase, Phase::kEnd);
    if (tile.block >= std::ssize(blocks)) blocks.resize(tile.block + 1);
    Block& block = blocks[tile.block];
    if (block.first.phase == Phase::kEnd) {
      block = {tile, {std::vector<int>(tiling.fc1_slabs), std::vector<int>(tiling.fc2_slabs)}};
    }
    ASSERT_EQ(std::tie(tile.expert, tile.first_row, tile.tokens),
              std::tie(block.first.expert, block.first.first_row, block.first.tokens));
    ASSERT_EQ(tile.shares_weights, loads.at(tile.expert) > tiling.block_capacity);
    ASSERT_TRUE(tile.slabs >= 0 && tile.slabs <= 2);
    if (tile.phase == Phase::kFc2) {
      ASSERT_TRUE(is_complete(block.visits[0])) << "fc2 overtakes fc1 in block " << tile.block;
    } else if (tiling.narrow_fc1_below == 0) {
      // A line of FP8 needs both slabs of a pair.
      ASSERT_EQ(tile.first_slab % 2, 0);
      ASSERT_EQ(tile.slabs, std::min(2, tiling.fc1_slabs - tile.first_slab));
    }
    for (int slab = tile.first_slab; slab < tile.first_slab + tile.slabs; ++slab) {
      ++block.visits.at(static_cast<size_t>(tile.phase)).at(slab);
    }
  }

  // The blocks cut the list into runs, each of one expert.
  std::vector<int> covered(loads.size());
  int row = 0;
  int expert = 0;
  for (const Block& block : blocks) {
    ASSERT_TRUE(is_complete(block.visits[0]) && is_complete(block.visits[1]));
    ASSERT_EQ(block.first.first_row, row);
    ASSERT_GE(block.first.expert, expert);
    ASSERT_TRUE(block.first.tokens > 0 && block.first.tokens <= tiling.block_capacity);
    row += block.first.tokens;
    expert = block.first.expert;
    covered[expert] += block.first.tokens;
  }
  ASSERT_EQ(covered, loads);
}

TEST(Schedule, HasNoTilesWithoutRoutes) { EXPECT_TRUE(tiles_of(kGpuLike, {0, 0, 0}).empty()); }

TEST(Schedule, CutsLittleWorkIntoSingleSlabs) {
  const std::vector<Tile> tiles = tiles_of(kGpuLike, {0, 1, 0});
  EXPECT_EQ(tiles.size(), 32U + 56U);
  EXPECT_TRUE(std::ranges::all_of(
      tiles, [](const Tile& tile) { return tile.expert == 1 && tile.slabs == 1; }));
}

TEST(Schedule, HalvesTilesOnlyForIdleWorkers) {
  Tiling tiling = kGpuLike;
  tiling.narrow_tail = 0;
  tiling.narrow_to_fill = 132;
  const auto fc2_tiles = [&](int experts) {
    return std::ranges::count(tiles_of(tiling, std::vector(experts, 4)), Phase::kFc2, &Tile::phase);
  };
  EXPECT_EQ(fc2_tiles(2), 2 * 56);
  EXPECT_EQ(fc2_tiles(4), 132);
  EXPECT_EQ(fc2_tiles(5), 5 * 28);
}

TEST(Schedule, EvensOutAnExpertsBlocks) {
  // Neighbouring tickets take the same slabs.
  const std::vector<Tile> tiles = tiles_of(kGpuLike, {257});
  for (const int block : {0, 1, 2}) {
    EXPECT_EQ(tiles[block].block, block);
    EXPECT_EQ(tiles[block].first_slab, 0);
    EXPECT_EQ(tiles[block].tokens, block < 2 ? 88 : 81);
  }
}

TEST(Schedule, KeepsFc2BehindByItsLag) {
  const std::vector<Tile> tiles = tiles_of(kGpuLike, std::vector<int>(64, 4));
  const auto first_fc2 = std::ranges::find(tiles, Phase::kFc2, &Tile::phase) - tiles.begin();
  EXPECT_GE(first_fc2, 16 + kGpuLike.fc2_lag_tiles);
  EXPECT_LT(first_fc2, 64 * 16);
}

TEST(Schedule, MixesLightAndHeavyExpertsWhenLoadsAreUneven) {
  for (const int heavy_load : {3 * 128, 12 * 128}) {  // Light blocks are the most, or the fewest.
    std::vector<int> loads(4, heavy_load);
    loads.resize(28, 20);
    const std::vector<Tile> tiles = tiles_of(kGpuLike, loads);
    for (auto first = tiles.begin(); tiles.end() - first > 2 * 132; ++first) {
      const auto heavy = std::count_if(first, first + 132, std::mem_fn(&Tile::shares_weights));
      ASSERT_TRUE(heavy >= kTurnTickets && 132 - heavy >= kTurnTickets) << first - tiles.begin();
    }
  }
}

TEST(Schedule, KeepsTheExpertsInOrderWhenLoadsAreNearlyEven) {
  std::vector<int> loads(16, 140);
  loads.resize(32, 120);
  std::vector<Tile> tiles = tiles_of(kGpuLike, loads);
  std::erase_if(tiles, [](const Tile& tile) { return tile.phase != Phase::kFc1; });
  EXPECT_TRUE(std::ranges::is_sorted(tiles, {}, &Tile::expert));
}

TEST(Schedule, SpreadsFc2EvenlyInACallThatPulls) {
  const std::vector<Tile> tiles =
      tiles_of(kGpuLike, std::vector(32, 512), false, {.are_pulled = true});
  const auto begin = std::ranges::find(tiles, Phase::kFc2, &Tile::phase);
  const auto end =
      std::ranges::find(tiles.rbegin(), tiles.rend(), Phase::kFc1, &Tile::phase).base();
  ASSERT_GT(end - begin, std::ssize(tiles) / 2);
  for (auto first = begin; end - first >= 11; ++first) {
    ASSERT_EQ(std::ranges::count(first, first + 11, Phase::kFc2, &Tile::phase), 7);  // 28 in 44.
  }
}

TEST(Schedule, GivesPairsTheSameSlabsOrTheSameBlock) {
  Tiling tiling = kGpuLike;
  tiling.block_step = tiling.block_capacity;
  tiling.narrow_tail = 0;
  // Of 22 blocks, the last has 8 tokens, and leaves another without a match.
  const std::vector<Tile> tiles = tiles_of(tiling, {21 * 128 + 8, 4 * 128, 100}, true);
  int sharing = 0;
  for (size_t ticket = 0; ticket < tiles.size(); ticket += 2) {
    const Tile& first = tiles[ticket];
    const Tile& second = tiles.at(ticket + 1);
    ASSERT_EQ(std::tie(first.phase, first.expert, first.tokens),
              std::tie(second.phase, second.expert, second.tokens));
    sharing += first.first_slab == second.first_slab ? 2 : 0;
  }
  EXPECT_EQ(sharing, (20 + 4) * (16 + 28));
}

TEST(Schedule, OrdersEveryTileWhenTheCountOfLightExpertsWraps) {
  for (const int light : {BlockCount::kMostLight, BlockCount::kMostLight + 1, 1100}) {
    std::vector<int> loads(light, 1);
    loads.insert(loads.begin() + 7, 1000);
    check_order(kGpuLike, loads);
  }
}

TEST(Schedule, OrdersEveryTileForAnyLoadsAndTiling) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto between = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  for (int trial = 0; trial < 1500 && !HasFailure(); ++trial) {
    const bool tiny = trial % 10 != 0;
    const int workers = tiny ? between(1, 8) : between(16, 132);
    Tiling tiling;
    tiling.block_step = tiny ? between(1, 3) : 8 << between(0, 3);
    tiling.block_capacity =
        tiny ? tiling.block_step * between(1, 4) : round_up(between(64, 256), tiling.block_step);
    tiling.fc1_slabs = between(1, tiny ? 7 : 48);
    tiling.fc2_slabs = between(1, tiny ? 7 : 56);
    tiling.narrow_fc1_below = between(0, 1) * workers;
    tiling.narrow_tail = between(0, workers);
    tiling.narrow_to_fill = between(0, 1) * workers;
    tiling.patch_blocks = between(1, tiny ? 4 : 16);
    tiling.fc2_lag_tiles = between(0, 2 * workers);
    const bool paired = trial % 3 == 0;
    if (paired) {
      tiling.fc1_slabs = round_up(tiling.fc1_slabs, 4);
      tiling.fc2_slabs = round_up(tiling.fc2_slabs, 4);
      tiling.patch_blocks = round_up(tiling.patch_blocks, 2);
    }
    tiling.mix_tickets = round_up(between(1, 2 * workers), paired ? 2 : 1);
    std::vector<int> loads(between(1, tiny ? 6 : 32));
    for (int& load : loads) {
      constexpr std::array kMostBlocks{0, 1, 1, 3, 40};
      load = between(0, kMostBlocks.at(between(0, 4)) * tiling.block_capacity);
    }
    SCOPED_TRACE(testing::Message() << "trial " << trial << ", " << testing::PrintToString(loads));
    check_order(tiling, loads, paired);
    check_order(tiling, loads, paired, {.are_pulled = true});
    const int quarter = std::max(2, tiling.patch_blocks + between(-1, tiny ? 2 : 12));
    const auto ring_blocks = static_cast<int16_t>(4 * (quarter + 2) + between(0, 3));
    Layout layout;
    layout.ring_rows = ring_blocks * tiling.block_capacity;
    tiling.mix_tickets *= between(1, 4);
    fit_to_ring(layout, tiling);
    tiling.fc2_lag_tiles *= between(1, 20);
    check_order(tiling, loads, paired, {true, ring_blocks});
  }
}

}  // namespace
}  // namespace moe_ep::protocol::schedule_test
