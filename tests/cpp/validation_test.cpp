// What is refused, and in which words.
#include <unistd.h>

#include <array>
#include <cmath>
#include <functional>

#include "core/inputs.h"
#include "tensors.h"

namespace moe_ep::test::validation_test {
namespace {

constexpr FleetParams kFleet{.num_experts = 8, .max_tokens_per_rank = 16, .token_hidden_size = 64};
constexpr MegaConfig kConfig{.intermediate_size = 32, .top_k = 2};

TEST(Names, RoundTripAndListTheChoices) {
  EXPECT_EQ(parse_weight_format("fp8_block"), WeightFormat::kFp8Block);
  EXPECT_EQ(parse_activation_format("fp8"), ActivationFormat::kFp8);
  EXPECT_EQ(parse_activation_format("auto"), std::nullopt);
  EXPECT_EQ(parse_w13_order("up_gate"), W13Order::kUpGate);
  EXPECT_EQ(parse_route_weighting("before_fc2"), RouteWeighting::kBeforeFc2);
  EXPECT_EQ(parse_route_weighting("on_input"), RouteWeighting::kOnInput);
  EXPECT_EQ(parse_activation("geglu"), ActivationKind::kGeglu);
  EXPECT_EQ(parse_weight_format("int4"), WeightFormat::kInt4);
  EXPECT_EQ(name_of(W13Order::kInterleaved), "interleaved");
  EXPECT_TRUE(refuses([] { return parse_weight_format("fp9"); },
                      {"weight_format is \"fp9\"", "bf16, fp8_block"}));
  EXPECT_TRUE(refuses([] { return parse_activation_format(""); }, {"auto, bf16, fp8"}));
}

TEST(Config, RefusesEmulationsThatDoNotExist) {
  const auto refused = [](const std::function<void(MegaConfig&)>& change, const char* words) {
    MegaConfig config = kConfig;
    config.emulation.activations = ActivationRounding::kMxfp8E4m3;
    validate_config(kFleet, config, 1);
    change(config);
    EXPECT_TRUE(refuses([&] { validate_config(kFleet, config, 1); }, {words}));
  };
  refused([](MegaConfig& c) { c.activation = ActivationKind::kRelu2; }, "only with a gate");
  refused([](MegaConfig& c) { c.activation_format = ActivationFormat::kFp8; }, "carried in bf16");
  refused([](MegaConfig& c) { c.weight_format = WeightFormat::kFp8Block; }, "fp8_block weights");
  refused([](MegaConfig& c) { c.emulation.input_norm_const = 2; }, "input_norm_const is 2");
  refused([](MegaConfig& c) { c.emulation = {.fc1_to_bf16 = true}; }, "fc1_to_bf16 is set");
}

TEST(Views, KnowTheirLayout) {
  TensorView view = dense_view(nullptr, DType::kBFloat16, kHost, {3, 1, 5});
  EXPECT_EQ(extent_of(view).bytes, 30U);
  view.strides[1] = 99;
  EXPECT_TRUE(is_dense(view));
  view.strides[0] = -5;
  EXPECT_FALSE(is_dense(view));
  EXPECT_EQ(extent_of(view).offset, -20);
  EXPECT_EQ(extent_of(view).bytes, 30U);
  EXPECT_TRUE(refuses([] { return Tensor(DType::kInt8, kHost, {2, -1}); }, {"[2, -1]"}));
  EXPECT_TRUE(refuses([] { return Tensor(DType::kInt8, kHost, {1 << 30, 1 << 30}); }, {"2^56"}));
}

TEST(Config, AcceptsEachLimitAndRefusesOneMore) {
  EXPECT_NO_THROW(validate_config({4096, 131072, 32768}, {32768, 32}, 64));
  EXPECT_NO_THROW(validate_config({1, 1, 32}, {32, 1}, 1));
  EXPECT_NO_THROW(validate_config({8, 16, 64}, kConfig, 3));
  const auto refused = [](const FleetParams& fleet, const MegaConfig& config, int ranks,
                          const std::string& field, const std::string& remedy) {
    EXPECT_TRUE(refuses([&] { validate_config(fleet, config, ranks); }, {field, remedy}));
  };
  refused({257, 16, 64}, kConfig, 257, "world_size is 257", "256");
  refused({4097, 16, 64}, kConfig, 1, "num_experts is 4097", "4096");
  refused({0, 16, 64}, kConfig, 1, "num_experts is 0", "between 1 and");
  refused({8, 131073, 64}, kConfig, 1, "max_tokens_per_rank is 131073", "131072");
  refused({8, (int64_t{1} << 32) + 1, 64}, kConfig, 1, "is 4294967297", "131072");
  refused({8, 16, 32800}, kConfig, 1, "token_hidden_size is 32800", "32768");
  refused({8, 16, 100}, {.intermediate_size = 32, .top_k = 2, .weights_in_place = true}, 1,
          "token_hidden_size is 100", "128");
  refused(kFleet, {.intermediate_size = 48, .top_k = 2, .weights_in_place = true}, 1,
          "intermediate_size is 48", "multiple of 32");
  refused(kFleet, {32, 33}, 1, "top_k is 33", "32");
  refused(kFleet, {.intermediate_size = 32, .top_k = 2, .clamp = 0}, 1, "clamp is 0", "unset");
  refused(kFleet, {.intermediate_size = 32, .top_k = 2, .clamp = NAN}, 1, "clamp is nan", "unset");
  refused(kFleet, {.intermediate_size = 32, .top_k = 2, .max_sms = 0}, 1, "max_sms is 0", "unset");
  for (const double timeout_s : {0.0, -1.0, double{NAN}, double{INFINITY}}) {
    refused(kFleet, {.intermediate_size = 32, .top_k = 2, .timeout_s = timeout_s}, 1,
            "timeout_s is", "above 0");
  }
}

// Weights of any size that take no memory: every element is the same one.
WeightPack repeated_weights(int64_t experts, int64_t hidden, int64_t intermediate) {
  static float value = 0.5F;
  WeightPack pack{dense_view(&value, DType::kFloat32, kHost, {experts, 2 * intermediate, hidden}),
                  dense_view(&value, DType::kFloat32, kHost, {experts, hidden, intermediate})};
  pack.w13.strides = pack.w2.strides = {};
  return pack;
}

TEST(Construction, RefusesWeightsThatDoNotFitTheConfig) {
  EXPECT_TRUE(refuses([] { return MegaLayer({}, kFleet, repeated_weights(4, 64, 32), kConfig); },
                      {"w13 has shape [4, 64, 64]", "[8, 64, 64]", "num_experts is 8"}));
  EXPECT_TRUE(refuses(
      [] { return MegaLayer::prepare({.rank = 1}, kFleet, repeated_weights(8, 64, 32), kConfig); },
      {"rank is 1"}));
}

TEST(Construction, RefusesUnsupportedPairsOfFormats) {
  const WeightPack plain = repeated_weights(8, 64, 32);
  const OwnedWeightPack fp8 = quantize(plain, WeightFormat::kFp8Block);
  MegaConfig config = kConfig;
  config.activation_format = ActivationFormat::kFp8;
  EXPECT_TRUE(refuses([&] { return MegaLayer({}, kFleet, plain, config); },
                      {"activation_format is fp8", "bf16 weights"}));
  config.activation_format = ActivationFormat::kBf16;
  WeightPack e5m2 = fp8.pack;
  e5m2.w13.dtype = e5m2.w2.dtype = DType::kFloat8E5M2;
  EXPECT_TRUE(refuses([&] { return MegaLayer({}, kFleet, e5m2, config); },
                      {"activation_format is bf16", "fp8_block weights need float8_e4m3fn"}));
  config.activation_format = ActivationFormat::kFp8;
  const OwnedWeightPack int4 = quantize(plain, WeightFormat::kInt4);
  EXPECT_TRUE(refuses([&] { return MegaLayer({}, kFleet, int4.pack, config); },
                      {"w13_scale has groups of 32", "128", "bf16"}));
  config.weight_format = WeightFormat::kNvfp4;
  EXPECT_TRUE(refuses([&] { validate_config(kFleet, config, 1); },
                      {"activation_format is fp8", "nvfp4 weights"}));
}

TEST(Construction, RefusesWeightsThatDoNotFitTheActivation) {
  WeightPack weights = repeated_weights(8, 64, 32);
  MegaConfig config = kConfig;
  const auto build = [&] { return MegaLayer({}, kFleet, weights, config); };
  config.activation = ActivationKind::kRelu2;
  EXPECT_TRUE(refuses(build, {"[L, I, H] = [8, 32, 64]", "relu2, which has no gate"}));
  weights.w13.shape[1] = 32;
  config.route_weighting = RouteWeighting::kBeforeFc2;
  weights.w2_bias = weights.w2;
  weights.w2_bias->ndim = 2;
  EXPECT_TRUE(refuses(build, {"w2_bias is given", "before_fc2"}));
  config = kConfig;
  EXPECT_TRUE(refuses(build, {"[L, 2I, H] = [8, 64, 64]", "activation swiglu"}));
}

TEST(Construction, RefusesNonFiniteScales) {
  const OwnedWeightPack fp8 = quantize(repeated_weights(8, 64, 32), WeightFormat::kFp8Block);
  static_cast<float*>(fp8.tensors[3].view().data)[5] = INFINITY;
  EXPECT_TRUE(refuses([&] { return MegaLayer({}, kFleet, fp8.pack, kConfig); },
                      {"w2_scale[5, 0, 0] is inf"}));
}

TEST(Construction, RefusesWeightsPastFreeMemory) {
  const WeightPack huge = repeated_weights(4096, 32768, 32768);
  EXPECT_TRUE(refuses([&] { return MegaLayer({}, {4096, 1, 32768}, huge, {32768, 1}); },
                      {"packed weights", "free"}));
}

TEST(Construction, RefusesAWorkspacePastFreeMemory) {
  constexpr int64_t kResultBytes = int64_t{131072} * 32 * 32768 * 2;
  if (sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) > kResultBytes) GTEST_SKIP() << "it may fit";
  const WeightPack weights = repeated_weights(1, 32768, 32);
  EXPECT_TRUE(refuses([&] { return MegaLayer({}, {1, 131072, 32768}, weights, {32, 32}); },
                      {"the workspace needs", "free", "max_tokens_per_rank"}));
}

class Inputs : public testing::Test {
 protected:
  using Views = std::array<TensorView, 4>;

  [[nodiscard]] int validate(const std::function<void(Views&)>& change) const {
    Views views{x_.view(), ids_.view(), weights_.view(), y_.view()};
    change(views);
    return validate_inputs({kFleet, 2, kHost}, views[0], views[1], views[2], views[3]);
  }

  void refused(const std::function<void(Views&)>& change,
               const std::vector<std::string>& parts) const {
    EXPECT_TRUE(refuses([&] { return validate(change); }, parts));
  }

 private:
  Tensor x_{DType::kBFloat16, kHost, {4, 64}};
  Tensor ids_{DType::kInt32, kHost, {4, 2}};
  Tensor weights_{DType::kFloat32, kHost, {4, 2}};
  Tensor y_{DType::kBFloat16, kHost, {4, 64}};
};

TEST_F(Inputs, MayBeEmptyWithNoMemory) {
  EXPECT_EQ(validate([](Views&) {}), 4);
  const auto empty = [](Views& views) {
    for (TensorView& view : views) {
      view.data = nullptr;
      view.shape[0] = 0;
      view.strides = {};
    }
  };
  EXPECT_EQ(validate(empty), 0);
}

TEST_F(Inputs, AreRefusedByName) {
  refused([](Views& v) { v[0].shape[1] = 32; }, {"hidden_states has shape [4, 32]", "is 64"});
  refused([](Views& v) { v[0].ndim = 1; }, {"hidden_states has shape [4]"});
  refused([](Views& v) { v[0].dtype = DType::kFloat16; }, {"dtype float16", "bfloat16"});
  refused([](Views& v) { v[0].strides[0] = 128; }, {"strides [128, 1]", "contiguous"});
  refused([](Views& v) { v[0].data = static_cast<char*>(v[0].data) + 2; }, {"multiple of 16"});
  refused([](Views& v) { v[0].data = nullptr; }, {"hidden_states", "null"});
  refused([](Views& v) { v[1].shape[1] = 3; }, {"topk_ids has shape [4, 3]", "top_k is 2"});
  refused([](Views& v) { v[1].dtype = DType::kInt16; }, {"topk_ids", "int32 or int64"});
  refused([](Views& v) { v[1].device = kGpu; }, {"topk_ids is on cuda:0", "on cpu"});
  refused([](Views& v) { v[2].shape[0] = 3; }, {"topk_weights has 3 rows", "has 4"});
  refused([](Views& v) { v[2].dtype = DType::kBFloat16; }, {"topk_weights", "float32"});
  refused([](Views& v) { v[3].shape[0] = 5; }, {"output has 5 rows"});
  refused([](Views& v) { v[3] = v[0]; }, {"output overlaps hidden_states"});
}

}  // namespace
}  // namespace moe_ep::test::validation_test
