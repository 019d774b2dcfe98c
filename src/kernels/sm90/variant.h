// The compiled instances of the fused kernel, one for each format.
#pragma once

#include "kernels/encoding.h"

namespace moe_ep::kernels::sm90 {

/// What the host needs to know of one. See `Format` in fused.cuh.
struct Variant {
  const void* entry;
  int control_bytes;
  int most_tokens;
  int least_capacity;
  int block_step;
  int (*stage_bytes)(int tokens);
};

/// Defined in variants.cuh.
template <Encoding kEncoding>
Variant variant_for();

/// Likewise, for the encodings that have an emulation.
template <Encoding kEncoding>
Variant emulating_variant_for();

}  // namespace moe_ep::kernels::sm90
