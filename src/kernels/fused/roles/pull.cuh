// Pull: in a large call of several ranks, warp 11 fetches rows from their ranks while the tiles
// run, and lays them out as tiles read them. See protocol/pull.h.
//
// The opening is the blocks that the first tiles need. Nothing else can run before those, so on a
// rank that has staged its own tokens, and thus knows that it pulls, the compute warps copy them.
//
// Waits for: the lists and every rank's rows flag; in a ring, the fc2 tiles of an earlier block,
//   and the receipts for any results that it holds.
// Publishes: rows, on their block's counter.
#pragma once

#include "kernels/fused/epilogue.cuh"
#include "kernels/fused/roles/load_weights.cuh"
#include "protocol/pull.h"

namespace moe_ep::kernels::fused {

/// Rows are pulled in pieces of this many lines.
inline constexpr int kPieceLines = 16;

/// A lane's part of the piece of a row that begins with line `first_line`.
template <class Format>
class RowPiece {
 public:
  /// From the piece's own start. Nothing past the row's end is read.
  MOE_EP_DEVICE void load(const Call& call, int first_line, protocol::PulledRow piece) {
    const int lane = lane_id();
    const int bytes = call.layout.row_bytes - first_line * kLineBytes;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int chunk = i * kWarpThreads + lane;
      chunks_[i] = chunk * kChunkBytes < bytes ? reinterpret_cast<const uint4*>(piece.codes)[chunk]
                                               : uint4{};
    }
    if (has_scale(call, first_line)) scale_ = piece.scales[lane];
  }

  MOE_EP_DEVICE void store(const Call& call, int first_line, const Tile& block, int token) const {
    const BlockBuffer& pulled = call.layout.pulled;
    const int lane = lane_id();
    if (has_scale(call, first_line))
      scales_at(call, pulled, block, first_line + lane)[token] = scale_;
    const int line = first_line + lane / kLineChunks;
    const auto to =
        reinterpret_cast<uint64_t>(codes_at(call, pulled, block, line) + token * kLineBytes +
                                   swizzled(token, lane % kLineChunks * kChunkBytes));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (line + i * kLinesAtOnce >= pulled.lines) continue;
      ptx::store_16(to + static_cast<uint32_t>(i * kLinesAtOnce * kLineBytes * block.tokens),
                    chunks_[i]);
    }
  }

 private:
  static constexpr int kLineChunks = kLineBytes / kChunkBytes;
  static constexpr int kLinesAtOnce = kWarpThreads / kLineChunks;
  static constexpr int kLoads = kPieceLines / kLinesAtOnce;

  MOE_EP_DEVICE static bool has_scale(const Call& call, int first_line) {
    return Format::kActivation == ActivationFormat::kFp8 &&
           lane_id() < smaller(kPieceLines, call.layout.row_lines - first_line);
  }

  uint4 chunks_[kLoads];
  float scale_ = 0;
};

/// Holds the addresses of up to a row for each lane.
template <class Format>
class PulledRows {
 public:
  MOE_EP_DEVICE PulledRows(const Call& call, const Tile& block, protocol::Range tokens)
      : own_(protocol::PulledRow::of(call, control_block<Format>().work, block,
                                     smaller(tokens.begin + lane_id(), tokens.end - 1))) {}

  /// The piece of row `row` that begins with `line`. The whole warp asks.
  [[nodiscard]] MOE_EP_DEVICE protocol::PulledRow piece(int row, int line) const {
    const auto from_row = [&]<class Pointer>(Pointer own) {
      return reinterpret_cast<Pointer>(
          __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), row));  // NOLINT(*-int-to-ptr)
    };
    constexpr bool kScaled = Format::kActivation == ActivationFormat::kFp8;
    return {from_row(own_.codes) + line * kLineBytes,
            kScaled ? from_row(own_.scales) + line : nullptr};
  }

 private:
  protocol::PulledRow own_;
};

/// Copies rows through registers. Each warp of the team has `kAtOnce` pieces in flight.
template <class Format, class Team, int kAtOnce>
MOE_EP_DEVICE void copy_directly(const Call& call, const Tile& block, protocol::Range tokens) {
  constexpr int kWarps = Team::size() / kWarpThreads;
  const PulledRows<Format> rows(call, block, tokens);
  const int count = tokens.end - tokens.begin;
  const int pieces = count * ceil_div(call.layout.row_lines, kPieceLines);
#pragma unroll 1
  for (int first = warp_id() % kWarps; first < pieces; first += kAtOnce * kWarps) {
    RowPiece<Format> loaded[kAtOnce];
    int columns[kAtOnce];  // A piece past the last lies past the rows' end.
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      columns[i] = protocol::quotient_of(first + i * kWarps, count);
      const int line = columns[i] * kPieceLines;
      loaded[i].load(call, line, rows.piece(first + i * kWarps - columns[i] * count, line));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      loaded[i].store(call, columns[i] * kPieceLines, block,
                      tokens.begin + first + i * kWarps - columns[i] * count);
    }
  }
}

/// The compute warps and warp 11 meet before and after each copy of the opening.
MOE_EP_DEVICE void sync_opening() {
  ptx::barrier_sync<kOpeningBarrier, kComputeThreads + kWarpThreads>();
}

/// For the compute warps. Warp 11 draws their tickets and waits for them: after a loop that does
/// either, ptxas takes a warp for diverged, and the main loops lose their uniform registers.
template <class Format>
MOE_EP_DEVICE void copy_opening(const Params& params) {
  const PullControl& next = pull_control<Format>(params);
  trace_compute<Format>(params, Activity::kLoad);
#pragma unroll 1
  for (sync_opening(); __any_sync(kAllLanes, next.tokens.end != 0) != 0; sync_opening()) {
    const protocol::Range tokens{__shfl_sync(kAllLanes, next.tokens.begin, 0),
                                 __shfl_sync(kAllLanes, next.tokens.end, 0)};
    copy_directly<Format, ComputeTeam, 4>(params.job.call, next.block, tokens);
    sync_opening();
  }
}

template <class Format, class Engine, Reach kReach>
MOE_EP_DEVICE void pull_rows(const Params& params, uint32_t epoch) {
  const Job& job = params.job;
  const protocol::Work& work = control_block<Format>().work;
  typename Engine::Puller puller(params);
  trace<Format>(params, Role::kPull, Activity::kAwaitInputs);
  protocol::await_fc1_inputs(protocol::within<kReach>(job.call), epoch, WarpTeam{}, work);
  // The ranks wrote with ordinary stores.
  if constexpr (Engine::kCopiesInBulk) ptx::fence_async_global();
  const auto hand_over = [&](const Tile& block, protocol::Range tokens) {
    if (lane_id() == 0) {
      pull_control<Format>(params).block = block;
      pull_control<Format>(params).tokens = tokens;
    }
    sync_opening();
  };
  bool opens = job.call.stages_rows;
  const auto drew = [&](int index) {
    if (!opens) return;
    // It ends before any wait for the ring, which only tiles can end.
    const int first_wave = ceil_div(job.call.workers, work.schedule.fc1_tiles);
    const int most =
        smaller<int>(work.schedule.blocks, protocol::ring_blocks_of(job.call.layout, job.tiling));
    opens = index < smaller(larger(first_wave, job.tiling.patch_blocks), most);
    if (!opens) hand_over({}, {0, 0});
  };
  protocol::pull_blocks<WarpSearch>(protocol::within<kReach>(job.call), epoch, job.tiling,
                                    WarpTeam{}, work, drew,
                                    [&](const Tile& block, protocol::Range tokens) {
                                      trace<Format>(params, Role::kPull, Activity::kLoad, &block);
                                      __syncwarp();
                                      if (opens) {
                                        hand_over(block, tokens);
                                        sync_opening();
                                      } else {
                                        puller.copy(params, block, tokens);
                                      }
                                      trace<Format>(params, Role::kPull, Activity::kAwaitTile);
                                    });
  trace<Format>(params, Role::kPull, Activity::kDone);
  __syncwarp();
  ptx::barrier_arrive<kPulledBarrier, kComputeThreads + kWarpThreads>();
}

}  // namespace moe_ep::kernels::fused
