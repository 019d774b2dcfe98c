// Layers in every weight format, with every activation and option.
#include <array>

#include "layer_model.h"

namespace moe_ep::test::layer_formats_test {
namespace {

/// One way to hold weights.
struct Form {
  const char* name;
  const char* encoding;
  WeightFormat format;
  ActivationFormat activations;
  std::optional<DType> dtype = {};
  std::optional<int> group_size = {};
};

constexpr ActivationFormat kBf16 = ActivationFormat::kBf16;
constexpr ActivationFormat kFp8 = ActivationFormat::kFp8;
constexpr DType kE5m2 = DType::kFloat8E5M2;

constexpr auto kForms = std::to_array<Form>({
    {"bf16", "bf16", WeightFormat::kBf16, kBf16},
    {"fp8_block", "fp8_block", WeightFormat::kFp8Block, kFp8},
    {"fp8_tensor", "fp8_block", WeightFormat::kFp8Tensor, kFp8},
    {"fp8_tensor_e5m2", "fp8_e5m2_block", WeightFormat::kFp8Tensor, kFp8, kE5m2},
    {"fp8_tensor_to_bf16", "bf16", WeightFormat::kFp8Tensor, kBf16},
    {"mxfp8", "fp8_block", WeightFormat::kMxfp8, kFp8},
    {"mxfp8_e5m2", "fp8_e5m2_block", WeightFormat::kMxfp8, kFp8, kE5m2},
    {"mxfp8_to_bf16", "bf16", WeightFormat::kMxfp8, kBf16},
    {"mxfp4_to_bf16", "mxfp4_to_bf16", WeightFormat::kMxfp4, kBf16},
    {"mxfp4_to_fp8", "mxfp4_to_fp8", WeightFormat::kMxfp4, kFp8},
    {"nvfp4", "nvfp4_to_bf16", WeightFormat::kNvfp4, kBf16},
    {"int4_by_32", "int4_by_32_to_bf16", WeightFormat::kInt4, kBf16, {}, 32},
    {"int4_by_128_to_bf16", "int4_by_128_to_bf16", WeightFormat::kInt4, kBf16, {}, 128},
    {"int4_by_128_to_fp8", "int4_by_128_to_fp8", WeightFormat::kInt4, kFp8, {}, 128},
    {"int4_by_64", "int4_by_128_to_bf16", WeightFormat::kInt4, kBf16, {}, 64},
    {"fp8_channel", "fp8_block", WeightFormat::kFp8Channel, kFp8},
    {"int8", "bytes_to_bf16", WeightFormat::kInt8, kBf16},
});

constexpr std::array kOrders{W13Order::kGateUp, W13Order::kUpGate, W13Order::kInterleaved};

struct Options {
  ActivationKind activation;
  RouteWeighting weighting;
  bool biases;
  std::optional<float> clamp = {};
};

// Each activation meets each weighting, and both have biases wherever they may.
constexpr auto kOptions = std::to_array<Options>({
    {ActivationKind::kSwigluOai, RouteWeighting::kInCombine, true},
    {ActivationKind::kRelu2, RouteWeighting::kOnInput, true},
    {ActivationKind::kSitu, RouteWeighting::kBeforeFc2, false},
    {ActivationKind::kGeglu, RouteWeighting::kOnInput, false, 1.5F},
    {ActivationKind::kSwiglu, RouteWeighting::kInCombine, true, 1.0F},
    {ActivationKind::kSwigluOai, RouteWeighting::kOnInput, true, 1.0F},
    {ActivationKind::kRelu2, RouteWeighting::kBeforeFc2, false, 1.5F},
    {ActivationKind::kSitu, RouteWeighting::kInCombine, true},
    {ActivationKind::kGeglu, RouteWeighting::kInCombine, true},
    {ActivationKind::kSwiglu, RouteWeighting::kOnInput, true},
    {ActivationKind::kSwigluOai, RouteWeighting::kBeforeFc2, false},
    {ActivationKind::kRelu2, RouteWeighting::kInCombine, false},
    {ActivationKind::kSitu, RouteWeighting::kOnInput, false},
    {ActivationKind::kGeglu, RouteWeighting::kBeforeFc2, false},
    {ActivationKind::kSwiglu, RouteWeighting::kBeforeFc2, false},
});

struct FormSetting {
  Device device;
  Form form;
  int ranks;

  friend std::ostream& operator<<(std::ostream& out, const FormSetting& setting) {
    return out << setting.form.name << "_x" << setting.ranks;
  }
};

auto forms(Device device, std::initializer_list<int> rank_counts) {
  std::vector<FormSetting> all;
  for (const Form& form : kForms) {
    for (const int ranks : rank_counts) all.push_back({device, form, ranks});
  }
  return testing::ValuesIn(all);
}

class FormatLayer : public testing::TestWithParam<FormSetting> {
 protected:
  void SetUp() override {
    if (is_missing(GetParam().device)) GTEST_SKIP() << "no GPU";
  }

  static Model make_model(const FleetParams& fleet, MegaConfig config, const Options& options) {
    const Form& form = GetParam().form;
    Quantization target(form.format);
    target.dtype = form.dtype;
    target.group_size = form.group_size;
    config.activation_format = form.activations;
    config.activation = options.activation;
    config.route_weighting = options.weighting;
    config.clamp = options.clamp;
    return {target, fleet, config, /*seed=*/1, options.biases};
  }
};

TEST_P(FormatLayer, ComputesEveryActivation) {
  // Without a gate, these widths end in each part of a pair of slabs.
  constexpr std::array kWidths{160, 288, 224, 352};
  const auto [device, form, ranks] = GetParam();
  // The first three have every weighting, and the first five every activation and order.
  const size_t count = ranks > 1 ? 3 : device == kHost ? kOptions.size() : 5;
  for (size_t index = 0; index < count; ++index) {
    SCOPED_TRACE(testing::Message() << "options " << index);
    const Options& options = kOptions.at(index);
    const bool gated = options.activation != ActivationKind::kRelu2;
    Model model = make_model({4, 210, 160},
                             {.intermediate_size = kWidths.at((index + ranks - 1) % 4),
                              .top_k = 2,
                              .w13_order = gated ? kOrders.at(index % 3) : kOrders[0]},
                             options);
    if (ranks > 1) model.config.max_sms = 2;
    run_ranks(
        [&, on = device, encoding = form.encoding](const Bootstrap& rank) {
          MegaLayer layer = model.build(rank, on);
          EXPECT_EQ(layer.describe().kernel, concat(kernel_prefix(on), encoding));
          const Tokens few = model.tokens(16, rank.rank);
          // With 210 tokens on any rank, all of them pull.
          EXPECT_TRUE(
              rank.world_size == 1
                  ? computes(layer, model, few, rank.stream)
                  : repeats_its_bits(layer, model, few, rank.rank == 1 ? 210 : 9, rank.stream));
        },
        ranks, device);
  }
}

using OneRankFormatLayer = FormatLayer;

TEST_P(OneRankFormatLayer, ServesLightAndHeavyLoadsInNarrowAndWideTiles) {
  for (const Options& options : {kOptions[0], kOptions[1]}) {
    Model model = make_model({2, 150, 288}, {.intermediate_size = 160, .top_k = 1}, options);
    for (const int workers : {1, 16}) {
      model.config.max_sms = workers;
      MegaLayer layer = model.build({}, GetParam().device);
      Tokens batch = model.tokens(workers == 1 ? 150 : 40, 0);
      std::ranges::fill(batch.ids, 1);
      batch.ids[7] = 0;
      EXPECT_TRUE(computes(layer, model, batch, nullptr));
    }
  }
}

const testing::PrintToStringParamName kName;
INSTANTIATE_TEST_SUITE_P(Cpu, FormatLayer, forms(kHost, {1, 4}), kName);
INSTANTIATE_TEST_SUITE_P(GpuOneRank, FormatLayer, forms(kGpu, {1}), kName);
INSTANTIATE_TEST_SUITE_P(GpuThreads, FormatLayer, forms(kGpu, {4}), kName);
INSTANTIATE_TEST_SUITE_P(Cpu, OneRankFormatLayer, forms(kHost, {1}), kName);
INSTANTIATE_TEST_SUITE_P(GpuOneRank, OneRankFormatLayer, forms(kGpu, {1}), kName);

}  // namespace
}  // namespace moe_ep::test::layer_formats_test
