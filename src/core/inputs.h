// Validation of the tensors of one call.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "moe_ep/config.h"
#include "moe_ep/tensor.h"

namespace moe_ep {

/// How pre-quantised tokens are stored.
struct TokenCodes {
  std::vector<DType> dtypes;
  int per_element = 1;
  std::vector<DType> scale_dtypes;  ///< Empty: the scales are not read.
  int block_channels = 0;           ///< That share a scale.
  int scale_bytes = 1;              ///< Several may share an element.
};

/// What a layer was built for.
struct InputLimits {
  FleetParams fleet;
  int64_t top_k = 0;
  Device device;
  std::optional<TokenCodes> codes;  ///< Empty: tokens are bf16.
  int hidden_padding = 0;
};

/// These throw ConfigError. `owner` is what the tensor is given to: "layer" or "fleet".
void check_token_count(const char* name, int64_t tokens, int64_t most, const char* owner);
void check_dense(const char* name, const TensorView& view, std::span<const DType> dtypes,
                 Device device, const char* owner);

/// Whether two dense views share memory.
[[nodiscard]] bool overlap(const TensorView& a, const TensorView& b);

/// Returns the number of tokens, or throws ConfigError. Allocates only to throw.
[[nodiscard]] int validate_inputs(const InputLimits& limits, const TensorView& x,
                                  const TensorView& topk_ids, const TensorView& topk_weights,
                                  const TensorView& y,
                                  const std::optional<TensorView>& scales = {});

}  // namespace moe_ep
