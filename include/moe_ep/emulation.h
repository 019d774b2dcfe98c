// The rounding of kernels that compute in narrow formats, so that results can be compared with
// theirs. It is for checking numbers, not for speed. docs/emulation.md gives each rule.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "moe_ep/tensor.h"

namespace moe_ep {

/// What the inputs of fc1 and fc2 are rounded to. They are then carried, exactly, in bf16.
enum class ActivationRounding : uint8_t {
  kNone,     ///< As `activation_format` says.
  kFp8E4m3,  ///< Under one fixed scale, if one is given.
  kFp8E5m2,
  kMxfp8E4m3,
  kMxfp8E5m2,
  kNvfp4,
};

/// What returned rows travel in. `kFp8` alone is no emulation: it runs on the tuned kernels.
enum class CombineRounding : uint8_t {
  kNone,
  kMxfp8,
  kNvfp4,       ///< e2m1, under the largest magnitude of 16 channels.
  kFp8,         ///< e4m3 in blocks of 128.
  kFp8Grouped,  ///< bf16, and the weighted sum of each rank's rows is then rounded as `kFp8`.
};

/// NVFP4's constants: float32 [L], one for each local expert. An absent alpha is 1, and an
/// absent `fc1_norm_const` is chosen as `Emulation::input_norm_const` is.
struct ExpertConstants {
  std::optional<TensorView> fc1_alpha;       ///< Multiplies fc1's result.
  std::optional<TensorView> fc2_alpha;       ///< Multiplies fc2's result.
  std::optional<TensorView> fc1_norm_const;  ///< Multiplies fc2's input as that is rounded.
};

struct Emulation {
  ActivationRounding activations = ActivationRounding::kNone;
  CombineRounding combine = CombineRounding::kNone;
  bool fc1_to_bf16 = false;    ///< With `activations`: fc1's result is rounded to bf16 first.
  bool quantize_input = true;  ///< False: calls pass codes and `CallExtras::scales`.

  // Without one of these three, each block of channels is scaled by a power of two that is chosen
  // from its values, and undone exactly. Codes that a call passes then have a scale of 1.
  std::optional<float> input_norm_const;  ///< kNvfp4: multiplies fc1's input as that is rounded.
  std::optional<float> fc1_activation_dequant_scale;  ///< kFp8E4m3, kFp8E5m2: of fc1's input,
  std::optional<float> fc2_activation_dequant_scale;  ///< and of fc2's.

  ExpertConstants constants;  ///< On any device. The layer copies them.
};

struct WeightPack;

class BlockRouter;

/// The tensors of a call that only some layers read. They are on the layer's device, and those of
/// an emulation are dense.
struct CallExtras {
  std::optional<TensorView> scales;     ///< Of pre-quantised tokens: a row for each.
  ExpertConstants constants;            ///< Each takes the place of the layer's, for this call.
  const WeightPack* weights = nullptr;  ///< With `MegaConfig::weights_in_place`.
  /// Routes up to its `few_tokens`, and writes `topk_ids` and `topk_weights`. In a
  /// lone rank's short call it runs in the layer's launch, and else just before, with the same
  /// bits.
  const BlockRouter* router = nullptr;
};

/// The enumerator in snake case: "mxfp8_e4m3", "fp8_grouped".
[[nodiscard]] std::string_view name_of(ActivationRounding rounding);
[[nodiscard]] std::string_view name_of(CombineRounding rounding);

[[nodiscard]] ActivationRounding parse_activation_rounding(std::string_view name);
[[nodiscard]] CombineRounding parse_combine_rounding(std::string_view name);

}  // namespace moe_ep
