// Checks the tensors of a round, and describes them to its steps. Each function throws ConfigError
// before it changes anything.
#pragma once

#include "transports/config.h"
#include "transports/round.h"

namespace moe_ep::transports {

void bind_routing(Round& round, Device device, const TensorView& topk_ids,
                  const HandleOptions& options);

void bind_tokens(Round& round, Device device, const DeliveryLayout& layout,
                 const TensorView& tokens);

/// Leaves `weighted` false.
[[nodiscard]] Results check_results(const Round& round, Device device, const DeliveryLayout& layout,
                                    const TensorView& results, const TensorView& output);

/// The views of a round whose tokens are bound. Leaves `memory` empty.
[[nodiscard]] Received views_of(const Round& round, Device device, const DeliveryLayout& layout);

}  // namespace moe_ep::transports
