// Weights that kernels read where their owner keeps them. See "Weights in place" in docs/kernel.md.
//
// A matrix is cut into the same slabs and steps as a packed one, and each step is gathered as it is
// loaded. Gate and up take the octets in the order in which they are stored.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/matrix.h"
#include "kernels/weight_layout.h"

namespace moe_ep::kernels {

/// What each field of a SlabRow adds to a count of channels, or of stored rows.
struct SlabStrides {
  int half = 0;
  int warp = 0;
  int octet = 0;
  int quad = 0;
  int odd = 0;

  [[nodiscard]] MOE_EP_HD int of(SlabRow place) const {
    return half * place.half + warp * place.warp + octet * place.octet + quad * place.quad +
           odd * place.odd;
  }
};

/// 16 bytes of a step. Padding is zeros, and its address must not be read.
struct StoredChunk {
  const std::byte* address;
  bool is_padding;
};

/// Where a scale of the first step lies, and the bytes to the next step's.
struct StoredScale {
  const std::byte* address;
  int64_t stride;
};

/// A scale that changes nothing, where kernels can load it as they do any other.
MOE_EP_HD StoredScale unit_scale() {
#ifdef __CUDA_ARCH__
  static __device__ float one = 1;
#else
  static const float one = 1;
#endif
  return {reinterpret_cast<const std::byte*>(&one), 0};
}

/// w13 or w2. Its rows are output channels, however it lies in memory.
struct StoredMatrix {
  formats::Matrix source;
  Phase phase = Phase::kFc1;
  bool has_gate = false;
  int channels = 0;      ///< Output channels: with a gate, half of the rows.
  int channel_rows = 1;  ///< 2 if gate and up are interleaved.
  int row_bytes = 0;
  /// Whether each row starts on a pair of lines. HBM is best read 256 bytes at a time.
  bool has_whole_pairs = false;
  SlabStrides channel_strides;
  SlabStrides row_strides;

  [[nodiscard]] MOE_EP_HD int first_channel(int slab) const {
    return phase == Phase::kFc2 ? slab * kSlabRows
                                : fc1_channel_set(has_gate, slab, 0) * kFc1SlabChannels;
  }
  [[nodiscard]] MOE_EP_HD int first_row(int slab) const {
    return first_channel(slab) * channel_rows;
  }
  [[nodiscard]] MOE_EP_HD bool is_padding(int slab, SlabRow place) const {
    return first_channel(slab) + channel_strides.of(place) >= channels;
  }
  [[nodiscard]] MOE_EP_HD int stored_row(int slab, SlabRow place) const {
    return first_row(slab) + row_strides.of(place);
  }

  /// Chunk `chunk` of line `line` of a step, before the swizzle. In a step of Storage::kColumns,
  /// each half has a line for each of 64 input channels, which holds that half's 64 rows.
  template <Storage kStorage>
  [[nodiscard]] MOE_EP_HD StoredChunk chunk(int expert, int slab, int step, int line,
                                            int chunk) const {
    if constexpr (kStorage == Storage::kRows) {
      const SlabRow place = SlabRow::of(line);
      const int byte = step * kLineBytes + chunk * kChunkBytes;
      return {source.codes.line(expert, stored_row(slab, place)).data + byte,
              is_padding(slab, place) || byte >= row_bytes};
    } else {
      const SlabRow place = SlabRow::of(line / 64 * 64 + chunk * 8);
      const int column = step * 64 + line % 64;
      const formats::Line row = source.codes.line(expert, stored_row(slab, place));
      return {row.data + column * row.stride,
              is_padding(slab, place) || column >= source.columns()};
    }
  }

  /// The scale of FP8 rows with this SlabRow::scale_index. Padding borrows the first row's.
  [[nodiscard]] MOE_EP_HD StoredScale scale(int expert, int slab, int index) const {
    const SlabRow place{.octet = index % 2, .quad = index / 2 * 2};
    if (source.group_shift == formats::kWholeRowShift) return unit_scale();
    if (source.scales.rows == 0) return {source.factors.line(expert, place.octet).data, 0};
    const int row = is_padding(slab, place) ? 0 : stored_row(slab, place);
    // Matrix::scale_row, without its divisions.
    const int apart =
        row < source.section_rows ? 0 : -source.section_rows & (formats::kScaleBlock - 1);
    const formats::Line scales = source.scales.line(
        expert, static_cast<int>(static_cast<uint32_t>(row + apart) / formats::kScaleBlock));
    return {scales.data, scales.stride};
  }

  /// If each row has one scale. Padding borrows the first row's.
  [[nodiscard]] MOE_EP_HD const float* row_factor(int expert, int slab, int row) const {
    const SlabRow place = SlabRow::of(row);
    const int stored = is_padding(slab, place) ? 0 : stored_row(slab, place);
    return &source.scales.line(expert, stored).element<float>(0);
  }

  [[nodiscard]] MOE_EP_HD bool has_biases() const { return source.biases.rows != 0; }

  /// If it has biases. 0 for padding.
  [[nodiscard]] MOE_EP_HD float bias(int expert, int slab, int row) const {
    const SlabRow place = SlabRow::of(row);
    if (is_padding(slab, place)) return 0;
    const formats::Line bias = source.biases.line(expert, stored_row(slab, place));
    return bias.number == formats::Number::kFloat32 ? bias.element<float>(0)
                                                    : formats::from_bf16(bias.element<uint16_t>(0));
  }
};

struct StoredWeights {
  StoredMatrix matrices[2];
  bool up_is_first = false;  ///< fc1's octets must be swapped before the activation.

  [[nodiscard]] MOE_EP_HD const StoredMatrix& of(Phase phase) const {
    return matrices[static_cast<int>(phase)];
  }
};

/// How kernels on the spec's device would read `pack`, which has been validated in the spec's
/// format and order. Throws ConfigError if they cannot.
[[nodiscard]] Storage storage_of(const KernelSpec& spec, const WeightPack& pack);

/// For a pack of the spec's storage.
[[nodiscard]] StoredWeights stored_weights(const KernelSpec& spec, const WeightPack& pack);

}  // namespace moe_ep::kernels
