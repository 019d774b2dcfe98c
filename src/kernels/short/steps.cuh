// How a warp copies one step of its weight rows to shared memory, and multiplies it by 8 tokens.
//
// A `Steps` has:
//   kFp8                       whether the activations are
//   kStorage                   only if the weights are in place, which `StoredReader` then copies
//   kStrips                    of 16 rows that a warp takes: one of a unit's two, or both
//   kSpansHalves               whether those two lie half a slab apart, or side by side
//   kCodeBytes, kBytes         a step's codes, and its room, which ends in lines for the scales
//   source(matrix, at)         this lane's part of a step, as offsets in the expert
//   scale_stride(matrix)       from one step's scales to the next
//   copy(to, codes, scales)    `to` is the warp's room
//   read(from, half, strip)    a strip's step as `Weights`
#pragma once

#include "kernels/encodings/bf16_in_12_bits.h"
#include "kernels/fused/in_place.cuh"
#include "kernels/fused/lane_values.cuh"
#include "kernels/sm80/warp.cuh"

namespace moe_ep::kernels::short_call {

using namespace fused;

inline constexpr int kWarpRows = 16;
inline constexpr int kCopyBytes = kWarpThreads * kChunkBytes;

/// `Any` steps, on a rank that has peers.
template <class Any>
struct WithPeers : Any {
  static constexpr bool kPeers = true;
};

template <class Steps>
inline constexpr bool kHasPeers = requires { Steps::kPeers; };

/// Where a warp stands in a matrix.
struct Position {
  int slab;
  int half;
  int warp;
  int step;
};

struct Source {
  size_t codes;
  size_t scales;
};

/// In wgmma's order: see four_bit.h.
struct Weights {
  Fragment fragments[kStepDepths];
  float row_scales[2];  ///< By octet, with FP8 activations.
};

// Unlike `thread_id` and `lane_id`, these may be kept in registers, of which this kernel has
// enough.
MOE_EP_DEVICE int own_thread() { return static_cast<int>(threadIdx.x); }
MOE_EP_DEVICE int own_lane() { return static_cast<int>(threadIdx.x % kWarpThreads); }
MOE_EP_DEVICE int own_chunk() { return own_lane() * kChunkBytes; }

/// Swizzled lines: bf16, or FP8 in blocks.
template <class Chosen>
struct LineSteps {
  static constexpr bool kFp8 = kTakesFp8<Chosen>;
  static constexpr bool kE5m2 = kIsE5m2<Chosen>;
  static constexpr bool kRowFactors = kFp8;
  static constexpr int kStrips = 1;
  static constexpr bool kSpansHalves = false;
  static constexpr int kStepBytes = kOperandStepBytes;
  static constexpr int kCodeBytes = kWarpRows * kLineBytes;
  static constexpr int kScaleBytes = kScalesPerStep * sizeof(float);
  static constexpr int kBytes = kCodeBytes + (kFp8 ? kLineBytes : 0);

  MOE_EP_DEVICE static Source source(const MatrixLayout& matrix, Position at) {
    return {
        matrix.codes_at(at.slab, at.step) + ((4 * at.half + at.warp) * kCodeBytes + own_chunk()),
        matrix.scales_at(at.slab, at.step)};
  }
  MOE_EP_DEVICE static int scale_stride(const MatrixLayout& matrix) {
    return matrix.slabs * kScaleBytes;
  }
  MOE_EP_DEVICE static void copy(uint32_t to, const std::byte* codes, const std::byte* scales) {
#pragma unroll
    for (int byte = 0; byte < kCodeBytes; byte += kCopyBytes) {
      ptx::copy_16_once(to + own_chunk() + byte, codes + byte);
    }
    if (kFp8 && own_lane() == 0) ptx::copy_16(to + kCodeBytes, scales);
  }
  MOE_EP_DEVICE static Weights read(const std::byte* from, int /*half*/, int /*strip*/) {
    const int row = own_lane() % kWarpRows;
    Weights weights{};
#pragma unroll
    for (int depth = 0; depth < kStepDepths; ++depth) {
      const int byte = swizzled(row, (2 * depth + own_lane() / kWarpRows) * kChunkBytes);
      weights.fragments[depth] = sm80::Warp::load_matrices(from + (row * kLineBytes + byte));
    }
    if constexpr (kFp8) {
      const float2 scales = reinterpret_cast<const float2*>(from + kCodeBytes)[own_lane() / 16];
      weights.row_scales[0] = scales.x;
      weights.row_scales[1] = scales.y;
    }
    return weights;
  }
};

/// Codes that a thread expands. The scales of a unit's two strips lie together.
template <class Codec>
struct FourBitSteps {
  using Step = typename Codec::Step;

  static constexpr bool kFp8 = std::is_same_v<Step, Fp8Step>;
  static constexpr bool kE5m2 = false;
  static constexpr bool kRowFactors = std::is_same_v<Step, ByteStep>;
  static constexpr bool kSpanScales = Codec::kInfo.has_spans;
  static constexpr int kRunBytes = kSlabThreads * kChunkBytes;
  static constexpr int kRuns = sizeof(Step::codes) / (2 * kRunBytes);  // Of codes, in a half.
  static constexpr int kStrips = 2 / kRuns;   // A kilobyte of codes, for one turn of the loop.
  static constexpr bool kSpansHalves = true;  // So each scale is fetched by one team.
  static constexpr int kStepBytes = sizeof(Step);
  static constexpr int kCopies = kStrips * kRuns;
  static constexpr int kCodeBytes = kCopies * kCopyBytes;
  static constexpr int kScaleBytes = sizeof(Step::scales) / 4;
  static constexpr int kBytes = kCodeBytes + round_up(kScaleBytes, kLineBytes);

  MOE_EP_DEVICE static Source source(const MatrixLayout& matrix, Position at) {
    const size_t step = matrix.codes_at(at.slab, at.step) + own_chunk();
    return {step + (at.half * kRuns * kRunBytes + at.warp * kCopyBytes),
            step + (sizeof(Step::codes) + at.warp * kScaleBytes)};
  }
  MOE_EP_DEVICE static int scale_stride(const MatrixLayout& /*matrix*/) { return kStepBytes; }
  MOE_EP_DEVICE static void copy(uint32_t to, const std::byte* codes, const std::byte* scales) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      ptx::copy_16_once(to + own_chunk() + i * kCopyBytes, codes + i * kRunBytes);
    if (own_chunk() < kScaleBytes) ptx::copy_16_once(to + kCodeBytes + own_chunk(), scales);
  }
  MOE_EP_DEVICE static Weights read(const std::byte* from, int half, int strip) {
    constexpr int kHalfWords = kScaleBytes / 64;
    const auto* codes = reinterpret_cast<const Words<kStepDepths>*>(from) + own_lane() +
                        strip * kRuns * kWarpThreads;
    const auto own = reinterpret_cast<const Words<kHalfWords>*>(
        from + kCodeBytes)[own_lane() / 4 * 2 + (kStrips == 1 ? half : strip)];
    Weights weights{};
    if constexpr (kFp8) {
#pragma unroll
      for (int octet = 0; octet < 2; ++octet) {
        const Words<kStepDepths> words = codes[octet * kWarpThreads];
#pragma unroll
        for (int depth = 0; depth < kStepDepths; ++depth) {
          const Words<2> values = Codec::expand(words.at[depth], own.at[octet], depth);
          weights.fragments[depth].at[octet] = values.at[0];
          weights.fragments[depth].at[2 + octet] = values.at[1];
        }
        weights.row_scales[octet] = Codec::row_scale(own.at[octet]);
      }
    } else {
      typename Step::Scales scales{};  // As if this were the first half.
#pragma unroll
      for (int i = 0; i < kHalfWords; ++i) scales.at[i] = own.at[i];
      typename Step::Codes words;
      if constexpr (kRuns == 1) {
        words = *codes;
      } else {
        words = Step::Codes::of(codes[0], codes[kWarpThreads]);
      }
#pragma unroll
      for (int depth = 0; depth < kStepDepths; ++depth) {
        weights.fragments[depth] = Codec::expand(words.at[depth], scales, 0, depth);
      }
    }
    return weights;
  }
};

/// bf16 in 12 bits. A warp's room has its three runs, the step's records, and its rows' bases.
struct TwelveBitSteps {
  using Codec = encodings::Bf16In12Bits;
  using Step = Codec::Step;

  static constexpr bool kFp8 = false;
  static constexpr bool kE5m2 = false;
  static constexpr int kStrips = 1;
  static constexpr bool kSpansHalves = true;
  static constexpr int kStepBytes = sizeof(Step);
  static constexpr int kRunBytes = kSlabThreads * kChunkBytes;
  static constexpr int kCodeBytes = 3 * kCopyBytes;
  static constexpr int kRecordsBytes = sizeof(Step::records);
  static constexpr int kBasesBytes = sizeof(Step::bases) / 4;
  static constexpr int kBytes = kCodeBytes + round_up(kRecordsBytes + kBasesBytes, kLineBytes);

  MOE_EP_DEVICE static Source source(const MatrixLayout& matrix, Position at) {
    const size_t step = matrix.codes_at(at.slab, at.step) + own_chunk();
    return {
        step + (at.half * 3 * kRunBytes + at.warp * kCopyBytes),
        step + (sizeof(Step::codes) + (own_chunk() < kRecordsBytes ? 0 : at.warp * kBasesBytes))};
  }
  MOE_EP_DEVICE static int scale_stride(const MatrixLayout& /*matrix*/) { return kStepBytes; }
  MOE_EP_DEVICE static void copy(uint32_t to, const std::byte* codes, const std::byte* rest) {
#pragma unroll
    for (int run = 0; run < 3; ++run) {
      ptx::copy_16_once(to + own_chunk() + run * kCopyBytes, codes + run * kRunBytes);
    }
    if (own_chunk() < kRecordsBytes + kBasesBytes)
      ptx::copy_16(to + kCodeBytes + own_chunk(), rest);
  }
  template <class PoolOf>
  MOE_EP_DEVICE static Weights read(const std::byte* from, int half, PoolOf pool) {
    const auto own = Codec::Half::of<kWarpThreads>(
        reinterpret_cast<const Words<4>*>(from) + own_lane(),
        reinterpret_cast<const uint32_t*>(from + kCodeBytes + kRecordsBytes)[own_lane() / 4], half,
        reinterpret_cast<const Codec::Bytes*>(from + kCodeBytes),
        [](bool is_marked) { return __any_sync(kAllLanes, is_marked) != 0; }, pool);
    Weights weights{};
#pragma unroll
    for (int depth = 0; depth < kStepDepths; ++depth) weights.fragments[depth] = own.expand(depth);
    __syncwarp();
    return weights;
  }
};

/// Tokens wait in shared memory as 16-bit values, so FP8 is widened once. Within 16 channels, it
/// has the even pairs first, which is the order in which a thread's four weights are widened.
template <class Steps>
inline constexpr int kTokenStepBytes = Steps::kFp8 ? 2 * kLineBytes : kLineBytes;

/// Rounds a lane's 8 channels to FP8 in place, with the whole warp.
MOE_EP_DEVICE void round_tokens(std::byte* own, float scale) {
  const uint2 codes = quantize(*reinterpret_cast<const uint4*>(own), scale);
  const uint2 first = ptx::fp8_to_fp16<false>(codes.x);
  const uint2 second = ptx::fp8_to_fp16<false>(codes.y);
  auto* pairs = reinterpret_cast<uint2*>(own) - own_lane() % 2;
  __syncwarp();
  pairs[0] = {first.x, second.x};
  pairs[2] = {first.y, second.y};
}

/// `sums[2 * octet + c]` belongs to token 2 * (lane % 4) + c, and so does `token_scales[c]`.
template <class Steps>
MOE_EP_DEVICE void multiply_strip(float (&sums)[4], const Weights& weights, const Fragment* tokens,
                                  const float2* token_scales) {
  using sm80::OperandType;
  using sm80::Warp;
  float partial[2][4] = {};
#pragma unroll
  for (int i = 0; i < kTokenStepBytes<Steps> / 64; ++i) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const uint32_t* pair = &tokens[i].at[2 * j];
      if constexpr (Steps::kFp8) {
        const uint2 low = ptx::fp8_to_fp16<Steps::kE5m2>(weights.fragments[i].at[2 * j]);
        const uint2 high = ptx::fp8_to_fp16<Steps::kE5m2>(weights.fragments[i].at[2 * j + 1]);
        Warp::multiply<OperandType::kFp16>(partial[j], {{low.x, high.x, low.y, high.y}}, pair[0],
                                           pair[1]);
      } else {
        Warp::multiply<OperandType::kBf16>(sums, weights.fragments[2 * i + j], pair[0], pair[1]);
      }
    }
  }
  if constexpr (Steps::kFp8) {
    const float2 scales = *token_scales;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = weights.row_scales[i / 2] * (i % 2 == 0 ? scales.x : scales.y);
      sums[i] = fmaf(partial[0][i] + partial[1][i], scale, sums[i]);
    }
  }
}

/// `tokens` is this lane's row of the step, as ldmatrix takes it.
template <class Steps, class PoolOf>
MOE_EP_DEVICE void multiply(float (&sums)[Steps::kStrips][4], const std::byte* weights, int half,
                            const std::byte* tokens, const float2* token_scales, PoolOf pool) {
  Fragment columns[kTokenStepBytes<Steps> / 64];
#pragma unroll
  for (int i = 0; i < kTokenStepBytes<Steps> / 64; ++i) {
    columns[i] = sm80::Warp::load_matrices(tokens + 64 * i);
  }
#pragma unroll
  for (int i = 0; i < Steps::kStrips; ++i) {
    if constexpr (std::is_base_of_v<TwelveBitSteps, Steps>) {
      multiply_strip<Steps>(sums[i], Steps::read(weights, half, pool), columns, token_scales);
    } else {
      multiply_strip<Steps>(sums[i], Steps::read(weights, half, i), columns, token_scales);
    }
  }
}

}  // namespace moe_ep::kernels::short_call
