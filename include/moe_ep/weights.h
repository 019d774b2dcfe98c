// One rank's experts in checkpoint layout.
#pragma once

#include <optional>

#include "moe_ep/config.h"
#include "moe_ep/tensor.h"

namespace moe_ep {

/// Views with any strides. A value is its code times its scale.
struct WeightPack {
  TensorView w13;  ///< [L, 2I, H]
  TensorView w2;   ///< [L, H, I]
  std::optional<TensorView> w13_scale;
  std::optional<TensorView> w2_scale;
  std::optional<WeightFormat> format;  ///< Empty: dtypes and scale shapes decide.
};

}  // namespace moe_ep
