// How a warp's weights reach its ring in shared memory, ahead of its products.
#pragma once

#include "kernels/short/share.cuh"

namespace moe_ep::kernels::short_call {

/// Steps that a warp keeps in flight: 64 KB an SM. Its ring has one more.
template <class Steps>
inline constexpr int kDepth = 4096 / Steps::kCodeBytes;

/// For a long share of fc2, where there is room. It keeps HBM busy while fc1's output is awaited.
/// A short one would be loaded whole before its first product.
template <class Steps>
inline constexpr int kFc2Depth = 2 * kDepth<Steps>;

template <class Steps>
MOE_EP_DEVICE bool goes_deep(const Launch& launch, const Share& share) {
  return share.phase == Phase::kFc2 && launch.ring_steps > kFc2Depth<Steps> &&
         share.team_steps > 2 * kFc2Depth<Steps>;
}

template <class Steps>
class RingPlace {
 public:
  MOE_EP_DEVICE explicit RingPlace(const Launch& launch)
      : first_(ptx::shared_address(in_shared(sizeof(Head))) +
               own_thread() / kWarpThreads * launch.ring_steps * Steps::kBytes),
        last_(first_ + (launch.ring_steps - 1) * Steps::kBytes),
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

/// Each `feed` commits one group of copies, which is empty if there is no step to load. So a step
/// has landed once all but the last depth - 1 groups have.
template <class Steps>
class Feeder {
 public:
  MOE_EP_DEVICE explicit Feeder(const Launch& launch) : ring_(launch) {}

  MOE_EP_DEVICE void start(const Job& job, const Share& share, int depth) {
    matrix_ = job.weight_layout.of(share.phase);
    expert_ = share.weights;
    walk_ = Walk<Steps>::of(share, matrix_.steps);
    seek();
#pragma unroll 1
    for (int i = 0; i < depth; ++i) feed();
  }

  MOE_EP_DEVICE void feed() {
    if (walk_.left > 0) {
      Steps::copy(ring_.take(), codes_, scales_);
      advance();
    }
    ptx::commit_copies();
  }

 private:
  MOE_EP_DEVICE void seek() {
    const Source source = Steps::source(matrix_, walk_.position());
    codes_ = expert_ + source.codes;
    scales_ = expert_ + source.scales;
  }
  MOE_EP_DEVICE void advance() {
    --walk_.left;
    codes_ += Steps::kStepBytes;
    scales_ += Steps::scale_stride(matrix_);
    if (++walk_.step == matrix_.steps) {
      walk_.step = 0;
      ++walk_.unit;
      seek();
    }
  }

  RingPlace<Steps> ring_;
  MatrixLayout matrix_;
  const std::byte* expert_ = nullptr;
  const std::byte* codes_ = nullptr;
  const std::byte* scales_ = nullptr;
  Walk<Steps> walk_;
};

}  // namespace moe_ep::kernels::short_call
