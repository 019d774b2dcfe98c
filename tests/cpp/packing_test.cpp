// Packed weights, read back as the kernels read them.
#include <memory>
#include <set>

#include "kernels/cpu/multiply.h"
#include "kernels/encodings/all.h"
#include "stored_weights.h"

namespace moe_ep::test::packing_test {
namespace {

using namespace kernels::encodings;
using kernels::Encoding;
using kernels::kEncodingOf;
using kernels::Phase;

/// Every 16 neighbours differ, in an order that changes from group to group.
uint32_t every_nibble(Cell cell) {
  const int group = cell.column / 16;
  return (cell.column * (2 * (cell.row / 16 + group) + 1) + cell.row + 5 * group + cell.expert) %
         16;
}

/// Every byte up to 254 in two experts, and 12 exponents in a row.
uint32_t every_e8m0(Cell cell) {
  return 127 * cell.expert + cell.row % 117 + (5 * cell.column + cell.row) % 12;
}

StoredWeights mxfp4() {
  return {WeightFormat::kMxfp4, DType::kUInt8, DType::kFloat8E8M0, 32, 2, every_nibble, every_e8m0};
}

/// Scales of both signs with every exponent that leaves room for the value, and every low byte.
StoredWeights int4(DType scale_dtype, int group) {
  const auto scale = [scale_dtype](Cell cell) -> uint32_t {
    const uint32_t index = (cell.expert * 320 + cell.row) * 9 + cell.column;
    const uint32_t sign = index % 2 << 15;
    if (scale_dtype == DType::kFloat16) return sign | index * 37 % 0x7c00;
    const uint32_t high = sign | index * 37 % 0x7d00;
    return scale_dtype == DType::kBFloat16 ? high : high << 16 | index % 4096 << 4;
  };
  return {WeightFormat::kInt4, DType::kInt32, scale_dtype, group, 2, every_nibble, scale};
}

/// Every finite code in a row.
StoredWeights mxfp8(DType dtype, int experts, const std::function<uint32_t(Cell)>& scale) {
  const int magnitudes = dtype == DType::kFloat8E4M3 ? 0x7f : 0x7c;
  const auto code = [magnitudes](Cell cell) -> uint32_t {
    const int index = cell.column + 7 * cell.row;
    return index % magnitudes + index / magnitudes % 2 * 0x80;
  };
  return {WeightFormat::kMxfp8, dtype, DType::kFloat8E8M0, 32, experts, code, scale};
}

double nearest_bf16(double value) {
  if (value == 0) return 0;
  const int unit = std::max(std::ilogb(value), -126) - 7;
  return std::ldexp(std::nearbyint(std::ldexp(value, -unit)), unit);
}

class Packing : public testing::TestWithParam<Device> {
 protected:
  struct Packed {
    kernels::KernelSpec spec;
    kernels::EncodingError error;
    Tensor memory;  ///< On the host.
  };

  void SetUp() override {
    if (is_missing(GetParam())) GTEST_SKIP() << "no GPU";
  }

  static Packed pack(const StoredWeights& stored, Encoding encoding) {
    const Device device = GetParam();
    const auto spec = spec_for(stored.format, encoding, StoredWeights::kHidden,
                               StoredWeights::kIntermediate, device);
    const OwnedWeightPack source = stored.on(device);
    // Bytes that the packer left alone would be NaN.
    std::vector<uint8_t> bytes(stored.experts * kernels::packed_expert_bytes(spec), 0xff);
    const Tensor packed = upload(bytes.data(), DType::kUInt8, {std::ssize(bytes)}, device);
    kernels::pack_weights(spec, source.pack, static_cast<std::byte*>(packed.view().data), nullptr);
    bytes = download<uint8_t>(packed.view());
    return {spec, kernels::measure_encoding(spec, source.pack, nullptr),
            upload(bytes.data(), DType::kUInt8, {std::ssize(bytes)}, kHost)};
  }

  /// Calls `visit(cell, value)` for each weight, and expects zeros in the padding.
  static void read(const Packed& packed, int matrix, int expert,
                   const std::function<void(Cell, double)>& visit) {
    const kernels::WeightLayout layout = kernels::make_weight_layout(packed.spec);
    const kernels::MatrixLayout& place = layout.matrices[matrix];
    const ActivationFormat activations = packed.spec.geometry.activation_format;
    const int channels = activations == ActivationFormat::kFp8 ? 128 : 64;
    const auto* bytes =
        static_cast<const std::byte*>(packed.memory.view().data) + expert * layout.expert_bytes;
    const auto* factors = reinterpret_cast<const float*>(bytes + place.factors);
    const auto expanded = std::make_unique<kernels::cpu::ExpandedStep>();
    int bad_padding = 0;
    for (int index = 0; index < place.slabs * place.steps; ++index) {
      const int slab = index / place.steps;
      const int step = index % place.steps;
      kernels::cpu::expand_step(layout, bytes, static_cast<Phase>(matrix), slab, step, *expanded);
      for (int row = 0; row < 128; ++row) {
        const auto seat = kernels::SlabRow::of(row);
        const int output = matrix == 0 ? 64 * slab + seat.fc1_channel(activations)
                                       : 128 * slab + seat.fc2_channel();
        const int outputs = StoredWeights::columns(1 - matrix);
        for (int i = 0; i < channels; ++i) {
          const double value = double{expanded->by_channel[i][row]} * expanded->scales[row] *
                               (layout.has_factors ? factors[seat.octet] : 1) *
                               (layout.has_row_factors ? *place.row_factor(bytes, slab, row) : 1);
          const Cell cell{matrix, expert, output + (matrix == 0 && seat.is_up() ? outputs : 0),
                          step * channels + i};
          if (output < outputs && cell.column < StoredWeights::columns(matrix)) {
            visit(cell, value);
          } else if (value != 0) {
            ++bad_padding;
          }
        }
      }
    }
    EXPECT_EQ(bad_padding, 0);
  }

  /// Expects the values `held`, by default the stored ones, and a true report of the difference.
  static kernels::EncodingError expect_holds(const StoredWeights& stored, Encoding encoding,
                                             const std::function<double(Cell)>& held = {}) {
    SCOPED_TRACE(kernels::name_of(encoding));
    const Packed packed = pack(stored, encoding);
    double worst = 0;
    for (int index = 0; index < 2 * stored.experts && !HasFailure(); ++index) {
      int count = 0;
      int wrong = 0;
      double error = 0;
      double norm = 0;
      read(packed, index % 2, index / 2, [&](Cell cell, double value) {
        const double given = stored.value(cell);
        const double expected = held ? held(cell) : given;
        if (value != expected && wrong++ == 0) {
          ADD_FAILURE() << value << " for " << expected << " in matrix " << cell.matrix << " at "
                        << cell.expert << ", " << cell.row << ", " << cell.column;
        }
        ++count;
        error += (value - given) * (value - given);
        norm += given * given;
      });
      EXPECT_EQ(count, StoredWeights::rows(index % 2) * StoredWeights::columns(index % 2));
      worst = std::max(worst, std::sqrt(error / norm));
    }
    EXPECT_NEAR(packed.error.relative, worst, 1e-9 * worst);
    EXPECT_EQ(packed.error.first_changed.has_value(), worst > 0);
    return packed.error;
  }

  static void expect_first_change(const kernels::EncodingError& error, std::string_view tensor,
                                  int expert, int row) {
    const auto first = error.first_changed.value_or(kernels::EncodingError::Row{});
    EXPECT_EQ(std::tie(first.tensor, first.expert, first.row), std::tie(tensor, expert, row));
  }
};

TEST_P(Packing, HoldsEveryMxfp4CodeWithEveryScale) {
  std::set<uint32_t> bytes;
  for (int i = 0; i < 2 * 320 * 9; ++i) bytes.insert(every_e8m0({0, i % 2, i / 2 % 320, i / 640}));
  ASSERT_EQ(bytes.size(), 255U);
  expect_holds(mxfp4(), kEncodingOf<Mxfp4ToBf16>);
  expect_holds(mxfp4(), kEncodingOf<Mxfp4ToFp8>);
}

TEST_P(Packing, IgnoresTheScalesOfMxfp4Zeros) {
  StoredWeights stored = mxfp4();
  stored.code = [](Cell cell) {
    return every_nibble(cell) & (cell.column / 32 == cell.row % 6 ? 8U : 15U);
  };
  stored.scale = [](Cell cell) {
    return cell.column == cell.row % 6 ? 254 * cell.expert : 100 + cell.column;
  };
  expect_holds(stored, kEncodingOf<Mxfp4ToBf16>);
  expect_holds(stored, kEncodingOf<Mxfp4ToFp8>);
}

TEST_P(Packing, ReportsAnMxfp4RowThatSpansThirteenExponents) {
  const auto is_low = [](Cell cell, int group) {
    return cell.matrix == 1 && cell.expert == 1 && cell.row % 100 == 77 && group == 2;
  };
  StoredWeights stored = mxfp4();
  stored.scale = [&](Cell cell) { return is_low(cell, cell.column) ? 108 : 120; };
  const auto error = expect_holds(stored, kEncodingOf<Mxfp4ToFp8>, [&](Cell cell) {
    return is_low(cell, cell.column / 32) ? 0 : stored.value(cell);
  });
  expect_first_change(error, "w2", 1, 77);
  expect_holds(stored, kEncodingOf<Mxfp4ToBf16>);
}

TEST_P(Packing, NamesARowOfTheMatrixThatChangesMost) {
  // Groups far below their row's others vanish: one in the first matrix, more in the last.
  StoredWeights stored = mxfp4();
  stored.scale = [](Cell cell) {
    const bool slight = cell.matrix == 0 && cell.expert == 0 && cell.row == 3;
    const bool worst = cell.matrix == 1 && cell.expert == 1 && cell.row >= 40;
    return (slight || worst) && cell.column == 2 ? 108 : 120;
  };
  expect_first_change(pack(stored, kEncodingOf<Mxfp4ToFp8>).error, "w2", 1, 40);
}

TEST_P(Packing, ReportsAnMxfp4MatrixBeyondBf16sRange) {
  StoredWeights stored = mxfp4();
  stored.scale = [](Cell cell) { return cell.row == 201 ? 200 - 133 : 200; };
  expect_holds(stored, kEncodingOf<Mxfp4ToBf16>);
  stored.scale = [](Cell cell) {
    return cell.matrix + cell.expert == 0 && cell.row == 201 ? 200 - 134 : 200;
  };
  expect_first_change(pack(stored, kEncodingOf<Mxfp4ToBf16>).error, "w13", 0, 201);
}

TEST_P(Packing, HoldsEveryNvfp4CodeWithEveryScale) {
  const auto scale = [](Cell cell) {
    const int byte = (cell.row + 13 * cell.column) % 128;
    return byte == 0x7f ? 0x80 : byte;  // Minus zero in place of NaN.
  };
  expect_holds({WeightFormat::kNvfp4,
                DType::kUInt8,
                DType::kFloat8E4M3,
                16,
                2,
                every_nibble,
                scale,
                {3.7e-4F, 0.011F, 5.3F}},
               kEncodingOf<Nvfp4ToBf16>);
}

TEST_P(Packing, RoundsInt4OnlyOnItsWayToBf16) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const int group : {32, 128}) {
      const StoredWeights stored = int4(dtype, group);
      expect_holds(stored, group == 32 ? kEncodingOf<Int4By32ToBf16> : kEncodingOf<Int4By128ToBf16>,
                   [&](Cell cell) {
                     return nearest_bf16(number_of(DType::kInt32, stored.code(cell)) *
                                         nearest_bf16(stored.scale_at(cell)));
                   });
    }
    expect_holds(int4(dtype, 128), kEncodingOf<Int4By128ToFp8>);
  }
}

TEST_P(Packing, RoundsInt4WithZeroPointsAlike) {
  for (const int group : {32, 64, 128}) {
    StoredWeights stored = int4(DType::kFloat16, group);
    // fp16 spans 40 exponents. One expert has those up to 2, and the other those from 2^-14.
    stored.scale = [any = stored.scale](Cell cell) {
      const uint32_t magnitude = any(cell) & 0x7fffU;
      return (any(cell) & 0x8000U) |
             (cell.expert == 0 ? magnitude % 0x4000 : std::max(magnitude, 0x400U));
    };
    stored.zero_point = [](Cell cell) { return (cell.row / 3 + 5 * cell.column) % 16; };
    expect_holds(stored, group == 32 ? kEncodingOf<Uint4By32ToBf16> : kEncodingOf<Uint4By64ToBf16>,
                 [&](Cell cell) {
                   return nearest_bf16(stored.unscaled(cell) * nearest_bf16(stored.scale_at(cell)));
                 });
  }
}

/// Every code but e4m3's NaN, under scales of both signs, 100 exponents and zero.
StoredWeights bytes(WeightFormat format, int group) {
  const bool integers = format == WeightFormat::kInt8;
  const auto code = [integers](Cell cell) -> uint32_t {
    const uint32_t byte = (cell.column + 7 * cell.row) % 256;
    return integers || byte % 128 != 127 ? byte : 0;
  };
  const auto scale = [](Cell cell) -> uint32_t {
    const uint32_t index = cell.row * 9 + cell.column;
    return index % 11 == 0 ? 0
                           : index % 2 << 31 | (70 + cell.row % 97 + index % 4) << 23 |
                                 index * 977 % 0x80000 << 4;
  };
  return {format, integers ? DType::kInt8 : DType::kFloat8E4M3, DType::kFloat32, group, 1, code,
          scale};
}

TEST_P(Packing, HoldsEveryByteWithAScaleForEachRow) {
  constexpr int kWholeRows = StoredWeights::kHidden;
  expect_holds(bytes(WeightFormat::kInt8, kWholeRows), kEncodingOf<BytesToBf16>);
  expect_holds(bytes(WeightFormat::kFp8Channel, kWholeRows), kEncodingOf<BytesToBf16>);
  expect_holds(bytes(WeightFormat::kFp8Channel, kWholeRows), kEncodingOf<E4m3Blocks>);
}

TEST_P(Packing, RoundsInt8GroupsAgainstTheirRowsLargestScale) {
  const StoredWeights stored = bytes(WeightFormat::kInt8, 64);
  expect_holds(stored, kEncodingOf<BytesToBf16>, [&](Cell cell) {
    double largest = 0;
    for (Cell at{cell.matrix, 0, cell.row, 0}; at.column < StoredWeights::columns(cell.matrix);
         at.column += 64) {
      if (std::abs(stored.scale_at(at)) > std::abs(largest)) largest = stored.scale_at(at);
    }
    const auto ratio = static_cast<float>(stored.scale_at(cell) / largest);
    return nearest_bf16(stored.unscaled(cell) * nearest_bf16(ratio)) * largest;
  });
}

TEST_P(Packing, HoldsMxfp8InBf16OverItsWholeRange) {
  // Past these bytes, e5m2's extremes leave bf16's range.
  const auto scale = [](Cell cell) { return 10 + (cell.row + 31 * cell.column) % 230; };
  for (const DType dtype : {DType::kFloat8E4M3, DType::kFloat8E5M2}) {
    expect_holds(mxfp8(dtype, 1, scale), Encoding::kBf16);
  }
  const auto tiny = [](Cell cell) { return cell.row == 5 ? 0 : 127; };
  expect_first_change(pack(mxfp8(DType::kFloat8E4M3, 1, tiny), Encoding::kBf16).error, "w13", 0, 5);
}

TEST_P(Packing, KeepsEveryMxfp8CodeWhereScalesAgree) {
  const auto scale = [](Cell cell) { return (3 * cell.expert + cell.column / 4) * 254 / 11; };
  expect_holds(mxfp8(DType::kFloat8E4M3, 4, scale), kEncodingOf<E4m3Blocks>);
  expect_holds(mxfp8(DType::kFloat8E5M2, 4, scale), kEncodingOf<E5m2Blocks>);
}

TEST_P(Packing, FoldsMxfp8AndReportsWhatFallsBelowItsRange) {
  // Row 0's groups are zeros. The other values are 1 to 1.875, which can move up 7 exponents and
  // down 6.
  StoredWeights stored = mxfp8(DType::kFloat8E4M3, 2, [](Cell cell) {
    return cell.row == 0 ? 200 : 110 + (cell.row + 5 * cell.column) % 14;
  });
  stored.code = [](Cell cell) { return cell.row == 0 ? 0 : 0x38 + (cell.row + cell.column) % 8; };
  expect_holds(stored, kEncodingOf<E4m3Blocks>);

  const auto is_low = [](Cell cell) {
    return cell.matrix == 0 && cell.expert == 1 && cell.row == 170;
  };
  stored.scale = [&](Cell cell) { return is_low(cell) ? 100 : 120; };
  const auto error = expect_holds(stored, kEncodingOf<E4m3Blocks>,
                                  [&](Cell cell) { return is_low(cell) ? 0 : stored.value(cell); });
  expect_first_change(error, "w13", 1, 170);
}

TEST_P(Packing, KeepsAnFp8NanInItsPlace) {
  for (const DType dtype : {DType::kFloat8E4M3, DType::kFloat8E5M2}) {
    StoredWeights stored = mxfp8(dtype, 1, [](Cell cell) { return 120 + cell.column % 2; });
    stored.code = [](Cell cell) { return cell.row == 3 && cell.column == 4 ? 0x7f : 0x38; };
    const bool e4m3 = dtype == DType::kFloat8E4M3;
    const Packed packed = pack(stored, e4m3 ? kEncodingOf<E4m3Blocks> : kEncodingOf<E5m2Blocks>);
    EXPECT_FALSE(packed.error.first_changed);
    int wrong = 0;
    read(packed, 0, 0, [&](Cell cell, double value) {
      if (stored.code(cell) == 0x7f ? !std::isnan(value) : value != stored.value(cell)) ++wrong;
    });
    EXPECT_EQ(wrong, 0);
  }
}

// Register j of lane l in warp w is row 16w + l / 4 + 8 (j % 2) of wgmma's A. Its n values start at
// column 4n (j / 2) + n (l % 4), where n is 2 in bf16 and 4 in FP8.
TEST_P(Packing, GivesEachThreadItsWgmmaOperand) {
  StoredWeights stored = int4(DType::kBFloat16, 128);
  stored.scale = [](Cell) { return 0x3f80; };
  const Packed to_bf16 = pack(stored, kEncodingOf<Int4By128ToBf16>);
  const Packed to_fp8 = pack(stored, kEncodingOf<Int4By128ToFp8>);
  const auto first_of_w2 = [](const Packed& packed) -> const void* {
    return static_cast<const std::byte*>(packed.memory.view().data) +
           kernels::make_weight_layout(packed.spec).of(Phase::kFc2).codes;
  };
  const auto& wide = *static_cast<const Int4By128ToBf16::Step*>(first_of_w2(to_bf16));
  const auto& narrow = *static_cast<const kernels::Fp8Step*>(first_of_w2(to_fp8));
  for (int index = 0; index < 128 * 2 * 4 * 4; ++index) {
    const int thread = index % 128;
    const int half = index / 128 % 2;
    const int product = index / 256 % 4;
    const int j = index / 1024;
    const int lane = thread % 32;
    const int row = 64 * half + 16 * (thread / 32) + lane / 4 + 8 * (j % 2);
    const auto expect_register = [&](uint32_t word, int n, DType dtype) {
      for (int i = 0; i < n; ++i) {
        const int column = 8 * n * product + 4 * n * (j / 2) + n * (lane % 4) + i;
        ASSERT_EQ(number_of(dtype, word >> (32 / n * i) & ((1U << 32 / n) - 1)),
                  stored.value({1, 0, kernels::SlabRow::of(row).fc2_channel(), column}));
      }
    };
    const uint32_t wide_word = wide.codes[half][thread].at[product];
    const uint32_t narrow_word = narrow.codes[half][j % 2][thread].at[product];
    expect_register(
        Int4By128ToBf16::expand(wide_word, wide.scales[thread / 4], half, product).at[j], 2,
        DType::kBFloat16);
    expect_register(Int4By128ToFp8::expand(narrow_word, 0, product).at[j / 2], 4,
                    DType::kFloat8E4M3);
    if (HasFailure()) return;
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Packing, testing::Values(kHost));
INSTANTIATE_TEST_SUITE_P(GpuOneRank, Packing, testing::Values(kGpu));

TEST(PackedSize, StaysWithinATenthOfAFourBitCheckpoint) {
  struct Form {
    WeightFormat format;
    Encoding encoding;
    double bits;  // A weight, with its share of a scale.
  };
  constexpr auto kForms = std::to_array<Form>({
      {WeightFormat::kMxfp4, kEncodingOf<Mxfp4ToBf16>, 4 + 8.0 / 32},
      {WeightFormat::kMxfp4, kEncodingOf<Mxfp4ToFp8>, 4 + 8.0 / 32},
      {WeightFormat::kNvfp4, kEncodingOf<Nvfp4ToBf16>, 4 + 8.0 / 16},
      {WeightFormat::kInt4, kEncodingOf<Int4By32ToBf16>, 4 + 16.0 / 32},
      {WeightFormat::kInt4, kEncodingOf<Int4By128ToBf16>, 4 + 16.0 / 128},
      {WeightFormat::kInt4, kEncodingOf<Int4By128ToFp8>, 4 + 16.0 / 128},
  });
  // Hidden and intermediate sizes of DeepSeek, Qwen, Kimi, gpt-oss, GLM and Nemotron.
  constexpr int kSizes[][2] = {{7168, 2048}, {4096, 2048}, {7168, 3072}, {2048, 768},
                               {4096, 1536}, {4096, 1024}, {3584, 3072}, {2880, 2880},
                               {6144, 2048}, {2688, 1856}, {1024, 2688}};
  for (const Form& form : kForms) {
    for (const auto& [hidden, intermediate] : kSizes) {
      for (const int matrices : {2, 3}) {
        kernels::KernelSpec spec = spec_for(form.format, form.encoding, hidden, intermediate);
        spec.activation = matrices == 2 ? ActivationKind::kRelu2 : ActivationKind::kSwiglu;
        spec.has_biases = true;
        const double checkpoint = form.bits / 8 * matrices * hidden * intermediate;
        EXPECT_LE(kernels::packed_expert_bytes(spec), 1.1 * checkpoint)
            << kernels::name_of(form.encoding) << " at " << hidden << " x " << intermediate;
      }
    }
  }
}

}  // namespace
}  // namespace moe_ep::test::packing_test
