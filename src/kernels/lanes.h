// How threads share a row, in code that is written once for the CPU and the GPU.
//
// A `Lanes` has:
//   kCount, index()            this thread, of how many that work in step
//   kChannels                  in each thread's run; the runs of neighbouring lanes adjoin
//   largest(bits, channels)    the largest among the lanes that share a block of `channels`
//   from(lane, value)          that lane's value
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "formats/numbers.h"

namespace moe_ep::kernels {

/// One thread holds whole blocks of channels.
struct OneLane {
  static constexpr int kCount = 1;
  static constexpr int kChannels = formats::kScaleBlock;

  static int index() { return 0; }
  static uint32_t largest(uint32_t bits, int /*channels*/) { return bits; }
  template <class T>
  static T from(int /*lane*/, T value) {
    return value;
  }
};

#ifdef __CUDACC__
/// A warp shares a row, 16 bytes of bf16 a lane.
struct WarpLanes {
  static constexpr int kCount = 32;
  static constexpr int kChannels = 8;

  __device__ static int index() { return static_cast<int>(threadIdx.x % kCount); }
  __device__ static uint32_t largest(uint32_t bits, int channels) {
#pragma unroll
    for (int distance = 1; distance * kChannels < channels; distance *= 2) {
      bits = larger(bits, __shfl_xor_sync(~0U, bits, distance));
    }
    return bits;
  }
  template <class T>
  __device__ static T from(int lane, T value) {
    return __shfl_sync(~0U, value, lane);
  }
};
#endif

}  // namespace moe_ep::kernels
