// One rank's experts in checkpoint layout.
#pragma once

#include <optional>
#include <vector>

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

/// A pack with the tensors that it views.
struct OwnedWeightPack {
  WeightPack pack;
  std::vector<Tensor> tensors;  ///< w13 and w2, then their scales if the format has any.
};

// Scale blocks do not span gate and up rows unless those are interleaved, so the functions below
// take the order of w13. They run on the pack's device, and have finished when they return.

/// The pack's format. Throws ConfigError if its dtypes, shapes or devices fit none. Reads no data.
[[nodiscard]] WeightFormat format_of(const WeightPack& pack, W13Order order = W13Order::kGateUp);

/// Quantises bf16 or fp32 weights. To "bf16" it rounds them.
[[nodiscard]] OwnedWeightPack quantize(const WeightPack& source, WeightFormat format,
                                       W13Order order = W13Order::kGateUp, Stream stream = nullptr);

/// The values of a pack in any format, as float32.
[[nodiscard]] OwnedWeightPack dequantize(const WeightPack& source,
                                         W13Order order = W13Order::kGateUp,
                                         Stream stream = nullptr);

/// What `quantize` and `dequantize` would return, with every `data` null. To use your own
/// allocator, point each view at dense memory and pass the result as `out` below.
[[nodiscard]] WeightPack quantized_layout(const WeightPack& source, WeightFormat format,
                                          W13Order order = W13Order::kGateUp);
[[nodiscard]] WeightPack dequantized_layout(const WeightPack& source,
                                            W13Order order = W13Order::kGateUp);

void quantize_into(const WeightPack& source, WeightFormat format, const WeightPack& out,
                   W13Order order = W13Order::kGateUp, Stream stream = nullptr);
void dequantize_into(const WeightPack& source, const WeightPack& out,
                     W13Order order = W13Order::kGateUp, Stream stream = nullptr);

}  // namespace moe_ep
