// What the kernels for weights in place are given, besides the usual parameters.
#pragma once

#include <type_traits>

#include "kernels/fused/block.cuh"
#include "kernels/tensor_boxes.h"

namespace moe_ep::kernels::fused {

template <class Format>
MOE_EP_HD constexpr Storage storage_in() {
  if constexpr (requires { Format::kStorage; }) return Format::kStorage;
  return Storage::kPacked;
}

template <class Format>
inline constexpr bool kInPlace = storage_in<Format>() != Storage::kPacked;

template <class Format>
inline constexpr bool kTransposed = storage_in<Format>() == Storage::kColumns;

/// A format whose loop takes any `Format`, on weights that lie `kWhere`.
template <class Any, Storage kWhere>
struct StoredIn : Any {
  static constexpr Storage kStorage = kWhere;
};

/// A CUtensorMap.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct InPlaceParams : Params {
  StoredWeights weights;
  // On Hopper, by phase and half.
  int windows[2];  ///< Of the format's size.
  BoxRules boxes[2];
  TensorMap maps[2][2];
};

template <class Format>
using ParamsOf = std::conditional_t<kInPlace<Format>, InPlaceParams, Params>;

/// Brings these parameters to the constant cache, `kWarps` warps at once. Otherwise their readers
/// would miss one line after another.
template <int kWarps>
MOE_EP_DEVICE void prefetch_parameters(const StoredWeights& weights, const Call& call) {
  constexpr int kWords = sizeof(StoredWeights) / sizeof(uint32_t);
  const auto* words = reinterpret_cast<const uint32_t*>(&weights);
  // The load must have a use, and a prefetch does no harm.
  if (words[warp_id() * (kWords - 1) / (kWarps - 1)] == 1U << 31) ptx::prefetch_to_l2(call.local);
}

/// Only in a kernel whose format is in place.
MOE_EP_DEVICE const InPlaceParams& in_place(const Params& params) {
  return static_cast<const InPlaceParams&>(params);  // NOLINT(*-static-cast-downcast)
}

/// `row` counts from the tile's first slab on.
template <class Format>
MOE_EP_DEVICE const float* row_factor_of(const Params& params, const Tile& tile, int row) {
  if constexpr (kInPlace<Format>) {
    return in_place(params)
        .weights.of(tile.phase)
        .row_factor(tile.expert, tile.first_slab + row / kSlabRows, row % kSlabRows);
  } else {
    return params.job.weight_layout.of(tile.phase)
        .row_factor(params.job.weights_of(tile), tile.first_slab, row);
  }
}

}  // namespace moe_ep::kernels::fused
