// 4-bit weights with FP8 activations: codes expand in registers to e4m3, and each step's partial
// sums are scaled into fp32 by their row's and their token's scale. As in block FP8, every
// instruction in the loop adds to its time, so a scale that never changes is applied after it.
#pragma once

#include "kernels/four_bit.h"
#include "kernels/sm90/engine.cuh"

namespace moe_ep::kernels::sm90 {

template <class Codec>
struct FourBitFp8 {
  /// As in MXFP4: groups are shifted as they expand, so that most rows keep one scale throughout.
  static constexpr bool kShifts = Codec::kSteadyRow != 0;

  static constexpr ActivationFormat kActivation = ActivationFormat::kFp8;
  static constexpr int kSlabStepBytes = sizeof(Fp8Step);
  static constexpr int kSlabScaleBytes = 0;
  // Scaling rows in the loop takes the registers of 32 tokens.
  static constexpr int kMostTokens = kShifts ? 128 : 96;
  static constexpr int kMostColumns = kMostTokens;
  static constexpr int kUnsetColumns = 0;
  static constexpr int kLeastCapacity = kMostTokens;
  static constexpr int kBlockStep = 16;
  static constexpr int kNarrowFc1Percent = 0;
  static constexpr bool kHasSlowHalves = true;
  static constexpr int kWindowSlabs = 0;
  static constexpr int kStageSteps = 1;
  static constexpr int kMostStages = 6;

  struct alignas(16) Scratch {
    float token_scales[kMostStages][kMostTokens];
    float maxima[2][kMostColumns / kBatchTokens][kComputeWarps][kWarpThreads];  ///< By tile entry.
    /// MXFP4's for two groups, by their byte of a scale word. One load spares eight instructions.
    Words<4> magnitudes[kShifts ? kComputeThreads : 1];
    /// Each thread's of the first step, for the steady rows. The loop has no registers for them.
    Words<kThreadRows> first_scales[kShifts ? kComputeThreads : 1];

    MOE_EP_DEVICE void fill() {
      if constexpr (kShifts) {
        const int byte = thread_id();
        const Words<2> first = Codec::magnitudes(byte % 16);
        const Words<2> second = Codec::magnitudes(byte / 16);
        magnitudes[byte] = {{first.at[0], first.at[1], second.at[0], second.at[1]}};
      }
    }
  };

  MOE_EP_HD static int stage_bytes(int tokens) {
    return weight_bytes(kSlabStepBytes) + round_up(tokens, 16) * kLineBytes;
  }

  /// Of 16 tokens, the four of a thread lie together.
  MOE_EP_DEVICE static int scale_place(int token) {
    return (token & ~14) | (token & 6) << 1 | (token & 8) >> 2;
  }

  MOE_EP_DEVICE static float scale_of_sum(const Words<4>& four, int sum) {
    return __uint_as_float(four.at[sum / 4 % 2 * 2 + sum % 2]);
  }

  /// A thread's part of one half of a step, ready to be multiplied.
  struct Expanded {
    uint32_t fragments[kStepDepths][4];
    Words<2> scales;       ///< By octet.
    Words<2> first_codes;  ///< INT4's.

    MOE_EP_DEVICE void load_scales(const Fp8Step& stored, int thread, int half) {
      scales = reinterpret_cast<const Words<2>*>(&stored.scales[thread / 4])[half];
    }

    MOE_EP_DEVICE Words<2> expand(uint32_t word, int octet, int depth) const {
      if constexpr (kShifts) {
        const uint32_t table = ptx::shared_address(control_block<FourBitFp8>().scratch.magnitudes);
        const uint32_t stride = sizeof(Words<4>) << (depth / 2 * 8);
        const Words<4> pair = *static_cast<const Words<4>*>(
            __cvta_shared_to_generic(table + __dp4a(scales.at[octet], stride, 0U)));
        return Codec::expand(word, {{pair.at[depth % 2 * 2], pair.at[depth % 2 * 2 + 1]}});
      } else {
        return Codec::expand(word, first_codes);
      }
    }

    MOE_EP_DEVICE void load(const Fp8Step& stored, int thread, int half) {
      load_scales(stored, thread, half);
#pragma unroll
      for (int octet = 0; octet < 2; ++octet) {
        const Words<kStepDepths> codes = stored.codes[half][octet][thread];
#pragma unroll
        for (int depth = 0; depth < kStepDepths; ++depth) {
          const Words<2> values = expand(codes.at[depth], octet, depth);
          fragments[depth][octet] = values.at[0];
          fragments[depth][2 + octet] = values.at[1];
        }
      }
      wgmma::pin(fragments);
    }

    template <int kSize>
    MOE_EP_DEVICE void multiply(float (&partial)[kSize], wgmma::Operand tokens, bool adds = false) {
      wgmma::begin();
#pragma unroll
      for (int depth = 0; depth < kStepDepths; ++depth) {
        wgmma::multiply<wgmma::Types::kE4m3, 2 * kSize>(
            partial, fragments[depth], tokens + depth * wgmma::kDepthBytes, adds || depth > 0);
      }
      wgmma::commit();
    }

    /// Multiplies in the scales of the steady rows, or of the others.
    template <int kCount, int kSize>
    MOE_EP_DEVICE void scale_rows(float (&values)[kSize], bool steady) const {
      const auto factor = [&](int octet) {
        const bool applies = ((scales.at[octet] & Codec::kSteadyRow) != 0) == steady;
        return applies ? Codec::row_scale(scales.at[octet]) : 1.0F;
      };
      const float factors[2] = {factor(0), factor(1)};
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] *= factors[i / 2 % 2];
    }
  };

  /// Whether all of the warp's rows are, which is the same in every step.
  MOE_EP_DEVICE static bool are_steady(const Fp8Step& stored, int thread) {
    const auto [a, b, c, d] = stored.scales[thread / 4].at;
    return kShifts && __all_sync(kAllLanes, (a & b & c & d & Codec::kSteadyRow) != 0);
  }

  template <class Format>
  MOE_EP_DEVICE static void keep_first_scales(const RingCursor<Format>& ring) {
    const Seat seat = Seat::here();
    control_block<FourBitFp8>().scratch.first_scales[thread_id()] =
        ring.template slab<Fp8Step>(seat.group).scales[8 * seat.warp + seat.row];
  }

  template <int kColumns>
  MOE_EP_DEVICE static void scale_steady_rows(float (&sums)[2][kMostColumns / 2]) {
    const auto& kept = control_block<FourBitFp8>().scratch.first_scales[thread_id()];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Expanded first;
      first.scales = reinterpret_cast<const Words<2>*>(&kept)[half];
      first.template scale_rows<kColumns / 2>(sums[half], true);
    }
  }

  template <int kColumns, class Format>
  MOE_EP_DEVICE static void multiply_columns(float (&sums)[2][kMostColumns / 2],
                                             RingCursor<Format>& ring, int steps, bool gathered) {
    // As registers allow: both halves are in flight; the second expands behind the first's
    // products; the tokens' scales are read once for both.
    constexpr int kPartials = kColumns <= 64 ? 2 : 1;
    constexpr bool kExpandsAhead = kColumns <= (kShifts ? 112 : 80);
    constexpr bool kKeepsScales = kColumns <= (kShifts ? 96 : 64);
    // The next step is awaited behind this one's products. That holds a stage longer, which
    // narrow tiles cannot afford, since they wait for memory.
    constexpr bool kWaitsEarly = kColumns > 64;
    Scratch& scratch = control_block<FourBitFp8>().scratch;
    const Seat seat = Seat::here();
    const int thread = kWarpThreads * seat.warp + seat.lane();
    const auto slab = [&]() -> const Fp8Step& { return ring.template slab<Fp8Step>(seat.group); };
    float partial[kPartials][kColumns / 2];
#pragma unroll
    for (auto& half : partial) {
      // Beside another loop, undefined sums would hold their registers through that too.
      std::is_same_v<Format, FourBitFp8> ? wgmma::leave_undefined(half)
                                         : wgmma::clear<kColumns / 2>(half);
    }
    Expanded weights[2];
    if constexpr (!kShifts) {
      // ptxas takes this for a value of the thread's own. A constant it would move into a register
      // again for each use.
      const auto zero = static_cast<uint32_t>(thread * steps) >> 31;
      const auto [from_zero, from_minus_8] = Codec::first_codes().at;
      weights[0].first_codes = weights[1].first_codes = {{from_zero + zero, from_minus_8 + zero}};
    }
    ring.wait_operands(gathered);
    const bool steady = are_steady(slab(), thread);
    if constexpr (kShifts) keep_first_scales(ring);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if constexpr (!kWaitsEarly) ring.wait_operands(gathered);
      const auto tokens = wgmma::Operand::at(ring.tokens());
      const Fp8Step& stored = slab();
      const int stage = ring.stage();
      const auto* token_scales =
          reinterpret_cast<const Words<4>*>(scratch.token_scales[stage]) + seat.quad;
      Words<4> kept[ceil_div(kColumns, 16)];
      const auto add = [&](int half) {
        auto& own = partial[half % kPartials];
        wgmma::pin<kColumns / 2>(own);
        if (kColumns <= 16 || !steady) {
          if constexpr (!kExpandsAhead) weights[half].load_scales(stored, thread, half);
          weights[half].template scale_rows<kColumns / 2>(own, false);
          wgmma::pin<kColumns / 2>(own);
        }
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i) {
          if (!kKeepsScales && i % 8 == 0) kept[i / 8] = token_scales[i / 8 * 4];
          sums[half][i] = fmaf(own[i], scale_of_sum(kept[i / 8], i), sums[half][i]);
        }
        wgmma::pin<kColumns / 2>(sums[half]);
      };
      weights[0].load(stored, thread, 0);
      weights[0].multiply(partial[0], tokens);
      if constexpr (kExpandsAhead) weights[1].load(stored, thread, 1);
      if constexpr (kPartials == 2) weights[1].multiply(partial[1], tokens);
      if constexpr (kKeepsScales) {
#pragma unroll
        for (int i = 0; i < ceil_div(kColumns, 16); ++i) kept[i] = token_scales[4 * i];
      }
      wgmma::wait<kPartials - 1>();
      add(0);
      if constexpr (!kExpandsAhead) weights[1].load(stored, thread, 1);
      if constexpr (kPartials == 1) weights[1].multiply(partial[0], tokens);
      ring.advance();
      if (kWaitsEarly && step + 1 < steps) ring.wait_operands(gathered);
      wgmma::wait<0>();
      add(1);
      ring.release(stage);
    }
    if constexpr (kShifts) scale_steady_rows<kColumns>(sums);
  }
};

}  // namespace moe_ep::kernels::sm90
