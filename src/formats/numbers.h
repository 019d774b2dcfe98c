// Scalar number formats, for host and device. Casts round to nearest even.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/host_device.h"

namespace moe_ep::formats {

inline constexpr float kE4m3Max = 448.0F;

/// Channels, and weight rows, that share one scale in block FP8.
inline constexpr int kScaleBlock = 128;

MOE_EP_HD uint32_t float_bits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

MOE_EP_HD float bits_float(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

MOE_EP_HD float from_bf16(uint16_t code) { return bits_float(uint32_t{code} << 16); }

MOE_EP_HD uint16_t to_bf16(float value) {
  const uint32_t bits = float_bits(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fff;
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

MOE_EP_HD float from_e4m3(uint8_t code) {
  const uint32_t magnitude = code & 0x7fU;
  const uint32_t sign = (code & 0x80U) << 24;
  if (magnitude == 0x7f) return bits_float(0x7fc00000U);
  if (magnitude < 8) return bits_float(sign | float_bits(static_cast<float>(magnitude) * 0x1p-9F));
  return bits_float(sign | ((magnitude << 20) + (120U << 23)));
}

/// Saturates at 448, infinities included; NaN stays NaN.
MOE_EP_HD uint8_t to_e4m3(float value) {
  const uint32_t sign = (float_bits(value) >> 24) & 0x80U;
  const uint32_t bits = float_bits(value) & 0x7fffffffU;
  if (bits > 0x7f800000U) return 0x7f;
  const float magnitude = bits_float(bits);
  uint32_t code = 0x7e;
  if (magnitude < 0x1p-6F) {
    code = static_cast<uint32_t>(rintf(magnitude * 0x1p9F));
  } else if (magnitude < kE4m3Max) {
    code = (bits - (120U << 23) + 0x7ffffU + ((bits >> 20) & 1U)) >> 20;
  }
  return static_cast<uint8_t>(sign | code);
}

}  // namespace moe_ep::formats
