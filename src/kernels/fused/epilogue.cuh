// What happens to a tile's sums before they are stored, whichever way the tile lies.
//
// A `Fragments` is a thread's view of its sums:
//   for_each_pair(f)                 calls f(gate, up) on the two octets' sums of each channel
//   weight_by_route(job, entry)       multiplies each sum by its route's weight
//   scale_and_bias(factors, biases, has_biases)  by octet; by row from the tile's first slab on
//   scale_rows(factors)              by row likewise, from shared memory
//   add_biases(bias_of)              for weights in place; `bias_of(row)` counts rows likewise
//   pair_octets(interleaved)         for transposed weights: moves gate and up to their octets
#pragma once

#include <type_traits>

#include "kernels/fused/in_place.cuh"

namespace moe_ep::kernels::fused {

/// Where a compute thread stands.
struct Seat {
  int group;  ///< Its warpgroup.
  int warp;   ///< Within that.
  int row;    ///< lane / 4
  int quad;   ///< lane % 4

  [[nodiscard]] MOE_EP_DEVICE int lane() const { return 4 * row + quad; }

  MOE_EP_DEVICE static Seat here() {
    const int warp = warp_id();
    const int lane = lane_id();
    return {warp >> 2, warp & 3, lane / 4, lane % 4};
  }
};

/// The `Emulator` of the tuned kernels, which have none. See emulator.cuh.
struct NoEmulator {
  static constexpr bool kRoundsTiles = false;
};

template <class Emulator>
inline constexpr bool kEmulates = !std::is_same_v<NoEmulator, Emulator>;

/// Adds the biases of weights in place, and leaves gate and up where packed weights have them.
template <class Format, class Fragments>
MOE_EP_DEVICE void align_with_packed(const StoredWeights& weights, const Tile& tile,
                                     Fragments fragments) {
  const StoredMatrix& matrix = weights.of(tile.phase);
  if (matrix.has_biases()) {
    fragments.add_biases([&](int row) {
      return matrix.bias(tile.expert, tile.first_slab + row / kSlabRows, row % kSlabRows);
    });
  }
  if (tile.phase != Phase::kFc1) return;
  if constexpr (kTransposed<Format>) fragments.pair_octets(matrix.channel_rows == 2);
  if (weights.up_is_first) {
    fragments.for_each_pair([](float& gate, float& up) { ptx::swap(gate, up); });
  }
}

/// Applies factors and biases. Each option is a pass of its own, so a layer without it jumps over
/// all of its code.
template <class Format, class Fragments>
MOE_EP_DEVICE void adjust_sums(const Params& params, const TileEntry<Format>& entry,
                               Fragments fragments) {
  const Job& job = params.job;
  const WeightLayout& layout = job.weight_layout;
  if (!job.adjusts_sums) return;
  if (entry.tile.phase == Phase::kFc1 && job.activation.weighting == RouteWeighting::kOnInput) {
    fragments.weight_by_route(job, entry);
  }
  if constexpr (kTakesRowFactors<Format>) {
    if (layout.has_row_factors) fragments.scale_rows(entry.factors + 2);
  }
  if constexpr (kInPlace<Format>) {
    align_with_packed<Format>(in_place(params).weights, entry.tile, fragments);
  } else if (layout.has_factors || layout.has_biases) {
    const MatrixLayout& matrix = layout.of(entry.tile.phase);
    const std::byte* expert = job.weights_of(entry.tile);
    const auto* biases = reinterpret_cast<const float*>(expert + matrix.biases);
    // A flag, not a null pointer: as nvcc 13.0 compiled that test here, null was read on an H100.
    fragments.scale_and_bias(
        layout.has_factors ? float2{entry.factors[0], entry.factors[1]} : float2{1, 1},
        biases + entry.tile.first_slab * kSlabRows, layout.has_biases);
  }
}

template <class Format, class Fragments>
MOE_EP_DEVICE void activate(const Job& job, const TileEntry<Format>& entry, Fragments fragments) {
  const Activation& activation = job.activation;
  if (activation.clamps) {
    fragments.for_each_pair(
        [&](float& gate, float& up) { apply_clamp(activation.clamp, gate, up); });
  }
  with_activation(activation.kind, [&](auto apply) { fragments.for_each_pair(apply); });
  if (activation.weighting == RouteWeighting::kBeforeFc2) fragments.weight_by_route(job, entry);
}

/// The first of a tile's tokens in line `line` of a buffer.
MOE_EP_DEVICE std::byte* codes_at(const Call& call, const BlockBuffer& buffer, const Tile& tile,
                                  int line) {
  return call.local + buffer.codes + protocol::line_of(tile, buffer.lines, line) * kLineBytes;
}

MOE_EP_DEVICE float* scales_at(const Call& call, const BlockBuffer& buffer, const Tile& tile,
                               int line) {
  return call.local_at<float>(buffer.scales) + protocol::line_of(tile, buffer.lines, line);
}

MOE_EP_DEVICE std::byte* intermediate_at(const Call& call, const Tile& tile, int line) {
  return codes_at(call, call.layout.intermediate, tile, line);
}

MOE_EP_DEVICE float* intermediate_scales_at(const Call& call, const Tile& tile, int line) {
  return scales_at(call, call.layout.intermediate, tile, line);
}

/// Where an fc2 tile waits to be narrowed or forwarded. See narrow_results.cuh and outboxes.cuh.
MOE_EP_DEVICE uint16_t* outbox_row(const Call& call, uint32_t row) {
  return call.local_at<uint16_t>(call.layout.outboxes) + row * protocol::kTileChannels;
}

/// Where an fc2 tile stores a token's channel 0.
template <class Entry>
MOE_EP_DEVICE uint16_t* result_row(const Call& call, const Entry& entry, int token) {
  if (entry.outbox_row >= 0) {
    return outbox_row(call, entry.outbox_row + token) - entry.tile.first_slab * kSlabRows;
  }
  return protocol::result_of(call, entry.routes[entry.route_index(token)]);
}

MOE_EP_DEVICE void round_to_bf16(float& first, float& second) {
  const uint32_t pair = ptx::to_bf16x2(first, second);
  first = ptx::low_bf16(pair);
  second = ptx::high_bf16(pair);
}

MOE_EP_DEVICE uint32_t to_e4m3x4(const float* values, Divisor divisor) {
  return ptx::to_e4m3x4(divisor.divide(values[0]), divisor.divide(values[1]),
                        divisor.divide(values[2]), divisor.divide(values[3]));
}

}  // namespace moe_ep::kernels::fused
