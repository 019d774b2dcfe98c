// How packed weights lie in memory. The packer and every back end read it from here.
//
// A matrix is cut into slabs of 128 rows, and a slab into steps along K. One step of one slab is a
// contiguous, already swizzled tensor-core operand, so a plain bulk copy loads it. Rows are permuted
// within a slab so that each GPU thread ends up holding neighbouring output channels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "moe_ep/config.h"
#include "protocol/layout.h"
#include "protocol/schedule.h"

namespace moe_ep::kernels {

using protocol::kLineBytes;
using protocol::Phase;

inline constexpr int kSlabRows = 128;

/// An fc1 slab holds the gate and the up row of each of its channels.
inline constexpr int kFc1SlabChannels = kSlabRows / 2;

inline constexpr int kChunkBytes = 16;

/// Where byte `byte` of row `row` lies within that row's line, under the 128-byte swizzle.
MOE_EP_HD constexpr int swizzled(int row, int byte) { return byte ^ (row % 8 * kChunkBytes); }

/// A slab's row, in the terms of the wgmma fragment that holds its results.
struct SlabRow {
  int half;   ///< Which of the slab's two 64-row instructions.
  int warp;   ///< Which 16 rows of those.
  int octet;  ///< Which 8 of those.
  int quad;   ///< Which pair of those: the lane, modulo 4, that holds it once tokens are rows.
  int odd;

  MOE_EP_HD static constexpr SlabRow of(int row) {
    return {row / 64, row / 16 % 4, row / 8 % 2, row / 2 % 4, row % 2};
  }

  [[nodiscard]] MOE_EP_HD constexpr bool is_up() const { return octet == 1; }

  /// bf16: a quad's lanes fill a 32-byte sector. FP8: each lane fills a chunk.
  [[nodiscard]] MOE_EP_HD constexpr int fc1_channel(ActivationFormat format) const {
    return format == ActivationFormat::kBf16 ? 16 * warp + 4 * quad + 2 * half + odd
                                             : 16 * quad + 4 * warp + 2 * odd + half;
  }

  /// Each lane fills a chunk of bf16.
  [[nodiscard]] MOE_EP_HD constexpr int fc2_channel() const {
    return 32 * warp + 8 * quad + 4 * half + 2 * octet + odd;
  }

  /// Block FP8 has four scales a step: gate and up for each 32 channels. That serves any way of
  /// blocking `w13`, as sizes are multiples of 32.
  [[nodiscard]] MOE_EP_HD constexpr int scale_index() const { return quad / 2 * 2 + octet; }
};

inline constexpr int kScalesPerStep = 4;
inline constexpr int kSlabStepBytes = kSlabRows * kLineBytes;

struct MatrixLayout {
  int slabs = 0;
  int steps = 0;
  size_t codes = 0;   ///< Offset in the expert of [slabs][steps][kSlabStepBytes].
  size_t scales = 0;  ///< Offset in the expert of float [steps][slabs][kScalesPerStep].

  [[nodiscard]] MOE_EP_HD size_t codes_at(int slab, int step) const {
    return codes + static_cast<size_t>(slab * steps + step) * kSlabStepBytes;
  }
  [[nodiscard]] MOE_EP_HD size_t scales_at(int slab, int step) const {
    return scales + static_cast<size_t>(step * slabs + slab) * kScalesPerStep * sizeof(float);
  }
};

struct WeightLayout {
  MatrixLayout matrices[2];
  size_t expert_bytes = 0;

  [[nodiscard]] MOE_EP_HD const MatrixLayout& of(Phase phase) const {
    return matrices[static_cast<int>(phase)];
  }
};

inline WeightLayout make_weight_layout(const protocol::Geometry& geometry, WeightFormat format) {
  const bool scaled = format == WeightFormat::kFp8Block;
  const int step_channels = scaled ? kLineBytes : kLineBytes / 2;
  WeightLayout layout{{
      {ceil_div(geometry.intermediate, kFc1SlabChannels), ceil_div(geometry.hidden, step_channels)},
      {ceil_div(geometry.hidden, kSlabRows), ceil_div(geometry.intermediate, step_channels)},
  }};
  size_t size = 0;
  for (MatrixLayout& matrix : layout.matrices) {
    matrix.codes = size;
    matrix.scales = matrix.codes_at(matrix.slabs, 0);
    size = round_up<size_t>(scaled ? matrix.scales_at(0, matrix.steps) : matrix.scales, 256);
  }
  layout.expert_bytes = size;
  return layout;
}

}  // namespace moe_ep::kernels
