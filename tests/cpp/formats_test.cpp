// Weight packs: which are accepted, and what quantize and dequantize make of them.
#include <array>
#include <cmath>
#include <random>

#include "formats_oracle.h"
#include "tensors.h"

namespace moe_ep::test::formats_test {
namespace {

constexpr WeightFormat kFp8 = WeightFormat::kFp8Block;

class Formats : public testing::TestWithParam<Device> {
 protected:
  static constexpr int64_t kExperts = 2;
  static constexpr int64_t kHidden = 160;

  void SetUp() override {
    if (is_missing(GetParam())) GTEST_SKIP() << "no GPU";
  }

  static std::vector<float> random_values(int64_t count) {
    std::mt19937 random(count);
    std::normal_distribution<float> normal;
    std::vector<float> values(count);
    for (float& value : values) value = normal(random) * std::exp2(2 * normal(random));
    return values;
  }

  // w2 takes the first of the same values.
  static OwnedWeightPack pack_of(const std::vector<float>& w13, int64_t width) {
    const Tensor first =
        upload(w13.data(), DType::kFloat32, {kExperts, 2 * width, kHidden}, GetParam());
    const Tensor second =
        upload(w13.data(), DType::kFloat32, {kExperts, kHidden, width}, GetParam());
    return {{first.view(), second.view()}, {first, second}};
  }

  // `starts` holds the first row of each block of rows.
  static void expect_block_fp8(const std::vector<float>& values, const TensorView& codes_view,
                               const TensorView& scales_view, const TensorView& decoded_view,
                               const std::vector<int64_t>& starts) {
    const int64_t rows = codes_view.shape[1];
    const int64_t columns = codes_view.shape[2];
    const int64_t column_blocks = (columns + 127) / 128;
    ASSERT_EQ(shape_of(scales_view), (Shape{kExperts, std::ssize(starts), column_blocks}));
    const auto block_of = [&](int64_t i) {
      const auto row_block = std::ranges::upper_bound(starts, i / columns % rows) - starts.begin();
      return (((i / columns / rows * std::ssize(starts)) + row_block - 1) * column_blocks) +
             (i % columns / 128);
    };
    const auto codes = download<uint8_t>(codes_view);
    const auto decoded = download<float>(decoded_view);
    std::vector<float> scales(kExperts * starts.size() * column_blocks);
    for (int64_t i = 0; i < std::ssize(codes); ++i) {
      scales[block_of(i)] = std::max(scales[block_of(i)], std::abs(values[i]) / 448);
    }
    ASSERT_EQ(download<float>(scales_view), scales);
    for (int64_t i = 0; i < std::ssize(codes); i += 7) {
      ASSERT_EQ(codes[i], kE4m3.nearest(values[i] / scales[block_of(i)])) << "element " << i;
      ASSERT_EQ(decoded[i], static_cast<float>(kE4m3.value(codes[i])) * scales[block_of(i)]);
    }
  }
};

TEST_P(Formats, BlockFp8FollowsItsDefinition) {
  struct Case {
    int64_t width;
    W13Order order;
    std::vector<int64_t> w13_starts;
  };
  for (const Case& c :
       {Case{160, W13Order::kGateUp, {0, 128, 160, 288}}, Case{96, W13Order::kUpGate, {0, 96}},
        Case{96, W13Order::kInterleaved, {0, 128}},
        Case{160, W13Order::kInterleaved, {0, 128, 256}}}) {
    const std::vector<float> values = random_values(kExperts * 2 * c.width * kHidden);
    const OwnedWeightPack fp8 = quantize(pack_of(values, c.width).pack, kFp8, c.order);
    const OwnedWeightPack back = dequantize(fp8.pack, c.order);
    expect_block_fp8(values, fp8.pack.w13, fp8.tensors[2].view(), back.pack.w13, c.w13_starts);
    expect_block_fp8(values, fp8.pack.w2, fp8.tensors[3].view(), back.pack.w2, {0, 128});
  }
}

TEST_P(Formats, ScalesThatSpanGateAndUpAreToldByTheirShape) {
  const std::vector<float> values = random_values(kExperts * 320 * kHidden);
  const OwnedWeightPack fp8 = quantize(pack_of(values, 160).pack, kFp8, W13Order::kInterleaved);
  expect_block_fp8(values, fp8.pack.w13, fp8.tensors[2].view(), dequantize(fp8.pack).pack.w13,
                   {0, 128, 256});
}

TEST_P(Formats, ABlockOfZerosHasScaleOne) {
  std::vector<float> values(kExperts * 64 * kHidden);
  values[0] = 1e-45F;  // Its scale would round to 0.
  const OwnedWeightPack fp8 = quantize(pack_of(values, 32).pack, kFp8);
  EXPECT_EQ(download<float>(fp8.tensors[2].view()), std::vector(kExperts * 2 * 2, 1.0F));
  EXPECT_EQ(download<uint8_t>(fp8.pack.w13), std::vector<uint8_t>(values.size()));
}

TEST_P(Formats, Bf16RoundsToNearestEven) {
  std::vector<float> values(kExperts * 64 * kHidden, -2.5F);
  std::vector<float> expected = values;
  std::ranges::copy(std::array{257.0F, 259.0F, 257.5F}, values.begin());
  std::ranges::copy(std::array{256.0F, 260.0F, 258.0F}, expected.begin());
  const OwnedWeightPack bf16 = quantize(pack_of(values, 32).pack, WeightFormat::kBf16);
  EXPECT_EQ(bf16.pack.w13.dtype, DType::kBFloat16);
  EXPECT_EQ(download<float>(dequantize(bf16.pack).pack.w13), expected);
}

TEST_P(Formats, ReadNegativeStrides) {
  const std::vector<float> values = random_values(kExperts * 64 * kHidden);
  OwnedWeightPack fp8 = quantize(pack_of(values, 32).pack, kFp8);
  std::vector<float> expected = download<float>(dequantize(fp8.pack).pack.w13);
  std::ranges::rotate(expected, expected.begin() + (64 * kHidden));
  for (TensorView* view : {&fp8.pack.w13, &fp8.pack.w13_scale.value()}) {
    view->data = slice_one(*view, kExperts - 1).data;
    view->strides[0] *= -1;
  }
  EXPECT_EQ(download<float>(dequantize(fp8.pack).pack.w13), expected);
}

TEST_P(Formats, NonFiniteWeightsAreNotQuantised) {
  for (const float bad : {NAN, -INFINITY}) {
    std::vector<float> values = random_values(kExperts * 64 * kHidden);
    values[((64 + 40) * kHidden) + 7] = bad;
    EXPECT_TRUE(refuses([&] { return quantize(pack_of(values, 32).pack, kFp8); },
                        {"w13 holds", "row 40 of expert 1"}));
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Formats, testing::Values(kHost));
INSTANTIATE_TEST_SUITE_P(GpuOneRank, Formats, testing::Values(kGpu));

// format_of reads no data, so these packs have none to speak of.
TensorView view(DType dtype, const Shape& shape) {
  alignas(8) static char byte = 0;
  return dense_view(&byte, dtype, kHost, shape);
}

WeightPack fp8_pack(int64_t w13_scale_rows) {
  return {view(DType::kFloat8E4M3, {2, 320, 288}), view(DType::kFloat8E4M3, {2, 288, 160}),
          view(DType::kFloat32, {2, w13_scale_rows, 3}), view(DType::kFloat32, {2, 3, 2})};
}

TEST(Packs, TellTheirFormat) {
  EXPECT_EQ(format_of(fp8_pack(4)), kFp8);
  EXPECT_EQ(format_of(fp8_pack(3)), kFp8);
  EXPECT_EQ(format_of({view(DType::kBFloat16, {1, 2, 3}), view(DType::kFloat32, {1, 3, 1})}),
            WeightFormat::kBf16);
}

// Two experts with H = 288 and I = 160.
WeightPack grouped_pack(DType data, int64_t packing, DType scale, int64_t group,
                        int64_t w13_rows = 320) {
  return {view(data, {2, w13_rows, 288 / packing}), view(data, {2, 288, 160 / packing}),
          view(scale, {2, w13_rows, (287 / group) + 1}), view(scale, {2, 288, (159 / group) + 1})};
}

TEST(Packs, TellEveryFormatInEveryDtypeWithOrWithoutAGate) {
  using enum DType;
  const auto expect = [](WeightFormat format, const std::vector<DType>& data_dtypes,
                         int64_t packing, const std::vector<DType>& scale_dtypes, int64_t group) {
    for (const DType data : data_dtypes) {
      for (const DType scale : scale_dtypes) {
        EXPECT_EQ(format_of(grouped_pack(data, packing, scale, group)), format);
        EXPECT_EQ(format_of(grouped_pack(data, packing, scale, group, 160)), format);
      }
    }
  };
  expect(WeightFormat::kMxfp8, {kFloat8E4M3, kFloat8E5M2}, 1, {kUInt8, kFloat8E8M0}, 32);
  expect(WeightFormat::kMxfp4, {kUInt8, kInt8, kFloat4E2M1x2}, 2, {kUInt8, kFloat8E8M0, kFloat32},
         32);
  expect(WeightFormat::kNvfp4, {kUInt8, kFloat4E2M1x2}, 2, {kFloat8E4M3}, 16);
  expect(WeightFormat::kInt4, {kInt32}, 8, {kBFloat16, kFloat16, kFloat32}, 32);
  expect(WeightFormat::kInt4, {kInt32}, 8, {kBFloat16, kFloat16, kFloat32}, 128);
  WeightPack per_tensor = fp8_pack(4);
  per_tensor.w13_scale = view(kFloat32, {2, 2});
  per_tensor.w2_scale = view(kFloat32, {2});
  EXPECT_EQ(format_of(per_tensor), WeightFormat::kFp8Tensor);
}

TEST(Packs, AreRefusedForScalesAndBiasesThatDoNotFit) {
  using enum DType;
  const auto refused = [](WeightPack pack, std::optional<TensorView> WeightPack::* field,
                          const TensorView& tensor, const std::vector<std::string>& parts) {
    pack.*field = tensor;
    EXPECT_TRUE(refuses([&] { return format_of(pack); }, parts));
  };
  const WeightPack nvfp4 = grouped_pack(kUInt8, 2, kFloat8E4M3, 16);
  refused(fp8_pack(4), &WeightPack::w2_scale, view(kFloat32, {2}),
          {"ambiguous", "fp8_block or fp8_tensor"});
  refused(nvfp4, &WeightPack::w2_scale, view(kFloat8E4M3, {2, 288, 5}),
          {"w2_scale has shape [2, 288, 5]", "nvfp4", "[2, 288, 10]"});
  refused(grouped_pack(kInt32, 8, kFloat16, 32), &WeightPack::w13_scale,
          view(kFloat16, {2, 320, 4}), {"w13_scale", "[2, 320, 9] or [2, 320, 5] or [2, 320, 3]"});
  refused(nvfp4, &WeightPack::w2_global_scale, view(kFloat32, {2, 2}),
          {"w2_global_scale has shape [2, 2]", "need [2]."});
  refused(grouped_pack(kUInt8, 2, kFloat8E4M3, 16, 160), &WeightPack::w13_global_scale,
          view(kFloat32, {2, 2}), {"w13_global_scale", "need [2]."});
  refused(nvfp4, &WeightPack::w13_global_scale, view(kFloat64, {2}),
          {"w13_global_scale has dtype float64", "float32"});
  refused(fp8_pack(4), &WeightPack::w13_global_scale, view(kFloat32, {2}),
          {"w13_global_scale is given", "fp8_block"});
  refused(nvfp4, &WeightPack::w13_bias, view(kFloat32, {2, 160}),
          {"w13_bias has shape [2, 160]", "[2, 320]"});
  refused(nvfp4, &WeightPack::w2_bias, view(kFloat16, {2, 288}),
          {"w2_bias has dtype float16", "bfloat16 or float32"});
}

TEST(Packs, AreNotQuantisedWithChoicesThatTheFormatLacks) {
  const WeightPack odd{view(DType::kFloat32, {1, 24, 8}), view(DType::kFloat32, {1, 8, 12})};
  const auto refused = [&](const Quantization& target, const std::vector<std::string>& parts) {
    EXPECT_TRUE(refuses([&] { return quantized_layout(odd, target); }, parts));
  };
  refused(WeightFormat::kInt4, {"w2 has 12 columns", "by 8"});
  refused(choose(WeightFormat::kInt4, {}, 16), {"group_size is 16", "32 or 64 or 128"});
  refused(choose(WeightFormat::kNvfp4, DType::kFloat8E5M2), {"dtype is float8_e5m2", "nvfp4"});
  refused(choose(WeightFormat::kMxfp4, {}, {}, true), {"global_scale is true", "mxfp4"});
}

TEST(Packs, AreRefusedByTensor) {
  const auto refused = [](void (*change)(WeightPack&), const std::vector<std::string>& parts) {
    WeightPack pack = fp8_pack(4);
    change(pack);
    EXPECT_TRUE(refuses([&] { return format_of(pack); }, parts));
  };
  refused([](WeightPack& p) { p.w2_scale.reset(); }, {"w13_scale is given without w2_scale"});
  refused([](WeightPack& p) { p.w2_scale = p.w13_scale = std::nullopt; },
          {"w13 is float8_e4m3fn with no w13_scale",
           "fp8_block is float8_e4m3fn or float8_e5m2 with float32"});
  refused([](WeightPack& p) { p.w2.dtype = DType::kBFloat16; }, {"w2 is bfloat16 with w2_scale"});
  refused([](WeightPack& p) { p.w2_scale = view(DType::kUInt8, {2, 3, 2}); },
          {"w2_scale in uint8"});
  refused([](WeightPack& p) { p.format = WeightFormat::kBf16; }, {"the pack names: bf16 is"});
  refused([](WeightPack& p) { p = fp8_pack(5); },
          {"w13_scale has shape [2, 5, 3]", "[2, 4, 3] or [2, 3, 3]"});
  refused([](WeightPack& p) { p.w13.shape[1] = 192; }, {"w13 has shape [2, 192, 288]", "320"});
  refused([](WeightPack& p) { p.w2.dtype = DType::kFloat8E5M2; },
          {"w2 is float8_e5m2", "same kind"});
  refused([](WeightPack& p) { p.w2.ndim = 2; }, {"w2 has shape [2, 288]", "[L, H, I]"});
  refused([](WeightPack& p) { p.w2.device = kGpu; }, {"w2 is on cuda:0", "w13 is on cpu"});
  refused([](WeightPack& p) { p.w13.data = nullptr; }, {"w13", "null"});
  EXPECT_TRUE(refuses([] { return format_of(fp8_pack(4), W13Order::kInterleaved); },
                      {"w13_scale has shape [2, 4, 3]", "need [2, 3, 3]"}));
}

TEST(Packs, AreConvertedOnlyIntoTheirLayout) {
  const WeightPack plain{view(DType::kFloat32, {2, 320, 288}),
                         view(DType::kFloat32, {2, 288, 160})};
  EXPECT_TRUE(refuses([&] { quantize_into(plain, kFp8, fp8_pack(3)); },
                      {"out.w13_scale is dense float32 [2, 3, 3]", "[2, 4, 3]"}));
  EXPECT_TRUE(
      refuses([&] { dequantize_into(plain, dequantized_layout(plain)); }, {"out.w13", "null"}));
}

}  // namespace
}  // namespace moe_ep::test::formats_test
