// The portable kernel's products, with ldmatrix and mma.sync emulated as the PTX manual lays them
// out, against the CPU back end's reading of the same bytes.
#include <array>
#include <cstring>
#include <memory>
#include <random>

#include "kernels/cpu/multiply.h"
#include "kernels/encodings/all.h"
#include "kernels/sm80/products.h"
#include "stored_weights.h"

namespace moe_ep::test::portable_test {
namespace {

using namespace kernels::encodings;
using kernels::Encoding;
using kernels::Fragment;
using kernels::kEncodingOf;
using kernels::kLineBytes;
using kernels::Phase;
using kernels::sm80::kBlockTokens;
using kernels::sm80::OperandType;

/// Lanes run one after the other, three times over. Each instruction sees what the other lanes
/// passed to it on an earlier run, so addresses settle first, then operands, then sums.
class EmulatedWarp {
 public:
  static constexpr int kRuns = 3;

  void start(int lane) {
    lane_ = lane;
    next_ = 0;
  }

  /// Lanes 8i to 8i + 7 name the rows of matrix i. Lane l gets word l % 4 of each row l / 4.
  Fragment load_matrices(const std::byte* row) {
    const Instruction& all = record({.row = row});
    Fragment result{};
    for (int i = 0; i < 4; ++i) {
      const std::byte* from = all[8 * i + lane_ / 4].row;
      if (from != nullptr) std::memcpy(&result.at[i], from + ptrdiff_t{4} * (lane_ % 4), 4);
    }
    return result;
  }

  /// With g = lane / 4 and t = lane % 4, a lane holds A[g, g + 8][2t, 2t + 1, 2t + 8, 2t + 9],
  /// B[the same four][g] and C[g, g + 8][2t, 2t + 1].
  template <OperandType kType>
  void multiply(float* sums, Fragment a, uint32_t low, uint32_t high) {
    const Instruction& all = record({.a = a, .b = {low, high}});
    const auto value = [](uint32_t pair, int k) {
      const DType dtype = kType == OperandType::kBf16 ? DType::kBFloat16 : DType::kFloat16;
      return number_of(dtype, pair >> (k % 2 * 16) & 0xffffU);
    };
    for (int i = 0; i < 4; ++i) {
      const int row = lane_ / 4 + i / 2 * 8;
      const int column = lane_ % 4 * 2 + i % 2;
      double sum = sums[i];
      for (int k = 0; k < 16; ++k) {
        sum += value(all[row % 8 * 4 + k % 8 / 2].a.at[k / 8 * 2 + row / 8], k) *
               value(all[column * 4 + k % 8 / 2].b[k / 8], k);
      }
      sums[i] = static_cast<float>(sum);
    }
  }

 private:
  struct Arguments {
    const std::byte* row = nullptr;
    Fragment a{};
    std::array<uint32_t, 2> b{};
  };
  using Instruction = std::array<Arguments, 32>;

  const Instruction& record(const Arguments& arguments) {
    if (next_ == instructions_.size()) instructions_.emplace_back();
    instructions_[next_][lane_] = arguments;
    return instructions_[next_++];
  }

  std::vector<Instruction> instructions_;
  size_t next_ = 0;
  int lane_ = 0;
};

uint32_t scrambled(Cell cell) { return (cell.row * 977U + cell.column) * 2654435761U >> 16; }

StoredWeights source_for(Encoding encoding) {
  const auto from = [](uint32_t least, uint32_t count) {
    return [=](Cell cell) { return least + scrambled(cell) % count; };
  };
  const auto nibbles = from(0, 16);
  if (encoding == kEncodingOf<Mxfp4ToBf16> || encoding == kEncodingOf<Mxfp4ToFp8>) {
    return {WeightFormat::kMxfp4, DType::kUInt8, DType::kFloat8E8M0, 32, 1, nibbles, from(120, 6)};
  }
  if (encoding == kEncodingOf<Nvfp4ToBf16>) {
    return {WeightFormat::kNvfp4, DType::kUInt8, DType::kFloat8E4M3, 16, 1, nibbles, from(40, 30)};
  }
  if (encoding == kEncodingOf<BytesToBf16>) {
    return {WeightFormat::kInt8, DType::kInt8,     DType::kBFloat16, 64, 1,
            from(0, 256),        from(0x3c00, 500)};
  }
  if (info_of(encoding).formats.has(WeightFormat::kInt4)) {
    const int group = info_of(encoding).least_group;
    return {WeightFormat::kInt4, DType::kInt32, DType::kBFloat16, group, 1, nibbles,
            from(0x3c00, 500)};
  }
  const auto code = [](Cell cell) { return scrambled(cell) % 0x7c | (cell.column % 3 / 2) << 7; };
  const auto scale = [](Cell cell) { return 120U + cell.row / 32; };
  const DType dtype = encoding == kEncodingOf<E5m2Blocks> ? DType::kFloat8E5M2 : DType::kFloat8E4M3;
  return {WeightFormat::kMxfp8, dtype, DType::kFloat8E8M0, 32, 1, code, scale};
}

template <class Products>
void check_step(Encoding encoding, int count) {
  constexpr bool kFp8 = Products::kActivation == ActivationFormat::kFp8;
  constexpr int kChannels = kFp8 ? 128 : 64;
  const StoredWeights stored = source_for(encoding);
  const auto spec =
      spec_for(stored.format, encoding, StoredWeights::kHidden, StoredWeights::kIntermediate);
  const auto layout = kernels::make_weight_layout(spec);
  std::vector<std::byte> packed(layout.expert_bytes);
  kernels::pack_weights(spec, stored.on(kHost).pack, packed.data(), nullptr);
  const auto weights = std::make_unique<kernels::cpu::ExpandedStep>();
  kernels::cpu::expand_step(layout, packed.data(), Phase::kFc1, 1, 1, *weights);

  std::mt19937 random(count);
  std::vector<std::byte> lines(size_t{kBlockTokens} * kLineBytes);
  std::vector<float> scales(kBlockTokens, 1);
  std::vector<std::array<double, kChannels>> tokens(count);
  for (int token = 0; token < count; ++token) {
    if (kFp8) scales[token] = static_cast<float>(1 + token);
    for (int channel = 0; channel < kChannels; ++channel) {
      const uint32_t sign = random() % 2 << (kFp8 ? 7 : 15);
      const uint32_t code = sign | (kFp8 ? random() % 0x7f : 0x3e00 + random() % 0x300);
      const int byte = kernels::swizzled(token, channel * kLineBytes / kChannels);
      std::memcpy(&lines[token * kLineBytes + byte], &code, kLineBytes / kChannels);
      tokens[token][channel] = number_of(kFp8 ? DType::kFloat8E4M3 : DType::kBFloat16, code);
    }
  }

  const auto step = kernels::PackedStep::at(layout, packed.data(), Phase::kFc1, 1, 1);
  for (int first_thread = 0; first_thread < kernels::kSlabThreads; first_thread += 32) {
    EmulatedWarp warp;
    for (int turn = 0; turn < EmulatedWarp::kRuns * 32; ++turn) {
      const int lane = turn % 32;
      Products products;
      kernels::sm80::Sums sums = {};
      warp.start(lane);
      products.load(warp, encoding, step, first_thread + lane);
      products.add_to(sums, warp, {lines.data(), scales.data(), count}, first_thread + lane);
      for (int i = 0; turn / 32 == EmulatedWarp::kRuns - 1 && i < kBlockTokens; ++i) {
        const int row = i / 32 * 64 + first_thread / 2 + i / 2 % 2 * 8 + lane / 4;
        const int token = i % 32 / 4 * 8 + lane % 4 * 2 + i % 2;
        if (token >= count) continue;
        double sum = 0;
        double size = 0;
        for (int channel = 0; channel < kChannels; ++channel) {
          const double term = weights->by_channel[channel][row] * tokens[token][channel] *
                              weights->scales[row] * scales[token];
          sum += term;
          size += std::abs(term);
        }
        ASSERT_GT(size, 0);
        ASSERT_NEAR(sums[i / 32][i % 32], sum, size * 1e-6) << "row " << row << ", token " << token;
      }
    }
  }
}

TEST(PortableProducts, EveryEncodingMatchesTheCpuBackEnd) {
  for (size_t index = 0; index < kernels::all_encodings().size(); ++index) {
    const auto encoding = static_cast<Encoding>(index);
    for (const int count : {9, kBlockTokens}) {
      SCOPED_TRACE(testing::Message() << kernels::name_of(encoding) << ", " << count << " tokens");
      if (info_of(encoding).activations == ActivationFormat::kBf16) {
        check_step<kernels::sm80::Bf16Products>(encoding, count);
      } else {
        check_step<kernels::sm80::Fp8Products>(encoding, count);
      }
    }
  }
}

TEST(PortableProducts, WideningKeepsEveryCodeAndNaN) {
  using kernels::sm80::Widened;
  for (uint32_t code = 0; code < 256; ++code) {
    for (int byte = 0; byte < 4; ++byte) {
      for (const uint32_t neighbours : {0U, ~0U}) {
        const uint32_t word = code << (8 * byte) | (neighbours & ~(0xffU << (8 * byte)));
        const auto own = [&](Widened pairs) {
          return (byte % 2 == 0 ? pairs.even : pairs.odd) >> (byte / 2 * 16) & 0xffffU;
        };
        EXPECT_EQ(own(Widened::of_e5m2(word)), code << 8);
        const uint32_t half = own(Widened::of_e4m3(word));
        if (code % 128 == 127) {
          EXPECT_GT(half & 0x7fffU, 0x7c00U);
        } else {
          EXPECT_EQ(number_of(DType::kFloat16, half) * Widened::kE4m3Loss,
                    number_of(DType::kFloat8E4M3, code));
        }
      }
    }
  }
}

TEST(PortableKernel, IsChosenOffHopperOrOnRequest) {
  using enum kernels::GpuKernel;
  for (const char* unset : {"", "auto"}) {
    EXPECT_EQ(kernels::choose_gpu_kernel(kGpu, 90, unset), kHopper);
    for (const int other : {80, 86, 89, 100, 103, 120}) {
      EXPECT_EQ(kernels::choose_gpu_kernel(kGpu, other, unset), kPortable);
    }
  }
  EXPECT_EQ(kernels::choose_gpu_kernel(kGpu, 90, "portable"), kPortable);
  EXPECT_TRUE(refuses([] { (void)kernels::choose_gpu_kernel(kGpu, 90, "hopper"); },
                      {"MOE_EP_KERNEL", "hopper", "portable"}));
  EXPECT_TRUE(raises<ArchError>([] { (void)kernels::choose_gpu_kernel(kGpu, 75, ""); },
                                {"cuda:0", "7.5", "8.0"}));
}

}  // namespace
}  // namespace moe_ep::test::portable_test
