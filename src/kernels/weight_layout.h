// How packed weights lie in memory. The packer and every back end read it from here.
//
// A matrix is cut into slabs of 128 rows, and a slab into steps along K. One step of one slab is a
// contiguous, already swizzled tensor-core operand, so a plain bulk copy loads it. Rows are
// permuted within a slab so that each GPU thread ends up holding neighbouring output channels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "kernels/four_bit.h"
#include "kernels/kernel.h"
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

/// The 64 channels of `intermediate` that an fc1 slab's octet produces. With a gate, the two octets
/// make one set. Without, a pair of slabs makes 128 neighbouring channels for each octet.
MOE_EP_HD constexpr int fc1_channel_set(bool gated, int slab, int octet) {
  return gated ? slab : slab / 2 * 4 + 2 * octet + slab % 2;
}

inline constexpr int kScalesPerStep = 4;

/// Of weights that wgmma reads as they are.
inline constexpr int kOperandStepBytes = kSlabRows * kLineBytes;

inline constexpr int kRecordBytes = 32;

/// A slab's, if the encoding has pools.
template <class Byte>
struct Pool {
  Byte* records;
  uint32_t size;
};

/// Records in a pool for each step, of the 256 that a step may need. A channel of fc2 whose weights
/// have all decayed takes 64, and trained models have several.
MOE_EP_HD constexpr int pooled_records(Phase phase) { return phase == Phase::kFc1 ? 4 : 32; }

/// Offsets within an expert. A row's result is its sum times its factors, plus its bias.
struct MatrixLayout {
  int slabs = 0;
  int steps = 0;
  int step_bytes = 0;
  uint32_t pool_size = 0;
  size_t codes = 0;        ///< [slabs][steps][step_bytes]
  size_t scales = 0;       ///< float [steps][slabs][kScalesPerStep], for FP8 blocks.
  size_t factors = 0;      ///< float [2], by octet, if `has_factors`.
  size_t biases = 0;       ///< float [slabs][kSlabRows], if `has_biases`.
  size_t row_factors = 0;  ///< Likewise, if `has_row_factors`.

  [[nodiscard]] MOE_EP_HD size_t codes_at(int slab, int step) const {
    return codes + static_cast<size_t>(slab * steps + step) * step_bytes;
  }
  [[nodiscard]] MOE_EP_HD size_t scales_at(int slab, int step) const {
    return scales + static_cast<size_t>(step * slabs + slab) * kScalesPerStep * sizeof(float);
  }
  /// Pools follow the codes, in place of scales.
  template <class Byte>
  [[nodiscard]] MOE_EP_HD Pool<Byte> pool(Byte* expert, int slab) const {
    return {expert + scales + size_t{pool_size} * kRecordBytes * slab, pool_size};
  }
  [[nodiscard]] MOE_EP_HD const float* row_factor(const std::byte* expert, int slab,
                                                  int row) const {
    return reinterpret_cast<const float*>(expert + row_factors) + (slab * kSlabRows + row);
  }
};

struct WeightLayout {
  MatrixLayout matrices[2];
  size_t expert_bytes = 0;
  Encoding encoding = Encoding::kBf16;
  bool has_factors = false;
  bool has_biases = false;
  bool has_row_factors = false;  ///< In place, they are the weights' scales.

  [[nodiscard]] MOE_EP_HD const MatrixLayout& of(Phase phase) const {
    return matrices[static_cast<int>(phase)];
  }
};

inline WeightLayout make_weight_layout(const KernelSpec& spec) {
  const int hidden = spec.geometry.hidden;
  const int intermediate = spec.geometry.intermediate;
  const EncodingInfo& info = info_of(spec.encoding);
  const bool fp8 = spec.geometry.activation_format == ActivationFormat::kFp8;
  const int step_channels = fp8 ? kLineBytes : kLineBytes / 2;
  const int sets = ceil_div(intermediate, kFc1SlabChannels);
  const bool gated = spec.activation != ActivationKind::kRelu2;
  const bool has_scales = fp8 && !info.is_expanded;
  WeightLayout layout{
      .matrices = {{gated ? sets : sets / 4 * 2 + smaller(sets % 4, 2),
                    ceil_div(hidden, step_channels)},
                   {ceil_div(hidden, kSlabRows), ceil_div(intermediate, step_channels)}},
      .encoding = spec.encoding,
      .has_factors = info.factored.has(spec.weight_format),
      .has_biases = spec.has_biases && spec.storage == Storage::kPacked,
      .has_row_factors = info.row_factored.has(spec.weight_format)};
  for (const Phase phase : {Phase::kFc1, Phase::kFc2}) {
    MatrixLayout& matrix = layout.matrices[static_cast<int>(phase)];
    matrix.pool_size = info.has_pools ? matrix.steps * pooled_records(phase) : 0;
    matrix.step_bytes = info.step_bytes;
    matrix.codes = layout.expert_bytes;
    matrix.scales = matrix.codes_at(matrix.slabs, 0);
    matrix.factors = matrix.scales_at(0, has_scales ? matrix.steps : 0) +
                     size_t{matrix.pool_size} * kRecordBytes * matrix.slabs;
    matrix.biases = matrix.factors + (layout.has_factors ? 2 * sizeof(float) : 0);
    const size_t row_floats = sizeof(float) * kSlabRows * matrix.slabs;
    matrix.row_factors = matrix.biases + (layout.has_biases ? row_floats : 0);
    layout.expert_bytes =
        round_up<size_t>(matrix.row_factors + (layout.has_row_factors ? row_floats : 0), 256);
  }
  return layout;
}

}  // namespace moe_ep::kernels
