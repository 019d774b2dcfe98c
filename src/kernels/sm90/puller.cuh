// How Hopper pulls rows: by bulk copies, into the shared memory that the ring leaves.
//
// A link's latency takes more bytes in flight than a warp's registers hold.
#pragma once

#include "kernels/fused/roles/pull.cuh"

namespace moe_ep::kernels::sm90 {

using namespace fused;

/// What the call's stages leave, at the end of the ring's room.
template <class Format>
MOE_EP_DEVICE int spare_bytes(const Params& params) {
  const Control<Format>& control = control_block<Format>();
  return params.ring_bytes - control.stages * control.stage_bytes;
}

/// For one warp.
template <class Format>
class BulkPuller {
  static constexpr bool kScaled = Format::kActivation == ActivationFormat::kFp8;
  static constexpr int kCodeBytes = kPieceLines * kLineBytes;
  static constexpr int kPieceBytes = kCodeBytes + (kScaled ? kPieceLines * sizeof(float) : 0);

 public:
  static constexpr int kLeastBytes = 4 * kPieceBytes;

  /// Its part of the spare bytes. Fetched results have more bytes than the rows, and get the rest.
  MOE_EP_DEVICE static int room(const Params& params) {
    const int spare = spare_bytes<Format>(params);
    const bool fetches = protocol::fetches_results(params.job.call, control_block<Format>().work);
    return fetches ? larger(spare / 3, +kLeastBytes) : spare;
  }

  MOE_EP_DEVICE explicit BulkPuller(const Params& params)
      : places_(smaller(room(params) / kPieceBytes, PullControl::kMostPieces)) {
    if (lane_id() < places_) barrier(params, lane_id()).init(1);
    ptx::fence_async_shared();
    __syncwarp();
  }

  /// At most a row for each lane.
  MOE_EP_DEVICE void copy(const Params& params, const Tile& block, protocol::Range tokens) {
    const Call& call = params.job.call;
    const PulledRows<Format> rows(call, block, tokens);
    Cursor asked{tokens.begin};
    Cursor landed{tokens.begin};
    int in_flight = 0;
#pragma unroll 1
    while (landed.token < tokens.end) {
      if (asked.token < tokens.end && in_flight < places_) {
        ask(params, asked, rows.piece(asked.token - tokens.begin, asked.line));
        advance(call, asked);
        ++in_flight;
        continue;
      }
      barrier(params, landed.place).wait(parities_ >> landed.place & 1U);
      parities_ ^= 1U << landed.place;
      const std::byte* piece = piece_at(params, landed.place);
      RowPiece<Format> values;
      values.load(call, landed.line, {piece, reinterpret_cast<const float*>(piece + kCodeBytes)});
      values.store(call, landed.line, block, landed.token);
      __syncwarp();
      advance(call, landed);
      --in_flight;
    }
  }

 private:
  /// A piece of a row, and its place in shared memory.
  struct Cursor {
    int token;
    int line = 0;
    int place = 0;
  };

  MOE_EP_DEVICE static ptx::Mbarrier& barrier(const Params& params, int place) {
    return pull_control<Format>(params).landed[place];
  }
  MOE_EP_DEVICE static std::byte* piece_at(const Params& params, int place) {
    return reinterpret_cast<std::byte*>(&control_block<Format>()) +
           (params.ring_offset + params.ring_bytes - (place + 1) * kPieceBytes);
  }

  MOE_EP_DEVICE static void ask(const Params& params, const Cursor& piece,
                                protocol::PulledRow from) {
    if (!ptx::elect_one()) return;
    const protocol::Layout& layout = params.job.call.layout;
    const int bytes = smaller(kPieceLines, layout.row_lines - piece.line) * kLineBytes;
    const int scale_bytes =
        kScaled ? smaller(kPieceLines, layout.scale_stride - piece.line) * 4 : 0;
    const uint32_t to = ptx::shared_address(piece_at(params, piece.place));
    ptx::Mbarrier& landed = barrier(params, piece.place);
    const uint64_t policy = ptx::evict_normal_policy();
    landed.arrive_expecting_bytes(bytes + scale_bytes);
    ptx::copy_bulk(to, reinterpret_cast<uint64_t>(from.codes), bytes, landed, policy);
    if constexpr (kScaled) {
      ptx::copy_bulk(to + kCodeBytes, reinterpret_cast<uint64_t>(from.scales), scale_bytes, landed,
                     policy);
    }
  }

  MOE_EP_DEVICE void advance(const Call& call, Cursor& piece) const {
    if (++piece.place == places_) piece.place = 0;
    piece.line += kPieceLines;
    if (piece.line < call.layout.row_lines) return;
    piece.line = 0;
    ++piece.token;
  }

  int places_;
  uint32_t parities_ = 0;
};

}  // namespace moe_ep::kernels::sm90
