// Dispatch: before their first tile, the compute warps send this rank's routing, and push or stage
// its tokens.
//
// Waits for: nothing.
// Publishes: the routing flags, and then the rows flags, on every peer.
#pragma once

#include "kernels/fused/lane_values.cuh"
#include "kernels/fused/trace.cuh"
#include "protocol/send.h"

namespace moe_ep::kernels::fused {

/// Bit r: rank r holds one of the token's experts.
MOE_EP_DEVICE uint64_t owners_of(const Call& call, uint32_t slot) {
  const uint64_t bit = slot != protocol::kNoSlot ? uint64_t{1} << call.owner_of(slot) : 0;
  return uint64_t{__reduce_or_sync(kAllLanes, static_cast<uint32_t>(bit >> 32))} << 32 |
         __reduce_or_sync(kAllLanes, static_cast<uint32_t>(bit));
}

/// Writes pieces of this rank's tokens to each rank that holds one of their experts, or stages
/// them. A warp takes a piece.
template <ActivationFormat kFormat>
MOE_EP_DEVICE void send_rows(const protocol::AnyCall auto& call, bool remaps,
                             protocol::Range pieces) {
  constexpr int kLoads = protocol::kSendChannels / kWarpChannels;
  constexpr bool kFp8 = kFormat == ActivationFormat::kFp8;
  const int hidden = call.geometry.hidden;
#pragma unroll 1
  for (int index = pieces.begin + warp_id(); index < pieces.end; index += kComputeWarps) {
    const auto [token, piece_start] = protocol::piece_at<protocol::kSendChannels>(call, index);
    const int first = piece_start + lane_id() * kLaneChannels;
    const uint16_t* row = static_cast<const uint16_t*>(call.batch.x) + int64_t{token} * hidden;
    const int top_k = call.geometry.top_k;
    const GivenId id = GivenId::load(call, token * top_k + lane_id(), lane_id() < top_k);
    uint4 chunks[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int channel = first + i * kWarpChannels;
      chunks[i] = channel < hidden ? ptx::load_streaming(row + channel) : uint4{};
    }
    if (index + 2 * kComputeWarps < pieces.end) {
      // Keeps memory busy while this warp quantises and stores.
      const auto ahead =
          protocol::piece_at<protocol::kSendChannels>(call, index + 2 * kComputeWarps);
      ptx::prefetch_to_l2(row + (ahead.token - token) * hidden + ahead.first_channel +
                          lane_id() * (kLineBytes / 2));
    }
    uint2 codes[kLoads];
    float scales[kLoads];
    if constexpr (kFp8) {
      float largest[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) largest[i] = largest_in_block(chunks[i]);
      if (call.has_spans) {
#pragma unroll
        for (int i = 0; i < kLoads; i += 2) {
          largest[i] = largest[i + 1] = largest_in_warp(fmaxf(largest[i], largest[i + 1]));
        }
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        scales[i] = fp8_scale(largest[i]);
        codes[i] = quantize(chunks[i], scales[i]);
      }
    }
    const uint32_t slot = serving_slot(call, token, id, remaps);
    uint64_t owners = owners_of(call, slot);
    if (call.has_peers() && call.stages_rows) owners = uint64_t{1} << call.rank;
#pragma unroll 1
    for (; owners != 0; owners &= owners - 1) {
      const int owner = __ffsll(static_cast<int64_t>(owners)) - 1;
      std::byte* sent = call.sent_row(owner, token) + first * (kFp8 ? 1 : 2);
      float* sent_scales = call.sent_row_scales(owner, token) + first / formats::kScaleBlock;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * kWarpChannels >= hidden) continue;
        if constexpr (kFp8) {
          reinterpret_cast<uint2*>(sent)[i * kWarpThreads] = codes[i];
          if (lane_id() % (kWarpThreads / 2) == 0) sent_scales[2 * i] = scales[i];
        } else {
          reinterpret_cast<uint4*>(sent)[i * kWarpThreads] = chunks[i];
        }
      }
    }
  }
}

/// Returns whether the block had nothing to send, and so has time to warm the instruction cache up.
template <class Format, class Emulator, Reach kReach>
MOE_EP_DEVICE bool dispatch(const Params& params, const Start& start) {
  const auto& call = protocol::within<kReach>(params.job.call);
  Control<Format>& control = control_block<Format>();
  const ComputeTeam team{&control.compute_word};
  // Threads may have read `failed` at different times, and must take the same branches.
  const int shared = team.share(2 * start.ticket + (start.failed ? 1 : 0));
  const int ticket = shared / 2;
  const bool is_idle = ticket >= call.routing_sends.tickets + call.row_sends.tickets;
  trace_compute<Format>(params, Activity::kSend);
  protocol::send_inputs(call, start.epoch, start.remaps, team, ticket, shared % 2 != 0,
                        [&](protocol::Range pieces) {
                          if constexpr (kEmulates<Emulator>) {
                            if (Emulator::send_rows(params.job, pieces)) return;
                          }
                          send_rows<Format::kActivation>(call, start.remaps, pieces);
                        });
  if (team.index() == 0) control.epoch = start.epoch;  // The tiles need every register.
  return __any_sync(kAllLanes, is_idle);
}

}  // namespace moe_ep::kernels::fused
