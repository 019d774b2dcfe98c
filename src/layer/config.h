// Turns the caller's options into what the kernels are given.
#pragma once

#include "kernels/kernel.h"
#include "moe_ep/config.h"
#include "moe_ep/weights.h"
#include "moe_ep/world.h"
#include "world/rendezvous.h"

namespace moe_ep::layer {

/// Validates all of a layer's arguments but the weights' values. Leaves `workers` at 1.
[[nodiscard]] kernels::KernelSpec resolve(const Bootstrap& bootstrap, const FleetParams& fleet,
                                          const WeightPack& weights, const MegaConfig& config);

/// Collective. Throws ConfigError on every rank, naming the field, if the ranks' layers differ.
void require_agreement(world::Rendezvous& rendezvous, const kernels::KernelSpec& spec);

}  // namespace moe_ep::layer
