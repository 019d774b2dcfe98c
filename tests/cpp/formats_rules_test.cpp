// Every format's codes, scale rule and storage, against their definitions.
#include <array>
#include <cmath>
#include <functional>
#include <random>
#include <span>

#include "formats/numbers.h"
#include "formats_oracle.h"
#include "tensors.h"

namespace moe_ep::test::formats_rules_test {
namespace {

using enum WeightFormat;

TEST(Numbers, DecodeEveryCodeAndRoundAtEveryMidpoint) {
  const auto check = [](const SmallFloat& type, float (*decode)(uint8_t),
                        uint8_t (*encode)(float)) {
    for (const int sign : {0, type.sign}) {
      for (int code = sign; code <= sign + type.largest; ++code) {
        ASSERT_EQ(decode(code), type.value(code));
        ASSERT_EQ(encode(decode(code)), code);
        if (code == sign) continue;
        const float middle = (decode(code - 1) + decode(code)) / 2;
        for (const float value :
             {std::nextafter(middle, 0.0F), middle, std::nextafter(middle, 2 * middle)}) {
          ASSERT_EQ(encode(value), type.nearest(value)) << value;
        }
      }
    }
    EXPECT_EQ(encode(1e9F), type.largest);
  };
  check(kE2m1, formats::from_e2m1, formats::to_e2m1);
  check(kE4m3, formats::from_e4m3, formats::to_e4m3);
  check(kE5m2, formats::from_e5m2, formats::to_e5m2);
  for (int code = 0; code <= kFp16.largest; ++code) {
    ASSERT_EQ(formats::from_fp16(code + kFp16.sign), -kFp16.value(code));
  }
  EXPECT_EQ(formats::from_e5m2(0xfc), -INFINITY);
  EXPECT_TRUE(std::isnan(formats::from_e5m2(0x7d)));
  for (int code = 0; code < 255; ++code) {
    const float power = std::ldexp(1.0F, code - 127);
    ASSERT_EQ(formats::from_e8m0(code), power);
    ASSERT_EQ(formats::to_e8m0(power), code);
    ASSERT_EQ(formats::to_e8m0(std::nextafter(power, INFINITY)), code + 1);
  }
}

constexpr int64_t kExperts = 2;
constexpr int64_t kWidth = 160;  // H and I, so the last group of 128 is partial.
constexpr int64_t kW13Size = 2 * kWidth * kWidth;

float amax_of(std::span<const float> values) {
  return std::abs(*std::ranges::max_element(values, {}, [](float v) { return std::abs(v); }));
}

float power_above(double value) {
  return static_cast<float>(std::exp2(std::ceil(std::log2(value))));
}

// The value that a weight takes, given the largest magnitudes of its group and of its matrix.
using Rule = std::function<float(float value, float group_amax, float matrix_amax)>;

Rule mx_rule(SmallFloat type) {
  return [=](float value, float amax, float) {
    const float scale = power_above(double{amax} / type.max());
    return amax == 0 ? 0 : type.round(value / scale) * scale;
  };
}

Rule per_tensor_rule(SmallFloat type) {
  return [=](float value, float, float amax) {
    const float scale = amax / type.max();
    return type.round(value / scale) * scale;
  };
}

Rule nvfp4_rule(bool global) {
  return [=](float value, float amax, float matrix_amax) {
    const float c = global ? 1 / power_above(double{matrix_amax} / (6 * 448)) : 1;
    const float scale = kE4m3.round(c * amax / 6);
    return scale == 0 ? 0 : kE2m1.round(value * c / scale) * scale / c;
  };
}

float int4_rule(float value, float amax, float /*matrix_amax*/) {
  const float scale = kBfloat16.round(amax / 7.5F);
  return amax == 0 ? 0 : std::clamp(std::nearbyint(value / scale), -8.0F, 7.0F) * scale;
}

class Rules : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (is_missing(GetParam())) GTEST_SKIP() << "no GPU";
  }

  template <class T>
  TensorView keep(const std::vector<T>& values, DType dtype, const Shape& shape) {
    return kept_.emplace_back(upload(values.data(), dtype, shape, GetParam())).view();
  }

  // Rows of many sizes, one of them zeros.
  static std::vector<float> random_values() {
    std::mt19937 random(kWidth);  // NOLINT(bugprone-random-generator-seed): tests repeat.
    std::normal_distribution<float> normal;
    std::vector<float> values(kExperts * kW13Size);
    for (int64_t i = kWidth; i < std::ssize(values); ++i) {
      values[i] = std::ldexp(normal(random), -static_cast<int>((i / kWidth % 13) + (i / kW13Size)));
    }
    return values;
  }

  // w2 takes the first of the same values.
  WeightPack pack_of(const std::vector<float>& values) {
    return {keep(values, DType::kFloat32, {kExperts, 2 * kWidth, kWidth}),
            keep(values, DType::kFloat32, {kExperts, kWidth, kWidth})};
  }

  void expect_rule(const Quantization& target, int64_t group, const Rule& rule) {
    SCOPED_TRACE(concat(target.format, " in groups of ", group));
    const std::vector<float> values = random_values();
    const OwnedWeightPack quantised = quantize(pack_of(values), target);
    const OwnedWeightPack back = dequantize(quantised.pack);
    double worst = 0;
    for (const TensorView& matrix : {back.pack.w13, back.pack.w2}) {
      const std::vector<float> got = download<float>(matrix);
      const int64_t size = std::ssize(got) / kExperts;
      for (int64_t first = 0; first < std::ssize(got); first += size) {
        const float matrix_amax = amax_of(std::span(values).subspan(first, size));
        double error = 0;
        double norm = 0;
        float amax = 0;
        for (int64_t i = first; i < first + size; ++i) {
          if (i % kWidth % group == 0) {
            amax = amax_of(std::span(values).subspan(i, std::min(group, kWidth - (i % kWidth))));
          }
          ASSERT_EQ(got[i], rule(values[i], amax, matrix_amax)) << "element " << i;
          error += std::pow(double{got[i]} - values[i], 2);
          norm += std::pow(values[i], 2);
        }
        worst = std::max(worst, std::sqrt(error / norm));
      }
    }
    EXPECT_NEAR(quantised.relative_error, worst, 1e-9);
  }

  // One expert with H = I = 32, all of whose rows repeat the same elements and scale.
  template <class Element, class Scale>
  WeightPack uniform_pack(const std::vector<Element>& row, DType dtype, Scale scale,
                          DType scale_dtype, int64_t groups = 1) {
    const auto repeat = [](TensorView view, const Shape& shape) {
      std::ranges::copy(shape, view.shape.begin());
      view.strides[1] = 0;
      return view;
    };
    const TensorView data = keep(row, dtype, {1, 1, std::ssize(row)});
    const TensorView scales = keep(std::vector(groups, scale), scale_dtype, {1, 1, groups});
    return {repeat(data, {1, 64}), repeat(data, {1, 32}), repeat(scales, {1, 64}),
            repeat(scales, {1, 32})};
  }

 private:
  std::vector<Tensor> kept_;
};

TEST_P(Rules, QuantizeFollowsEachFormatsRuleAndReportsItsError) {
  expect_rule(kFp8Tensor, kWidth, per_tensor_rule(kE4m3));
  expect_rule(choose(kFp8Tensor, DType::kFloat8E5M2), kWidth, per_tensor_rule(kE5m2));
  expect_rule(kMxfp8, 32, mx_rule(kE4m3));
  expect_rule(choose(kMxfp8, DType::kFloat8E5M2), 32, mx_rule(kE5m2));
  expect_rule(kMxfp4, 32, mx_rule(kE2m1));
  expect_rule(kNvfp4, 16, nvfp4_rule(true));
  expect_rule(choose(kNvfp4, {}, {}, false), 16, nvfp4_rule(false));
  expect_rule(kInt4, 32, int4_rule);
  expect_rule(choose(kInt4, {}, 128), 128, int4_rule);
}

TEST_P(Rules, ZerosGetTheirFormatsScale) {
  const WeightPack zeros = pack_of(std::vector<float>(kExperts * kW13Size));
  EXPECT_EQ(download<uint8_t>(quantize(zeros, kMxfp8).tensors[2].view())[0], 0);
  EXPECT_EQ(download<float>(quantize(zeros, kFp8Tensor).tensors[2].view())[0], 1);
  const OwnedWeightPack nvfp4 = quantize(zeros, kNvfp4);
  EXPECT_EQ(download<float>(nvfp4.tensors[4].view())[0], 1);
  EXPECT_EQ(download<uint8_t>(nvfp4.pack.w13)[0], 0);
  EXPECT_EQ(nvfp4.relative_error, 0);
}

TEST_P(Rules, EarlierColumnsTakeLowerBits) {
  const std::vector<uint8_t> bytes{0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe,
                                   0,    0,    0,    0,    0,    0,    0,    0};
  const std::vector<uint32_t> words{0x76543210, 0xfedcba98, 0, 0};
  const auto values = [](const WeightPack& pack) {
    return download<float>(dequantize(pack).pack.w2);
  };
  const auto by_byte = values(uniform_pack(bytes, DType::kUInt8, uint8_t{125}, DType::kUInt8));
  const auto by_float = values(uniform_pack(bytes, DType::kInt8, 0.25F, DType::kFloat32));
  const auto int4 = values(uniform_pack(words, DType::kInt32, uint16_t{0xbe00}, DType::kFloat16));
  for (int code = 0; code < 16; ++code) {
    EXPECT_EQ(by_byte[code], kE2m1.value(code) / 4);
    EXPECT_EQ(by_float[code], kE2m1.value(code) / 4);
    EXPECT_EQ(int4[code], (code - 8) * -1.5);
  }
}

TEST_P(Rules, GateAndUpHaveTheirOwnWholeMatrixScales) {
  WeightPack nvfp4 = uniform_pack(std::vector<uint8_t>(16, 0x22), DType::kUInt8, uint8_t{0x38},
                                  DType::kFloat8E4M3, 2);
  WeightPack fp8 =
      uniform_pack(std::vector<uint8_t>(32, 0x38), DType::kFloat8E4M3, 1.0F, DType::kFloat32);
  fp8.w13_scale = nvfp4.w13_global_scale = keep<float>({3, 5}, DType::kFloat32, {1, 2});
  fp8.w2_scale = keep<float>({1}, DType::kFloat32, {1});
  for (const WeightPack& ones : {nvfp4, fp8}) {
    const auto halves = download<float>(dequantize(ones, W13Order::kUpGate).pack.w13);
    const auto mixed = download<float>(dequantize(ones, W13Order::kInterleaved).pack.w13);
    for (size_t row = 0; row < 64; ++row) {
      EXPECT_EQ(halves[row * 32], row < 32 ? 3 : 5);
      EXPECT_EQ(mixed[row * 32], row % 2 == 0 ? 3 : 5);
    }
    EXPECT_EQ(download<float>(dequantize(ones).pack.w2)[0], 1);
  }
}

TEST_P(Rules, BadScalesAreNamed) {
  const auto refused = [](const WeightPack& pack, const std::vector<std::string>& parts) {
    EXPECT_TRUE(refuses([&] { return dequantize(pack); }, parts));
  };
  const std::vector<uint8_t> codes(16);
  const auto nvfp4 = [&](uint8_t scale) {
    return uniform_pack(codes, DType::kUInt8, scale, DType::kFloat8E4M3, 2);
  };
  refused(uniform_pack(codes, DType::kUInt8, uint8_t{255}, DType::kUInt8),
          {"w13_scale[0, 0, 0] is nan", "finite"});
  refused(uniform_pack(codes, DType::kUInt8, 0.3F, DType::kFloat32), {"is 0.3", "powers of two"});
  refused(uniform_pack(std::vector<int32_t>(4), DType::kInt32, uint16_t{0x7c00}, DType::kFloat16),
          {"is inf", "finite"});
  refused(nvfp4(0xb8), {"is -1", "not negative"});
  WeightPack pack = nvfp4(0x38);
  pack.w13_global_scale = keep<float>({1, INFINITY}, DType::kFloat32, {1, 2});
  refused(pack, {"w13_global_scale[0, 1] is inf"});
  std::vector<uint8_t> scales(64, 0x38);
  scales[7] = scales[40] = 0x7f;
  pack.w2_scale = keep(scales, DType::kFloat8E4M3, {1, 32, 2});
  refused(pack, {"w2_scale[0, 3, 1] is nan"});
}

TEST_P(Rules, ConversionGoesThroughTheValuesAndKeepsBiasesWithNoGate) {
  const std::vector<float> values = random_values();
  WeightPack plain = pack_of(values);
  plain.w13.shape[1] = kWidth;
  plain.w13_bias = keep(values, DType::kFloat32, {kExperts, kWidth});
  const std::vector<uint16_t> w2_bias(kExperts * kWidth, 0xbfc1);
  plain.w2_bias = keep(w2_bias, DType::kBFloat16, {kExperts, kWidth});

  const OwnedWeightPack nvfp4 = quantize(plain, kNvfp4);
  const OwnedWeightPack direct = quantize(nvfp4.pack, kMxfp4);
  const OwnedWeightPack stepwise = quantize(dequantize(nvfp4.pack).pack, kMxfp4);
  EXPECT_EQ(download<uint8_t>(direct.pack.w13), download<uint8_t>(stepwise.pack.w13));
  EXPECT_EQ(direct.relative_error, stepwise.relative_error);
  EXPECT_GT(direct.relative_error, 0.05);
  EXPECT_EQ(quantize(direct.pack, WeightFormat::kBf16).relative_error, 0);
  EXPECT_EQ(download<float>(stepwise.tensors[4].view()),
            std::vector(values.begin(), values.begin() + (kExperts * kWidth)));
  EXPECT_EQ(download<uint16_t>(stepwise.tensors[5].view()), w2_bias);
}

INSTANTIATE_TEST_SUITE_P(Cpu, Rules, testing::Values(kHost));
INSTANTIATE_TEST_SUITE_P(GpuOneRank, Rules, testing::Values(kGpu));

}  // namespace
}  // namespace moe_ep::test::formats_rules_test
