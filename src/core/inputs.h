// Validation of the tensors of one call.
#pragma once

#include <cstdint>

#include "moe_ep/config.h"
#include "moe_ep/tensor.h"

namespace moe_ep {

/// What a layer was built for.
struct InputLimits {
  FleetParams fleet;
  int64_t top_k = 0;
  Device device;
};

/// Returns the number of tokens, or throws ConfigError. Allocates only to throw.
[[nodiscard]] int validate_inputs(const InputLimits& limits, const TensorView& x,
                                  const TensorView& topk_ids, const TensorView& topk_weights,
                                  const TensorView& y);

}  // namespace moe_ep
