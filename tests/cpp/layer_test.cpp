// What the layer computes, on threads as ranks.
#include <array>

#include "layer_model.h"

namespace moe_ep::test::layer_test {
namespace {

class Layer : public LayerFixture {
 protected:
  static void expect_correct(const Model& model) {
    on_ranks([&](const Bootstrap& rank) {
      MegaLayer layer = model.build(rank, device());
      EXPECT_TRUE(computes(layer, model, model.tokens(16, rank.rank), rank.stream));
    });
  }
};

TEST_P(Layer, ServesUnevenAndEmptyRanks) {
  const Model model = make_model();
  constexpr std::array kCounts{16, 0, 5, 1, 0, 9, 2, 16};
  on_ranks([&](const Bootstrap& rank) {
    MegaLayer layer = model.build(rank, device());
    const Tokens batch = model.tokens(kCounts.at(rank.rank), rank.rank);
    EXPECT_TRUE(computes(layer, model, batch, rank.stream));
    EXPECT_TRUE(run(layer, model, model.tokens(0, 0), rank.stream).empty());
    EXPECT_TRUE(computes(layer, model, batch, rank.stream));
  });
}

TEST_P(Layer, QueuesManyCallsWithChangingTokenCounts) {
  const Model model = make_model({.intermediate_size = 128, .top_k = 2}, {8, 16, 128});
  on_ranks([&](const Bootstrap& rank) {
    MegaLayer layer = model.build(rank, device());
    std::vector<Tokens> batches;
    std::vector<Call> calls;
    for (int step = 0; step < 24; ++step) {
      batches.push_back(model.tokens(((step * 7) + (rank.rank * 5)) % 17, (step * 8) + rank.rank));
      calls.emplace_back(model, batches.back(), device(), rank.stream,
                         step % 3 == 0 ? DType::kInt32 : DType::kInt64);
    }
    for (const Call& call : calls) call.forward(layer);
    layer.check(rank.stream);
    for (size_t step = 0; step < calls.size(); ++step) {
      EXPECT_TRUE(model.matches(batches[step], calls[step].output())) << "step " << step;
    }
  });
}

TEST_P(Layer, DropsNothingWhenEverySlotPicksOneExpert) {
  const Model model = make_model();
  on_ranks([&](const Bootstrap& rank) {
    MegaLayer layer = model.build(rank, device());
    Tokens batch = model.tokens(kFleet.max_tokens_per_rank, rank.rank);
    std::ranges::fill(batch.ids, kFleet.num_experts - 1);
    EXPECT_TRUE(computes(layer, model, batch, rank.stream));
  });
}

TEST_P(Layer, GivesZerosForATokenWithNoRoute) {
  const Model model = make_model();
  on_ranks([&](const Bootstrap& rank) {
    MegaLayer layer = model.build(rank, device());
    Tokens batch = model.tokens(2, rank.rank);
    std::fill_n(batch.ids.begin(), kConfig.top_k, -1);
    std::fill_n(batch.weights.begin(), kConfig.top_k, NAN);
    const std::vector<uint16_t> y = run(layer, model, batch, rank.stream);
    EXPECT_EQ(std::count(y.begin(), y.begin() + kFleet.token_hidden_size, 0),
              kFleet.token_hidden_size);
    EXPECT_TRUE(model.matches(batch, y));
  });
}

TEST_P(Layer, KeepsNanInItsOwnTokenAndRepeatsItsBits) {
  const Model model = make_model();
  constexpr int64_t kCleanValues = 3 * kFleet.token_hidden_size;
  on_ranks([&](const Bootstrap& rank) {
    MegaLayer layer = model.build(rank, device());
    const Tokens clean = model.tokens(8, rank.rank);
    Tokens dirty = clean;
    std::fill(dirty.x.begin() + kCleanValues, dirty.x.end(), formats::to_bf16(NAN));
    const std::vector<uint16_t> expected = run(layer, model, clean, rank.stream);
    const std::vector<uint16_t> y = run(layer, model, dirty, rank.stream);
    EXPECT_TRUE(std::equal(y.begin(), y.begin() + kCleanValues, expected.begin()));
    EXPECT_EQ(run(layer, model, clean, rank.stream), expected);
  });
}

TEST_P(Layer, RunsOnOneWorkerOrSeveral) {
  Model model = make_model();
  for (const int workers : {1, 3}) {
    model.config.max_sms = workers;
    on_ranks([&](const Bootstrap& rank) {
      MegaLayer layer = model.build(rank, device());
      EXPECT_EQ(layer.describe().workers, workers);
      for (int step = 0; step < 3; ++step) {
        EXPECT_TRUE(computes(layer, model, model.tokens(7 - step, rank.rank), rank.stream));
      }
    });
  }
}

TEST_P(Layer, WeightsRoutesBeforeFc2) {
  MegaConfig config = kConfig;
  config.route_weighting = RouteWeighting::kBeforeFc2;
  expect_correct(make_model(config));
}

TEST_P(Layer, Clamps) {
  MegaConfig config = kConfig;
  config.clamp = 1.0F;  // About one standard deviation of gate and up.
  expect_correct(make_model(config));
}

TEST_P(Layer, ReadsEveryOrderOfW13) {
  MegaConfig config = kConfig;
  for (const W13Order order : {W13Order::kUpGate, W13Order::kInterleaved}) {
    config.w13_order = order;
    expect_correct(make_model(config));
  }
}

TEST_P(Layer, SharesAWorkspaceBetweenLikeLayers) {
  const Model first = make_model();
  const Model second = make_model(kConfig, kFleet, /*seed=*/2);
  on_ranks([&](const Bootstrap& rank) {
    MegaLayer one = first.build(rank, device());
    MegaLayer two = second.build(rank, device());
    const LayerInfo info = one.describe();
    EXPECT_EQ(info.peak_build_bytes, info.packed_weight_bytes + info.workspace_bytes);
    EXPECT_EQ(two.describe().peak_build_bytes, info.packed_weight_bytes);
    const Tokens batch = first.tokens(4, rank.rank);
    EXPECT_TRUE(computes(one, first, batch, rank.stream));
    EXPECT_TRUE(computes(two, second, batch, rank.stream));
    one.destroy();
    EXPECT_TRUE(computes(two, second, batch, rank.stream));

    // Only some ranks still hold the workspace, so none may reuse it.
    if (rank.rank == 0) two.destroy();
    MegaLayer three = first.build(rank, device());
    EXPECT_EQ(three.describe().peak_build_bytes, info.peak_build_bytes);
    EXPECT_TRUE(computes(three, first, batch, rank.stream));
  });
}

TEST_P(Layer, ConnectsAfterItsWeightsAreGone) {
  const Model model = make_model();
  on_ranks([&](const Bootstrap& rank) {
    const Bootstrap alone{.world_size = rank.world_size, .rank = rank.rank, .stream = rank.stream};
    MegaLayer layer = MegaLayer::prepare(alone, kFleet, model.share(rank, device()).pack, kConfig);
    const Tokens batch = model.tokens(3, rank.rank);
    EXPECT_FALSE(layer.connected());
    EXPECT_TRUE(refuses([&] { run(layer, model, batch, rank.stream); }, {"connect"}));
    layer.connect(rank);
    EXPECT_TRUE(layer.connected());
    EXPECT_TRUE(computes(layer, model, batch, rank.stream));
  });
}

// Packing is local to a rank, and the load on an expert does not depend on who sent it.
using OneRankLayer = LayerFixture;

TEST_P(OneRankLayer, ServesEveryLoadOnAnExpert) {
  constexpr std::array kLoads{1, 9, 40, 100, 130, 155, 400};
  Model model = make_model({.intermediate_size = 160, .top_k = 1}, {7, 835, 288});
  model.config.max_sms = device() == kHost ? std::optional(3) : std::nullopt;
  MegaLayer layer = model.build({}, device());
  std::vector<int64_t> mixed;
  for (int expert = 0; expert < std::ssize(kLoads); ++expert) {
    Tokens batch = model.tokens(kLoads.at(expert), expert);
    std::ranges::fill(batch.ids, expert);
    EXPECT_TRUE(computes(layer, model, batch, nullptr));
    mixed.insert(mixed.end(), batch.ids.begin(), batch.ids.end());
  }
  Tokens batch = model.tokens(std::ssize(mixed), 9);
  std::ranges::shuffle(mixed, std::mt19937(batch.count));
  batch.ids = mixed;
  EXPECT_TRUE(computes(layer, model, batch, nullptr));
}

// For compute-sanitizer: blocks that have sent go round their rings, in pairs and alone.
TEST_P(OneRankLayer, ServesLargeCallsOnFewWorkers) {
  Model model = make_model({.intermediate_size = 256, .top_k = 1}, {2, 400, 512});
  const Tokens batch = model.tokens(400, 0);
  model.config.max_sms = 16;
  MegaLayer even = model.build({}, device());
  const std::vector<uint16_t> y = run(even, model, batch, nullptr);
  EXPECT_TRUE(model.matches(batch, y));
  model.config.max_sms = 3;
  MegaLayer odd = model.build({}, device());
  EXPECT_EQ(run(odd, model, batch, nullptr), y);
}

TEST_P(OneRankLayer, QuantisesWeightsExactlyAsQuantizeDoes) {
  // At 96, blocking gate and up apart or together gives scales of one shape.
  for (const int64_t width : {96, 160}) {
    for (const W13Order order : {W13Order::kGateUp, W13Order::kUpGate, W13Order::kInterleaved}) {
      const Model model = make_model({.intermediate_size = width,
                                      .top_k = 2,
                                      .weight_format = GetParam().format,
                                      .w13_order = order});
      MegaLayer stored = model.build({}, device());
      MegaLayer converted({}, kFleet, model.share({}, device(), /*unquantised=*/true).pack,
                          model.config);
      const Tokens batch = model.tokens(6, 0);
      const std::vector<uint16_t> y = run(converted, model, batch, nullptr);
      EXPECT_TRUE(model.matches(batch, y));
      EXPECT_EQ(y, run(stored, model, batch, nullptr));
    }
  }
}

TEST_P(OneRankLayer, TakesScalesThatSpanGateAndUp) {
  // Interleaved rows are blocked as one matrix; read as [gate, up], the codes mean the same values.
  MegaConfig config = kConfig;
  config.w13_order = W13Order::kInterleaved;
  Model model = make_model(config);
  for (const W13Order order : {W13Order::kGateUp, W13Order::kUpGate}) {
    model.config.w13_order = order;
    MegaLayer layer = model.build({}, device());
    EXPECT_TRUE(computes(layer, model, model.tokens(6, 0), nullptr));
  }
}

TEST_P(OneRankLayer, TakesTransposedFloat32Weights) {
  const Model model = make_model();
  const OwnedWeightPack values = dequantize(model.share({}, kHost, /*unquantised=*/true).pack);
  std::vector<Tensor> memory;
  const auto transposed = [&](const TensorView& view) {
    const int64_t rows = view.shape[1];
    const int64_t columns = view.shape[2];
    const std::vector<float> from = download<float>(view);
    std::vector<float> to(from.size());
    for (int64_t i = 0; i < std::ssize(from); ++i) {
      const int64_t within = i % (rows * columns);
      to[i - within + (within % columns * rows) + (within / columns)] = from[i];
    }
    TensorView result =
        memory.emplace_back(upload(to.data(), view.dtype, shape_of(view), device())).view();
    result.strides = {rows * columns, 1, rows};
    return result;
  };
  MegaConfig config = kConfig;
  config.weight_format = GetParam().format;
  MegaLayer strided({}, kFleet, {transposed(values.pack.w13), transposed(values.pack.w2)}, config);
  MegaLayer dense = model.build({}, device());
  const Tokens batch = model.tokens(6, 0);
  EXPECT_EQ(run(strided, model, batch, nullptr), run(dense, model, batch, nullptr));
}

TEST_P(OneRankLayer, DescribesItself) {
  const LayerInfo info = make_model().build({}, device()).describe();
  const bool fp8 = GetParam().format == WeightFormat::kFp8Block;
  EXPECT_EQ(info.kernel, kernel_prefix(device()) + std::string(name_of(GetParam().format)));
  EXPECT_EQ(info.device, device());
  EXPECT_EQ(info.weight_format, GetParam().format);
  EXPECT_EQ(info.activation_format, fp8 ? ActivationFormat::kFp8 : ActivationFormat::kBf16);
  EXPECT_EQ(info.workers, gpu::processor_count(device()));
  EXPECT_GE(info.packed_weight_bytes, size_t{8} * 3 * 160 * 160 * (fp8 ? 1 : 2));
}

const testing::PrintToStringParamName kName;
INSTANTIATE_TEST_SUITE_P(Cpu, Layer, settings(kHost, {1, 2, 4, 8}), kName);
INSTANTIATE_TEST_SUITE_P(GpuOneRank, Layer, settings(kGpu, {1}), kName);
INSTANTIATE_TEST_SUITE_P(GpuThreads, Layer, settings(kGpu, {2, 4, 8}), kName);
INSTANTIATE_TEST_SUITE_P(Cpu, OneRankLayer, settings(kHost, {1}), kName);
INSTANTIATE_TEST_SUITE_P(GpuOneRank, OneRankLayer, settings(kGpu, {1}), kName);

}  // namespace
}  // namespace moe_ep::test::layer_test
