// The sum over a token's routes, for every path and back end: in top-k order, and in float32.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace moe_ep::kernels {

struct AtOnce {
  template <class Parts>
  MOE_EP_HD void operator()(Parts& /*parts*/) const {}
};

/// Adds a part of the row of each choice in `routed`, times its weight.
///
/// `load(choice, is_routed)` gives a part, which has `value(i)`. The loads of `kAtOnce` choices go
/// out together, whether routed or not, and `await(parts)` may wait for them. A choice that is not
/// routed must have values or a `weight_of(choice, is_routed)` that add nothing.
template <int kAtOnce, int kValues, class Load, class WeightOf, class Await = AtOnce>
MOE_EP_HD void sum_routes(float (&sums)[kValues], uint32_t routed, Load load, WeightOf weight_of,
                          Await await = {}) {
  MOE_EP_NO_UNROLL
  for (int first = 0; routed != 0; first += kAtOnce, routed >>= kAtOnce) {
    decltype(load(0, true)) parts[kAtOnce];
    MOE_EP_UNROLL
    for (int k = 0; k < kAtOnce; ++k) parts[k] = load(first + k, (routed >> k & 1U) != 0);
    await(parts);
    MOE_EP_UNROLL
    for (int k = 0; k < kAtOnce; ++k) {
      const float weight = weight_of(first + k, (routed >> k & 1U) != 0);
      MOE_EP_UNROLL
      for (int i = 0; i < kValues; ++i) sums[i] += weight * parts[k].value(i);
    }
  }
}

}  // namespace moe_ep::kernels
