// One round through a fleet, checked against a plain restatement of the layouts.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "formats/numbers.h"
#include "tensors.h"

namespace moe_ep::test {

inline constexpr std::array kLayouts{DispatchLayout::kExpertMajor, DispatchLayout::kRankMajor,
                                     DispatchLayout::kHighThroughput};

/// Every rank can work out what every other sends, so it knows what it must receive.
class FleetRound {
 public:
  struct Sizes {
    std::vector<int> tokens;  ///< For each rank; it repeats if there are more.
    int top_k = 3;
    DType dtype = DType::kBFloat16;
    int width = 0;  ///< 0: the hidden size.
    unsigned seed = 0;
  };

  FleetRound(const Bootstrap& rank, Device device, const FleetParams& params,
             const FleetOptions& options, const Sizes& sizes)
      : rank_(rank),
        device_(device),
        params_(params),
        options_(options),
        sizes_(sizes),
        width_(sizes.width == 0 ? params.token_hidden_size : sizes.width),
        capacity_(options.capacity.value_or(rank.world_size)),
        local_(params.num_experts / capacity_),
        active_(rank.world_size, 1) {
    for (int source = 0; source < rank.world_size; ++source) batches_.push_back(batch_of(source));
    const Batch& own = batches_[rank.rank];
    x_ = typed(own.x, {own.tokens, width_});
    y_ = typed(own.x, {own.tokens, width_});
    ids_ = upload(own.ids.data(), DType::kInt64, {own.tokens, sizes.top_k}, device, rank.stream);
    weights_ = upload(own.weights.data(), DType::kFloat32, shape_of(ids()), device, rank.stream);
  }

  [[nodiscard]] TensorView x() const { return x_.view(); }
  [[nodiscard]] TensorView y() const { return y_.view(); }
  [[nodiscard]] TensorView ids() const { return ids_.view(); }
  [[nodiscard]] Handle handle(Fleet& fleet, bool staged = false) const {
    return fleet.create_handle(ids(), {.topk_weights = weights_.view(), .staged = staged});
  }

  /// From now on, expects neither rows nor results of the ranks for which `active` is 0.
  void expect_only(std::vector<int32_t> active) { active_ = std::move(active); }

  /// With `in_place` the results are the received rows, and otherwise a tensor of their own.
  void run(Fleet& fleet, bool in_place, bool staged = false) const {
    Handle round = handle(fleet, staged);
    const Received received = round.dispatch(x(), rank_.stream);
    round.complete(rank_.stream);
    fleet.check(rank_.stream);
    expect_delivered(received);
    const Tensor scaled = scaled_results(shape_of(received.rows));
    round.combine(in_place ? received.rows : scaled.view(), y(), rank_.stream);
    round.complete(rank_.stream);
    fleet.check(rank_.stream);
    expect_combined(in_place);
  }

  void expect_delivered(const Received& received) const {
    const int top_k = sizes_.top_k;
    const std::vector<Row> rows = expected_rows();
    std::vector<int32_t> counts(by_expert() ? local_ : capacity_);
    const int64_t all_rows = (by_expert() ? local_ : 1) * capacity_ * params_.max_tokens_per_rank;
    std::vector<int64_t> ids(all_rows * top_k, -1);
    std::vector<float> weights(ids.size());
    const std::vector<float> values = values_of(received.rows);
    const std::vector<float> scales = received.scales ? values_of(*received.scales) : values;
    ASSERT_EQ(std::ssize(values), all_rows * width_);
    for (const Row& row : rows) {
      ++counts[by_expert() ? row.expert : row.source];
      const Batch& batch = batches_[row.source];
      const float* sent = &batch.x[row.token * width_];
      const float* got = &values[row.index * width_];
      if (received.scales) {
        expect_quantised(sent, got, &scales[row.index * received.scales->shape[2]]);
      } else {
        ASSERT_TRUE(std::equal(sent, sent + width_, got)) << "row " << row.index;
      }
      for (int slot = 0; slot < top_k; ++slot) {
        const int64_t id = batch.ids[(row.token * top_k) + slot];
        if (id < 0 || id / local_ != rank_.rank) continue;
        ids[(row.index * top_k) + slot] = id % local_;
        weights[(row.index * top_k) + slot] = batch.weights[(row.token * top_k) + slot];
      }
    }
    EXPECT_EQ(download<int32_t>(received.counts, rank_.stream), counts);
    EXPECT_EQ(download<int32_t>(received.total, rank_.stream).at(0), std::ssize(rows));
    ASSERT_EQ(received.topk_ids.has_value(), !by_expert());
    if (!received.topk_ids || !received.topk_weights) return;
    const bool wide = options_.layout == DispatchLayout::kHighThroughput;
    EXPECT_EQ(received.topk_ids->dtype, wide ? DType::kInt64 : DType::kInt32);
    EXPECT_EQ(values_of(*received.topk_ids), std::vector<float>(ids.begin(), ids.end()));
    EXPECT_EQ(values_of(*received.topk_weights), weights);
  }

  // The inputs are coarse enough for every sum to be exact until its last rounding.
  void expect_combined(bool in_place) const {
    const Batch& batch = batches_[rank_.rank];
    std::vector<float> expected(batch.x.size());
    for (int64_t token = 0; token < batch.tokens; ++token) {
      std::vector<int64_t> owners;
      for (int64_t at = token * sizes_.top_k; at < (token + 1) * sizes_.top_k; ++at) {
        const int64_t id = batch.ids[at];
        const int64_t owner = id / local_;
        if (id < 0 || owner >= rank_.world_size || active_[owner] == 0) continue;
        if (!by_expert() && std::ranges::count(owners, owner) > 0) continue;
        owners.push_back(owner);
        const float factor = (in_place ? 1 : factor_of(by_expert() ? id : owner)) *
                             (by_expert() ? batch.weights[at] : 1);
        for (int64_t i = token * width_; i < (token + 1) * width_; ++i) {
          expected[i] += factor * batch.x[i];
        }
      }
    }
    EXPECT_TRUE(values_of(y()) == values_of(typed(expected, shape_of(y())).view()));
  }

  [[nodiscard]] std::vector<float> values_of(const TensorView& view) const {
    const auto all = [&]<class T>(T /*type*/, auto convert) {
      const std::vector<T> codes = download<T>(view, rank_.stream);
      std::vector<float> values(codes.size());
      std::ranges::transform(codes, values.begin(), convert);
      return values;
    };
    const auto cast = [](auto value) { return static_cast<float>(value); };
    if (view.dtype == DType::kBFloat16) return all(uint16_t{}, formats::from_bf16);
    if (view.dtype == DType::kFloat16) return all(uint16_t{}, formats::from_fp16);
    if (view.dtype == DType::kFloat8E4M3) return all(uint8_t{}, formats::from_e4m3);
    if (view.dtype == DType::kFloat8E8M0) return all(uint8_t{}, formats::from_e8m0);
    if (view.dtype == DType::kInt32) return all(int32_t{}, cast);
    if (view.dtype == DType::kInt64) return all(int64_t{}, cast);
    return all(float{}, cast);
  }

 private:
  struct Batch {
    int64_t tokens;
    std::vector<float> x{};
    std::vector<int64_t> ids{};
    std::vector<float> weights{};
  };

  struct Row {
    int64_t index;
    int source;
    int64_t token;
    int64_t expert;
  };

  [[nodiscard]] bool by_expert() const { return options_.layout == DispatchLayout::kExpertMajor; }

  /// What an expert, or a rank, multiplies its rows by.
  static float factor_of(int64_t bucket) {
    return std::ldexp(1.0F, static_cast<int>(bucket % 5) - 2);
  }

  [[nodiscard]] Batch batch_of(int source) const {
    std::mt19937 random((sizes_.seed * 100) + source);
    Batch batch{sizes_.tokens[source % sizes_.tokens.size()]};
    for (int64_t i = 0; i < batch.tokens * width_; ++i) {
      const int most = 255 >> (i / 32 % 4);
      batch.x.push_back(static_cast<float>(std::uniform_int_distribution(-most, most)(random)) /
                        64);
    }
    for (int64_t i = 0; i < batch.tokens * sizes_.top_k; ++i) {
      batch.ids.push_back(
          std::uniform_int_distribution<int64_t>(-1, params_.num_experts - 1)(random));
      batch.weights.push_back(static_cast<float>(1 + (random() % 16)) / 16);
    }
    return batch;
  }

  [[nodiscard]] std::vector<Row> expected_rows() const {
    std::vector<Row> rows;
    for (int64_t expert = 0; expert < (by_expert() ? local_ : 1); ++expert) {
      int64_t next = expert * capacity_ * params_.max_tokens_per_rank;
      for (int source = 0; source < rank_.world_size; ++source) {
        if (active_[source] == 0) continue;
        if (options_.layout == DispatchLayout::kRankMajor)
          next = source * params_.max_tokens_per_rank;
        for (int64_t token = 0; token < batches_[source].tokens; ++token) {
          const int64_t* ids = &batches_[source].ids[token * sizes_.top_k];
          const bool comes = std::any_of(ids, ids + sizes_.top_k, [&](int64_t id) {
            return id >= 0 && id / local_ == rank_.rank && (!by_expert() || id % local_ == expert);
          });
          if (comes) rows.push_back({next++, source, token, expert});
        }
      }
    }
    return rows;
  }

  void expect_quantised(const float* sent, const float* codes, const float* scales) const {
    const int64_t block = options_.format == DispatchFormat::kMxfp8 ? 32 : 128;
    for (int64_t first = 0; first < width_; first += block) {
      const int64_t end = std::min(width_, first + block);
      float amax = 0;
      for (int64_t i = first; i < end; ++i) amax = std::max(amax, std::abs(sent[i]));
      float scale = amax / 448;
      if (options_.format != DispatchFormat::kFp8) scale = std::exp2(std::ceil(std::log2(scale)));
      ASSERT_EQ(scales[first / block], scale);
      for (int64_t i = first; i < end; ++i) {
        ASSERT_EQ(codes[i], formats::from_e4m3(formats::to_e4m3(sent[i] / scale)));
      }
    }
  }

  /// Rows that are not in use hold NaN.
  [[nodiscard]] Tensor scaled_results(const Shape& shape) const {
    std::vector<float> values(shape[0] * shape[1] * width_, NAN);
    for (const Row& row : expected_rows()) {
      const float factor = factor_of(by_expert() ? (rank_.rank * local_) + row.expert : rank_.rank);
      for (int64_t i = 0; i < width_; ++i) {
        values[(row.index * width_) + i] =
            factor * batches_[row.source].x[(row.token * width_) + i];
      }
    }
    return typed(values, shape);
  }

  [[nodiscard]] Tensor typed(const std::vector<float>& values, const Shape& shape) const {
    const DType dtype = sizes_.dtype;
    if (dtype == DType::kFloat32) return upload(values.data(), dtype, shape, device_, rank_.stream);
    std::vector<uint16_t> codes(values.size());
    std::ranges::transform(values, codes.begin(),
                           dtype == DType::kBFloat16 ? formats::to_bf16 : formats::to_fp16);
    return upload(codes.data(), dtype, shape, device_, rank_.stream);
  }

  Bootstrap rank_;
  Device device_;
  FleetParams params_;
  FleetOptions options_;
  Sizes sizes_;
  int64_t width_;
  int64_t capacity_;
  int64_t local_;
  std::vector<int32_t> active_;
  std::vector<Batch> batches_;
  Tensor x_{DType::kUInt8, kHost, {0}};
  Tensor y_ = x_;
  Tensor ids_ = x_;
  Tensor weights_ = x_;
};

}  // namespace moe_ep::test
