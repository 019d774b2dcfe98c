// How a layer will hold its weights.
#pragma once

#include <array>
#include <optional>

#include "formats/pack.h"
#include "kernels/kernel.h"
#include "moe_ep/config.h"
#include "moe_ep/weights.h"

namespace moe_ep::layer {

/// Which of `formats::kOptionalFields` a pack has.
using GivenFields = std::array<bool, formats::kOptionalFields.size()>;
[[nodiscard]] GivenFields given_fields(const WeightPack& weights);

struct Recipe {
  kernels::KernelSpec spec;
  WeightFormat source_format = WeightFormat::kBf16;
  std::optional<Quantization> conversion;  ///< Empty: the weights are packed as they are given.
  GivenFields given{};                     ///< Of the first pack.
  int shared_slots = 0;                    ///< They follow the geometry's. See shared_experts.h.
  GivenFields shared_given{};

  /// For bf16 in 12 bits, and MXFP8 with no activation format asked for. The values of every rank's
  /// weights then decide the encoding.
  bool may_expand = false;

  /// What asks for plain bf16 instead.
  [[nodiscard]] const char* plain_option() const {
    return spec.weight_format == WeightFormat::kMxfp8 ? "activation_format=\"bf16\""
                                                      : "weight_format=\"bf16\"";
  }

  /// Weights that did not fit in 12 bits are held as any bf16 ones are.
  [[nodiscard]] WeightFormat held_format() const {
    const bool is_plain = spec.weight_format == WeightFormat::kBf16In12Bits &&
                          spec.encoding == kernels::Encoding::kBf16;
    return is_plain ? WeightFormat::kBf16 : spec.weight_format;
  }

  /// Holds the values in plain bf16.
  void expand() {
    spec.encoding = kernels::Encoding::kBf16;
    spec.geometry.activation_format = ActivationFormat::kBf16;
  }
};

/// The request, or the format's default. Throws ConfigError if the two do not run together.
ActivationFormat activations_for(WeightFormat weights, const MegaConfig& config);

/// Completes the formats and the encoding in `spec`, and pads its widths. Reads no data. An update
/// keeps the spec's encoding, and converts to the finest groups that it holds.
[[nodiscard]] Recipe make_recipe(const kernels::KernelSpec& spec, const WeightPack& weights,
                                 WeightFormat source_format, const MegaConfig& config,
                                 bool is_update = false);

}  // namespace moe_ep::layer
