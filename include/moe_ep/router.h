// A router's rule, which turns logits into the ids and weights that a layer takes.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "moe_ep/tensor.h"

namespace moe_ep {

namespace kernels {
struct RouterJob;
}

/// How logits become scores.
enum class Scoring : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

/// "softmax", "sigmoid" or "sqrtsoftplus".
[[nodiscard]] std::string_view name_of(Scoring scoring);
[[nodiscard]] Scoring parse_scoring(std::string_view name);

/// A token takes the `top_k` experts of the highest score plus bias, and weights each by its score
/// alone. Of equal experts or groups, the first wins.
struct RouterConfig {
  int num_experts = 0;  ///< At most 1024.
  int top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  /// Neighbouring experts form `num_groups` groups, and a token chooses within its best
  /// `top_groups`. A group is as good as the sum of its best `group_top_k` experts, 1 or 2.
  int num_groups = 1;
  int top_groups = 1;
  int group_top_k = 2;
  bool renormalize = false;  ///< Divides a token's weights by their sum plus `epsilon`.
  float epsilon = 1e-20F;
  float scale = 1;  ///< Multiplies the weights last.
};

/// Computes in fp32. A call is one launch, which neither allocates nor waits, so a graph can
/// capture it. It involves no other rank. All methods throw ConfigError for bad arguments.
class Router {
 public:
  Router(const RouterConfig& config, Device device);

  /// Writes `topk_ids`, int32 [T, K] with the best first, and `topk_weights`, float32 [T, K].
  /// `logits` is float32 [T, E], and its rows may be padded. `bias` is float32 [E]. A token with a
  /// NaN logit gets valid ids and a NaN weight.
  void route(const TensorView& logits, const std::optional<TensorView>& bias,
             const TensorView& topk_ids, const TensorView& topk_weights,
             Stream stream = nullptr) const;

  /// Likewise, but reads `topk_ids`. The id -1 gets the weight 0, and any other that is no
  /// expert's gets NaN.
  void weigh(const TensorView& logits, const TensorView& topk_ids, const TensorView& topk_weights,
             Stream stream = nullptr) const;

  [[nodiscard]] const RouterConfig& config() const { return config_; }

 private:
  RouterConfig config_;
  Device device_;
};

/// bf16 or float32, with any strides, and on the host or the router's device.
struct RouterWeights {
  TensorView weight;                          ///< [E, H]
  std::optional<TensorView> logit_bias;       ///< [E]
  std::optional<TensorView> correction_bias;  ///< [E]. It counts in the choice alone.
  std::optional<TensorView> shared_gate;      ///< [1, H]. Its sigmoid weights the shared expert.
  bool in_place = false;  ///< They only give the sizes, and each call brings `LentWeights`.
};

/// A call reads them where they lie, so a graph follows any write to them. They are dense.
struct LentWeights {
  /// bf16 [`product_columns`, H], aligned to 16 bytes: the experts' rows, any shared gate's, and
  /// padding of any value.
  TensorView matrix;
  std::optional<TensorView> logit_bias;       ///< float32 [E]
  std::optional<TensorView> correction_bias;  ///< float32 [E]
};

/// What a caller may pass in place of a router's own steps.
struct GivenRouting {
  /// float32 [T, `product_columns`]: the tokens times `weight`, and then times `shared_gate`.
  std::optional<TensorView> products;
  std::optional<TensorView> logits;        ///< float32 [T, E]. Its rows may be padded.
  std::optional<TensorView> topk_ids;      ///< int32 or int64 [T, K]. The router weights them,
  std::optional<TensorView> topk_weights;  ///< unless this float32 [T, K] comes with them.
  std::optional<TensorView> is_padding;    ///< bool [T]. All the ids of such a token are -1.
  std::optional<LentWeights> weights;
};

/// What a layer takes: int32 and float32, with a row for each token.
struct Routes {
  TensorView topk_ids;
  TensorView topk_weights;
};

/// A router with its weights, of which it keeps an exact copy. A token's bits depend on no other
/// token. Calls neither allocate nor wait, and involve no other rank. Those on different streams
/// take turns; graphs that hold one router must not run at once.
class BlockRouter {
 public:
  /// `shared_slots` are those of the layer that takes its routes.
  BlockRouter(const RouterConfig& config, const RouterWeights& weights, int shared_slots,
              Device device, Stream stream = nullptr);

  /// E, and one for a gate, rounded up to a multiple of 8.
  [[nodiscard]] int product_columns() const;

  /// Writes the products of `hidden_states`, which is bf16 [T, H] and aligned to 16 bytes.
  void multiply(const TensorView& hidden_states, const TensorView& products,
                Stream stream = nullptr, const std::optional<LentWeights>& weights = {}) const;

  /// For up to this many tokens, 16 to 64, `route` computes the products in its own launch.
  [[nodiscard]] int few_tokens() const;

  /// Whether `route` reads the products.
  [[nodiscard]] bool needs_products(const GivenRouting& given) const;

  /// One launch. Writes `routes`, [T, K + `shared_slots`], and any `shared` ones, [T, 1], for a
  /// shared expert in a layer of its own. Past `few_tokens`, products that it needs must be given.
  void route(const TensorView& hidden_states, const GivenRouting& given, const Routes& routes,
             const std::optional<Routes>& shared = {}, Stream stream = nullptr) const;

 private:
  friend class MegaLayer;  // See `CallExtras::router`.
  struct State;

  [[nodiscard]] kernels::RouterJob job_for(const TensorView& hidden_states,
                                           const Routes& routes) const;
  void launch(const kernels::RouterJob& job, Stream stream) const;

  std::shared_ptr<State> state_;
};

}  // namespace moe_ep
