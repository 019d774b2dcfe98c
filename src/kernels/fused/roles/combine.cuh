// Combine: after their last tile, the compute warps sum the rows that came back for this rank's
// tokens. The last block to finish readies the workspace for the next call.
//
// Waits for: every rank's results flag, this rank's own tiles, and any rows that it fetches.
// Publishes: the output, and the next epoch. The kernel's end releases both.
#pragma once

#include "kernels/fused/lane_values.cuh"
#include "kernels/fused/roles/fetch.cuh"
#include "kernels/fused/trace.cuh"
#include "kernels/returns.h"

namespace moe_ep::kernels::fused {

/// A piece of the output, and lane k's view of its route k.
struct CombinePiece {
  protocol::Piece piece{};
  GivenId id;
  float weight = 1;

  MOE_EP_DEVICE static CombinePiece load(const Call& call, int index, int end) {
    const auto piece = protocol::piece_at<protocol::kCombineChannels>(call, index);
    const int position = piece.token * call.geometry.top_k + lane_id();
    const bool routed = index < end && lane_id() < call.geometry.top_k;
    const uint32_t weight = ptx::load_if(call.batch.topk_weights + position,
                                         routed && !call.sends_route_weights, __float_as_uint(1));
    return {piece, GivenId::load(call, position, routed), __uint_as_float(weight)};
  }
};

inline constexpr int kPieceLoads = protocol::kCombineChannels / kWarpChannels;

using PieceSums = float[kPieceLoads * kLaneChannels];

/// A lane's part of a piece of a row. Channels past the row's end are read too, for nobody.
struct Bf16Part {
  uint4 chunks[kPieceLoads];
  uint32_t kept;

  /// A route that is not routed reads a single chunk, and counts it as zeros.
  MOE_EP_DEVICE static Bf16Part load(const Call& call, uint32_t row, int first, bool is_routed) {
    Bf16Part part{.kept = is_routed ? 1U : 0U};
    const uint16_t* from = call.returned_row(call.rank, 0) + first +
                           uint64_t{row} * static_cast<uint32_t>(call.geometry.hidden) +
                           part.kept * lane_id() * kLaneChannels;
#pragma unroll
    for (int i = 0; i < kPieceLoads; ++i) part.chunks[i] = ptx::load_once(from + i * kWarpChannels);
    return part;
  }
  [[nodiscard]] MOE_EP_DEVICE float value(int i) const {
    return LaneValues::of(chunks[i / kLaneChannels], kept).values[i % kLaneChannels];
  }
};

struct Fp8Part {
  Codes<WarpLanes> runs[kPieceLoads];

  /// A route that is not routed has a weight of 0. Its values are finite where the sum is.
  MOE_EP_DEVICE static Fp8Part load(const Call& call, uint32_t row, int first, bool /*is_routed*/) {
    const auto from = ReturnedRow::at(call, CombineRounding::kFp8, call.rank, row);
    Fp8Part part;
#pragma unroll
    for (int i = 0; i < kPieceLoads; ++i) {
      const int channel = first + i * kWarpChannels + lane_id() * kLaneChannels;
      part.runs[i] = Codes<WarpLanes>::load(DispatchFormat::kFp8, from.codes, from.scales, channel,
                                            channel + 1);
    }
    return part;
  }
  [[nodiscard]] MOE_EP_DEVICE float value(int i) const {
    return runs[i / kLaneChannels].value(i % kLaneChannels);
  }
};

/// Adds a piece of each `routed` route's row, from channel `first` on. Lane k holds route k's row
/// and weight.
///
/// ptxas waits for conditional loads three rows at a time. So every route is loaded, and one that
/// is not routed reads the row of one that is.
template <class Part>
MOE_EP_DEVICE void add_rows(PieceSums& sums, const Call& call, int first, uint32_t routed,
                            uint32_t own_row, float own_weight) {
  const bool has_own = comm::holds(routed, lane_id());
  own_row =
      __shfl_sync(kAllLanes, own_row, has_own ? lane_id() : __ffs(static_cast<int>(routed)) - 1);
  if (!has_own) own_weight = 0;
  sum_routes<8>(
      sums, routed,
      [&](int choice, bool is_routed) {
        return Part::load(call, __shfl_sync(kAllLanes, own_row, choice), first, is_routed);
      },
      [&](int choice, bool /*is_routed*/) { return __shfl_sync(kAllLanes, own_weight, choice); });
}

/// `first` is the piece's first channel. Stores NaN unless the sums are `valid`.
MOE_EP_DEVICE void store_piece(const Call& call, int row, int first, const PieceSums& sums,
                               bool valid) {
  constexpr uint32_t kNans = 0x7fff7fff;
  const int hidden = call.geometry.hidden;
  uint16_t* output = static_cast<uint16_t*>(call.batch.y) + int64_t{row} * hidden;
#pragma unroll
  for (int i = 0; i < kPieceLoads; ++i) {
    const int channel = first + lane_id() * kLaneChannels + i * kWarpChannels;
    if (channel >= hidden) continue;
    *reinterpret_cast<uint4*>(output + channel) =
        valid ? to_bf16x8(&sums[i * kLaneChannels]) : uint4{kNans, kNans, kNans, kNans};
  }
}

/// Sums each token's returned rows, a warp a piece. The routing is loaded one piece ahead, the
/// first of it before `wait()`, so that only the rows' own latency is exposed.
template <Reach kReach, class Wait>
MOE_EP_DEVICE void combine_pieces(const Job& job, protocol::Range pieces, const Wait& wait) {
  const auto& call = protocol::within<kReach>(job.call);
  const bool remaps = kReach == Reach::kRemaps && __any_sync(kAllLanes, protocol::has_remaps(call));
  const int end = __shfl_sync(kAllLanes, pieces.end, 0);
  int index = __shfl_sync(kAllLanes, pieces.begin, 0) + warp_id();
  CombinePiece next = CombinePiece::load(call, index, end);
  const uint32_t first_row = protocol::fetch_offset(call);
  // While a small call has to wait anyway, it sums its piece of stale rows. That fetches this
  // code, which otherwise takes longer than running it.
  bool warming_up = call.combines.per_ticket <= 2 * kComputeWarps;
  bool waited = false;
  protocol::Arrived arrived;
#pragma unroll 1
  for (;; index += warming_up ? 0 : kComputeWarps, warming_up = false) {
    const CombinePiece current = next;
    const auto [token, first_channel] = current.piece;
    const uint32_t slot = serving_slot(call, token, current.id, remaps);
    const bool has_bad_id =
        __any_sync(kAllLanes, lane_id() < call.geometry.top_k && current.id.is_bad(call)) != 0;
    next = CombinePiece::load(call, index + (warming_up ? 0 : kComputeWarps), end);
    const int owner = call.masks_ranks() && slot != protocol::kNoSlot ? call.owner_of(slot) : 0;
    const int position = token * call.geometry.top_k + lane_id();
    const uint32_t row =
        first_row + (call.masks_ranks() ? call.return_index(owner, position) : position);
    if (!warming_up && !waited) {
      arrived = wait();
      waited = true;
    }
    if (index >= end) {
      if (waited) break;
      continue;
    }
    const uint32_t routed =
        __ballot_sync(kAllLanes, slot != protocol::kNoSlot && !comm::holds(arrived.missing, owner));
    if (routed == 0 && !has_bad_id && call.geometry.rows.are_received) continue;
    PieceSums sums = {};
    if (call.narrows_returns()) {
      add_rows<Fp8Part>(sums, call, first_channel, routed, row, current.weight);
    } else {
      add_rows<Bf16Part>(sums, call, first_channel, routed, row, current.weight);
    }
    if (!warming_up)
      store_piece(call, protocol::row_of_token(call, token), first_channel, sums,
                  arrived.valid && !has_bad_id);
  }
}

template <class Format, class Emulator, Reach kReach>
MOE_EP_DEVICE void combine(const Params& params) {
  const auto& call = protocol::within<kReach>(params.job.call);
  Control<Format>& control = control_block<Format>();
  const ComputeTeam team{&control.compute_word};
  trace_compute<Format>(params, Activity::kCombine);
  // Or this block could still draw a list or pull ticket once the counters have been cleared.
  ptx::barrier_sync<kListedBarrier, kComputeThreads + kWarpThreads>();
  if (call.has_peers() && control.work.schedule.pulls) {
    ptx::barrier_sync<kPulledBarrier, kComputeThreads + kWarpThreads>();
  }
  if (protocol::fetches_results(call, control.work)) fetch_the_rest<Format>(params);
  const protocol::Leaving leaving = protocol::combine_results(
      call, control.epoch, team, control.work, [&](protocol::Range pieces, const auto& wait) {
        if constexpr (kEmulates<Emulator>) {
          if (Emulator::combine(params.job, pieces, wait)) return;
        }
        combine_pieces<kReach>(params.job, pieces, wait);
      });
  trace_compute<Format>(params, Activity::kLeave);
  if (leaving.is_last) {
    protocol::leave_call(call, control.epoch, team, control.work, leaving);
    if constexpr (kHasCache<Format>) Format::clear_cache(call);
    if (team.index() == 0) protocol::leave_workspace(call);
  }
  trace_compute<Format>(params, Activity::kDone);
}

}  // namespace moe_ep::kernels::fused
