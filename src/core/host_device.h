// Marks code that the CPU back end and the GPU kernels share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define MOE_EP_HD __host__ __device__ __forceinline__
#else
#define MOE_EP_HD inline
#endif

#ifdef __CUDA_ARCH__
#define MOE_EP_UNROLL _Pragma("unroll")
#define MOE_EP_NO_UNROLL _Pragma("unroll 1")
#else
#define MOE_EP_UNROLL
#define MOE_EP_NO_UNROLL
#endif

namespace moe_ep {

template <class T>
MOE_EP_HD constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
MOE_EP_HD constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::min and std::max take references, which device code cannot bind to host constants.
template <class T>
MOE_EP_HD constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MOE_EP_HD constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

/// The last of `count` segments that starts at or before `index`. `start_of` ascends from 0.
template <class StartOf>
MOE_EP_HD int segment_by(int count, int index, StartOf start_of) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (start_of(middle) <= index) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

MOE_EP_HD int segment_of(const int* starts, int count, int index) {
  return segment_by(count, index, [=](int segment) { return starts[segment]; });
}

}  // namespace moe_ep
