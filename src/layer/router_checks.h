// Checks of a router's arguments. All throw ConfigError.
#pragma once

#include "layer/block_steps.h"

namespace moe_ep::layer {

void check_rule(const RouterConfig& rule);

/// For a dense one.
void check_router_tensor(const char* name, const TensorView& view, DType dtype, const Shape& shape,
                         Device device);

/// For float32 [tokens, columns], whose rows may be padded.
ChooseExperts::Rows check_logits(const char* name, const TensorView& view, int columns,
                                 Device device);

}  // namespace moe_ep::layer
