// Scalar number formats, for host and device. Casts round to nearest even.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/host_device.h"

namespace moe_ep::formats {

inline constexpr float kE4m3Max = 448.0F;
inline constexpr float kE5m2Max = 57344.0F;
inline constexpr float kE2m1Max = 6.0F;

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

MOE_EP_HD float from_fp16(uint16_t code) {
  const uint32_t magnitude = code & 0x7fffU;
  const uint32_t sign = (code & 0x8000U) << 16;
  if (magnitude >= 0x7c00) return bits_float(sign | 0x7f800000U | (magnitude << 13));
  if (magnitude >= 0x400) return bits_float(sign | ((magnitude << 13) + (112U << 23)));
  return bits_float(sign | float_bits(static_cast<float>(magnitude) * 0x1p-24F));
}

MOE_EP_HD uint16_t to_fp16(float value) {
  const uint32_t sign = (float_bits(value) >> 16) & 0x8000U;
  const uint32_t bits = float_bits(value) & 0x7fffffffU;
  if (bits > 0x7f800000U) return 0x7fff;
  const float magnitude = bits_float(bits);
  uint32_t code = 0x7c00;
  if (magnitude < 0x1p-14F) {
    code = static_cast<uint32_t>(rintf(magnitude * 0x1p24F));
  } else if (magnitude < 0x1p16F) {
    code = (bits - (112U << 23) + 0xfffU + ((bits >> 13) & 1U)) >> 13;
  }
  return static_cast<uint16_t>(sign | code);
}

MOE_EP_HD float from_e5m2(uint8_t code) { return from_fp16(static_cast<uint16_t>(code << 8)); }

/// Saturates at 57344, infinities included; NaN stays NaN.
MOE_EP_HD uint8_t to_e5m2(float value) {
  const uint32_t sign = (float_bits(value) >> 24) & 0x80U;
  const uint32_t bits = float_bits(value) & 0x7fffffffU;
  if (bits > 0x7f800000U) return 0x7f;
  const float magnitude = bits_float(bits);
  uint32_t code = 0x7b;
  if (magnitude < 0x1p-14F) {
    code = static_cast<uint32_t>(rintf(magnitude * 0x1p16F));
  } else if (magnitude < kE5m2Max) {
    code = (bits - (112U << 23) + 0xfffffU + ((bits >> 21) & 1U)) >> 21;
  }
  return static_cast<uint8_t>(sign | code);
}

/// Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6; bit 3 is the sign.
MOE_EP_HD float from_e2m1(uint8_t code) {
  const uint32_t halves = (0xc8643210U >> (4 * (code & 7U))) & 15U;
  return bits_float(((code & 8U) << 28) | float_bits(static_cast<float>(halves) * 0.5F));
}

/// Saturates at 6. The format has no NaN.
MOE_EP_HD uint8_t to_e2m1(float value) {
  const uint32_t sign = (float_bits(value) >> 28) & 8U;
  const uint32_t bits = float_bits(value) & 0x7fffffffU;
  const float magnitude = bits_float(bits);
  uint32_t code = 7;
  if (magnitude < 1) {
    code = static_cast<uint32_t>(rintf(magnitude * 2));
  } else if (magnitude < kE2m1Max) {
    code = (bits - (126U << 23) + 0x1fffffU + ((bits >> 22) & 1U)) >> 22;
  }
  return static_cast<uint8_t>(sign | code);
}

/// 2^(code - 127); 255 is NaN.
MOE_EP_HD float from_e8m0(uint8_t code) {
  if (code == 0xff) return bits_float(0x7fc00000U);
  return code == 0 ? 0x1p-127F : bits_float(uint32_t{code} << 23);
}

/// The smallest power of two that is at least `value`, which is not negative.
MOE_EP_HD uint8_t to_e8m0(float value) {
  if (value <= 0x1p-127F) return 0;
  return static_cast<uint8_t>(smaller(((float_bits(value) & 0x7fffffffU) + 0x7fffffU) >> 23, 255U));
}

}  // namespace moe_ep::formats
