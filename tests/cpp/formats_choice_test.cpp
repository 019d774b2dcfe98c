// How a layer chooses to hold its weights, and what it reports of that.
#include <cmath>
#include <numeric>
#include <random>

#include "formats_oracle.h"
#include "tensors.h"

namespace moe_ep::test::formats_choice_test {
namespace {

using enum WeightFormat;

constexpr int64_t kExperts = 4;  // On each rank.
constexpr int64_t kWidth = 128;
constexpr int64_t kMatrixSize = kWidth * kWidth;

OwnedWeightPack random_pack(Device device,
                            const std::function<void(std::vector<float>&)>& change_w2 = {}) {
  std::mt19937 random(kWidth);  // NOLINT(bugprone-random-generator-seed): tests repeat.
  std::normal_distribution<float> normal(0, 0.1F);
  std::vector<float> values(kExperts * 2 * kMatrixSize);
  for (float& value : values) value = normal(random);
  const Tensor w13 = upload(values.data(), DType::kFloat32, {kExperts, 2 * kWidth, kWidth}, device);
  if (change_w2) change_w2(values);
  const Tensor w2 = upload(values.data(), DType::kFloat32, {kExperts, kWidth, kWidth}, device);
  return {{w13.view(), w2.view()}, {w13, w2}};
}

// Unless `foldable`, w2 begins with 448, and its other groups hold 2^-10 throughout. Under one
// scale, e4m3 has no room for both.
OwnedWeightPack mxfp8_pack(bool foldable) {
  OwnedWeightPack owned = quantize(random_pack(kHost).pack, kMxfp8);
  const auto bytes = [&](int tensor) {
    const TensorView& view = owned.tensors[tensor].view();
    return std::span(static_cast<uint8_t*>(view.data), extent_of(view).bytes);
  };
  if (foldable) return owned;
  std::ranges::fill(bytes(1), 0x08);
  std::ranges::fill(bytes(3), 123);
  bytes(1)[0] = 0x7e;
  bytes(3)[0] = 127;
  return owned;
}

FleetParams fleet(int ranks = 1) { return {kExperts * ranks, 1, kWidth}; }

MegaConfig config(std::optional<WeightFormat> weights = {},
                  std::optional<ActivationFormat> activations = {}) {
  return {.intermediate_size = kWidth,
          .top_k = kExperts,
          .weight_format = weights,
          .activation_format = activations,
          .max_sms = 1};
}

// One token through every other expert of two ranks, or every expert of one.
std::vector<uint16_t> output_of(MegaLayer& layer, int ranks = 1) {
  const Device device = layer.describe().device;
  std::vector<uint16_t> token(kWidth);
  std::iota(token.begin(), token.end(), 0x3f00);
  const std::vector<int32_t> ids{0, ranks, 2 * ranks, 3 * ranks};
  const std::vector<float> weights(kExperts, 1);
  const Tensor x = upload(token.data(), DType::kBFloat16, {1, kWidth}, device);
  const Tensor topk_ids = upload(ids.data(), DType::kInt32, {1, kExperts}, device);
  const Tensor topk_weights = upload(weights.data(), DType::kFloat32, {1, kExperts}, device);
  const Tensor y(DType::kBFloat16, device, {1, kWidth});
  layer.forward(x.view(), topk_ids.view(), topk_weights.view(), y.view());
  layer.check();
  return download<uint16_t>(y.view());
}

class Conversions : public testing::TestWithParam<Device> {};

TEST_P(Conversions, InALayerMatchQuantize) {
  if (is_missing(GetParam())) GTEST_SKIP() << "no GPU";
  const auto check = [](const WeightPack& source, const Quantization& target,
                        std::optional<ActivationFormat> activations = {}) {
    SCOPED_TRACE(name_of(target.format));
    const OwnedWeightPack before = quantize(source, target);
    MegaLayer given({}, fleet(), before.pack, config({}, activations));
    MegaLayer converted({}, fleet(), source, config(target.format, activations));
    EXPECT_EQ(output_of(converted), output_of(given));
    const LayerInfo info = converted.describe();
    EXPECT_EQ(given.describe().conversion_error, 0);
    EXPECT_EQ(info.conversion_error, before.relative_error);
    EXPECT_NE(info.notes.at(0).find(concat("converted to ", target.format)), std::string::npos);
    // It shares the other's workspace, so this is one expert's temporary.
    EXPECT_LE(info.peak_build_bytes - info.packed_weight_bytes,
              1.05 * info.packed_weight_bytes / kExperts);
  };
  const OwnedWeightPack plain = random_pack(GetParam());
  for (const WeightFormat format : {kFp8Block, kFp8Tensor, kMxfp8, kMxfp4, kNvfp4, kInt4}) {
    check(plain.pack, format);
  }
  check(plain.pack, choose(kInt4, {}, 128), ActivationFormat::kFp8);
  check(quantize(plain.pack, kNvfp4).pack, kMxfp4, ActivationFormat::kFp8);
}

INSTANTIATE_TEST_SUITE_P(Cpu, Conversions, testing::Values(kHost));
INSTANTIATE_TEST_SUITE_P(GpuOneRank, Conversions, testing::Values(kGpu));

TEST(Choice, FollowsTheFormatAndItsTensors) {
  const OwnedWeightPack plain = random_pack(kHost);
  const auto expect = [&](const Quantization& target, std::optional<ActivationFormat> activations,
                          const char* kernel, size_t notes) {
    const LayerInfo info =
        MegaLayer({}, fleet(), quantize(plain.pack, target).pack, config({}, activations))
            .describe();
    EXPECT_EQ(info.kernel, kernel);
    EXPECT_EQ(info.notes.size(), notes) << kernel;
    EXPECT_EQ(info.warning, "") << kernel;
    return info.packing_error;
  };
  EXPECT_EQ(expect(choose(kFp8Block, DType::kFloat8E5M2), {}, "cpu_fp8_e5m2_block", 0), 0);
  EXPECT_EQ(expect(kFp8Tensor, {}, "cpu_fp8_block", 0), 0);
  EXPECT_EQ(expect(kFp8Tensor, ActivationFormat::kBf16, "cpu_bf16", 1), 0);
  EXPECT_LT(expect(kMxfp8, {}, "cpu_fp8_block", 1), 1e-4);
  EXPECT_EQ(expect(kMxfp8, ActivationFormat::kBf16, "cpu_bf16", 1), 0);
  EXPECT_EQ(expect(kMxfp4, {}, "cpu_mxfp4_to_bf16", 0), 0);
  EXPECT_EQ(expect(kMxfp4, ActivationFormat::kFp8, "cpu_mxfp4_to_fp8", 0), 0);
  EXPECT_EQ(expect(kNvfp4, {}, "cpu_nvfp4_to_bf16", 0), 0);
  EXPECT_EQ(expect(choose(kInt4, {}, 128), ActivationFormat::kFp8, "cpu_int4_by_128_to_fp8", 0), 0);
  EXPECT_GT(expect(choose(kInt4, {}, 128), {}, "cpu_int4_by_128_to_bf16", 1), 0);
  EXPECT_NEAR(expect(kInt4, {}, "cpu_int4_by_32_to_bf16", 1),
              quantize(quantize(plain.pack, kInt4).pack, WeightFormat::kBf16).relative_error, 1e-9);
}

TEST(Choice, RefusesFp8ActivationsThatWouldChangeTheWeights) {
  const OwnedWeightPack wide = random_pack(kHost, [](std::vector<float>& w2) {
    for (float& value : std::span(w2).subspan((2 * kMatrixSize) + (5 * kWidth), 32))
      value *= 0x1p-20F;
  });
  const auto refused = [](const WeightPack& pack, WeightFormat format, const char* part) {
    EXPECT_TRUE(refuses(
        [&] { return MegaLayer({}, fleet(), pack, config(format, ActivationFormat::kFp8)); },
        {part, "activation_format=\"bf16\""}));
  };
  refused(wide.pack, kMxfp4, "w2_scale, local expert 2, row 5");
  refused(quantize(wide.pack, kMxfp4).pack, kMxfp4, "w2_scale, local expert 2, row 5");
  refused(mxfp8_pack(false).pack, kMxfp8, "the limit is 0.0001");
}

TEST(Choice, NamesTheExpertThatCannotBeConverted) {
  const OwnedWeightPack bad =
      random_pack(kHost, [](std::vector<float>& w2) { w2[3 * kMatrixSize] = NAN; });
  EXPECT_TRUE(refuses([&] { return MegaLayer({}, fleet(), bad.pack, config(kInt4)); },
                      {"w2 holds nan in row 0 of expert 3"}));
}

TEST(Choice, AllRanksExpandMxfp8IfOneMust) {
  run_ranks(
      [](const Bootstrap& bootstrap) {
        const OwnedWeightPack weights = mxfp8_pack(bootstrap.rank == 0);
        MegaLayer chosen(bootstrap, fleet(2), weights.pack, config());
        MegaLayer asked(bootstrap, fleet(2), weights.pack, config({}, ActivationFormat::kBf16));
        const LayerInfo info = chosen.describe();
        EXPECT_EQ(info.activation_format, ActivationFormat::kBf16);
        EXPECT_EQ(info.packing_error, 0);
        EXPECT_TRUE(info.warning.starts_with(bootstrap.rank == 0 ? "Rank 1 cannot" : "Folding"))
            << info.warning;
        EXPECT_EQ(asked.describe().warning, "");
        EXPECT_EQ(output_of(chosen, 2), output_of(asked, 2));

        MegaLayer prepared = MegaLayer::prepare(bootstrap, fleet(2), weights.pack, config());
        EXPECT_TRUE(raises<std::exception>([&] { prepared.connect(bootstrap); },
                                           {"Rank 1 cannot fold", "on every rank"}));
      },
      2, kHost);
}

TEST(Choice, RanksMustAgreeOnTheActivation) {
  run_ranks(
      [](const Bootstrap& bootstrap) {
        MegaConfig mine = config();
        if (bootstrap.rank == 1) mine.activation = ActivationKind::kSwigluOai;
        EXPECT_TRUE(
            refuses([&] { return MegaLayer(bootstrap, fleet(2), random_pack(kHost).pack, mine); },
                    {"activation is swiglu on rank 0; swiglu_oai on rank 1",
                     "clamp is unset on rank 0; 7 on"}));
      },
      2, kHost);
}

}  // namespace
}  // namespace moe_ep::test::formats_choice_test
