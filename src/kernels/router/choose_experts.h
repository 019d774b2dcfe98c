// Applies a router's rule, with a warp for each token.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/lanes.h"
#include "moe_ep/router.h"
#include "protocol/geometry.h"

namespace moe_ep::kernels {

/// Scores that a warp holds in registers, and picks the best of. All lanes make every call.
template <class Lanes, int kCapacity>
struct Candidates {
  static constexpr int kSlots = kCapacity / Lanes::kCount;
  static constexpr uint32_t kSign = 0x80000000U;
  static constexpr uint32_t kOut = 0;  ///< Below the key of every score.

  struct Best {
    uint32_t key;
    int index;
  };

  int count;
  uint32_t keys[kSlots];

  /// Keys order as their scores do. NaN is the highest, so that it reaches the token's weights.
  MOE_EP_HD static uint32_t key_of(float score) {
    const uint32_t bits = formats::float_bits(score + 0.0F);  // -0 becomes 0.
    const uint32_t key = bits ^ ((0 - (bits >> 31)) | kSign);
    return (bits & ~kSign) > 0x7f800000U ? ~0U : key;
  }
  MOE_EP_HD static float score_of(uint32_t key) {
    return formats::bits_float((key & kSign) != 0 ? key & ~kSign : ~key);
  }

  /// Calls `body(key, index)` for this lane's slots, in ascending order. A run of them has no
  /// branch, so that their work overlaps, and it may go on past `count`, where keys are `kOut`.
  template <class Body>
  MOE_EP_HD void for_each(Body body) {
    constexpr int kRun = smaller(kSlots, 8);
    MOE_EP_UNROLL
    for (int first = 0; first < kSlots; first += kRun) {
      if (first * Lanes::kCount >= count) break;
      MOE_EP_UNROLL
      for (int i = 0; i < kRun; ++i) {
        body(keys[first + i], (first + i) * Lanes::kCount + Lanes::index());
      }
    }
  }

  /// Replaces each candidate's score by `change(score, index)`.
  template <class Change>
  MOE_EP_HD void map(Change change) {
    for_each([&](uint32_t& key, int index) {
      const uint32_t changed = key_of(change(score_of(key), smaller(index, count - 1)));
      key = changed & (index < count ? ~0U : kOut);
    });
  }

  /// The first of the highest among those that `admits(index)`.
  template <class Admits>
  MOE_EP_HD Best best(Admits admits) {
    Best own{kOut, 0};
    for_each([&](uint32_t key, int index) {
      const uint32_t admitted = admits(index) ? key : kOut;
      own = {larger(admitted, own.key), admitted > own.key ? index : own.index};
    });
    const uint32_t key = highest(own.key);
    return {key,
            static_cast<int>(~highest(own.key == key ? ~static_cast<uint32_t>(own.index) : 0))};
  }

  /// Removes the best, and returns its index.
  MOE_EP_HD int take() {
    const int taken = best([](int /*index*/) { return true; }).index;
    for_each([&](uint32_t& key, int index) { key = index == taken ? kOut : key; });
    return taken;
  }

 private:
  MOE_EP_HD static uint32_t highest(uint32_t value) {
#ifdef __CUDA_ARCH__
    return __reduce_max_sync(~0U, value);
#else
    return value;
#endif
  }
};

/// On the GPU it is called, since a copy for each candidate would be most of a router's code.
#ifdef __CUDACC__
__host__ __device__ __noinline__
#endif
    inline float sqrt_softplus(float logit) {
  constexpr float kLinearFrom = 20;  // Softplus is its argument in fp32 from here on.
  return sqrtf(logit > kLinearFrom ? logit : log1pf(expf(logit)));
}

struct ChooseExperts {
  static constexpr int kMaxExperts = 1024;
  static constexpr int kUsualExperts = 256;  ///< Up to these, shorter code serves.
  static constexpr int kMaxGroups = 32;

  /// float32, a row for each token.
  struct Rows {
    const float* first = nullptr;
    int64_t stride = 0;
  };
  /// Some columns of the routes that a layer takes.
  struct Columns {
    int32_t* ids = nullptr;
    float* weights = nullptr;
    int stride = 0;
  };

  RouterConfig rule;
  int tokens = 0;
  Rows products;  ///< Of the router's matrix: the experts', and then the gate's. May be null.
  bool has_gate = false;
  // Each of these may be null.
  const float* logit_bias = nullptr;  ///< For the products.
  const float* bias = nullptr;
  Rows logits;  ///< In place of the products.
  const void* given_ids = nullptr;
  bool ids_are_int64 = false;
  const float* given_weights = nullptr;
  const uint8_t* is_padding = nullptr;  ///< Only `route` reads it.

  Columns routed;        ///< Its ids may be null.
  int shared_slots = 0;  ///< The ids from `num_experts` on that the layer would take for experts.
  Columns shared;
  int shared_columns = 0;
  int first_shared_id = 0;

  /// A token's routes, of which a warp's lane holds one.
  template <class Lanes>
  struct Choices {
    int ids[protocol::kMaxTopK / Lanes::kCount];
    float weights[protocol::kMaxTopK / Lanes::kCount];
    float gate;
  };

  /// By one warp. `own` is the token's row of products. A rehearsal only runs the code once.
  template <class Lanes, int kCapacity>
  MOE_EP_HD Choices<Lanes> choose(int64_t token, const float* own, bool rehearses) const {
    const bool has_logits = logits.first != nullptr;
    const bool has_ids = given_ids != nullptr;
    const Logits row{has_logits ? logits.first + token * logits.stride : own,
                     has_logits ? nullptr : logit_bias};
    Choices<Lanes> choices{};
    if (has_ids) {
      for_each_choice<Lanes>(rule.top_k, [&](int choice, int i) {
        const int64_t position = token * rule.top_k + choice;
        choices.ids[i] = given_id(position);
        if (given_weights != nullptr) choices.weights[i] = given_weights[position];
      });
    }
    if (!has_ids || given_weights == nullptr) {
      Candidates<Lanes, kCapacity> experts{rule.num_experts, {}};
      const Softmax softmax = rank(row, experts);
      const int picks = has_ids ? 0 : rehearses ? 1 : rule.top_k;
      MOE_EP_NO_UNROLL
      for (int choice = 0; choice < picks; ++choice) {
        const int id = experts.take();
        if (choice % Lanes::kCount == Lanes::index())
          choices.ids[Lanes::kCount == 1 ? choice : 0] = id;
      }
      set_weights(row, softmax, choices);
    }
    choices.gate = gate_of(own);
    return choices;
  }

  /// Whether `key_of` gives the order of the experts, and `weigh` then the rest of `choose`.
  [[nodiscard]] bool ranks_each_alone() const {
    return rule.top_groups == rule.num_groups &&
           (bias == nullptr || rule.scoring != Scoring::kSoftmax);
  }

  /// An expert's.
  struct Biases {
    float of_logit = 0;
    float of_score = 0;
  };
  [[nodiscard]] MOE_EP_HD Biases biases_of(int id) const {
    return {logit_bias != nullptr && id < rule.num_experts ? logit_bias[id] : 0,
            bias != nullptr && id < rule.num_experts ? bias[id] : 0};
  }
  [[nodiscard]] MOE_EP_HD uint32_t key_of(float product, Biases biases) const {
    float merit = product + biases.of_logit;
    if (bias != nullptr) {
      merit = (rule.scoring == Scoring::kSigmoid ? sigmoid(merit) : sqrt_softplus(merit)) +
              biases.of_score;
    }
    return Candidates<OneLane, 1>::key_of(merit);
  }

  /// By one warp, for `choices` that have their ids.
  template <class Lanes, int kCapacity>
  MOE_EP_HD Choices<Lanes> weigh(const float* own, Choices<Lanes> choices) const {
    const Logits row{own, logit_bias};
    Softmax softmax;
    if (rule.scoring == Scoring::kSoftmax) {
      Candidates<Lanes, kCapacity> experts{rule.num_experts, {}};
      softmax = read(row, experts);
    }
    set_weights(row, softmax, choices);
    choices.gate = gate_of(own);
    return choices;
  }

  /// Chooses, and writes the routes unless it rehearses.
  template <class Lanes, int kCapacity>
  MOE_EP_HD void route(int64_t token, const float* own, bool rehearses = false) const {
    const int skipped = is_padding != nullptr && is_padding[token] != 0 ? -1 : 0;
    const Choices<Lanes> choices = choose<Lanes, kCapacity>(token, own, rehearses);
    for_each_choice<Lanes>(rehearses ? 0 : rule.top_k, [&](int choice, int i) {
      const int id = choices.ids[i] | skipped;
      if (routed.ids != nullptr) routed.ids[token * routed.stride + choice] = id;
      routed.weights[token * routed.stride + choice] = choices.weights[i];
    });
    for_each_choice<Lanes>(rehearses ? 0 : shared_columns, [&](int column, int /*i*/) {
      shared.ids[token * shared.stride + column] = (first_shared_id + column) | skipped;
      shared.weights[token * shared.stride + column] = choices.gate;
    });
  }

 private:
  /// What softmax needs of a whole row.
  struct Softmax {
    float highest = 0;
    float inverse_sum = 1;
  };

  struct Logits {
    const float* row;
    const float* bias;

    MOE_EP_HD float operator[](int id) const { return row[id] + (bias != nullptr ? bias[id] : 0); }
  };

  /// Calls `body(choice, i)` for this lane's choices, which are the i-th that it holds.
  template <class Lanes, class Body>
  MOE_EP_HD static void for_each_choice(int count, Body body) {
    if constexpr (Lanes::kCount == 1) {
      for (int choice = 0; choice < count; ++choice) body(choice, choice);
    } else if (Lanes::index() < count) {
      body(Lanes::index(), 0);
    }
  }

  [[nodiscard]] MOE_EP_HD float gate_of(const float* own) const {
    return has_gate ? sigmoid(own[rule.num_experts]) : 1;
  }

  template <class Lanes>
  MOE_EP_HD void set_weights(Logits row, Softmax softmax, Choices<Lanes>& choices) const {
    float sum = 0;
    for_each_choice<Lanes>(rule.top_k, [&](int /*choice*/, int i) {
      const int id = choices.ids[i];
      float& weight = choices.weights[i] = id == -1 ? 0 : NAN;
      if (id >= 0 && id < rule.num_experts) weight = score(rule.scoring, row[id], softmax);
      sum += weight;
    });
    const float divisor = rule.renormalize ? sum_of_lanes<Lanes>(sum) + rule.epsilon : 1;
    for_each_choice<Lanes>(rule.top_k, [&](int /*choice*/, int i) {
      choices.weights[i] = choices.weights[i] / divisor * rule.scale;
    });
  }

  /// One that is no routed expert's stays out of the layer's range.
  [[nodiscard]] MOE_EP_HD int given_id(int64_t position) const {
    const int64_t id = ids_are_int64 ? static_cast<const int64_t*>(given_ids)[position]
                                     : static_cast<const int32_t*>(given_ids)[position];
    const int64_t least = id < rule.num_experts ? INT32_MIN : rule.num_experts + shared_slots;
    return static_cast<int>(smaller<int64_t>(larger(id, least), INT32_MAX));
  }

  /// Of 1 or more. On the GPU it is within two units in the last place, and has no branch.
  MOE_EP_HD static float reciprocal(float value) {
#ifdef __CUDA_ARCH__
    return __fdividef(1, value);
#else
    return 1 / value;
#endif
  }

  MOE_EP_HD static float sigmoid(float logit) { return reciprocal(1 + expf(-logit)); }

  /// Every lane gets the same bits.
  template <class Lanes>
  MOE_EP_HD static float sum_of_lanes(float value) {
    MOE_EP_UNROLL
    for (int distance = 1; distance < Lanes::kCount; distance *= 2) {
      value += Lanes::from(Lanes::index() ^ distance, value);
    }
    return value;
  }

  [[nodiscard]] MOE_EP_HD static float score(Scoring scoring, float logit, Softmax softmax) {
    if (scoring == Scoring::kSoftmax) return expf(logit - softmax.highest) * softmax.inverse_sum;
    if (scoring == Scoring::kSigmoid) return sigmoid(logit);
    return sqrt_softplus(logit);
  }

  template <class Lanes, int kCapacity>
  MOE_EP_HD void keep_best_groups(Candidates<Lanes, kCapacity>& experts) const {
    using Groups = Candidates<Lanes, kMaxGroups>;
    const int size = rule.num_experts / rule.num_groups;
    Groups groups{rule.num_groups, {}};
    MOE_EP_NO_UNROLL
    for (int group = 0; group < rule.num_groups; ++group) {
      const auto within = [&](int id) { return id >= group * size && id < (group + 1) * size; };
      const auto first = experts.best(within);
      float sum = Groups::score_of(first.key);
      if (rule.group_top_k == 2) {
        const auto second = experts.best([&](int id) { return within(id) && id != first.index; });
        sum += Groups::score_of(second.key);
      }
      groups.for_each([&](uint32_t& key, int index) {
        if (index == group) key = Groups::key_of(sum);
      });
    }
    uint32_t kept = 0;
    MOE_EP_NO_UNROLL
    for (int i = 0; i < rule.top_groups; ++i) kept |= 1U << groups.take();
    constexpr int kShift = 20;
    static_assert(kMaxExperts * kMaxExperts <= 1 << kShift, "An id's group would be inexact.");
    const int inverse_size = ceil_div(1 << kShift, size);
    experts.for_each([&](uint32_t& key, int id) {
      const int group = (id * inverse_size >> kShift) % kMaxGroups;
      if ((kept >> group & 1) == 0) key = Groups::kOut;
    });
  }

  /// Gives each expert the key of its logit.
  template <class Lanes, int kCapacity>
  MOE_EP_HD Softmax read(Logits row, Candidates<Lanes, kCapacity>& experts) const {
    using Experts = Candidates<Lanes, kCapacity>;
    experts.map([&](float /*none*/, int id) { return row[id]; });

    Softmax softmax;
    if (rule.scoring == Scoring::kSoftmax) {
      softmax.highest = Experts::score_of(experts.best([](int /*id*/) { return true; }).key);
      float sum = 0;
      experts.for_each([&](uint32_t key, int /*id*/) {
        sum += expf(key == Experts::kOut ? -INFINITY : Experts::score_of(key) - softmax.highest);
      });
      softmax.inverse_sum = reciprocal(sum_of_lanes<Lanes>(sum));
    }
    return softmax;
  }

  /// Gives each expert the key by which it is chosen.
  template <class Lanes, int kCapacity>
  MOE_EP_HD Softmax rank(Logits row, Candidates<Lanes, kCapacity>& experts) const {
    const Softmax softmax = read(row, experts);
    // Without a bias or groups, the logits decide: they still differ where their scores saturate.
    const bool grouped = rule.top_groups < rule.num_groups;
    if (bias != nullptr || grouped) {
      const auto score_by = [&](Scoring scoring) {  // Each call has a constant, and so no branch.
        experts.map([&](float logit, int id) {
          return score(scoring, logit, softmax) + (bias != nullptr ? bias[id] : 0);
        });
      };
      if (rule.scoring == Scoring::kSoftmax) score_by(Scoring::kSoftmax);
      if (rule.scoring == Scoring::kSigmoid) score_by(Scoring::kSigmoid);
      if (rule.scoring == Scoring::kSqrtSoftplus) score_by(Scoring::kSqrtSoftplus);
    }
    if (grouped) keep_best_groups(experts);
    return softmax;
  }
};

}  // namespace moe_ep::kernels
