// Shared experts in a layer's own launch.
//
// Every rank holds them in slots after its own, cut to the routed experts' width. Kernels know
// nothing of them: they see a layer with more experts, whose placement names the rank's own slots.
#pragma once

#include "layer/packed_experts.h"
#include "layer/recipe.h"

namespace moe_ep::layer {

/// The recipe's spec as its kernel and its workspace see it.
[[nodiscard]] kernels::KernelSpec launch_spec(const Recipe& recipe);

/// The slots that `shared` fills in a layer of this recipe. Throws ConfigError if it cannot run
/// there.
[[nodiscard]] int require_shared_slots(const Recipe& recipe, const MegaConfig& config,
                                       const WeightPack& shared);

/// Throws ConfigError if the recipe's shared slots take it past a limit.
void require_room_for_shared(const Recipe& recipe);

/// Validates `shared`, all of it before it writes any, and packs it into the shared slots.
void write_shared(const Recipe& recipe, const MegaConfig& config, const WeightPack& shared,
                  PackedExperts& packed, Stream stream);

}  // namespace moe_ep::layer
