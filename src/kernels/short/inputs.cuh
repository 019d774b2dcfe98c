// How a share's inputs reach shared memory. They are padded with zeros to whole pieces, which the
// block's warps take in turn.
#pragma once

#include "kernels/short/hand_over.cuh"
#include "kernels/short/share.cuh"

namespace moe_ep::kernels::short_call {

/// A lane's part of a piece.
struct InputChunk {
  int token;
  int channel;

  MOE_EP_DEVICE static InputChunk of(int piece, int token_pieces) {
    const int token = quotient(piece, token_pieces);
    return {token, (piece - token * token_pieces) * kWarpChannels + own_lane() * kLaneChannels};
  }
  [[nodiscard]] MOE_EP_DEVICE std::byte* place(const Params& params) const {
    return in_shared(params.room.tokens + token * params.room.row_bytes + 2 * channel);
  }
};

template <class Steps, class Body>
MOE_EP_DEVICE void for_each_chunk(const Share& share, int width, Body body) {
  const int token_pieces = ceil_div(width, kWarpChannels);
#pragma unroll 1
  for (int piece = warp_id(); piece < share.tokens * token_pieces; piece += kBlockWarps<Steps>) {
    body(InputChunk::of(piece, token_pieces));
  }
}

/// For a lone rank's fc1, as one group of copies.
template <class Steps>
MOE_EP_DEVICE void copy_tokens(const Params& params, const Share& share) {
  const Call& call = params.job.call;
  const int hidden = call.geometry.hidden;
  for_each_chunk<Steps>(share, hidden, [&](InputChunk chunk) {
    const int row = quotient(share.routes[chunk.token], call.geometry.top_k);
    ptx::copy_16(ptx::shared_address(chunk.place(params)),
                 static_cast<const uint16_t*>(call.batch.x) + (row * hidden + chunk.channel),
                 chunk.channel < hidden ? kChunkBytes : 0, true);
  });
  ptx::commit_copies();
}

/// For inputs that are handed over. A thread awaits several chunks at once.
template <class Steps>
MOE_EP_DEVICE void receive_inputs(const Params& params, const Share& share) {
  constexpr int kChunks = 4;
  using Chunk = Parcel<kLaneChannels / 2>;
  const Call& call = params.job.call;
  const bool fc1 = kHasPeers<Steps> && share.phase == Phase::kFc1;
  const int width = fc1 ? call.geometry.hidden : call.geometry.intermediate;
  const int token_pieces = ceil_div(width, kWarpChannels);
  const Set set = Set::own<Steps>(call);
  const auto route_of = [&](InputChunk chunk) {
    return share.routes[smaller(chunk.token, share.tokens - 1)];
  };
#pragma unroll 1
  for (int first = warp_id(); first < share.tokens * token_pieces;
       first += kChunks * kBlockWarps<Steps>) {
    InputChunk chunks[kChunks];
    Chunk parcels[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      chunks[i] = InputChunk::of(first + i * kBlockWarps<Steps>, token_pieces);
      const auto [token, channel] = chunks[i];
      int row = route_of(chunks[i]);
      if (fc1) {
        const Head::Listed listed = head().list[row];
        row = listed.source * call.layout.short_tokens +
              quotient(listed.position, call.geometry.top_k);
      }
      parcels[i] = Chunk::at((fc1 ? set.tokens : set.intermediate) + (row * width + channel),
                             token < share.tokens && channel < width);
    }
    receive<Steps>(call, parcels, comm::Awaited::kRows, [&](int i) {
      return fc1 ? head().list[route_of(chunks[i])].source : call.rank;
    });
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const Chunk& own = parcels[i];
      if (chunks[i].token >= share.tokens) continue;
      *reinterpret_cast<uint4*>(chunks[i].place(params)) = {own.pair(0), own.pair(1), own.pair(2),
                                                            own.pair(3)};
    }
    __syncwarp();
  }
}

template <class Steps>
inline constexpr bool kMayHaveSpans = requires { requires Steps::kSpanScales; };

/// With FP8 activations. Each thread takes the chunks that it brought. A span is two warps' pieces.
template <class Steps>
MOE_EP_DEVICE void round_inputs(const Params& params, const Share& share, int width) {
  const bool has_spans =
      kMayHaveSpans<Steps> && params.job.call.has_spans && share.phase == Phase::kFc1;
  const auto largest_in = [&](InputChunk chunk) {
    return largest_in_block(*reinterpret_cast<const uint4*>(chunk.place(params)));
  };
  const auto of_piece = [&](int token, int channel) -> float& {
    return in_shared<float>(params.room.maxima)[channel / kWarpChannels * kGroupTokens + token];
  };
  if (has_spans) {
    for_each_chunk<Steps>(share, width, [&](InputChunk chunk) {
      const float largest = largest_in_warp(largest_in(chunk));
      if (own_lane() == 0) of_piece(chunk.token, chunk.channel) = largest;
    });
    __syncthreads();
  }
  for_each_chunk<Steps>(share, width, [&](InputChunk chunk) {
    const int own = chunk.channel / kWarpChannels * kWarpChannels;
    const int other = (own ^ kWarpChannels) < width ? own ^ kWarpChannels : own;
    const float scale =
        fp8_scale(has_spans ? fmaxf(of_piece(chunk.token, own), of_piece(chunk.token, other))
                            : largest_in(chunk));
    round_tokens(chunk.place(params), scale);
    if (chunk.channel % formats::kScaleBlock != 0) return;
    const int block = chunk.channel / formats::kScaleBlock;
    in_shared<float>(params.room.token_scales)[block * kGroupTokens + chunk.token] = scale;
  });
}

}  // namespace moe_ep::kernels::short_call
