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
#include "kernels/activation.h"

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

inline constexpr int kMxChannels = 32;

MOE_EP_HD float quotient(float value, float divisor) { return Divisor::of(divisor).divide(value); }

/// In e8m0.
MOE_EP_HD uint8_t mx_scale(bool e5m2, float amax) {
  return formats::to_e8m0(quotient(amax, e5m2 ? formats::kE5m2Max : formats::kE4m3Max));
}

/// A lane's neighbouring channels.
template <class Lanes>
struct Run {
  float at[Lanes::kChannels];

  [[nodiscard]] MOE_EP_HD float value(int i) const { return at[i]; }

  /// Replaces each value by `change(value, index)`.
  template <class Change>
  MOE_EP_HD void map(Change change) {
    MOE_EP_UNROLL
    for (int i = 0; i < Lanes::kChannels; ++i) at[i] = change(at[i], i);
  }

  /// For each block of channels, `rule(amax)` gives the function that rounds its values.
  template <int kBlock, class Rule>
  MOE_EP_HD void round_blocks(Rule rule) {
    constexpr int kOwn = smaller(kBlock, Lanes::kChannels);
    MOE_EP_UNROLL
    for (int first = 0; first < Lanes::kChannels; first += kOwn) {
      // Magnitudes order as their bits do, and NaN then wins, where fmaxf would drop it.
      uint32_t amax = 0;
      MOE_EP_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        amax = larger(amax, formats::float_bits(at[first + i]) & 0x7fffffffU);
      }
      const auto round = rule(formats::bits_float(Lanes::largest(amax, kBlock)));
      MOE_EP_UNROLL
      for (int i = 0; i < kOwn; ++i) at[first + i] = round(at[first + i]);
    }
  }
};

/// Eight channels in bf16. Rows are whole chunks.
struct alignas(16) Bf16Chunk {
  static constexpr int kChannels = 8;

  uint16_t at[kChannels];

  MOE_EP_HD static Bf16Chunk of(const float* values) {
    Bf16Chunk chunk{};
    MOE_EP_UNROLL
    for (int i = 0; i < kChannels; ++i) chunk.at[i] = formats::to_bf16(values[i]);
    return chunk;
  }
};

/// The run from channel `first` of a bf16 row, with zeros past its `width`.
template <class Lanes>
MOE_EP_HD Run<Lanes> load_run(const uint16_t* row, int first, int width) {
  Run<Lanes> run{};
  MOE_EP_UNROLL
  for (int offset = 0; offset < Lanes::kChannels; offset += Bf16Chunk::kChannels) {
    if (first + offset >= width) break;
    const Bf16Chunk chunk = *reinterpret_cast<const Bf16Chunk*>(row + first + offset);
    MOE_EP_UNROLL
    for (int i = 0; i < Bf16Chunk::kChannels; ++i)
      run.at[offset + i] = formats::from_bf16(chunk.at[i]);
  }
  return run;
}

template <class Lanes>
MOE_EP_HD void store_run(const Run<Lanes>& run, void* row, int first, int width) {
  MOE_EP_UNROLL
  for (int offset = 0; offset < Lanes::kChannels; offset += Bf16Chunk::kChannels) {
    if (first + offset >= width) break;
    static_cast<Bf16Chunk*>(row)[(first + offset) / Bf16Chunk::kChannels] =
        Bf16Chunk::of(&run.at[offset]);
  }
}

}  // namespace moe_ep::kernels
