// One warp's products for one step of a slab, as mma.sync takes them.
//
// A warp holds the rows that it would hold in wgmma (see four_bit.h), so the packed weights and the
// epilogues serve both. The instructions come from a `Warp`, which tests emulate on the CPU:
//   load_matrices(row)                        ldmatrix.x4, with this lane's row of 16 bytes
//   load_transposed(row)                      likewise with .trans, for transposed weights alone
//   multiply<kType>(sums, rows, low, high)    mma.m16n8k16, into four floats
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/encodings/all.h"

namespace moe_ep::kernels::sm80 {

inline constexpr int kBlockTokens = protocol::kLeastBlockCapacity;

/// `[half][4j + 2 * octet + c]` belongs to token 8j + 2 * (lane % 4) + c.
using Sums = float[2][kBlockTokens / 2];

enum class OperandType : uint8_t { kBf16, kFp16 };

/// A step's tokens. There is room for a multiple of 16, whatever the padding holds.
struct TokenStep {
  const std::byte* lines;  ///< Swizzled.
  const float* scales;     ///< With FP8 activations.
  int count;
};

/// Registers that hold a step of a thread's rows, by half and depth.
using StepFragments = Fragment[2][kStepDepths];

/// Reads weights that are stored as swizzled lines.
template <class Warp>
MOE_EP_HD void load_lines(Warp& warp, const std::byte* lines, int thread, StepFragments& to) {
  const int row = thread / 32 * 16 + thread % 16;
  MOE_EP_UNROLL
  for (int i = 0; i < 2 * kStepDepths; ++i) {
    const int half = i / kStepDepths;
    const int depth = i % kStepDepths;
    const int byte = swizzled(row, (2 * depth + thread / 16 % 2) * kChunkBytes);
    to[half][depth] = warp.load_matrices(lines + ((64 * half + row) * kLineBytes + byte));
  }
}

/// Register c is this lane's word of chunk `first_chunk + c` of token `first_token + lane / 4`.
template <class Warp>
MOE_EP_HD Fragment load_tokens(Warp& warp, const TokenStep& tokens, int thread, int first_token,
                               int first_chunk) {
  const int row = thread % 8;
  const int byte = swizzled(row, (first_chunk + thread / 8 % 4) * kChunkBytes);
  return warp.load_matrices(tokens.lines + ((first_token + row) * kLineBytes + byte));
}

/// Calls `products.load_as` for the encoding, which is one of those with the products' activations.
template <class Products, class Warp, class First, class... Rest>
MOE_EP_HD void load_any(Products& products, Warp& warp, Encoding encoding, PackedStep step,
                        int thread, EncodingList<First, Rest...> /*candidates*/) {
  if constexpr (kTakesFp8<First> == (Products::kActivation == ActivationFormat::kFp8)) {
    constexpr bool kIsLast = ((kTakesFp8<Rest> != kTakesFp8<First>) && ...);
    if (kIsLast || encoding == kEncodingOf<First>) {
      products.template load_as<First>(warp, step, thread);
      return;
    }
  }
  if constexpr (sizeof...(Rest) > 0) {
    load_any(products, warp, encoding, step, thread, EncodingList<Rest...>{});
  }
}

/// A step of any encoding with bf16 activations.
class Bf16Products {
 public:
  static constexpr ActivationFormat kActivation = ActivationFormat::kBf16;

  template <class Warp>
  MOE_EP_HD void load(Warp& warp, Encoding encoding, PackedStep step, int thread) {
    load_any(*this, warp, encoding, step, thread, Encodings{});
  }

  template <class Chosen, class Warp>
  MOE_EP_HD void load_as(Warp& warp, PackedStep step, int thread) {
    if constexpr (kHasPools<Chosen>) {
      MOE_EP_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto own = Chosen::Half::load(step, half, thread);
        MOE_EP_UNROLL
        for (int depth = 0; depth < kStepDepths; ++depth) weights_[half][depth] = own.expand(depth);
      }
    } else if constexpr (kIsExpanded<Chosen>) {
      expand<Chosen>(step, thread);
    } else {
      load_lines(warp, step.codes, thread, weights_);
    }
  }

  template <class Warp>
  MOE_EP_HD void add_to(Sums& sums, Warp& warp, const TokenStep& tokens, int thread) const {
    MOE_EP_UNROLL
    for (int first = 0; first < kBlockTokens; first += 16) {
      if (first > 0 && first >= tokens.count) break;
      Fragment columns[2][2];  // Eight tokens by two depths each.
      MOE_EP_UNROLL
      for (int i = 0; i < 4; ++i) {
        columns[i % 2][i / 2] = load_tokens(warp, tokens, thread, first + i % 2 * 8, i / 2 * 4);
      }
      MOE_EP_UNROLL
      for (int i = 0; i < 4 * kStepDepths; ++i) {
        const int depth = i / 4;
        const int eight = i / 2 % 2;
        const int half = i % 2;
        const int low = depth % 2 * 2;
        const Fragment& pair = columns[eight][depth / 2];
        warp.template multiply<OperandType::kBf16>(&sums[half][first / 2 + 4 * eight],
                                                   weights_[half][depth], pair.at[low],
                                                   pair.at[low + 1]);
      }
    }
  }

 protected:
  template <class Expansion>
  MOE_EP_HD void expand(PackedStep step, int thread) {
    const auto& stored = *reinterpret_cast<const typename Expansion::Step*>(step.codes);
    const auto scales = stored.scales[thread / 4];
    MOE_EP_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto words = stored.load(half, thread);
      MOE_EP_UNROLL
      for (int depth = 0; depth < kStepDepths; ++depth) {
        weights_[half][depth] = Expansion::expand(words.at[depth], scales, half, depth);
      }
    }
  }

  StepFragments weights_;
};

/// A step of bf16 in Storage::kColumns.
class TransposedProducts : public Bf16Products {
 public:
  template <class Warp>
  MOE_EP_HD void load(Warp& warp, Encoding /*encoding*/, PackedStep step, int thread) {
    const int byte = swizzled(thread, (thread / 32 * 2 + thread / 8 % 2) * kChunkBytes);
    MOE_EP_UNROLL
    for (int i = 0; i < 2 * kStepDepths; ++i) {
      const int line = 16 * i + thread / 16 % 2 * 8 + thread % 8;
      weights_[i / kStepDepths][i % kStepDepths] =
          warp.load_transposed(step.codes + (line * kLineBytes + byte));
    }
  }
};

/// Four FP8 codes as two pairs of fp16, which holds them all exactly.
struct Widened {
  /// e4m3 keeps its exponent field, and so comes out this much too small.
  static constexpr float kE4m3Loss = 256;

  uint32_t even;  ///< Bytes 0 and 2.
  uint32_t odd;

  MOE_EP_HD static Widened of_e4m3(uint32_t codes) {
    const uint32_t magnitudes = codes & 0x7f7f7f7fU;
    // Only NaN carries into a byte's top bit, which completes fp16's exponent.
    const uint32_t fields = bits::mask_or(magnitudes + 0x01010101U, 0x80808080U, magnitudes);
    return {bits::mask_or(fields << 7, 0x7f807f80U, codes << 8 & 0x80008000U),
            bits::mask_or(fields >> 1, 0x7f807f80U, codes & 0x80008000U)};
  }
  MOE_EP_HD static Widened of_e5m2(uint32_t codes) {
    return {codes << 8 & 0xff00ff00U, codes & 0xff00ff00U};
  }
};

/// A step of any encoding with FP8 activations. sm_80 has no FP8 products, so both operands are
/// widened. That reorders the channels of both alike.
class Fp8Products {
 public:
  static constexpr ActivationFormat kActivation = ActivationFormat::kFp8;

  template <class Warp>
  MOE_EP_HD void load(Warp& warp, Encoding encoding, PackedStep step, int thread) {
    load_any(*this, warp, encoding, step, thread, Encodings{});
  }

  template <class Chosen, class Warp>
  MOE_EP_HD void load_as(Warp& warp, PackedStep step, int thread) {
    StepFragments codes;
    if constexpr (kIsExpanded<Chosen>) {
      expand<Chosen>(step, thread, codes);
    } else {
      load_lines(warp, step.codes, thread, codes);
      read_scales<Chosen>(step, thread);
    }
    if constexpr (kIsE5m2<Chosen>) {
      widen<Widened::of_e5m2>(codes);
      gain_ = Widened::kE4m3Loss;
    } else {
      widen<Widened::of_e4m3>(codes);
      gain_ = Widened::kE4m3Loss * Widened::kE4m3Loss;
    }
  }

  template <class Warp>
  MOE_EP_HD void add_to(Sums& sums, Warp& warp, const TokenStep& tokens, int thread) const {
    MOE_EP_UNROLL
    for (int first = 0; first < kBlockTokens; first += 8) {
      if (first > 0 && first >= tokens.count) break;
      float partial[2][4] = {};
      MOE_EP_UNROLL
      for (int chunk = 0; chunk < kChunks; chunk += 4) {
        const Fragment codes = load_tokens(warp, tokens, thread, first, chunk);
        MOE_EP_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Widened pairs = Widened::of_e4m3(codes.at[i]);
          MOE_EP_UNROLL
          for (int half = 0; half < 2; ++half) {
            warp.template multiply<OperandType::kFp16>(partial[half], weights_[half][chunk + i],
                                                       pairs.even, pairs.odd);
          }
        }
      }
      const float* own = tokens.scales + (first + thread % 4 * 2);
      MOE_EP_UNROLL
      for (int i = 0; i < 8; ++i) {
        float& sum = sums[i / 4][first / 2 + i % 4];
        sum = fmaf(partial[i / 4][i % 4] * gain_, own[i % 2] * row_scales_[i / 2], sum);
      }
    }
  }

 private:
  static constexpr int kChunks = kLineBytes / kChunkBytes;

  template <class Codec>
  MOE_EP_HD void read_scales(PackedStep step, int thread) {
    MOE_EP_UNROLL
    for (int own = 0; own < kThreadRows; ++own) {
      row_scales_[own] = Codec::row_scale(step, FragmentSeat{thread}.row(own / 2, own % 2));
    }
  }

  template <class Codec>
  MOE_EP_HD void expand(PackedStep step, int thread, StepFragments& to) {
    const auto& stored = *reinterpret_cast<const Fp8Step*>(step.codes);
    const Words<kThreadRows> scales = stored.scales[thread / 4];
    MOE_EP_UNROLL
    for (int own = 0; own < kThreadRows; ++own) {
      const Words<kStepDepths> words = stored.codes[own / 2][own % 2][thread];
      MOE_EP_UNROLL
      for (int depth = 0; depth < kStepDepths; ++depth) {
        const Words<2> codes = Codec::expand(words.at[depth], scales.at[own], depth);
        to[own / 2][depth].at[own % 2] = codes.at[0];
        to[own / 2][depth].at[2 + own % 2] = codes.at[1];
      }
      row_scales_[own] = Codec::row_scale(scales.at[own]);
    }
  }

  template <Widened (*kWiden)(uint32_t)>
  MOE_EP_HD void widen(const StepFragments& codes) {
    MOE_EP_UNROLL
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int chunk = i % kChunks;
      const int low = chunk % 2 * 2;
      const Fragment& from = codes[i / kChunks][chunk / 2];
      const Widened first = kWiden(from.at[low]);
      const Widened second = kWiden(from.at[low + 1]);
      weights_[i / kChunks][chunk] = {{first.even, second.even, first.odd, second.odd}};
    }
  }

  Fragment weights_[2][kChunks];
  float row_scales_[kThreadRows];
  float gain_;  ///< Undoes the widening.
};

}  // namespace moe_ep::kernels::sm80
