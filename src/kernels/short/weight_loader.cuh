// How a warp's weights reach its ring in shared memory, ahead of its products.
#pragma once

#include "kernels/short/share.cuh"

namespace moe_ep::kernels::short_call {

/// Steps that a warp keeps in flight: 64 KB an SM. Its ring has one more.
template <class Steps>
inline constexpr int kDepth = 64 * 1024 / (kWarps<Steps> * Steps::kCodeBytes);

/// For a long share of fc2, where there is room. It keeps HBM busy while fc1's output is awaited.
/// A short one would be loaded whole before its first product.
template <class Steps>
inline constexpr int kFc2Depth = 2 * kDepth<Steps>;

template <class Steps>
MOE_EP_DEVICE bool goes_deep(const Params& params, const Share& share) {
  return share.phase == Phase::kFc2 && params.room.ring_steps > kFc2Depth<Steps> &&
         share.team_steps > 2 * kFc2Depth<Steps>;
}

template <class Steps>
class RingPlace {
 public:
  MOE_EP_DEVICE explicit RingPlace(const Params& params)
      : first_(ptx::shared_address(in_shared(sizeof(Head))) +
               own_thread() / kWarpThreads * params.room.ring_steps * Steps::kBytes),
        last_(first_ + (params.room.ring_steps - 1) * Steps::kBytes),
        place_(first_) {}

  MOE_EP_DEVICE uint32_t take() {
    const uint32_t place = place_;
    place_ = place == last_ ? first_ : place + Steps::kBytes;
    return place;
  }

 private:
  uint32_t first_;
  uint32_t last_;
  uint32_t place_;
};

/// A lane's place in packed weights.
template <class Steps>
class PackedReader {
 public:
  MOE_EP_DEVICE explicit PackedReader(const Params& /*params*/) {}

  MOE_EP_DEVICE void open(const Params& params, const Share& share) {
    matrix_ = params.job.weight_layout.of(share.phase);
    expert_ = share.weights;
  }
  MOE_EP_DEVICE void seek(Position position) {
    const Source source = Steps::source(matrix_, position);
    codes_ = expert_ + source.codes;
    scales_ = expert_ + source.scales;
  }
  /// Copies a step to the warp's room, and moves on to the next.
  MOE_EP_DEVICE void copy(uint32_t to) {
    Steps::copy(to, codes_, scales_);
    codes_ += Steps::kStepBytes;
    scales_ += Steps::scale_stride(matrix_);
  }

 private:
  MatrixLayout matrix_;
  const std::byte* expert_ = nullptr;
  const std::byte* codes_ = nullptr;
  const std::byte* scales_ = nullptr;
};

/// Likewise in weights in place, where it takes a chunk of every fourth row of the warp's strip.
template <class Steps>
class StoredReader {
 public:
  MOE_EP_DEVICE explicit StoredReader(const Params& params) : weights_(in_place(params).weights) {}

  MOE_EP_DEVICE void open(const Params& /*params*/, const Share& share) {
    phase_ = share.phase;
    expert_ = share.expert;
  }
  MOE_EP_DEVICE void seek(Position at) {
    const StoredMatrix& matrix = weights_.of(phase_);
    const int lane = own_lane();
    const SlabRow first{at.half, at.warp, 0, lane / 16, lane / 8 % 2};
    const int channels_left =
        matrix.channels - matrix.first_channel(at.slab) - matrix.channel_strides.of(first);
    const int first_row = matrix.stored_row(at.slab, first);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      // The results of padding rows are dropped, so any row will do for them.
      const SlabRow further = SlabRow::of(4 * i);
      const bool is_padding = matrix.channel_strides.of(further) >= channels_left;
      rows_[i] = matrix.source.codes
                     .line(expert_, is_padding ? 0 : first_row + matrix.row_strides.of(further))
                     .data;
    }
    byte_ = at.step * kLineBytes + lane % 8 * kChunkBytes;
    row_bytes_ = matrix.row_bytes;
    has_whole_pairs_ = matrix.has_whole_pairs;
    if constexpr (Steps::kFp8) {
      scale_ = matrix.scale(expert_, at.slab, lane % kScalesPerStep);
      scale_.address += at.step * scale_.stride;
    }
  }
  MOE_EP_DEVICE void copy(uint32_t to) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int row = 4 * i + own_lane() / 8;
      ptx::copy_16_once(to + row * kLineBytes + swizzled(row, own_lane() % 8 * kChunkBytes),
                        rows_[i] + byte_, byte_ >= row_bytes_, has_whole_pairs_);
    }
    byte_ += kLineBytes;
    if constexpr (Steps::kFp8) {
      ptx::copy_4(to + Steps::kCodeBytes + own_lane() * sizeof(float), scale_.address,
                  own_lane() < kScalesPerStep);
      scale_.address += scale_.stride;
    }
  }

 private:
  static constexpr int kRounds = Steps::kCodeBytes / kCopyBytes;

  const StoredWeights& weights_;
  Phase phase_ = Phase::kFc1;
  int expert_ = 0;
  const std::byte* rows_[kRounds] = {};
  int byte_ = 0;
  int row_bytes_ = 0;
  bool has_whole_pairs_ = false;
  StoredScale scale_{};
};

/// Each `load_next` commits one group of copies, which is empty if there is no step to load. So a
/// step has landed once all but the last depth - 1 groups have.
template <class Steps>
class WeightLoader {
 public:
  MOE_EP_DEVICE explicit WeightLoader(const Params& params) : ring_(params), reader_(params) {}

  MOE_EP_DEVICE void start(const Params& params, const Share& share, int depth) {
    reader_.open(params, share);
    steps_ = params.job.weight_layout.of(share.phase).steps;
    walk_ = Walk<Steps>::of(share, steps_);
    reader_.seek(walk_.position());
#pragma unroll 1
    for (int i = 0; i < depth; ++i) load_next();
  }

  MOE_EP_DEVICE void load_next() {
    if (walk_.left > 0) {
      reader_.copy(ring_.take());
      --walk_.left;
      if (++walk_.step == steps_) {
        walk_.step = 0;
        ++walk_.unit;
        reader_.seek(walk_.position());
      }
    }
    ptx::commit_copies();
  }

 private:
  RingPlace<Steps> ring_;
  std::conditional_t<kInPlace<Steps>, StoredReader<Steps>, PackedReader<Steps>> reader_;
  int steps_ = 0;
  Walk<Steps> walk_;
};

}  // namespace moe_ep::kernels::short_call
