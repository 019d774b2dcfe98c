// The split layer against the reference, and against the fused layer.
#include "fleet_round.h"
#include "layer_model.h"

namespace moe_ep::test::split_layer_test {
namespace {

class Split : public LayerFixture {
 protected:
  static SplitLayer build(const Model& model, const Bootstrap& rank, const FleetOptions& options) {
    return {rank, model.fleet, options,
            std::make_shared<Experts>(rank, model.fleet, options, model.share(rank, device()).pack,
                                      model.config)};
  }

  static std::vector<uint16_t> run_split(SplitLayer& layer, const Model& model, const Tokens& batch,
                                         Stream stream) {
    const Call call(model, batch, device(), stream);
    layer.forward(call.x.view(), call.ids.view(), call.weights.view(), call.y.view(), stream);
    layer.check(stream);
    return call.output();
  }
};

TEST_P(Split, GivesTheFusedLayersBitsInTheExpertMajorLayout) {
  // FP8 rows of 160 channels are copied to a wider stride, and those of 192 are read in place.
  for (const int64_t hidden : {160, 192}) {
    const Model model =
        make_model({.intermediate_size = 96, .top_k = 3, .batch_invariant = true}, {8, 40, hidden});
    on_ranks([&](const Bootstrap& rank) {
      MegaLayer fused = model.build(rank, device());
      SplitLayer layer = build(model, rank, {});
      for (const int tokens : {rank.rank == 1 ? 0 : 40, 0, 1 + rank.rank}) {
        const Tokens batch = model.tokens(tokens, rank.rank);
        EXPECT_EQ(run_split(layer, model, batch, rank.stream),
                  run(fused, model, batch, rank.stream));
      }
    });
  }
}

TEST_P(Split, MatchesTheReferenceInTheLayoutsThatSumForEachRank) {
  const Model model = make_model();
  on_ranks([&](const Bootstrap& rank) {
    for (const auto layout : {DispatchLayout::kRankMajor, DispatchLayout::kHighThroughput}) {
      SplitLayer layer = build(model, rank, {.layout = layout});
      for (const int tokens : {rank.rank == 1 ? 0 : 16, 3}) {
        const Tokens batch = model.tokens(tokens, rank.rank);
        EXPECT_TRUE(model.matches(batch, run_split(layer, model, batch, rank.stream)))
            << name_of(layout);
      }
    }
  });
}

TEST_P(Split, GivesTheSameBitsWhenFewOfManyRowsAreInUse) {
  for (const auto weighting : {RouteWeighting::kInCombine, RouteWeighting::kOnInput}) {
    const Model model =
        make_model({.intermediate_size = 96, .top_k = 3, .route_weighting = weighting});
    Model roomy = model;
    roomy.fleet.max_tokens_per_rank = 600;
    on_ranks([&](const Bootstrap& rank) {
      for (const auto layout : {DispatchLayout::kRankMajor, DispatchLayout::kHighThroughput}) {
        SplitLayer tight = build(model, rank, {.layout = layout});
        SplitLayer layer = build(roomy, rank, {.layout = layout});
        for (const int tokens : {rank.rank == 1 ? 0 : 16, 0, 3}) {
          const Tokens batch = model.tokens(tokens, rank.rank);
          EXPECT_EQ(run_split(layer, model, batch, rank.stream),
                    run_split(tight, model, batch, rank.stream))
              << name_of(layout);
        }
      }
    });
  }
}

TEST_P(Split, WeighsInputs) {
  const Model model = make_model(
      {.intermediate_size = 96, .top_k = 1, .route_weighting = RouteWeighting::kOnInput});
  on_ranks([&](const Bootstrap& rank) {
    const Tokens batch = model.tokens(9, rank.rank);
    for (const DispatchLayout layout : kLayouts) {
      SplitLayer layer = build(model, rank, {.layout = layout});
      EXPECT_TRUE(model.matches(batch, run_split(layer, model, batch, rank.stream)))
          << name_of(layout);
    }
  });
}

TEST_P(Split, QuantisesRowsAlikeOnEitherSideOfTheDispatch) {
  const Model model = make_model();
  on_ranks([&](const Bootstrap& rank) {
    const Tokens batch = model.tokens(7, rank.rank);
    for (const DispatchLayout layout : kLayouts) {
      const FleetOptions options{.layout = layout};
      Experts experts(rank, model.fleet, options, model.share(rank, device()).pack, model.config);
      SplitLayer late(rank, model.fleet, options, device(),
                      [&](const Received& rows, Stream stream) {
                        experts.run(rows, stream);
                        return rows.results;
                      });
      SplitLayer early = build(model, rank, options);
      EXPECT_EQ(run_split(late, model, batch, rank.stream),
                run_split(early, model, batch, rank.stream));
    }
  });
}

using SplitAlone = Split;

TEST_P(SplitAlone, TakesMoreRowsThanOneLaunchHolds) {
  constexpr int kTokens = 32768 + 50;
  const Model model = make_model({.intermediate_size = 32, .top_k = 2}, {2, 2 * kTokens, 64});
  MegaLayer fused = model.build({}, device());
  SplitLayer layer = build(model, {}, {.layout = DispatchLayout::kHighThroughput});
  // A token without an expert is not received, so the last launches may find few rows, or none.
  for (const int routed : {2 * kTokens, kTokens, 300}) {
    Tokens batch = model.tokens(2 * kTokens, routed);
    for (int i = 0; i < std::ssize(batch.ids); ++i)
      batch.ids[i] = i < 2 * routed ? (i + i / 6) % 2 : -1;
    EXPECT_TRUE(run_split(layer, model, batch, nullptr) == run(fused, model, batch, nullptr))
        << routed;
  }
}

TEST_P(SplitAlone, RefusesWhatItsExpertsCannotDo) {
  Model model = make_model();
  SplitLayer layer = build(model, {}, {});
  const Tokens good = model.tokens(4, 0);
  Model narrow = model;
  narrow.config.top_k = 2;
  EXPECT_TRUE(refuses([&] { run_split(layer, narrow, narrow.tokens(4, 0), nullptr); },
                      {"2 slots", "top_k is 3"}));
  EXPECT_TRUE(model.matches(good, run_split(layer, model, good, nullptr)));
  model.config.route_weighting = RouteWeighting::kOnInput;
  EXPECT_TRUE(refuses([&] { build(model, {}, {}); }, {"on_input", "rank-major"}));
  layer.destroy();
  EXPECT_TRUE(refuses([&] { layer.check(); }, {"destroyed"}));
}

const testing::PrintToStringParamName kName;
INSTANTIATE_TEST_SUITE_P(Cpu, Split, settings(kHost, {1, 4}), kName);
INSTANTIATE_TEST_SUITE_P(GpuOneRank, Split, settings(kGpu, {1}), kName);
INSTANTIATE_TEST_SUITE_P(GpuThreads, Split, settings(kGpu, {4, 8}), kName);
INSTANTIATE_TEST_SUITE_P(Cpu, SplitAlone, settings(kHost, {1}), kName);
INSTANTIATE_TEST_SUITE_P(GpuOneRank, SplitAlone, settings(kGpu, {1}), kName);

}  // namespace
}  // namespace moe_ep::test::split_layer_test
