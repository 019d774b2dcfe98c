// The cache of expanded weights. A token's bits do not depend on where its weights were expanded.
#include "protocol/cache.h"

#include "layer_model.h"

namespace moe_ep::test::cache_test {
namespace {

using protocol::CacheSlot;

constexpr int kSlots = 5;
constexpr int kTiles = protocol::kLeastCachedBlocks;

CacheSlot slot_in_lap(int lap) {
  return CacheSlot::of({((lap * kSlots) + 2) * kTiles, kTiles}, kSlots);
}

void write_shares(const CacheSlot& slot, uint32_t& word, int count) {
  for (int share = 0; share < count; ++share) {
    ASSERT_TRUE(slot.begin_write(word));
    CacheSlot::end_write(word);
  }
}

TEST(CacheSlot, IsReadOnlyWhenWholeAndItsOwn) {
  uint32_t word = 0;
  const CacheSlot slot = slot_in_lap(1);
  EXPECT_EQ(slot.index, 2);
  write_shares(slot, word, kTiles - 1);
  ASSERT_TRUE(slot.begin_write(word));
  EXPECT_FALSE(slot.begin_read(word));
  CacheSlot::end_write(word);
  EXPECT_FALSE(slot_in_lap(0).begin_read(word));
  EXPECT_FALSE(slot_in_lap(2).begin_read(word));
  EXPECT_FALSE(slot_in_lap(0).begin_write(word));
  EXPECT_TRUE(slot.begin_read(word));
}

TEST(CacheSlot, IsTakenOverOnlyWithoutUsers) {
  uint32_t word = 0;
  const CacheSlot earlier = slot_in_lap(0);
  const CacheSlot later = slot_in_lap(3);
  write_shares(earlier, word, kTiles - 1);
  ASSERT_TRUE(earlier.begin_write(word));
  EXPECT_FALSE(later.begin_write(word));
  CacheSlot::end_write(word);
  ASSERT_TRUE(earlier.begin_read(word));
  EXPECT_FALSE(later.begin_write(word));
  CacheSlot::end_read(word);
  write_shares(later, word, kTiles);
  EXPECT_FALSE(earlier.begin_read(word));
  EXPECT_TRUE(later.begin_read(word));
}

TEST(CacheSlot, StaysSpoilt) {
  uint32_t word = 0;
  write_shares(slot_in_lap(0), word, kTiles);
  CacheSlot::spoil(word);
  EXPECT_FALSE(slot_in_lap(0).begin_read(word));
  EXPECT_FALSE(slot_in_lap(1).begin_write(word));
  EXPECT_FALSE(slot_in_lap(1).begin_read(word));
}

TEST(CacheSlot, IsNoneForGroupsThatItsWordCannotCount) {
  for (const protocol::Group group :
       {protocol::Group{0, kTiles - 1}, {0, 128}, {1 << 30, kTiles}}) {
    EXPECT_EQ(CacheSlot::of(group, kSlots).index, -1) << group.first << " " << group.tiles;
  }
}

struct Case {
  int ranks;
  int workers;
  int64_t hidden;
  int64_t width;

  friend std::ostream& operator<<(std::ostream& out, const Case& setting) {
    return out << "x" << setting.ranks << "_on" << setting.workers << "_" << setting.hidden;
  }
};

class Caches : public testing::TestWithParam<Case> {
 protected:
  static constexpr int64_t kTokens = 4000;

  void SetUp() override {
    if (is_missing(kGpu)) GTEST_SKIP() << "no GPU";
  }

  static Model make_model(unsigned seed) {
    const auto [ranks, workers, hidden, width] = GetParam();
    return {WeightFormat::kMxfp4,
            {int64_t{6} * ranks, kTokens, hidden},
            {.intermediate_size = width,
             .top_k = 3,
             .activation_format = ActivationFormat::kFp8,
             .max_sms = workers,
             .batch_invariant = true},
            seed,
            /*biases=*/true};
  }

  /// Of a call's tiles, by phase.
  static std::array<int, 2> cached_tiles(MegaLayer& layer, const Model& model, Stream stream) {
    const Call call(model, model.tokens(kTokens, 5), kGpu, stream);
    const Timeline timeline =
        layer.trace(call.x.view(), call.ids.view(), call.weights.view(), call.y.view(), stream);
    std::array<int, 2> counts{};
    for (const Timeline::Track& track : timeline.tracks) {
      for (const Timeline::Span& span : track.spans) {
        if (track.role == "weights" && span.is_cached) ++counts.at(span.phase == "fc1" ? 0 : 1);
      }
    }
    return counts;
  }
};

TEST_P(Caches, GiveTheBitsOfSmallCalls) {
  const std::array models{make_model(1), make_model(2)};
  const auto take_part = [&](const Bootstrap& rank) {
    // They share a workspace, and so the cache.
    std::array layers{models[0].build(rank, kGpu), models[1].build(rank, kGpu)};
    for (int turn = 0; turn < 3; ++turn) {
      const Model& model = models.at(turn % 2);
      Tokens few = model.tokens(23, turn + rank.rank);
      if (turn == 2) std::ranges::fill_n(few.ids.begin(), 50, 1);
      EXPECT_TRUE(repeats_its_bits(layers.at(turn % 2), model, few, kTokens, rank.stream));
    }
    for (const int count : cached_tiles(layers[0], models[0], rank.stream)) {
      EXPECT_EQ(count > 0, layers[0].describe().kernel.starts_with("sm90"));
    }
  };
  run_ranks(take_part, GetParam().ranks, kGpu);
}

TEST_P(Caches, LeaveOutRowsWhoseScaleChanges) {
  const Model model = make_model(1);
  const auto take_part = [&](const Bootstrap& rank) {
    OwnedWeightPack weights = model.share(rank, kHost);
    for (const TensorView& scales : {*weights.pack.w13_scale, *weights.pack.w2_scale}) {
      // In one row of every other expert, the first step's weights are far larger.
      const int64_t row = scales.shape[2];
      for (int64_t expert = 0; expert < scales.shape[0]; expert += 2) {
        auto* first =
            static_cast<uint8_t*>(scales.data) + (((expert * scales.shape[1]) + 70) * row);
        for (int64_t group = 0; group < 4; ++group) first[group] += 14;
      }
    }
    const auto to_gpu = [&](TensorView& view) {
      weights.tensors.push_back(upload(view.data, view.dtype, shape_of(view), kGpu, rank.stream));
      view = weights.tensors.back().view();
    };
    WeightPack& pack = weights.pack;
    for (TensorView* view : {&pack.w13, &pack.w2, &*pack.w13_scale, &*pack.w2_scale,
                             &*pack.w13_bias, &*pack.w2_bias}) {
      to_gpu(*view);
    }
    MegaLayer layer(rank, model.fleet, pack, model.config);
    Tokens many = model.tokens(kTokens, rank.rank);
    const std::vector<uint16_t> all = run(layer, model, many, rank.stream);
    many.count = 50;
    const std::vector<uint16_t> first = run(layer, model, many, rank.stream);
    EXPECT_TRUE(std::equal(first.begin(), first.end(), all.begin()));
  };
  run_ranks(take_part, GetParam().ranks, kGpu);
}

// Pushed and pulled; with whole tiles, and with a partial step and a lone slab.
INSTANTIATE_TEST_SUITE_P(GpuThreads, Caches,
                         testing::Values(Case{1, 1, 1024, 512}, Case{1, 16, 1120, 672},
                                         Case{2, 8, 1024, 512}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace moe_ep::test::cache_test
