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

  /// With FP8, the scale also holds a magnitude of `largest`.
  static Line encode(bool fp8, std::span<const float> values, float largest = 0) {
    Line line;
    if (fp8) {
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

  /// Line `index` of a row as it was sent. Bytes past the row's end are zeros.
  static Line of_row(const protocol::Call& call, const std::byte* codes, const float* scales,
                     int index) {
    const int byte = index * kLineBytes;
    Line line;
    std::memcpy(line.bytes.data(), codes + byte,
                std::min(kLineBytes, call.layout.row_bytes - byte));
    if (is_fp8(call)) line.scale = scales[index];
    return line;
  }

  static Line load(const protocol::Call& call, const protocol::BlockBuffer& buffer,
                   const protocol::Tile& tile, int token, int index) {
    const size_t place = protocol::line_of(tile, buffer.lines, index) + token;
    const std::byte* from = call.local + buffer.codes + place * kLineBytes;
    Line line;
    for (int byte = 0; byte < kLineBytes; byte += kChunkBytes) {
      std::memcpy(&line.bytes[byte], from + swizzled(token, byte), kChunkBytes);
    }
    if (is_fp8(call)) line.scale = call.local_at<float>(buffer.scales)[place];
    return line;
  }

  void store(const protocol::Call& call, const protocol::BlockBuffer& buffer,
             const protocol::Tile& tile, int token, int index) const {
    const size_t place = protocol::line_of(tile, buffer.lines, index) + token;
    std::byte* to = call.local + buffer.codes + place * kLineBytes;
    for (int byte = 0; byte < kLineBytes; byte += kChunkBytes) {
      std::memcpy(to + swizzled(token, byte), &bytes[byte], kChunkBytes);
    }
    if (is_fp8(call)) call.local_at<float>(buffer.scales)[place] = scale;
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
