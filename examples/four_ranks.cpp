// One MoE layer over four CPU threads as ranks, checked against a plain loop.
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <exception>
#include <iostream>
#include <random>
#include <vector>

#include "moe_ep/moe_ep.h"

namespace {

using moe_ep::DType;

constexpr int kRanks = 4;
constexpr int64_t kExperts = 8;
constexpr int64_t kLocalExperts = kExperts / kRanks;
constexpr int64_t kHidden = 256;
constexpr int64_t kIntermediate = 128;
constexpr int64_t kTopK = 2;
constexpr int64_t kMaxTokens = 16;

using Bf16 = uint16_t;

float to_float(Bf16 value) { return std::bit_cast<float>(uint32_t{value} << 16); }

std::vector<Bf16> random_bf16(int64_t count, float deviation, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<Bf16> values(count);
  for (Bf16& value : values) value = std::bit_cast<uint32_t>(normal(random)) >> 16;
  return values;
}

moe_ep::TensorView view(void* data, DType dtype, const moe_ep::Shape& shape) {
  return moe_ep::dense_view(data, dtype, moe_ep::Device{}, shape);
}

struct Experts {
  std::vector<Bf16> w13 = random_bf16(kExperts * 2 * kIntermediate * kHidden, 0.06F, 100);
  std::vector<Bf16> w2 = random_bf16(kExperts * kHidden * kIntermediate, 0.09F, 101);

  Bf16* w13_of(int64_t expert) { return &w13[expert * 2 * kIntermediate * kHidden]; }
  Bf16* w2_of(int64_t expert) { return &w2[expert * kHidden * kIntermediate]; }

  // y += weight * expert(x)
  void accumulate(int64_t expert, double weight, const Bf16* x, double* y) {
    for (int64_t i = 0; i < kIntermediate; ++i) {
      double gate = 0;
      double up = 0;
      for (int64_t h = 0; h < kHidden; ++h) {
        gate += to_float(w13_of(expert)[(i * kHidden) + h]) * to_float(x[h]);
        up += to_float(w13_of(expert)[((kIntermediate + i) * kHidden) + h]) * to_float(x[h]);
      }
      const double activation = weight * gate / (1 + std::exp(-gate)) * up;
      for (int64_t h = 0; h < kHidden; ++h) {
        y[h] += to_float(w2_of(expert)[(h * kIntermediate) + i]) * activation;
      }
    }
  }
};

// Returns the relative L2 error of this rank's output.
double run_rank(const moe_ep::Bootstrap& bootstrap, Experts& experts) {
  const int64_t first = bootstrap.rank * kLocalExperts;
  const moe_ep::WeightPack pack{
      view(experts.w13_of(first), DType::kBFloat16, {kLocalExperts, 2 * kIntermediate, kHidden}),
      view(experts.w2_of(first), DType::kBFloat16, {kLocalExperts, kHidden, kIntermediate})};
  moe_ep::MegaLayer layer(
      bootstrap,
      {.num_experts = kExperts, .max_tokens_per_rank = kMaxTokens, .token_hidden_size = kHidden},
      pack, {.intermediate_size = kIntermediate, .top_k = kTopK});

  const int64_t tokens = kMaxTokens - (int64_t{3} * bootstrap.rank);  // Ranks need not be even.
  std::vector<Bf16> x = random_bf16(tokens * kHidden, 1, bootstrap.rank);
  std::vector<int64_t> ids(tokens * kTopK);
  for (int64_t slot = 0; slot < tokens * kTopK; ++slot) ids[slot] = slot * 3 % kExperts;
  std::vector<float> weights(ids.size(), 1.0F / kTopK);
  std::vector<Bf16> y(x.size());

  layer.forward(view(x.data(), DType::kBFloat16, {tokens, kHidden}),
                view(ids.data(), DType::kInt64, {tokens, kTopK}),
                view(weights.data(), DType::kFloat32, {tokens, kTopK}),
                view(y.data(), DType::kBFloat16, {tokens, kHidden}), bootstrap.stream);
  layer.check(bootstrap.stream);

  std::vector<double> expected(y.size());
  for (size_t slot = 0; slot < ids.size(); ++slot) {
    const size_t row = slot / kTopK * kHidden;
    experts.accumulate(ids[slot], weights[slot], &x[row], &expected[row]);
  }
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < y.size(); ++i) {
    error += std::pow(to_float(y[i]) - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  return std::sqrt(error / norm);
}

}  // namespace

int main() try {
  Experts experts;
  std::array<double, kRanks> errors{};
  moe_ep::run_ranks(
      [&](const moe_ep::Bootstrap& bootstrap) {
        errors.at(bootstrap.rank) = run_rank(bootstrap, experts);
      },
      kRanks);

  bool passed = true;
  for (int rank = 0; rank < kRanks; ++rank) {
    std::cout << "rank " << rank << ": relative error " << errors.at(rank) << '\n';
    passed = passed && errors.at(rank) <= 1e-2;
  }
  std::cout << (passed ? "OK\n" : "FAILED\n");
  return passed ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
