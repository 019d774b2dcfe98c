// Reading a layer's weights back, and loading them again. The device is current, and idle.
#pragma once

#include <span>
#include <string>

#include "layer/packed_experts.h"
#include "layer/slots.h"
#include "moe_ep/layer.h"

namespace moe_ep::layer {

/// Equal for layers whose packed experts are interchangeable.
[[nodiscard]] std::string packed_layout(const Recipe& recipe, const FleetParams& fleet);

/// Throws ConfigError if the weights are in place.
void require_own_weights(const kernels::KernelSpec& spec);

[[nodiscard]] SavedWeights save_experts(const Recipe& recipe, const FleetParams& fleet,
                                        const PackedExperts& packed, const Slots& slots,
                                        Stream stream);

/// Returns whether that was an update: see `Slots::renew`.
[[nodiscard]] bool load_experts(const Recipe& recipe, const FleetParams& fleet,
                                const SavedWeights& saved, PackedExperts& packed, Slots& slots,
                                Stream stream);

/// See `MegaLayer::read_weights`.
[[nodiscard]] OwnedWeightPack read_experts(const kernels::KernelSpec& spec,
                                           const PackedExperts& packed, const Slots& slots,
                                           std::span<const int> chosen, Stream stream);

}  // namespace moe_ep::layer
