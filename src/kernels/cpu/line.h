// Activations as the workspace holds them.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "formats/numbers.h"
#include "kernels/job.h"

namespace moe_ep::kernels::cpu {

inline bool is_fp8(const protocol::Call& call) {
  return call.geometry.activation_format == ActivationFormat::kFp8;
}

/// A line of activations: 64 bf16 values, or 128 FP8 codes and their scale.
struct Line {
  std::array<std::byte, kLineBytes> bytes{};
  float scale = 1;

  static int channels(bool fp8) { return fp8 ? kLineBytes : kLineBytes / 2; }

  static Line encode(bool fp8, std::span<const float> values) {
    Line line;
    if (fp8) {
      float largest = 0;
      for (const float value : values) largest = std::fmax(largest, std::fabs(value));
      line.scale = fp8_scale(largest);
      std::ranges::transform(values, line.bytes.begin(), [&](float value) {
        return std::byte{formats::to_e4m3(value / line.scale)};
      });
    } else {
      std::array<uint16_t, kLineBytes / 2> codes{};
      std::ranges::transform(values, codes.begin(), formats::to_bf16);
      std::memcpy(line.bytes.data(), codes.data(), kLineBytes);
    }
    return line;
  }

  static Line load_swizzled(const std::byte* from, int row) {
    Line line;
    for (int byte = 0; byte < kLineBytes; byte += kChunkBytes) {
      std::memcpy(&line.bytes[byte], from + swizzled(row, byte), kChunkBytes);
    }
    return line;
  }

  void store_swizzled(std::byte* to, int row) const {
    for (int byte = 0; byte < kLineBytes; byte += kChunkBytes) {
      std::memcpy(to + swizzled(row, byte), &bytes[byte], kChunkBytes);
    }
  }

  /// Writes the unscaled values.
  void decode(bool fp8, float* to) const {
    static const auto e4m3_values = [] {
      std::array<float, 256> values{};
      for (size_t code = 0; code < values.size(); ++code) values[code] = formats::from_e4m3(code);
      return values;
    }();
    if (fp8) {
      for (const std::byte code : bytes) *to++ = e4m3_values[std::to_integer<size_t>(code)];
    } else {
      std::array<uint16_t, kLineBytes / 2> codes{};
      std::memcpy(codes.data(), bytes.data(), kLineBytes);
      std::ranges::transform(codes, to, formats::from_bf16);
    }
  }
};

}  // namespace moe_ep::kernels::cpu
