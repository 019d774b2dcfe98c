// Tiles with weights as rows and tokens as columns: any number of tokens costs only its own width.
//
// Each warpgroup takes one slab, as two products of 64 rows. `sums[half][4j + 2 * octet + c]` then
// belongs to token 8j + 2 * (lane % 4) + c. An 8x8 transpose of each octet turns that into token
// 8j + lane / 4 with two rows, and the slab's row order makes a thread's rows neighbouring
// channels.
//
// Transposed weights keep their own order of rows, so there a thread's rows are in runs of two, and
// lanes exchange them to store runs of four.
#pragma once

#include "kernels/fused/block.cuh"
#include "kernels/fused/epilogue.cuh"
#include "kernels/fused/trace.cuh"

namespace moe_ep::kernels::fused {

/// Epilogues take this many tokens at a time: enough independent work to hide latencies.
inline constexpr int kBatchTokens = 32;
inline constexpr int kBatchOctets = kBatchTokens / 8;

template <class Format>
using ColumnSums = float[2][Format::kMostColumns / 2];

/// Calls `body(batch)` for each batch that holds a token, with a constant.
template <class Format, class Body>
MOE_EP_DEVICE void for_each_batch(int tokens, Body body) {
#pragma unroll
  for (int batch = 0; batch < Format::kMostColumns / kBatchTokens; ++batch) {
    if (batch > 0 && batch * kBatchTokens >= tokens) break;
    body(batch);
  }
}

/// See epilogue.cuh.
template <class Format>
struct ColumnFragments {
  ColumnSums<Format>& sums;
  int tokens;

  /// Calls `body(sum, half, octet)` on a batch.
  template <class Body>
  MOE_EP_DEVICE void for_each_in(int batch, Body body) const {
#pragma unroll
    for (int i = 0; i < 4 * kBatchOctets; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        body(sums[half][4 * kBatchOctets * batch + i], half, i / 2 % 2);
      }
    }
  }

  template <class Body>
  MOE_EP_DEVICE void for_each_pair(Body body) const {
    for_each_batch<Format>(tokens, [&](int batch) {
      for_each_in(batch, [&](float& sum, int /*half*/, int octet) {
        if (octet == 0) body(sum, (&sum)[2]);
      });
    });
  }

  MOE_EP_DEVICE void weight_by_route(const Job& job, const TileEntry<Format>& entry) const {
    if (entry.is_warm_up()) return;
    const int lane = lane_id();
    for_each_batch<Format>(tokens, [&](int batch) {
      const float own = protocol::weight_of(
          job.call, entry.routes[entry.route_index(batch * kBatchTokens + lane)]);
#pragma unroll
      for (int token = 0; token < 2 * kBatchOctets; ++token) {
        const float weight = __shfl_sync(kAllLanes, own, token / 2 * 8 + lane % 4 * 2 + token % 2);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[i / 2][4 * (kBatchOctets * batch + token / 2) + 2 * (i % 2) + token % 2] *= weight;
        }
      }
    });
  }

  MOE_EP_DEVICE void scale_and_bias(float2 factors, const float* biases, bool has_biases) const {
    const Seat seat = Seat::here();
    float own[2][2] = {};
    if (has_biases) {
      biases += seat.group * kSlabRows + 16 * seat.warp + seat.row;
#pragma unroll
      for (int i = 0; i < 4; ++i) own[i / 2][i % 2] = __ldg(biases + 64 * (i / 2) + 8 * (i % 2));
    }
    for_each_batch<Format>(tokens, [&](int batch) {
      for_each_in(batch, [&](float& sum, int half, int octet) {
        sum = fmaf(sum, octet == 0 ? factors.x : factors.y, own[half][octet]);
      });
    });
  }

  MOE_EP_DEVICE void scale_rows(const float* factors) const {
    const Seat seat = Seat::here();
    factors += seat.group * kSlabRows + 16 * seat.warp + seat.row;
    const float own[2][2] = {{factors[0], factors[8]}, {factors[64], factors[72]}};
    for_each_batch<Format>(tokens, [&](int batch) {
      for_each_in(batch, [&](float& sum, int half, int octet) { sum *= own[half][octet]; });
    });
  }

  template <class BiasOf>
  MOE_EP_DEVICE void add_biases(BiasOf bias_of) const {
    const Seat seat = Seat::here();
    const int first = seat.group * kSlabRows + 16 * seat.warp + seat.row;
    float own[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) own[i / 2][i % 2] = bias_of(first + 64 * (i / 2) + 8 * (i % 2));
    for_each_batch<Format>(tokens, [&](int batch) {
      for_each_in(batch, [&](float& sum, int half, int octet) { sum += own[half][octet]; });
    });
  }

  /// Afterwards a half holds 8 neighbouring channels of the warp. Row r has channel r, or if they
  /// were interleaved, r / 2 + r % 2 * 4.
  MOE_EP_DEVICE void pair_octets(bool interleaved) const {
    if (!interleaved) {
      for_each_batch<Format>(tokens, [&](int batch) {
#pragma unroll
        for (int i = 0; i < 2 * kBatchOctets; ++i) {
          const int at = 4 * (kBatchOctets * batch + i / 2) + i % 2;
          ptx::swap(sums[0][at + 2], sums[1][at]);
        }
      });
      return;
    }
    // A channel's gate and up are in neighbouring rows. Even rows take the first octet's.
    const uint32_t odd = Seat::here().row % 2 == 1 ? ~0U : 0;
    for_each_pair([&](float& gate, float& up) { ptx::trade<4>(gate, up, odd); });
  }
};

/// Each lane of a quad has its pair of two runs of 8 channels. Even lanes get four neighbours of
/// the first run, and odd lanes of the second, from channel quad / 2 * 4 on.
MOE_EP_DEVICE uint2 join_pairs(uint32_t first, uint32_t second, int quad) {
  const bool odd = quad % 2 == 1;
  const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
  return odd ? uint2{other, second} : uint2{first, other};
}

/// fc1 into bf16: an octet's 64 channels are one line. `value(sum)` gives a channel's.
template <int kOctet, class Format, class Value>
MOE_EP_DEVICE void store_bf16_columns(const Params& params, const TileEntry<Format>& entry,
                                      const ColumnSums<Format>& sums, Value value) {
  const Job& job = params.job;
  const Seat seat = Seat::here();
  const int tokens = entry.tile.tokens;
  const int line =
      fc1_channel_set(job.activation.is_gated(), entry.tile.first_slab + seat.group, kOctet);
  if (line >= job.call.layout.intermediate.lines) return;
  int byte = 32 * seat.warp + 8 * seat.quad;
  int source_lane = seat.lane();
  if constexpr (kTransposed<Format>) {
    const bool interleaved = in_place(params).weights.of(Phase::kFc1).channel_rows == 2;
    if (interleaved) source_lane = 4 * (seat.row % 4 * 2 + seat.row / 4) + seat.quad;
    const int half = seat.quad % 2;
    byte = kChunkBytes * (interleaved ? 4 * half + seat.warp : 2 * seat.warp + half) +
           seat.quad / 2 * 8;
  }
  auto own = reinterpret_cast<uint64_t>(intermediate_at(job.call, entry.tile, line) +
                                        seat.row * kLineBytes + swizzled(seat.row, byte));
  asm volatile("" : "+l"(own));  // Or it is worked out again for every store.
  const int own_tokens = tokens - seat.row;
  for_each_batch<Format>(tokens, [&](int batch) {
#pragma unroll
    for (int j = batch * kBatchOctets; j < (batch + 1) * kBatchOctets; ++j) {
      const auto pair = [&](int half) {
        const float* two = &sums[half][4 * j + 2 * kOctet];
        uint32_t rounded = ptx::to_bf16x2(value(two[0]), value(two[1]));
        if constexpr (kTransposed<Format>) rounded = __shfl_sync(kAllLanes, rounded, source_lane);
        return ptx::transpose_8x8(rounded);
      };
      uint2 channels{pair(0), pair(1)};
      if constexpr (kTransposed<Format>) channels = join_pairs(channels.x, channels.y, seat.quad);
      if (8 * j < own_tokens) ptx::store_8(own + 8 * j * kLineBytes, channels);
    }
  });
}

/// The largest of `values[2j + c]` over the warp's rows, left in the lanes of row 2j + c.
MOE_EP_DEVICE float largest_over_rows(float (&values)[2 * kBatchOctets]) {
  const int lane = lane_id();
#pragma unroll
  for (int kept = kBatchOctets; kept >= 1; kept /= 2) {
    const bool upper = (lane & 4 * kept) != 0;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float given = upper ? values[i] : values[i + kept];
      const float own = upper ? values[i + kept] : values[i];
      values[i] = fmaxf(own, __shfl_xor_sync(kAllLanes, given, 4 * kept));
    }
  }
  return values[0];
}

/// fc1 into FP8: an octet's channels of both slabs are one line, so all eight warps share each
/// scale. A warpgroup without a slab joins in with sums of zero.
template <int kOctet, class Format>
MOE_EP_DEVICE void store_fp8_columns(const Job& job, const TileEntry<Format>& entry,
                                     ColumnSums<Format>& sums) {
  const Seat seat = Seat::here();
  const int tokens = entry.tile.tokens;
  const int line = fc1_channel_set(job.activation.is_gated(), entry.tile.first_slab, kOctet) / 2;
  if (line >= job.call.layout.intermediate.lines) return;
  auto& maxima = control_block<Format>().scratch.maxima[&entry == control_block<Format>().entries];
  const auto value = [&](int batch, int half, int token) -> float& {
    return sums[half][4 * (kBatchOctets * batch + token / 2) + 2 * kOctet + token % 2];
  };
  for_each_batch<Format>(tokens, [&](int batch) {
    if (job.activation.rounds_twice()) {
#pragma unroll
      for (int i = 0; i < 2 * kBatchOctets; ++i)
        round_to_bf16(value(batch, 0, i), value(batch, 1, i));
    }
    float largest[2 * kBatchOctets];
#pragma unroll
    for (int i = 0; i < 2 * kBatchOctets; ++i) {
      largest[i] = fmaxf(fabsf(value(batch, 0, i)), fabsf(value(batch, 1, i)));
    }
    maxima[batch][4 * seat.group + seat.warp][seat.lane()] = largest_over_rows(largest);
  });
  ComputeTeam::sync();

  std::byte* lines = intermediate_at(job.call, entry.tile, line) + seat.row * kLineBytes +
                     swizzled(seat.row, 64 * seat.group + 16 * seat.quad + 4 * seat.warp);
  for_each_batch<Format>(tokens, [&](int batch) {
    float largest = 0;
#pragma unroll
    for (int warp = 0; warp < kComputeWarps; ++warp) {
      largest = fmaxf(largest, maxima[batch][warp][seat.lane()]);
    }
    const float own_scale = fp8_scale(largest);
    const int own_token = batch * kBatchTokens + seat.row / 2 * 8 + 2 * seat.quad + seat.row % 2;
    if (seat.group + seat.warp == 0 && own_token < tokens) {
      intermediate_scales_at(job.call, entry.tile, line)[own_token] = own_scale;
    }
#pragma unroll
    for (int j = 0; j < kBatchOctets; ++j) {
      float scaled[2][2];
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const auto divisor =
            Divisor::of(__shfl_sync(kAllLanes, own_scale, 8 * j + 4 * c + seat.quad));
        scaled[c][0] = divisor.divide(value(batch, 0, 2 * j + c));
        scaled[c][1] = divisor.divide(value(batch, 1, 2 * j + c));
      }
      const uint32_t channels = ptx::transpose_8x8(
          ptx::to_e4m3x4(scaled[0][0], scaled[0][1], scaled[1][0], scaled[1][1]));
      const int first = batch * kBatchTokens + 8 * j;
      if (seat.row < tokens - first) {
        *reinterpret_cast<uint32_t*>(lines + first * kLineBytes) = channels;
      }
    }
  });
  if constexpr (kOctet == 1) ComputeTeam::sync();  // The other octet reuses the maxima.
}

/// fc2: from registers to each token's own rank, or to the tile's outbox.
template <class Format>
MOE_EP_DEVICE void return_columns(const Call& call, const TileEntry<Format>& entry,
                                  const ColumnSums<Format>& sums) {
  const Seat seat = Seat::here();
  const int tokens = entry.tile.tokens;
  const int warp_channel = (entry.tile.first_slab + seat.group) * kSlabRows +
                           (kTransposed<Format> ? 16 : 32) * seat.warp;
  if (warp_channel >= call.geometry.hidden || entry.failed != 0) return;
#pragma unroll
  for (int batch = 0; batch < Format::kMostColumns / kBatchTokens; ++batch) {
    if (batch > 0 && batch * kBatchTokens >= tokens) break;
    // Each lane works out one token's address.
    const auto own_row = reinterpret_cast<uint64_t>(
        result_row(call, entry, batch * kBatchTokens + seat.lane()) + warp_channel);
#pragma unroll
    for (int j = 0; j < kBatchOctets; ++j) {
      const int octet = batch * kBatchOctets + j;
      const auto pair = [&](int half, int i) {
        const float* fragment = &sums[half][4 * octet + i];
        return ptx::transpose_8x8(ptx::to_bf16x2(fragment[0], fragment[1]));
      };
      const uint4 channels{pair(0, 0), pair(0, 2), pair(1, 0), pair(1, 2)};
      const uint64_t row = __shfl_sync(kAllLanes, own_row, 8 * j + seat.row);
      const bool has_token = seat.row < tokens - 8 * octet;
      if constexpr (kTransposed<Format>) {
        const uint64_t own = row + (seat.quad % 2 * kChunkBytes + seat.quad / 2 * 8);
        const uint2 low = join_pairs(channels.x, channels.y, seat.quad);
        const uint2 high = join_pairs(channels.z, channels.w, seat.quad);
        if (has_token) ptx::store_8(own, low);
        if (has_token && warp_channel + 64 < call.geometry.hidden) ptx::store_8(own + 128, high);
      } else if (has_token) {
        ptx::store_16(row + kChunkBytes * seat.quad, channels);
      }
    }
  }
}

/// All eight warps: finishes a tile's sums and stores them.
template <class Emulator, class Format>
MOE_EP_DEVICE void store_column_tile(const Params& params, const TileEntry<Format>& entry,
                                     ColumnSums<Format>& sums, bool has_slab) {
  constexpr bool kFp8 = Format::kActivation == ActivationFormat::kFp8;
  const Job& job = params.job;
  trace_compute<Format>(params, Activity::kStore, &entry.tile);
  const bool fc2 = entry.tile.phase == Phase::kFc2;
  // Then the stores overlap the exponentials.
  const bool in_one_pass = !kFp8 && !Emulator::kRoundsTiles && job.activation.is_plain_swiglu();
  if (has_slab) {
    const ColumnFragments<Format> fragments{sums, entry.tile.tokens};
    adjust_sums(params, entry, fragments);
    if constexpr (Emulator::kRoundsTiles) Emulator::finish_gemm(job, entry.tile, fragments);
    if (!fc2 && !in_one_pass) activate(job, entry, fragments);
  }
  if constexpr (Emulator::kRoundsTiles) {
    if (Emulator::store_intermediate(job, entry.tile, sums)) return;
  }
  if (has_slab && (fc2 || entry.is_warm_up())) return_columns(job.call, entry, sums);
  if (fc2) return;
  if constexpr (kFp8) {
    if (!job.activation.is_gated()) store_fp8_columns<1>(job, entry, sums);
    store_fp8_columns<0>(job, entry, sums);
  } else if (has_slab && in_one_pass) {
    store_bf16_columns<0>(params, entry, sums,
                          [](const float& gate) { return swiglu(gate, (&gate)[2]); });
  } else if (has_slab) {
    const auto same = [](float sum) { return sum; };
    if (!job.activation.is_gated()) store_bf16_columns<1>(params, entry, sums, same);
    store_bf16_columns<0>(params, entry, sums, same);
  }
}

}  // namespace moe_ep::kernels::fused
