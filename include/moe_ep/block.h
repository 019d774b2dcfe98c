// A model's whole MoE block: its router, its routed experts and its shared expert.
#pragma once

#include <cstddef>
#include <optional>

#include "moe_ep/layer.h"
#include "moe_ep/router.h"

namespace moe_ep {

struct BlockWeights {
  RouterWeights router;
  WeightPack experts;                ///< This rank's.
  std::optional<WeightPack> shared;  ///< One expert of any width, the same on every rank.
};

/// One rank's part of a block. The shared expert runs in the routed experts' launch if it has
/// `shared_expert_slots` there, and else in a layer of its own, in the format that it is given in.
class Block {
 public:
  /// Collective, as a layer's construction is. `config` is that of the routed experts alone.
  Block(const Bootstrap& bootstrap, const FleetParams& fleet, const BlockWeights& weights,
        const RouterConfig& rule, const MegaConfig& config);

  /// What a call of up to `tokens` tokens needs.
  [[nodiscard]] size_t scratch_bytes(int64_t tokens) const;

  /// As `MegaLayer::forward`. `scratch` is dense uint8 [bytes] on the device, aligned to 16 bytes;
  /// blocks that run in turn can share it. Returns the routes, which lie there. Their first K
  /// columns are those of the routed experts.
  Routes forward(const TensorView& hidden_states, const TensorView& output,
                 const TensorView& scratch, Stream stream = nullptr, GivenRouting given = {});

  /// As the layer's, for both layers.
  void check(Stream stream = nullptr);
  void update_shared_expert(const WeightPack& shared, Stream stream = nullptr);

  /// For `rebalance`, `update_weights`, `resynchronize` and the like.
  [[nodiscard]] MegaLayer& experts() { return *experts_; }

 private:
  struct Scratch;

  [[nodiscard]] Scratch lay_out(int64_t tokens, std::byte* memory) const;

  FleetParams fleet_;
  Device device_;
  int64_t columns_ = 0;  ///< Of the routes.
  std::optional<BlockRouter> router_;
  std::optional<MegaLayer> shared_;
  std::optional<MegaLayer> experts_;
};

}  // namespace moe_ep
