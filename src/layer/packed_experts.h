// A layer's own copy of its weights, in the kernels' layout.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "layer/recipe.h"
#include "moe_ep/layer.h"
#include "world/buffer.h"

namespace moe_ep::layer {

struct PackedExperts {
  world::Buffer memory;
  size_t bytes = 0;
  size_t scratch_bytes = 0;  ///< Held while packing, and freed since.
  bool rounded_float32 = false;
  double conversion_error = 0;
  double packing_error = 0;
  std::string why_expanded;  ///< Empty unless they are held in bf16 without a request for it.
};

/// `source` has been validated for `recipe`, whose device is current. It is not read after the
/// return. Expands the recipe if it may and must; throws ConfigError if values would change
/// otherwise.
[[nodiscard]] PackedExperts pack_experts(Recipe& recipe, const WeightPack& source, Stream stream);

/// Validates `source`, all of it before it writes any, and packs its experts into `slots`.
void replace_experts(const Recipe& recipe, const MegaConfig& config, const WeightPack& source,
                     std::span<const int> slots, PackedExperts& packed, Stream stream);

/// The experts for `recipe`, whose slot i holds that of `earlier` in `sources[i]`, unless that is
/// -1. They share the memory if no slot moves.
[[nodiscard]] PackedExperts carry_over(const Recipe& recipe, const PackedExperts& earlier,
                                       std::span<const int> sources, Stream stream);

/// Into memory that the caller owns. A refusal changes nothing.
void move_experts(const kernels::KernelSpec& spec, const TensorView& storage, PackedExperts& packed,
                  Stream stream);

/// All but the peak of construction.
[[nodiscard]] LayerInfo describe(const Recipe& recipe, const kernels::Kernel& kernel,
                                 const PackedExperts& experts);

}  // namespace moe_ep::layer
