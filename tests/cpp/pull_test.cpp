// Calls that pull their rows. A token's bits do not depend on how it travels.
#include <array>

#include "layer_model.h"
#include "protocol/layout.h"

namespace moe_ep::test::pull_test {
namespace {

using Pulls = LayerFixture;

Timeline trace(MegaLayer& layer, const Model& model, const Tokens& batch, Stream stream) {
  const Call call(model, batch, layer.describe().device, stream);
  return layer.trace(call.x.view(), call.ids.view(), call.weights.view(), call.y.view(), stream);
}

/// Makes a call. Empty unless it pulls, and else whether its last pull followed its first product.
std::optional<bool> pulls_beside_tiles(MegaLayer& layer, const Model& model, const Tokens& batch,
                                       Stream stream) {
  const Timeline timeline = trace(layer, model, batch, stream);
  std::optional<int64_t> last_pull;
  int64_t first_product = INT64_MAX;
  for (const Timeline::Track& track : timeline.tracks) {
    for (const Timeline::Span& span : track.spans) {
      if (track.role == "pull") last_pull = std::max(last_pull.value_or(0), span.start_ns);
      if (span.activity == "multiply") first_product = std::min(first_product, span.start_ns);
    }
  }
  return last_pull ? std::optional(*last_pull > first_product) : std::nullopt;
}

TEST_P(Pulls, BeginOnceAnyRankHasManyTokens) {
  const Model model = make_model({.intermediate_size = 32, .top_k = 3, .max_sms = 1}, {4, 87, 256});
  on_ranks([&](const Bootstrap& rank) {
    MegaLayer layer = model.build(rank, device());
    for (const int tokens : {86, 87}) {
      const Tokens batch = model.tokens(rank.rank == 1 ? tokens : 1, rank.rank);
      EXPECT_EQ(pulls_beside_tiles(layer, model, batch, rank.stream).has_value(), tokens == 87);
    }
  });
}

TEST_P(Pulls, MixStagedPushedAndEmptyRanks) {
  // Rows of several pieces, of which the last ends within a line.
  Model model = make_model({.intermediate_size = 160, .top_k = 3, .max_sms = 3}, {4, 150, 2208});
  model.config.batch_invariant = true;  // Or 5 tokens beside none would make a short call.
  constexpr std::array kCounts{150, 5, 0, 87};
  on_ranks([&](const Bootstrap& rank) {
    MegaLayer layer = model.build(rank, device());
    for (int turn = 0; turn < 2; ++turn) {
      EXPECT_TRUE(repeats_its_bits(layer, model, model.tokens(7, rank.rank),
                                   kCounts.at((rank.rank + turn) % kCounts.size()), rank.stream));
    }
  });
}

TEST_P(Pulls, ServeLightAndHeavyExpertsInTurn) {
  Model model = make_model({.intermediate_size = 256, .top_k = 3}, {16, 400, 128});
  model.config.max_sms = 2;
  model.config.route_weighting = RouteWeighting::kBeforeFc2;
  on_ranks([&](const Bootstrap& rank) {
    MegaLayer layer = model.build(rank, device());
    Tokens few = model.tokens(37, rank.rank);
    for (int64_t i = 0; i < std::ssize(few.ids); ++i)
      few.ids[i] = i % 3 == 0 ? few.ids[i] : i % 3 * 4;
    EXPECT_TRUE(repeats_its_bits(layer, model, few, 400, rank.stream));
  });
}

TEST_P(Pulls, GoRoundTheRingWhenOneRankGetsEveryRoute) {
  constexpr int kTopK = 3;
  const int64_t tokens = 5 * protocol::kRingRows / 2 / kTopK / GetParam().ranks;
  // On Hopper, these sizes and 16 SMs make pairs. On the CPU, 27 workers push all the same.
  const int64_t width = device() == kHost ? 32 : 512;
  Model model = make_model({.intermediate_size = width, .top_k = kTopK}, {12, tokens, 2 * width});
  const Knobs far_apart{{"patch_blocks", 10'000}, {"fc2_lag_percent", 10'000}};
  for (const int workers : {1, device() == kHost ? 27 : 16}) {
    model.config.max_sms = workers;
    on_ranks([&](const Bootstrap& rank) {
      MegaLayer layer = model.build(rank, device());
      Tokens few = model.tokens(17, rank.rank);
      for (int64_t& id : few.ids) id = (id + 1) % 3;
      EXPECT_TRUE(repeats_its_bits(layer, model, few, tokens, rank.stream));
      if (workers == 1) {
        Tokens many = model.tokens(tokens, rank.rank);
        std::ranges::fill(many.ids, 0);
        const auto overlaps = pulls_beside_tiles(layer, model, many, rank.stream);
        EXPECT_TRUE(rank.rank != 0 || overlaps == true);
      }
      layer.set_knobs(far_apart);
      EXPECT_TRUE(repeats_its_bits(layer, model, few, tokens, rank.stream));
    });
  }
}

using Outboxes = LayerFixture;

TEST_P(Outboxes, ForwardResultsWithTheSameBits) {
  constexpr int kTokens = 2000;
  for (const int64_t hidden : {1024, 1056}) {  // In pairs, and with a partial slab.
    const Model model =
        make_model({.intermediate_size = 256, .top_k = 3, .max_sms = 16}, {4, kTokens, hidden});
    on_ranks([&](const Bootstrap& rank) {
      MegaLayer layer = model.build(rank, device());
      EXPECT_TRUE(
          repeats_its_bits(layer, model, model.tokens(23, rank.rank), kTokens, rank.stream));
      const Timeline timeline = trace(layer, model, model.tokens(kTokens, rank.rank), rank.stream);
      const bool forwards = std::ranges::any_of(timeline.tracks, [](const Timeline::Track& track) {
        return track.role == "publish" &&
               std::ranges::count(track.spans, "store", &Timeline::Span::activity) > 0;
      });
      EXPECT_EQ(forwards, layer.describe().kernel.starts_with("sm90"));
    });
  }
}

const testing::PrintToStringParamName kName;
INSTANTIATE_TEST_SUITE_P(GpuThreads, Outboxes, settings(kGpu, {2}), kName);
INSTANTIATE_TEST_SUITE_P(Cpu, Pulls, settings(kHost, {4}), kName);
INSTANTIATE_TEST_SUITE_P(GpuThreads, Pulls, settings(kGpu, {2, 4}), kName);

TEST(Workspace, GrowsLittleWithTheRanks) {
  const auto bytes = [](int ranks) {
    const protocol::Layout layout =
        protocol::make_layout({ranks, 256, 8192, 8, 7168, 2048, ActivationFormat::kFp8});
    return static_cast<double>(layout.shared_bytes + layout.local_bytes);
  };
  // A rank adds its routing, at 12 bytes a route, and the tokens that it may push.
  EXPECT_LT((bytes(64) - bytes(8)) / (64 - 8), 12 * 8192 * 8 + 2.3e6);
}

}  // namespace
}  // namespace moe_ep::test::pull_test
