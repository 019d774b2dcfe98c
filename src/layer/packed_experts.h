// A layer's own copy of its weights, in the kernels' layout.
#pragma once

#include <cstddef>

#include "kernels/kernel.h"
#include "world/buffer.h"

namespace moe_ep::layer {

struct PackedExperts {
  world::Buffer memory;
  size_t bytes = 0;
  size_t scratch_bytes = 0;  ///< Held while packing, and freed since.
};

/// `source` has been validated for `spec`, whose device is current. It is not read after the
/// return.
[[nodiscard]] PackedExperts pack_experts(const kernels::KernelSpec& spec, const WeightPack& source,
                                         Stream stream);

}  // namespace moe_ep::layer
