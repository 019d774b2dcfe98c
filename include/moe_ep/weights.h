// One rank's experts in checkpoint layout.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "moe_ep/config.h"
#include "moe_ep/tensor.h"

namespace moe_ep {

/// What a model's experts compute with their weights. The fields are as in `MegaConfig`.
struct Formula {
  ActivationKind activation = ActivationKind::kSwiglu;
  std::optional<float> clamp;
  bool apply_weight_on_input = false;  ///< RouteWeighting::kOnInput, rather than either other.
};

/// Views with any strides. A value is its code times its scale, times any global scale.
///
/// A matrix of N rows and K columns is stored as follows; a last block or group may be partial.
///
///     bf16        bf16 or fp32 [L, N, K]
///     fp8_block   e4m3 or e5m2 [L, N, K]      fp32 [L, N/128, K/128]
///     fp8_tensor  e4m3 or e5m2 [L, N, K]      fp32 [L], or [L, 2] for the halves of w13
///     fp8_channel e4m3 or e5m2 [L, N, K]      fp32 [L, N, 1]
///     mxfp8       e4m3 or e5m2 [L, N, K]      e8m0 or uint8 [L, N, K/32]
///     mxfp4       uint8, int8 or e2m1x2 [L, N, K/2]
///                                             e8m0, uint8 or fp32 (2^n or 0) [L, N, K/32]
///     nvfp4       uint8 or e2m1x2 [L, N, K/2] e4m3 [L, N, K/16]
///     int4        int32 [L, N, K/8]           bf16, fp16 or fp32 [L, N, K/G]
///     int8        int8 [L, N, K]              likewise
///
/// G is 64, 128 or K, and in INT4 also 32. Earlier columns take lower bits. An INT4 code is its
/// value plus its group's zero point.
struct WeightPack {
  TensorView w13;  ///< 2I rows, or I without a gate, and H columns.
  TensorView w2;   ///< H rows and I columns.
  std::optional<TensorView> w13_scale;
  std::optional<TensorView> w2_scale;
  std::optional<WeightFormat> format;  ///< Empty: dtypes and scale shapes decide.
  std::optional<TensorView> w13_bias;  ///< bf16 or fp32 [L, rows], in the order of w13's rows.
  std::optional<TensorView> w2_bias;   ///< bf16 or fp32 [L, H]. Either bias may come alone.
  std::optional<TensorView> w13_global_scale;  ///< NVFP4: fp32 [L], or [L, 2] in w13's order.
  std::optional<TensorView> w2_global_scale;   ///< NVFP4: fp32 [L]. An absent one is 1.
  std::optional<TensorView> w13_zero_point;    ///< INT4: uint8 from 0 to 15, one for each scale.
  std::optional<TensorView> w2_zero_point;     ///< Likewise. Absent ones are 8.

  // What the pack holds, where that is known. Conversions keep it. A layer refuses a pack that
  // contradicts its config or its placement, but `update_weights` takes any order of rows.
  std::vector<int32_t> expert_ids;  ///< [L], with -1 for an empty slot; or empty.
  std::optional<W13Order> w13_order;
  std::optional<Formula> formula;
};

/// A pack with the tensors that it views.
struct OwnedWeightPack {
  WeightPack pack;
  std::vector<Tensor> tensors;  ///< Those that the pack has, in the order of its fields.
  double relative_error = 0;    ///< The L2 change of the worst matrix, over its source's norm.
};

/// A format, and the choices that it leaves open. Setting one that it lacks is a ConfigError.
struct Quantization {
  // NOLINTNEXTLINE(*-explicit-constructor): a format alone stands for its defaults.
  Quantization(WeightFormat target) : format(target) {}

  WeightFormat format;
  std::optional<DType> dtype;     ///< Of the codes. FP8 formats: e4m3 (the default) or e5m2.
  std::optional<int> group_size;  ///< 32 (INT4's default), 64 or 128 (INT8's).

  /// NVFP4. By default each matrix gets a power of two that keeps its e4m3 scales in range.
  std::optional<bool> global_scale;
};

// Scale blocks do not span gate and up rows unless those are interleaved, so the functions below
// take the order of w13, for a pack that does not name its own. They run on the pack's device, and
// have finished when they return.

/// The pack's format. Throws ConfigError if its dtypes, shapes or devices fit none. Reads no data.
[[nodiscard]] WeightFormat format_of(const WeightPack& pack, W13Order order = W13Order::kGateUp);

/// Quantises the values of a pack in any format, and copies its biases. To "bf16" it rounds them.
[[nodiscard]] OwnedWeightPack quantize(const WeightPack& source, const Quantization& target,
                                       W13Order order = W13Order::kGateUp, Stream stream = nullptr);

/// The values of a pack in any format, as float32, and a copy of its biases.
[[nodiscard]] OwnedWeightPack dequantize(const WeightPack& source,
                                         W13Order order = W13Order::kGateUp,
                                         Stream stream = nullptr);

/// What `quantize` and `dequantize` would return, with every `data` null. To use your own
/// allocator, point each view at dense memory and pass the result as `out` below.
[[nodiscard]] WeightPack quantized_layout(const WeightPack& source, const Quantization& target,
                                          W13Order order = W13Order::kGateUp);
[[nodiscard]] WeightPack dequantized_layout(const WeightPack& source,
                                            W13Order order = W13Order::kGateUp);

/// Returns the relative error.
double quantize_into(const WeightPack& source, const Quantization& target, const WeightPack& out,
                     W13Order order = W13Order::kGateUp, Stream stream = nullptr);
void dequantize_into(const WeightPack& source, const WeightPack& out,
                     W13Order order = W13Order::kGateUp, Stream stream = nullptr);

}  // namespace moe_ep
