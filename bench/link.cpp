// What a link between the ranks costs the fused kernel, on one GPU. It prints JSON, with
// its argument as the commit that was measured.
//
// Eight ranks of two SMs move their rows and results over PCIe, and for the control in HBM.
// Products and link then stand in about the ratio of an H100 to NVLink. See link_memory.h.
#include <algorithm>
#include <array>
#include <bitset>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <iomanip>
#include <iostream>
#include <numeric>
#include <random>

#include "core/cuda_check.h"
#include "core/cuda_device.h"
#include "core/text.h"
#include "formats/numbers.h"
#include "layer/config.h"
#include "layer/packed_experts.h"
#include "link_memory.h"
#include "world/buffer.h"

namespace moe_ep::bench {
namespace {

constexpr Device kGpu{DeviceType::kCuda, 0};
constexpr int kRanks = 8;
constexpr int kSms = 2;
constexpr int kCalls = 9;
constexpr uint64_t kTimeoutNs = 5'000'000'000;

struct Sizes {
  int hidden;
  int intermediate;
  int experts;
  int top_k;
};

constexpr auto kSizes =
    std::to_array<Sizes>({{7168, 2048, 16, 8}, {4096, 2048, 16, 6}, {2048, 768, 32, 8}});
struct Formats {
  WeightFormat weights;
  CombineRounding returns = CombineRounding::kNone;
  bool masks = false;
};

constexpr auto kFormats =
    std::to_array<Formats>({{WeightFormat::kFp8Block},
                            {WeightFormat::kFp8Block, CombineRounding::kFp8},
                            {WeightFormat::kFp8Block, CombineRounding::kNone, true},
                            {WeightFormat::kBf16},
                            {WeightFormat::kMxfp4}});
constexpr std::array kTokens{16, 128, 512};
constexpr int kRoomToHold = 1024;  // With masks, a smaller layer would not hold its results.

/// Repeats `pattern`, since zeros would draw less power.
template <class T>
void fill(void* to, size_t bytes, const std::vector<T>& pattern) {
  const size_t piece = pattern.size() * sizeof(T);
  for (size_t at = 0; at < bytes; at += piece) {
    gpu::copy(kGpu, static_cast<std::byte*>(to) + at, pattern.data(), std::min(piece, bytes - at),
              nullptr);
  }
}

class Random {
 public:
  Random() {
    std::normal_distribution<float> normal(0, 0.05F);
    std::ranges::generate(values_, [&] { return formats::to_bf16(normal(engine_)); });
    // These are finite as FP8, as bf16 and as float32.
    std::ranges::generate(codes, [&] { return static_cast<uint8_t>((engine_() & 0x9fU) | 0x20U); });
  }

  Tensor gaussian(const Shape& shape) {
    Tensor tensor(DType::kBFloat16, kGpu, shape);
    fill(tensor.view().data,
         2 * std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()), values_);
    return tensor;
  }

  /// Distinct experts for each token, all equally likely.
  std::vector<int32_t> routing(const Sizes& sizes, int tokens) {
    std::vector<int32_t> experts(sizes.experts);
    std::iota(experts.begin(), experts.end(), 0);
    std::vector<int32_t> ids;
    for (int token = 0; token < tokens; ++token) {
      std::ranges::shuffle(experts, engine_);
      ids.insert(ids.end(), experts.begin(), experts.begin() + sizes.top_k);
    }
    return ids;
  }

  std::vector<uint8_t> codes = std::vector<uint8_t>(size_t{1} << 22);

 private:
  std::mt19937 engine_{0};  // NOLINT(*-random-generator-seed)
  std::vector<uint16_t> values_ = std::vector<uint16_t>(2'000'003);
};

/// All but a rank's shared memory.
struct Rank {
  Rank(int rank, const Sizes& sizes, Formats formats, const WeightPack& weights, Random& random)
      : recipe(layer::resolve(
            {kRanks, rank},
            {sizes.experts, formats.masks ? kRoomToHold : kTokens.back(), sizes.hidden}, weights,
            {.intermediate_size = sizes.intermediate,
             .top_k = sizes.top_k,
             .weight_format = formats.weights,
             .emulation = {.combine = formats.returns},
             .masks_ranks = formats.masks})),
        experts(layer::pack_experts(recipe, weights, nullptr)),
        ids(random.routing(sizes, kTokens.back())),
        x(random.gaussian({kTokens.back(), sizes.hidden})),
        y(DType::kBFloat16, kGpu, {kTokens.back(), sizes.hidden}),
        topk_ids(DType::kInt32, kGpu, {std::ssize(ids)}),
        topk_weights(DType::kFloat32, kGpu, {std::ssize(ids)}) {
    recipe.spec.workers = kSms;
    kernel = kernels::make_kernel(recipe.spec);
    fill(topk_ids.view().data, ids.size() * sizeof(int32_t), ids);
    fill(topk_weights.view().data, ids.size() * sizeof(float), std::vector(ids.size(), 0.125F));
  }

  /// A row back for each route to another rank. A pull takes one there too, and a push one a rank.
  [[nodiscard]] int64_t bytes_on_link(int tokens) const {
    const protocol::Geometry& geometry = recipe.spec.geometry;
    const protocol::Layout layout = protocol::make_layout(geometry);
    const bool scaled = geometry.activation_format == ActivationFormat::kFp8;
    const bool pulls = protocol::is_staged(layout, tokens, kSms);
    int64_t routes = 0;
    int64_t pushes = 0;
    for (int token = 0; token < tokens; ++token) {
      std::bitset<kRanks> reached;
      for (int choice = 0; choice < geometry.top_k; ++choice) {
        const int owner = ids[token * geometry.top_k + choice] / geometry.slots();
        if (owner == recipe.spec.rank) continue;
        reached.set(owner);
        ++routes;
      }
      pushes += static_cast<int64_t>(reached.count());
    }
    return routes * layout.return_bytes +
           (pulls ? routes : pushes) * (layout.row_bytes + (scaled ? 4 * layout.row_lines : 0));
  }

  layer::Recipe recipe;
  layer::PackedExperts experts;
  std::vector<int32_t> ids;
  Tensor x, y, topk_ids, topk_weights;
  std::unique_ptr<kernels::Kernel> kernel;
  std::shared_ptr<void> stream = gpu::borrow_stream(kGpu);
};

/// The ranks' workspaces, with or without the link.
class Group {
 public:
  Group(const std::deque<Rank>& ranks, bool has_link, const Random& random) : ranks_(ranks) {
    const protocol::Geometry& geometry = ranks[0].recipe.spec.geometry;
    const kernels::WorkspaceSize size = kernels::workspace_size(geometry);
    const size_t rows = protocol::make_layout(geometry).rows;
    for (int rank = 0; rank < kRanks; ++rank) {
      std::byte* shared = blocks_.emplace_back(rows, size.shared, has_link).owners_view;
      MOE_EP_CUDA(cudaMemset, shared, 0, rows);
      fill(shared + rows, size.shared - rows, random.codes);
      local_[rank] = world::allocate({kGpu, size.local, size.local_zeroed});
    }
    gpu::synchronize_device(kGpu);
  }

  /// The median time of one call on all ranks, by the host's clock.
  double microseconds(int tokens) {
    std::array<double, kCalls> times{};
    for (double& time : times) {
      const auto start = std::chrono::steady_clock::now();
      for (int rank = 0; rank < kRanks; ++rank) launch(rank, tokens);
      gpu::synchronize_device(kGpu);
      time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
                 .count();
      comm::throw_if_recorded(records().failure, "link", kTimeoutNs * 1e-9, "layer");
    }
    std::ranges::sort(times);
    return times[kCalls / 2];
  }

 private:
  struct Records {
    comm::Failure failure;
    comm::BadId bad_id;
  };

  [[nodiscard]] Records& records() const { return *reinterpret_cast<Records*>(records_.get()); }

  void launch(int rank, int tokens) {
    const Rank& own = ranks_[rank];
    std::array<std::byte*, kRanks> shared{};
    for (int peer = 0; peer < kRanks; ++peer) {
      shared[peer] = peer == rank ? blocks_[peer].owners_view : blocks_[peer].peers_view;
    }
    own.kernel->launch({shared, local_[rank].get(), &records().failure}, {own.experts.memory.get()},
                       {.num_tokens = tokens,
                        .x = own.x.view().data,
                        .topk_ids = own.topk_ids.view().data,
                        .topk_weights = static_cast<const float*>(own.topk_weights.view().data),
                        .y = own.y.view().data,
                        .bad_id = &records().bad_id,
                        .timeout_ns = kTimeoutNs},
                       own.stream.get());
  }

  const std::deque<Rank>& ranks_;
  std::deque<TwinnedBlock> blocks_;
  std::array<world::Buffer, kRanks> local_;
  world::Buffer records_ = world::allocate_mapped_host(kGpu, sizeof(Records));
};

void measure(const Sizes& sizes, Formats formats, Random& random, std::vector<std::string>& cells) {
  const int share = sizes.experts / kRanks;
  const Tensor w13 = random.gaussian({share, int64_t{2} * sizes.intermediate, sizes.hidden});
  const Tensor w2 = random.gaussian({share, sizes.hidden, sizes.intermediate});
  std::deque<Rank> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back(rank, sizes, formats, WeightPack{w13.view(), w2.view()}, random);
  }
  Group control(ranks, false, random);
  Group link(ranks, true, random);
  for (const int tokens : kTokens) {
    int64_t bytes = 0;
    for (const Rank& rank : ranks) bytes += rank.bytes_on_link(tokens);
    cells.push_back(
        concat(R"(  {"shape": ")", sizes.hidden, "x", sizes.intermediate, "x", sizes.experts, "x",
               sizes.top_k, R"(", "format": ")", formats.weights, R"(", "returns": ")",
               formats.returns == CombineRounding::kNone ? "bf16" : "fp8", R"(", "masks": )",
               formats.masks ? "true" : "false", R"(, "tokens": )", tokens, R"(, "bytes": )", bytes,
               R"(, "control_us": )", control.microseconds(tokens), R"(, "link_us": )",
               link.microseconds(tokens), "}"));
  }
}

void run(std::string_view commit) {
  // Each rank's stream needs a hardware queue of its own.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);  // NOLINT(concurrency-mt-unsafe)
  gpu::require_device(kGpu);
  gpu::set_device(kGpu);
  Random random;
  std::vector<std::string> cells;
  for (const Formats formats : kFormats) {
    for (const Sizes& sizes : kSizes) measure(sizes, formats, random, cells);
  }
  std::cout << R"({"version": 1, "card": ")" << gpu::card_name(kGpu) << R"(", "commit": )"
            << std::quoted(commit) << R"(, "ranks": )" << kRanks << R"(, "sms": )" << kSms
            << R"(, "cells": [)" << '\n'
            << join(cells, ",\n") << "\n]}\n";
}

}  // namespace
}  // namespace moe_ep::bench

int main(int count, char** arguments) {
  try {
    moe_ep::bench::run(count > 1 ? arguments[1] : "unknown");
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
