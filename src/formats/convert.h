// What reads the values of packs. Each function waits for `stream`; the pack's device is current.
#pragma once

#include <cstdint>

#include "moe_ep/weights.h"

namespace moe_ep::formats {

/// Throws ConfigError, naming the first scale that is not finite or that the format cannot have.
void require_valid_scales(const WeightPack& pack, WeightFormat format, Stream stream);

/// Fills `to`, a layout from `quantized_layout` or `dequantized_layout`, and returns the relative
/// error. Both packs name their format. Throws ConfigError if `to` has scales and a value is not
/// finite; the message counts experts from `first_expert`.
double convert(const WeightPack& from, const WeightPack& to, W13Order order, int64_t first_expert,
               Stream stream);

}  // namespace moe_ep::formats
