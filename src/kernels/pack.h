// Checkpoint layout to kernel layout, one 16-byte chunk at a time, on the CPU or the GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/numbers.h"
#include "kernels/kernel.h"
#include "kernels/weight_layout.h"

namespace moe_ep::kernels {

/// A [L, rows, columns] view that device code can read.
struct SourceTensor {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t strides[3] = {};

  template <class T>
  [[nodiscard]] MOE_EP_HD T at(int expert, int row, int column) const {
    return static_cast<const T*>(data)[expert * strides[0] + row * strides[1] + column * strides[2]];
  }
  [[nodiscard]] MOE_EP_HD float value(int expert, int row, int column) const {
    return dtype == DType::kFloat32 ? at<float>(expert, row, column)
                                    : formats::from_bf16(at<uint16_t>(expert, row, column));
  }
};

/// Packs one matrix of some experts.
struct MatrixPacker {
  SourceTensor values;
  SourceTensor scales;
  Phase phase = Phase::kFc1;
  WeightFormat format = WeightFormat::kBf16;
  ActivationFormat activation_format = ActivationFormat::kBf16;
  W13Order order = W13Order::kGateUp;
  bool halves_blocked_apart = false;
  int experts = 0;
  int channels = 0;  ///< Outputs: I for fc1, H for fc2.
  int columns = 0;
  MatrixLayout layout;
  size_t expert_bytes = 0;
  std::byte* packed = nullptr;

  static constexpr int kRowChunks = kLineBytes / kChunkBytes;
  static constexpr int kStepChunks = kSlabRows * kRowChunks;

  [[nodiscard]] MOE_EP_HD int64_t steps() const {
    return int64_t{experts} * layout.slabs * layout.steps;
  }

  /// The source's row behind a slab's row, or -1 for padding.
  [[nodiscard]] MOE_EP_HD int source_row(int slab, SlabRow row) const {
    if (phase == Phase::kFc2) {
      const int channel = slab * kSlabRows + row.fc2_channel();
      return channel < channels ? channel : -1;
    }
    const int channel = slab * kFc1SlabChannels + row.fc1_channel(activation_format);
    if (channel >= channels) return -1;
    if (order == W13Order::kInterleaved) return 2 * channel + (row.is_up() ? 1 : 0);
    return row.is_up() == (order == W13Order::kGateUp) ? channels + channel : channel;
  }

  [[nodiscard]] MOE_EP_HD int scale_row(int row) const {
    using formats::kScaleBlock;
    if (!halves_blocked_apart || row < channels) return row / kScaleBlock;
    return ceil_div(channels, kScaleBlock) + (row - channels) / kScaleBlock;
  }

  /// `step_index` is below `steps()`, and `chunk` below kStepChunks.
  MOE_EP_HD void pack(int64_t step_index, int chunk) const {
    const int step = static_cast<int>(step_index % layout.steps);
    const int slab = static_cast<int>(step_index / layout.steps % layout.slabs);
    const int expert = static_cast<int>(step_index / layout.steps / layout.slabs);
    const int row_in_slab = chunk / kRowChunks;
    const int byte = chunk % kRowChunks * kChunkBytes;
    const SlabRow slab_row = SlabRow::of(row_in_slab);
    const int row = source_row(slab, slab_row);
    std::byte* expert_base = packed + expert * expert_bytes;

    struct alignas(kChunkBytes) Chunk {
      uint32_t words[4];
    } result{};
    if (format == WeightFormat::kBf16) {
      const int column = (step * kLineBytes + byte) / 2;
      if (row >= 0 && column < columns) {
        MOE_EP_UNROLL
        for (int i = 0; i < 8; ++i) {
          const uint32_t code = formats::to_bf16(values.value(expert, row, column + i));
          result.words[i / 2] |= code << (i % 2 * 16);
        }
      }
    } else {
      const int column = step * kLineBytes + byte;
      const float scale = row < 0 ? 0.0F : scales.at<float>(expert, scale_row(row), step);
      if (row >= 0 && column < columns) {
        MOE_EP_UNROLL
        for (int i = 0; i < 16; ++i) {
          const uint32_t code = values.dtype == DType::kFloat8E4M3
                                    ? values.at<uint8_t>(expert, row, column + i)
                                    : formats::to_e4m3(values.value(expert, row, column + i) / scale);
          result.words[i / 4] |= code << (i % 4 * 8);
        }
      }
      // The first of the rows that share a scale stores it.
      if (byte == 0 && row_in_slab < 16 && row_in_slab % 4 == 0) {
        auto* step_scales = reinterpret_cast<float*>(expert_base + layout.scales_at(slab, step));
        step_scales[slab_row.scale_index()] = scale;
      }
    }
    const int offset = row_in_slab * kLineBytes + swizzled(row_in_slab, byte);
    *reinterpret_cast<Chunk*>(expert_base + layout.codes_at(slab, step) + offset) = result;
  }
};

/// Queues `packer` on the current GPU. In CUDA builds only.
void pack_on_gpu(const MatrixPacker& packer, Stream stream);

}  // namespace moe_ep::kernels
