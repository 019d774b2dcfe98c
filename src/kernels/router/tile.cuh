// A router's products on the GPU. Every launch that routes sums them in the same order.
#pragma once

#include "kernels/fused/ptx.cuh"
#include "kernels/router/job.h"

namespace moe_ep::kernels::router {

// A block's warps take a tile's channels in turns of 32. That fixes the order of every sum,
// whatever the tile's size.
inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * WarpLanes::kCount;
inline constexpr int kTurnChannels = 32;
inline constexpr int kMmaTokens = 16;
inline constexpr int kMmaRows = RouterProduct::kRowMultiple;

MOE_EP_DEVICE void mma(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3,
                       uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

/// By one warp. Brings one of `parts` equal parts of some lines to L2, on Hopper. It leaves
/// out what would keep an SM busy for over a microsecond.
MOE_EP_DEVICE void prefetch_part([[maybe_unused]] const void* start, [[maybe_unused]] int bytes,
                                 [[maybe_unused]] int part, [[maybe_unused]] int parts) {
#if __CUDA_ARCH__ >= 900
  constexpr int kPieceBytes = 4096;
  constexpr int kMostPartBytes = 192 * 1024;
  bytes = smaller(bytes, parts * kMostPartBytes);
  if (fused::ptx::elect_one()) {
#pragma unroll 1
    for (int byte = part * kPieceBytes; byte < bytes; byte += parts * kPieceBytes) {
      fused::ptx::prefetch_bulk_to_l2(static_cast<const std::byte*>(start) + byte,
                                      smaller(kPieceBytes, bytes - byte));
    }
  }
  __syncwarp();
#endif
}

/// In shared memory. A warp has the loads of `kTurns` turns in flight.
template <int kTokens, int kRows, int kTurns>
struct Tile {
  static constexpr int kChannelsInFlight = kTurns * kWarps * kTurnChannels;

  float partials[kWarps][kTokens][kRows];

  /// By the first `kThreads` threads. Tokens and rows past the last repeat it.
  MOE_EP_DEVICE void multiply(const RouterProduct& product, int first_token, int first_row) {
    constexpr int kProducts = ceil_div(kTokens, kMmaTokens);
    const int warp = static_cast<int>(threadIdx.x) / WarpLanes::kCount;
    const int group = WarpLanes::index() / 4;
    const int quarter = WarpLanes::index() % 4;
    const int hidden = product.hidden;
    float sums[kProducts][kRows / kMmaRows][4] = {};
#pragma unroll 1
    for (int plane = product.planes - 1; plane >= 0; --plane) {  // The smallest terms first.
      const uint16_t* matrix = product.matrix + int64_t{plane} * product.rows * hidden;
#pragma unroll 1
      for (int first = warp * kTurnChannels; first < hidden; first += kChannelsInFlight) {
        uint4 x[kTurns][2 * kProducts] = {};
        uint4 w[kTurns][kRows / 8];
        const auto load = [&](const uint16_t* rows, int row, int count, int turn) {
          const int channel = first + turn * kWarps * kTurnChannels + quarter * 8;
          const uint16_t* from = rows + int64_t{smaller(row + group, count - 1)} * hidden + channel;
          return channel < hidden ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
        };
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
          for (int j = 0; j < kRows / 8; ++j) {
            w[turn][j] = load(matrix, first_row + 8 * j, product.rows, turn);
          }
#pragma unroll
          for (int i = 0; i < kTokens / 8; ++i) {
            x[turn][i] = load(product.x, first_token + 8 * i, product.tokens, turn);
          }
        }
        // A lane's eight channels take the same places in both operands, so any order serves.
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
          for (int i = 0; i < kProducts; ++i) {
            const uint4 low = x[turn][2 * i];
            const uint4 high = x[turn][2 * i + 1];
#pragma unroll
            for (int j = 0; j < kRows / kMmaRows; ++j) {
              mma(sums[i][j], low.x, high.x, low.y, high.y, w[turn][j].x, w[turn][j].y);
              mma(sums[i][j], low.z, high.z, low.w, high.w, w[turn][j].z, w[turn][j].w);
            }
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
#pragma unroll
      for (int j = 0; j < kRows / kMmaRows; ++j) {
        float* to = &partials[warp][8 * i + group][kMmaRows * j + 2 * quarter];
        to[0] = sums[i / 2][j][i % 2 * 2];
        to[1] = sums[i / 2][j][i % 2 * 2 + 1];
      }
    }
  }

  [[nodiscard]] MOE_EP_DEVICE float sum(int token, int row) const {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) total += partials[warp][token][row];
    return total;
  }
};

}  // namespace moe_ep::kernels::router
