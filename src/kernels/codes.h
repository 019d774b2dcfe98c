// Rows in e4m3, with the scales of a `DispatchFormat`. They round as the fused kernel's tokens do.
#pragma once

#include <cstdint>

#include "kernels/lanes.h"
#include "moe_ep/fleet.h"

namespace moe_ep::kernels {

/// Channels that share a scale, and the bytes of one.
MOE_EP_HD int scale_channels(DispatchFormat format) {
  return format == DispatchFormat::kMxfp8 ? kMxChannels : formats::kScaleBlock;
}
MOE_EP_HD int scale_bytes(DispatchFormat format) {
  return format == DispatchFormat::kMxfp8 ? 1 : 4;
}

/// The codes and scales of a lane's run of channels.
template <class Lanes>
struct Codes {
  /// Rows are a multiple of this many channels.
  struct alignas(8) Eight {
    uint32_t words[2];
  };

  Eight codes[Lanes::kChannels / 8];
  float scales[ceil_div(Lanes::kChannels, kMxChannels)];

  /// Scales of 128 channels also hold a magnitude of `largest`.
  MOE_EP_HD static Codes of(DispatchFormat format, Run<Lanes> run, float largest = 0) {
    Codes result{};
    int blocks = 0;
    if (format == DispatchFormat::kMxfp8) {
      run.template round_blocks<kMxChannels>([&](float amax) {
        const uint8_t byte = mx_scale(false, amax);
        result.scales[blocks++] = formats::from_e8m0(byte);
        const float inverse = formats::from_e8m0(static_cast<uint8_t>(254 - byte));
        return [=](float value) { return value * inverse; };
      });
    } else {
      run.template round_blocks<formats::kScaleBlock>([&](float amax) {
        if (largest > amax) amax = largest;
        float scale = amax == 0 ? 1 : fp8_scale(amax);
        if (format == DispatchFormat::kFp8PowerOfTwo) {
          scale = formats::from_e8m0(formats::to_e8m0(scale));
        }
        result.scales[0] = scale;
#ifdef __CUDA_ARCH__
        return [divisor = Divisor::of(scale)](float v) { return divisor.divide(v); };
#else
        return [=](float value) { return value / scale; };
#endif
      });
    }
    MOE_EP_UNROLL
    for (int i = 0; i < Lanes::kChannels; i += 2) {
      result.codes[i / 8].words[i / 4 % 2] |= two_codes(run.at[i], run.at[i + 1]) << (i % 4 * 8);
    }
    return result;
  }

  /// The run begins at channel `first` of a row of `width`.
  MOE_EP_HD void store(DispatchFormat format, std::byte* row, std::byte* row_scales, int first,
                       int width) const {
    const int block = scale_channels(format);
    MOE_EP_UNROLL
    for (int i = 0; i < Lanes::kChannels; i += 8) {
      const int channel = first + i;
      if (channel >= width) break;
      *reinterpret_cast<Eight*>(row + channel) = codes[i / 8];
      if ((channel & (block - 1)) != 0) continue;
      const float scale = scales[i / kMxChannels];
      if (format == DispatchFormat::kMxfp8) {
        row_scales[channel / kMxChannels] = std::byte{formats::to_e8m0(scale)};
      } else {
        reinterpret_cast<float*>(row_scales)[channel / formats::kScaleBlock] = scale;
      }
    }
  }

  /// What `store` wrote, with zeros past the row's end.
  MOE_EP_HD static Codes load(DispatchFormat format, const std::byte* row,
                              const std::byte* row_scales, int first, int width) {
    Codes result{};
    MOE_EP_UNROLL
    for (int i = 0; i < Lanes::kChannels; i += 8) {
      const int channel = first + i;
      if (channel >= width) break;
      result.codes[i / 8] = *reinterpret_cast<const Eight*>(row + channel);
      const int block = channel / scale_channels(format);
      result.scales[i / kMxChannels] =
          format == DispatchFormat::kMxfp8
              ? formats::from_e8m0(static_cast<uint8_t>(row_scales[block]))
              : reinterpret_cast<const float*>(row_scales)[block];
    }
    return result;
  }

  /// Of codes that were loaded.
  [[nodiscard]] MOE_EP_HD float value(int i) const {
    const auto pair = static_cast<uint16_t>(codes[i / 8].words[i / 4 % 2] >> (i / 2 % 2 * 16));
    return value_in(pair, i % 2) * scales[i / kMxChannels];
  }

  MOE_EP_HD static Run<Lanes> decode(DispatchFormat format, const std::byte* row,
                                     const std::byte* row_scales, int first, int width) {
    const Codes loaded = load(format, row, row_scales, first, width);
    Run<Lanes> run{};
    run.map([&](float /*zero*/, int i) { return loaded.value(i); });
    return run;
  }

 private:
  MOE_EP_HD static float value_in(uint16_t pair, int index) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    float values[2];
    asm("{\n"
        ".reg .b32 both;\n"
        ".reg .b16 low, high;\n"
        "cvt.rn.f16x2.e4m3x2 both, %2;\n"
        "mov.b32 {low, high}, both;\n"
        "cvt.f32.f16 %0, low;\n"
        "cvt.f32.f16 %1, high;\n"
        "}"
        : "=f"(values[0]), "=f"(values[1])
        : "h"(pair));
    return values[index];
#else
    return formats::from_e4m3(static_cast<uint8_t>(pair >> 8 * index));
#endif
  }

  MOE_EP_HD static uint32_t two_codes(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint16_t pair = 0;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return formats::to_e4m3(low) | uint32_t{formats::to_e4m3(high)} << 8;
#endif
  }
};

}  // namespace moe_ep::kernels
