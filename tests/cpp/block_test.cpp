// A whole block, against a model whose last expert is the shared one.
#include <numeric>

#include "formats/pack.h"
#include "layer_model.h"

namespace moe_ep::test::block_test {
namespace {

constexpr int kExperts = 8;
constexpr int kTopK = 2;
constexpr int kHidden = 160;
constexpr FleetParams kSizes{kExperts, 40, kHidden};
constexpr MegaConfig kRouted{.intermediate_size = 160, .top_k = kTopK};
constexpr RouterConfig kRule{.num_experts = kExperts, .top_k = kTopK, .renormalize = true};

WeightPack some_of(WeightPack pack, int first, int count) {
  for (TensorView* view : formats::views_of(pack)) {
    *view = slice_one(*view, first);
    view->shape[0] = count;
  }
  return pack;
}

class Blocks : public LayerFixture {
 protected:
  Blocks() {
    std::mt19937 random(GetParam().ranks);
    std::normal_distribution<float> normal(0, 0.1F);
    for (float& value : rows_) value = normal(random);
  }

  [[nodiscard]] BlockWeights weights_of(const Bootstrap& rank, const WeightPack& all) {
    const auto rows = [&](int first, int count) {
      return dense_view(&rows_[size_t{kHidden} * first], DType::kFloat32, kHost, {count, kHidden});
    };
    const int own = kExperts / rank.world_size;
    return {{.weight = rows(0, kExperts), .shared_gate = rows(kExperts, 1)},
            some_of(all, rank.rank * own, own),
            some_of(all, kExperts, 1)};
  }

  /// Random tokens with the routes that the rule gives them.
  [[nodiscard]] Tokens tokens(int count, unsigned seed) const {
    Tokens batch = model_.tokens(count, seed);
    batch.ids.clear();
    batch.weights.clear();
    for (size_t token = 0; std::cmp_less(token, count); ++token) {
      std::vector<double> powers(kExperts + 1);
      for (size_t i = 0; i < rows_.size(); ++i) {
        powers[i / kHidden] +=
            double{rows_[i]} * formats::from_bf16(batch.x[(token * kHidden) + (i % kHidden)]);
      }
      for (double& power : powers) power = std::exp(power);
      std::vector<int> order(kExperts);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, std::greater{}, [&](int id) { return powers[id]; });
      const double first = powers[order[0]] / (powers[order[0]] + powers[order[1]]);
      batch.ids.insert(batch.ids.end(), {order[0], order[1], kExperts});
      for (const double weight : {first, 1 - first, powers.back() / (1 + powers.back())}) {
        batch.weights.push_back(static_cast<float>(weight));
      }
    }
    return batch;
  }

  Model model_ =
      make_model({.intermediate_size = 160, .top_k = kTopK + 1}, {kExperts + 1, 40, kHidden});
  std::vector<float> rows_ = std::vector<float>(size_t{kExperts + 1} * kHidden);
};

TEST_P(Blocks, ComputeTheirSharedExpertInEitherLaunch) {
  const OwnedWeightPack all = model_.share({}, device());
  const std::vector<float> zeros(kHidden);
  const Tensor bias = upload(zeros.data(), DType::kFloat32, {1, kHidden}, device());
  const Tensor scratch(DType::kUInt8, device(), {GetParam().ranks, 1 << 16});
  for (const bool is_apart : {false, true}) {
    on_ranks([&](const Bootstrap& rank) {
      BlockWeights weights = weights_of(rank, all.pack);
      if (is_apart) weights.shared->w2_bias = bias.view();  // The routed experts have none.
      const std::array batches{tokens(1, rank.rank), tokens(16, 7), tokens(40 - rank.rank, 8),
                               tokens(0, 0)};
      std::vector<Call> calls;
      calls.reserve(batches.size());
      for (const Tokens& batch : batches) calls.emplace_back(model_, batch, device(), rank.stream);
      Block block(rank, kSizes, weights, kRule, kRouted);
      EXPECT_EQ(block.experts().describe().shared_slots, is_apart ? 0 : 1);
      block.update_shared_expert(*weights.shared, rank.stream);
      barrier(rank);
      const TensorView own = dense_view(slice_one(scratch.view(), rank.rank).data, DType::kUInt8,
                                        device(), {static_cast<int64_t>(block.scratch_bytes(40))});
      for (size_t i = 0; i < calls.size(); ++i) {
        const Routes routes = block.forward(calls[i].x.view(), calls[i].y.view(), own, rank.stream);
        block.check(rank.stream);
        EXPECT_EQ(shape_of(routes.topk_ids), (Shape{batches.at(i).count, is_apart ? 2 : 3}));
        EXPECT_TRUE(model_.matches(batches.at(i), calls[i].output()));
      }
      barrier(rank);
    });
  }
}

TEST_P(Blocks, RefuseWhatDoesNotFit) {
  const OwnedWeightPack all = model_.share({}, device());
  BlockWeights weights = weights_of({}, all.pack);
  const auto build = [&](const RouterConfig& rule) {
    return Block({}, kSizes, weights, rule, kRouted);
  };
  Block block = build(kRule);
  const Call call(model_, tokens(20, 1), device(), nullptr);
  const Tensor scratch(DType::kUInt8, device(), {256});
  EXPECT_TRUE(refuses([&] { block.forward(call.x.view(), call.y.view(), scratch.view()); },
                      {"scratch has shape [256]"}));
  EXPECT_TRUE(
      refuses([&] { build({.num_experts = kExperts, .top_k = 1}); }, {"top_k is 1 in the router"}));
  rows_[kHidden] = INFINITY;
  EXPECT_TRUE(refuses([&] { build(kRule); }, {"weight holds inf in row 1"}));
  weights.shared.reset();
  EXPECT_TRUE(refuses([&] { build(kRule); }, {"shared_gate is given without"}));
}

const auto kName = testing::PrintToStringParamName();
INSTANTIATE_TEST_SUITE_P(Cpu, Blocks, settings(kHost, {2}), kName);
INSTANTIATE_TEST_SUITE_P(GpuOneRank, Blocks, settings(kGpu, {1}), kName);
INSTANTIATE_TEST_SUITE_P(GpuThreads, Blocks, settings(kGpu, {2}), kName);

}  // namespace
}  // namespace moe_ep::test::block_test
