// The fault mask of a fleet or a layer, and the arguments that move experts.
#pragma once

#include <functional>
#include <vector>

#include "bindings.h"
#include "moe_ep/faults.h"
#include "split.h"

namespace moe_ep::python {

/// A `_core.FaultMask`. It finds the mask anew for each call, as its owner may have been destroyed.
/// Bind what returns one with `nb::keep_alive<0, 1>`.
struct BoundMask {
  Turns turns;
  std::function<FaultMask&()> find;

  template <auto kMethod, class... Args>
  [[nodiscard]] auto call(const Args&... args) const {
    return turns.take([&] { return (find().*kMethod)(args...); });
  }
};

/// None gives no slots, which the core takes for a rank's first ones.
[[nodiscard]] std::vector<int> to_slots(nb::handle slots);

}  // namespace moe_ep::python
