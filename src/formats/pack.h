// The tensors of a weight pack, and the checks on them that read no data.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "moe_ep/weights.h"

namespace moe_ep::formats {

struct OptionalField {
  const char* name;
  std::optional<TensorView> WeightPack::* view;
};

/// The tensors after w13 and w2.
inline constexpr std::array kOptionalFields{
    OptionalField{"w13_scale", &WeightPack::w13_scale},
    OptionalField{"w2_scale", &WeightPack::w2_scale},
    OptionalField{"w13_bias", &WeightPack::w13_bias},
    OptionalField{"w2_bias", &WeightPack::w2_bias},
    OptionalField{"w13_global_scale", &WeightPack::w13_global_scale},
    OptionalField{"w2_global_scale", &WeightPack::w2_global_scale},
    OptionalField{"w13_zero_point", &WeightPack::w13_zero_point},
    OptionalField{"w2_zero_point", &WeightPack::w2_zero_point},
};

/// Those that the pack has, in the order of its fields.
[[nodiscard]] std::vector<TensorView*> views_of(WeightPack& pack);

/// Gives each of the layout's tensors memory of its own.
[[nodiscard]] OwnedWeightPack allocate(const WeightPack& layout);

/// The target that `dequantize` converts to.
[[nodiscard]] Quantization float32();

/// The logical sizes that a pack must have.
struct PackSizes {
  int64_t local_experts = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  bool gated = true;
  std::string origin;  ///< For errors: where the sizes come from, and the remedy.
};

/// As `format_of`, for a pack that must have the given sizes.
[[nodiscard]] WeightFormat validate_pack(const WeightPack& pack, W13Order order,
                                         const PackSizes& sizes);

}  // namespace moe_ep::formats
