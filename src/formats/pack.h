// Validation of weight packs.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "formats/format.h"
#include "moe_ep/weights.h"

namespace moe_ep::formats {

/// w13, then w2.
[[nodiscard]] std::array<Matrix, 2> matrices_of(const WeightPack& pack, W13Order order);

/// The logical sizes that a pack must have.
struct PackSizes {
  int64_t local_experts = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  std::string origin;  ///< For errors: where the sizes come from, and the remedy.
};

/// As `format_of`, for a pack that must have the given sizes.
[[nodiscard]] WeightFormat validate_pack(const WeightPack& pack, W13Order order,
                                         const PackSizes& sizes);

/// Throws ConfigError, naming the first scale that is NaN or infinite. Waits for `stream`.
void require_finite_scales(const WeightPack& pack, Stream stream);

/// Fills the scales of `pack` from its bf16 or fp32 values, and waits. Throws ConfigError if a
/// value is not finite. The pack's device must be current.
void find_scales(const WeightPack& pack, WeightFormat format, W13Order order, Stream stream);

}  // namespace moe_ep::formats
