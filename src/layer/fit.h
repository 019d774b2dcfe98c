// Whether what a pack says of itself agrees with a layer. These read no tensor.
#pragma once

#include "kernels/kernel.h"
#include "layer/recipe.h"
#include "layer/slots.h"
#include "moe_ep/weights.h"

namespace moe_ep::layer {

/// False if the pack names another activation or clamp than the spec's.
[[nodiscard]] bool has_activation(const kernels::KernelSpec& spec, const WeightPack& weights);

/// Throws ConfigError if the pack names another formula than the layer's.
void require_formula(const kernels::KernelSpec& spec, const WeightPack& weights);

/// Throws ConfigError if a later pack, in `format`, lacks a bias, a global scale or zero points
/// that the first had.
void require_whole(const Recipe& recipe, const WeightPack& weights, WeightFormat format);

/// For a pack that fills the first slots as it is: also if it names another order of rows, or other
/// experts than the placement has there.
void require_fit(const kernels::KernelSpec& spec, const Slots& slots, const WeightPack& weights);

}  // namespace moe_ep::layer
