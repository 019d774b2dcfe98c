// The epilogues of FP8 tiles with tokens as rows.
//
// Each warpgroup takes 64 tokens by both slabs. A thread holds two tokens, and so needs two token
// scales a step where a tile of columns needs one for every other sum.
#pragma once

#include "kernels/returns.h"
#include "kernels/sm90/engine.cuh"

namespace moe_ep::kernels::sm90 {

/// See `WideFragments::at`.
using WideSums = float[2][kSlabRows / 2];

/// The thread's token `t`, 0 or 1.
MOE_EP_DEVICE int wide_token(const Seat& seat, int t) {
  return wgmma::kRows * seat.group + 16 * seat.warp + 8 * t + seat.row;
}

/// See epilogue.cuh.
struct WideFragments {
  WideSums& sums;
  int slabs;

  /// For the thread's own quad.
  [[nodiscard]] MOE_EP_DEVICE float& at(int slab, int half, int warp, int octet, int t,
                                        int odd) const {
    return sums[slab][4 * (8 * half + 2 * warp + octet) + 2 * t + odd];
  }

  template <class Body>
  MOE_EP_DEVICE void for_each_pair(Body body) const {
#pragma unroll
    for (int i = 0; i < kSlabRows / 2; ++i) {
      float* octets = &sums[i / 32][i % 32 / 4 * 8 + i % 4];
      body(octets[0], octets[4]);
    }
  }

  template <class Entry>
  MOE_EP_DEVICE void weight_by_route(const Job& job, const Entry& entry) const {
    const Seat seat = Seat::here();
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const float weight =
          protocol::weight_of(job.call, entry.routes[entry.route_index(wide_token(seat, t))]);
#pragma unroll
      for (int i = 0; i < kSlabRows / 2; ++i)
        sums[i / 32][i % 32 / 2 * 4 + 2 * t + i % 2] *= weight;
    }
  }

  MOE_EP_DEVICE void scale_and_bias(float2 factors, const float* biases, bool has_biases) const {
    const auto* pairs = reinterpret_cast<const float2*>(biases) + Seat::here().quad;
#pragma unroll
    for (int n = 0; n < 2 * kSlabRows / 8; ++n) {
      const bool biased = has_biases && n / 16 < slabs;
      const float2 bias = biased ? __ldg(pairs + 4 * n) : float2{0, 0};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = sums[n / 16][4 * (n % 16) + i];
        sum = fmaf(sum, n % 2 == 0 ? factors.x : factors.y, i % 2 == 0 ? bias.x : bias.y);
      }
    }
  }

  MOE_EP_DEVICE void scale_rows(const float* factors) const {
    scale_rows(factors, [](float factor) { return factor; });
  }
  template <class Decode>
  MOE_EP_DEVICE void scale_rows(const float* factors, Decode decode) const {
    const auto* pairs = reinterpret_cast<const float2*>(factors) + Seat::here().quad;
#pragma unroll
    for (int n = 0; n < 2 * kSlabRows / 8; ++n) {
      const float2 factor = n / 16 < slabs ? pairs[4 * n] : float2{0, 0};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[n / 16][4 * (n % 16) + i] *= decode(i % 2 == 0 ? factor.x : factor.y);
    }
  }

  /// A lane reads every 32nd bias, and the lanes pass them around.
  template <class BiasOf>
  MOE_EP_DEVICE void add_biases(BiasOf bias_of) const {
    const Seat seat = Seat::here();
    float own[2 * kSlabRows / kWarpThreads];
#pragma unroll
    for (int i = 0; i < 2 * kSlabRows / kWarpThreads; ++i)
      own[i] = bias_of(kWarpThreads * i + seat.lane());
#pragma unroll
    for (int i = 0; i < 2 * kSlabRows / 4; ++i) {
      const int n = i / 2;
      const float bias = __shfl_sync(kAllLanes, own[n / 4], 8 * (n % 4) + 2 * seat.quad + i % 2);
      sums[n / 16][4 * (n % 16) + i % 2] += bias;
      sums[n / 16][4 * (n % 16) + 2 + i % 2] += bias;
    }
  }
};

/// For the 128 channels that a quad holds of one token.
MOE_EP_DEVICE float scale_of_quad(const float (&values)[kSlabRows / 4]) {
  float largest[4] = {};
#pragma unroll
  for (int i = 0; i < kSlabRows / 4; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(values[i]));
  float own = fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]));
  own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, 1));
  return fp8_scale(fmaxf(own, __shfl_xor_sync(kAllLanes, own, 2)));
}

/// fc1: a quad holds an octet's 128 channels of its two tokens. `value(sum)` gives a channel's.
///
/// Nothing branches before the stores, so one token's rounding overlaps the other's `value`.
template <int kOctet, class Entry, class Value>
MOE_EP_DEVICE void store_wide(const Job& job, const Entry& entry, WideFragments fragments,
                              bool rounds_twice, Value value) {
  constexpr int kValues = 2 * kChunkBytes;
  const Seat seat = Seat::here();
  const int line = fc1_channel_set(job.activation.is_gated(), entry.tile.first_slab, kOctet) / 2;
  if (line >= job.call.layout.intermediate.lines) return;
  float values[2][kValues];
#pragma unroll
  for (int i = 0; i < 2 * kValues; ++i) {
    values[i / kValues][i % kValues] =
        value(fragments.at(i / 16 % 2, i % 2, i / 4 % 4, kOctet, i / kValues, i / 2 % 2));
  }
  if (rounds_twice) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      round_to_bf16(values[i / 16][i % 16 * 2], values[i / 16][i % 16 * 2 + 1]);
    }
  }
  const float scales[2] = {scale_of_quad(values[0]), scale_of_quad(values[1])};
  uint32_t chunks[4][4];  // By token and slab.
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    chunks[i / 4][i % 4] = to_e4m3x4(&values[i / 8][i % 8 * 4], Divisor::of(scales[i / 8]));
  }
  wgmma::pin(chunks);
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const int token = wide_token(seat, t);
    if (token >= entry.tile.tokens) break;
    std::byte* codes = intermediate_at(job.call, entry.tile, line) + token * kLineBytes;
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      const auto [a, b, c, d] = chunks[2 * t + slab];
      *reinterpret_cast<uint4*>(codes + swizzled(seat.row, 64 * slab + 16 * seat.quad)) = {a, b, c,
                                                                                           d};
    }
    if (seat.quad == 0) intermediate_scales_at(job.call, entry.tile, line)[token] = scales[t];
  }
}

/// Channels that a quad holds side by side, 8 in each lane.
inline constexpr int kRunChannels = 32;

/// The lane that is `kDistance` away gets the `second` of a lower lane, and the `first` of an
/// upper.
template <int kDistance>
MOE_EP_DEVICE void trade_words(uint32_t& first, uint32_t& second, bool is_upper) {
  const uint32_t traded = __shfl_xor_sync(kAllLanes, is_upper ? first : second, kDistance);
  first = is_upper ? traded : first;
  second = is_upper ? second : traded;
}

/// A quad holds a line of its token in halves of 64 bytes, which use a link badly. So the quads of
/// two tokens trade a half, and store whole lines together. `rows` are those tokens', at the lane's
/// own chunk of a line, and `tokens` counts those of them that are stored.
MOE_EP_DEVICE void store_lines(const uint64_t (&rows)[2], int offset, uint32_t (&halves)[2][4],
                               int tokens) {
  const bool odd = Seat::here().row % 2 == 1;
#pragma unroll
  for (int i = 0; i < 4; ++i) trade_words<4>(halves[0][i], halves[1][i], odd);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (i < tokens) {
      ptx::store_16(rows[i] + offset, {halves[i][0], halves[i][1], halves[i][2], halves[i][3]});
    }
  }
}

/// fc2: from registers to each token's own rank, or to the tile's outbox.
template <class Entry>
MOE_EP_DEVICE void return_wide(const Call& call, const Entry& entry, WideFragments fragments) {
  const Seat seat = Seat::here();
  const int first_token = wide_token(seat, 0) - seat.row;
  const int odd = seat.row % 2;
  const int first_channel = entry.tile.first_slab * kSlabRows;
  const int channels = smaller(entry.tile.slabs * kSlabRows, call.geometry.hidden - first_channel) -
                       odd * kRunChannels;
  const int tokens = entry.tile.tokens - first_token - (seat.row - odd);
  // Each lane works out one token's address.
  const auto own_row = reinterpret_cast<uint64_t>(
      result_row(call, entry, first_token + seat.lane() % 16) + first_channel);
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    uint64_t rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i] = __shfl_sync(kAllLanes, own_row, 8 * t + seat.row - odd + i) +
                2 * (odd * kRunChannels + 8 * seat.quad);
    }
#pragma unroll
    for (int run = 0; run < 2 * kSlabRows / kRunChannels; run += 2) {
      uint32_t halves[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int of = run + i / 4;
        halves[i / 4][i % 4] = ptx::to_bf16x2(fragments.at(of / 4, i / 2 % 2, of % 4, i % 2, t, 0),
                                              fragments.at(of / 4, i / 2 % 2, of % 4, i % 2, t, 1));
      }
      store_lines(rows, 2 * kRunChannels * run, halves,
                  kRunChannels * run < channels ? tokens - 8 * t : 0);
    }
  }
}

/// Likewise in FP8. A quad holds all the channels that share a scale, so these need no outbox.
template <class Entry>
MOE_EP_DEVICE void return_wide_in_fp8(const Call& call, const Entry& entry,
                                      WideFragments fragments) {
  constexpr int kValues = kSlabRows / 4;
  const Seat seat = Seat::here();
  const Tile& tile = entry.tile;
  const auto row_of = [&](int token) {
    return ReturnedRow::of(call, CombineRounding::kFp8, entry.routes[entry.route_index(token)]);
  };
  const int own_byte = 64 * (seat.row % 2) + 32 * (seat.quad % 2) + kChunkBytes * (seat.quad / 2);
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const int token = wide_token(seat, t);
    uint64_t rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i] = reinterpret_cast<uint64_t>(row_of((token & ~1) + i).codes +
                                           (tile.first_slab * kSlabRows + own_byte));
    }
    float scales[2];
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      float values[kValues];
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        values[i] = fragments.at(slab, i / 4 % 2, i / 8, i / 2 % 2, t, i % 2);
        if (i % 2 == 1) round_to_bf16(values[i - 1], values[i]);
      }
      scales[slab] = scale_of_quad(values);
      const auto divisor = Divisor::of(scales[slab]);
      uint32_t halves[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) halves[i / 4][i % 4] = to_e4m3x4(&values[4 * i], divisor);
      // Neighbouring lanes trade every other run, so that each has 16 neighbouring channels.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        trade_words<1>(halves[i / 2][i % 2], halves[i / 2][2 + i % 2], seat.quad % 2 == 1);
      }
      store_lines(rows, slab * kLineBytes, halves,
                  slab < tile.slabs ? tile.tokens - (token & ~1) : 0);
    }
    if (token < tile.tokens && seat.quad < tile.slabs) {
      reinterpret_cast<float*>(row_of(token).scales)[tile.first_slab + seat.quad] =
          seat.quad == 0 ? scales[0] : scales[1];
    }
  }
}

template <class Format>
MOE_EP_DEVICE void finish_wide_tile(const Params& params, const TileEntry<Format>& entry,
                                    WideSums& sums) {
  const Job& job = params.job;
  const WideFragments fragments{sums, entry.tile.slabs};
  const Activation& activation = job.activation;
  adjust_sums(params, entry, fragments);
  if (entry.tile.phase == Phase::kFc2) {
    if (entry.failed != 0) return;
    if (job.call.geometry.return_format == CombineRounding::kFp8) {
      return_wide_in_fp8(job.call, entry, fragments);
    } else {
      return_wide(job.call, entry, fragments);
    }
  } else if (activation.is_plain_swiglu()) {
    store_wide<0>(job, entry, fragments, true,
                  [](float& gate) { return swiglu(gate, (&gate)[4]); });
  } else {
    activate(job, entry, fragments);
    const auto same = [](float sum) { return sum; };
    if (!activation.is_gated())
      store_wide<1>(job, entry, fragments, activation.rounds_twice(), same);
    store_wide<0>(job, entry, fragments, activation.rounds_twice(), same);
  }
}

}  // namespace moe_ep::kernels::sm90
