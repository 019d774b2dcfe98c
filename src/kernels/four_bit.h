// How 4-bit and 8-bit weights are stored, and how they expand into a thread's wgmma operand.
//
// The GPU runs an encoding's `expand` in its main loop; the CPU reads weights through it too.
//
// In one step, thread `32 * warp + 4 * row + quad` of a warpgroup holds, for each `half` and
// `octet`, slab row `64 * half + 16 * warp + 8 * octet + row`. The step is four products deep.
// Register `2 * upper + octet` of product `depth` holds n neighbouring channels, lowest bits first,
// from channel `n * (8 * depth + 4 * upper + quad)`; n is 2 in bf16 and 4 in FP8.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "formats/numbers.h"

namespace moe_ep::kernels {

inline constexpr int kSlabThreads = 128;
inline constexpr int kStepDepths = 4;

/// The rows of one thread, which the four threads of a quad share.
inline constexpr int kThreadRows = 4;

template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t at[kCount];
};

using Fragment = Words<4>;

namespace bits {

/// Nibble i of `selector` picks byte i of the result from `low` and `high`; with its top bit set,
/// it spreads that byte's sign.
MOE_EP_HD uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#else
  for (int i = 0; i < 4; ++i) {
    const uint32_t choice = selector >> (4 * i);
    const uint32_t byte = ((choice & 4U) != 0 ? high : low) >> (8 * (choice & 3U)) & 0xffU;
    result |= ((choice & 8U) != 0 ? (byte >> 7) * 0xffU : byte) << (8 * i);
  }
#endif
  return result;
}

/// As a dot product, which the GPU runs beside shifts and logic. Expansions are full of those.
MOE_EP_HD uint32_t upper_half(uint32_t value) {
#ifdef __CUDA_ARCH__
  asm("dp2a.lo.u32.u32 %0, %0, 0x100, 0;" : "+r"(value));
  return value;
#else
  return value >> 16;
#endif
}

/// (value & mask) | extra, in one instruction.
MOE_EP_HD uint32_t mask_or(uint32_t value, uint32_t mask, uint32_t extra) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(extra));
  return value;
#else
  return (value & mask) | extra;
#endif
}

/// The bits of `ones` where `mask` has ones, and else of `zeros`, in one instruction.
MOE_EP_HD uint32_t select(uint32_t mask, uint32_t ones, uint32_t zeros) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(ones) : "r"(mask), "r"(zeros));
  return ones;
#else
  return (ones & mask) | (zeros & ~mask);
#endif
}

/// On pairs of bf16, for which sm_80 has no other arithmetic. It keeps subnormals. On the host, the
/// results must be exact in fp32.
MOE_EP_HD uint32_t multiply_add(uint32_t pair, uint32_t factors, uint32_t addends) {
#ifdef __CUDA_ARCH__
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
  return pair;
#else
  const auto one = [&](int shift) -> uint32_t {
    // In double, where no operand is subnormal, and so slow.
    const auto of = [&](uint32_t both) { return double{formats::from_bf16(both >> shift)}; };
    return formats::to_bf16(static_cast<float>(of(pair) * of(factors) + of(addends)));
  };
  return one(0) | one(16) << 16;
#endif
}

/// Value `which` of a pair of bf16, twice. On Hopper this folds into the arithmetic that takes it.
MOE_EP_HD uint32_t both(uint32_t pair, int which) {
#ifdef __CUDA_ARCH__
  if (which == 0) {
    asm("{.reg .b16 s, t; mov.b32 {s, t}, %0; mov.b32 %0, {s, s};}" : "+r"(pair));
  } else {
    asm("{.reg .b16 s, t; mov.b32 {t, s}, %0; mov.b32 %0, {s, s};}" : "+r"(pair));
  }
  return pair;
#else
  return (pair >> (16 * which) & 0xffffU) * 0x10001U;
#endif
}

/// Both bf16 values of `pair`, times value `which` of `scales`.
MOE_EP_HD uint32_t scale_pair(uint32_t pair, uint32_t scales, int which) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
  return multiply_add(pair, permute(scales, 0, which == 0 ? 0x1010 : 0x3232), 0x80008000U);
#elif defined(__CUDA_ARCH__)
  // Written as a move of halves, the choice of scale folds into the product.
  if (which == 0) {
    asm("{.reg .b16 s, t; .reg .b32 both; mov.b32 {s, t}, %1; mov.b32 both, {s, s};"
        " mul.rn.bf16x2 %0, %0, both;}"
        : "+r"(pair)
        : "r"(scales));
  } else {
    asm("{.reg .b16 s, t; .reg .b32 both; mov.b32 {t, s}, %1; mov.b32 both, {s, s};"
        " mul.rn.bf16x2 %0, %0, both;}"
        : "+r"(pair)
        : "r"(scales));
  }
  return pair;
#else
  const float scale = formats::from_bf16(scales >> (16 * which));
  return formats::to_bf16(formats::from_bf16(pair) * scale) |
         uint32_t{formats::to_bf16(formats::from_bf16(pair >> 16) * scale)} << 16;
#endif
}

/// Both bf16 values of `pair`, less 136.
MOE_EP_HD uint32_t less_136(uint32_t pair) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
  return multiply_add(pair, 0x3f803f80U, 0xc308c308U);
#elif defined(__CUDA_ARCH__)
  asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x43084308U));
  return pair;
#else
  return formats::to_bf16(formats::from_bf16(pair) - 136) |
         uint32_t{formats::to_bf16(formats::from_bf16(pair >> 16) - 136)} << 16;
#endif
}

}  // namespace bits

/// One step of one slab, 64 channels, that expands to bf16. A word of codes is one product's.
template <int kScaleWords>
struct Bf16Step {
  using Scales = Words<kScaleWords>;
  using Codes = Words<kStepDepths>;  ///< A thread's of one half.

  Codes codes[2][kSlabThreads];     ///< [half][thread]
  Scales scales[kSlabThreads / 4];  ///< [thread / 4]

  [[nodiscard]] MOE_EP_HD Codes load(int half, int thread) const { return codes[half][thread]; }
  MOE_EP_HD void store(int half, int thread, const Codes& own) { codes[half][thread] = own; }

  /// The word that holds register `index` of a product.
  MOE_EP_HD static uint32_t& word_of(Codes& own, int depth, int /*index*/) { return own.at[depth]; }
};

/// Likewise with 8-bit codes, of which a product has two words. They lie in runs of two products.
struct ByteStep {
  using Scales = Words<2>;
  struct Codes {
    Words<2> at[kStepDepths];

    MOE_EP_HD static Codes of(Words<4> low, Words<4> high) {
      return {{{{low.at[0], low.at[1]}},
               {{low.at[2], low.at[3]}},
               {{high.at[0], high.at[1]}},
               {{high.at[2], high.at[3]}}}};
    }
  };

  Words<4> codes[2][2][kSlabThreads];  ///< [half][run][thread]
  Scales scales[kSlabThreads / 4];

  [[nodiscard]] MOE_EP_HD Codes load(int half, int thread) const {
    return Codes::of(codes[half][0][thread], codes[half][1][thread]);
  }
  MOE_EP_HD void store(int half, int thread, const Codes& own) {
    for (int i = 0; i < 2 * kStepDepths; ++i)
      codes[half][i / 4][thread].at[i % 4] = own.at[i / 2].at[i % 2];
  }
  MOE_EP_HD static uint32_t& word_of(Codes& own, int depth, int index) {
    return own.at[depth].at[index / 2];
  }
};

/// Moves e2m1's sign and magnitude to bits 15 and 8..6, which as bf16 is the value times 2^-126.
/// In each 16 bits of `word`, the four registers' signs are bits 15, 12, 14 and 13, and their
/// magnitudes start at bits 6, 3, 0 and 9.
MOE_EP_HD Fragment e2m1_as_bf16(uint32_t word) {
  constexpr uint32_t kValue = 0x81c081c0;
  return {{word & kValue, word << 3 & kValue, (word & 0x40074007U) * (64 + 2) & kValue,
           bits::mask_or(word >> 3, 0x01c001c0, word << 2 & 0x80008000U)}};
}

/// `scales` is a pair of bf16, by octet.
MOE_EP_HD Fragment scale_fragment(Fragment values, uint32_t scales) {
  MOE_EP_UNROLL
  for (int i = 0; i < 4; ++i) values.at[i] = bits::scale_pair(values.at[i], scales, i % 2);
  return values;
}

/// One step of one slab, 128 channels, that expands to e4m3. Each row has a scale of its own, which
/// multiplies the step's partial sum.
///
/// A word of codes is one row's part of one product. Its value e (register `upper` = e / 4, byte
/// e % 4) has a 3-bit selector at bit 4e, and its sign at bit 8 * (e % 4) + (e < 4 ? 7 : 3).
struct Fp8Step {
  Words<kStepDepths> codes[2][2][kSlabThreads];  ///< [half][octet][thread]
  Words<kThreadRows> scales[kSlabThreads / 4];   ///< [thread / 4], word `2 * half + octet`
};

inline constexpr uint32_t kSelectorBits = 0x77777777;

}  // namespace moe_ep::kernels
