// Where the weight warp copies a tile's steps from. A source has:
//
//   Source(params, tile, own_slab)   by the whole warp; `own_slab` is the first that it loads
//   kScaleBytes                      what `copy_scales` adds to the stage's bytes, for each slab
//   step_bytes()                     of a slab
//   window_slabs(params, tile)       see `Format::kWindowSlabs`
//   gather_scales(ring)              by the whole warp, before the stage's bytes are announced
//   copy(ring, slab, ...)            by one lane; `slab` counts from `own_slab`
//   copy_to_pair(ring, own_slab, ...), copy_scales(ring, slabs)   likewise
//   advance(steps)
//   prefetch(params, expert, slab, piece)   brings a piece of an fc1 slab to L2
#pragma once

#include "kernels/fused/in_place.cuh"

namespace moe_ep::kernels::sm90 {

using namespace fused;

inline constexpr int kPrefetchBytes = kOperandStepBytes;

/// Through a shuffle, which lets the compiler keep the value in a uniform register.
template <class Value>
MOE_EP_DEVICE Value agreed(Value value) {
  return __shfl_sync(kAllLanes, value, 0);
}

/// Each stage of a slab is one bulk copy.
template <class Format>
class PackedSource {
 public:
  static constexpr int kScaleBytes = Format::kSlabScaleBytes;

  MOE_EP_DEVICE PackedSource(const Params& params, const Tile& tile, int own_slab) {
    const MatrixLayout& matrix = params.job.weight_layout.of(tile.phase);
    const auto expert = reinterpret_cast<uint64_t>(params.job.weights_of(tile));
    uint64_t codes = expert + matrix.codes_at(tile.first_slab, 0);
    if constexpr (kHasCache<Format>) {
      if (tile.cache_slot != 0) {
        codes = reinterpret_cast<uint64_t>(
            Format::cached_weights(params.job, tile, tile.cache_slot - 1));
      }
      step_bytes_ = agreed(tile.cache_slot != 0 ? Format::kSlabStepBytes : matrix.step_bytes);
    }
    slab_bytes_ = agreed(matrix.steps) * step_bytes_;
    codes_ = agreed(codes) + own_slab * slab_bytes_;
    scales_ = agreed(expert + matrix.scales_at(tile.first_slab, 0));
    scale_stride_ = agreed(matrix.slabs) * kScaleBytes;
  }

  [[nodiscard]] MOE_EP_DEVICE int step_bytes() const { return step_bytes_; }

  MOE_EP_DEVICE static int window_slabs(const Params& /*params*/, const Tile& /*tile*/) {
    return Format::kWindowSlabs;
  }

  MOE_EP_DEVICE void gather_scales(const RingCursor<Format>& /*ring*/) const {}

  MOE_EP_DEVICE void copy(const RingCursor<Format>& ring, int slab, int bytes,
                          uint64_t policy) const {
    ptx::copy_bulk(ring.slab_address(slab), codes_ + slab * slab_bytes_, bytes, ring.landed(),
                   policy);
  }
  MOE_EP_DEVICE void copy_to_pair(const RingCursor<Format>& ring, int own_slab, int bytes) const {
    ptx::copy_bulk_to_pair(ring.slab_address(own_slab), codes_, bytes, ring.landed());
  }
  MOE_EP_DEVICE void copy_scales(const RingCursor<Format>& ring, int slabs) const {
    if constexpr (kScaleBytes > 0) {
      const auto* to = control_block<Format>().scratch.weight_scales[ring.stage()];
      ptx::copy_bulk(ptx::shared_address(to), scales_, slabs * kScaleBytes, ring.landed(),
                     ptx::evict_normal_policy());
    }
  }

  MOE_EP_DEVICE void advance(int steps) {
    codes_ += static_cast<uint32_t>(steps * step_bytes_);
    scales_ += static_cast<uint32_t>(steps * scale_stride_);
  }

  MOE_EP_DEVICE static void prefetch(const Params& params, uint32_t expert, int slab, int piece) {
    const Job& job = params.job;
    const MatrixLayout& matrix = job.weight_layout.of(Phase::kFc1);
    const int offset = piece * kPrefetchBytes;
    ptx::prefetch_bulk_to_l2(
        job.weights + expert * job.weight_layout.expert_bytes + matrix.codes_at(slab, 0) + offset,
        smaller(kPrefetchBytes, matrix.steps * Format::kSlabStepBytes - offset));
  }

 private:
  uint64_t codes_;
  uint64_t scales_;
  int step_bytes_ = Format::kSlabStepBytes;
  int slab_bytes_;
  int scale_stride_;
};

/// Each step of a slab is two boxes of tensor maps. A lane copies each scale.
template <class Format>
class StoredSource {
 public:
  static constexpr int kScaleBytes = 0;

  MOE_EP_DEVICE StoredSource(const Params& params, const Tile& tile, int own_slab) {
    const int phase = agreed(static_cast<int>(tile.phase));
    const InPlaceParams& all = in_place(params);
    const StoredMatrix& matrix = all.weights.matrices[phase];
    const int expert = agreed(tile.expert);
    const int first_slab = agreed(tile.first_slab);
    maps_ = all.maps[phase];
    rules_ = all.boxes[phase];
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      corners_[slab] =
          BoxCorner::of<kStorage>(matrix, rules_, expert, first_slab + own_slab + slab);
    }
    if constexpr (kScaled) {
      const int lane = lane_id();
      scale_ = matrix.scale(expert, first_slab + lane / kScalesPerStep % 2, lane % kScalesPerStep);
    }
  }

  MOE_EP_DEVICE static int step_bytes() { return Format::kSlabStepBytes; }

  MOE_EP_DEVICE static int window_slabs(const Params& params, const Tile& tile) {
    return agreed(in_place(params).windows[static_cast<int>(tile.phase)] * Format::kWindowSlabs);
  }

  MOE_EP_DEVICE void gather_scales(const RingCursor<Format>& ring) const {
    if constexpr (kScaled) {
      const auto* to = control_block<Format>().scratch.weight_scales[ring.stage()];
      if (const int lane = lane_id(); lane < 2 * kScalesPerStep) {
        ptx::copy_4(ptx::shared_address(to) + lane * sizeof(float), scale_.address);
        ring.landed().arrive_after_copies();
      }
      __syncwarp();
    }
  }

  MOE_EP_DEVICE void copy(const RingCursor<Format>& ring, int slab, int /*bytes*/,
                          uint64_t policy) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::copy_box(ring.slab_address(slab) + half * kBoxBytes, maps_ + half, corner(slab, half).at,
                    ring.landed(), policy);
    }
  }
  MOE_EP_DEVICE void copy_to_pair(const RingCursor<Format>& ring, int own_slab,
                                  int /*bytes*/) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::copy_box_to_pair(ring.slab_address(own_slab) + half * kBoxBytes, maps_ + half,
                            corner(0, half).at, ring.landed());
    }
  }
  MOE_EP_DEVICE void copy_scales(const RingCursor<Format>& /*ring*/, int /*slabs*/) const {}

  MOE_EP_DEVICE void advance(int steps) {
    step_ += steps;
    if constexpr (kScaled) scale_.address += steps * scale_.stride;
  }

  MOE_EP_DEVICE static void prefetch(const Params& params, uint32_t expert, int slab, int piece) {
    const InPlaceParams& all = in_place(params);
    const auto first = BoxCorner::of<kStorage>(all.weights.of(Phase::kFc1), all.boxes[0],
                                               static_cast<int>(expert), slab);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::prefetch_box_to_l2(&all.maps[0][half],
                              first.template moved<kStorage>(all.boxes[0], piece, half).at);
    }
  }

 private:
  static constexpr Storage kStorage = Format::kStorage;
  static constexpr bool kScaled = Format::kSlabScaleBytes > 0;
  static_assert(Format::kStageSteps == 1 && Format::kSlabStepBytes == kPrefetchBytes);

  [[nodiscard]] MOE_EP_DEVICE BoxCorner corner(int slab, int half) const {
    return corners_[slab].template moved<kStorage>(rules_, step_, half);
  }

  const TensorMap* maps_;
  BoxRules rules_;
  BoxCorner corners_[2];
  StoredScale scale_{};
  int step_ = 0;
};

template <class Format>
using WeightSource =
    std::conditional_t<kInPlace<Format>, StoredSource<Format>, PackedSource<Format>>;

}  // namespace moe_ep::kernels::sm90
