// A warp's piece of a row, in bf16 or in FP8. A box may lie across PCIe, where a trip is long and
// each access costs a packet. So a piece is large, and its scales move in one access.
#pragma once

#include <cstdint>

#include "kernels/codes.h"
#include "relay/tables.h"
#include "transports/steps/sum.h"

namespace moe_ep::relay {

inline constexpr int kPieceChannels = 2048;

template <class Lanes>
using Bf16Piece = transports::Piece<Lanes, 2 * kPieceChannels>;

/// A lane has the same channels as in a `Bf16Piece`. All lanes make every call.
template <class Lanes>
class Fp8Piece {
 public:
  MOE_EP_HD static Fp8Piece of(const Bf16Piece<Lanes>& values, int piece, int hidden,
                               bool has_spans) {
    constexpr int kRunChunks = Lanes::kChannels / kChunkChannels;
    constexpr int kBlocks = Lanes::kCount * Lanes::kChannels / formats::kScaleBlock;  // A turn.
    constexpr int kSpanTurns = protocol::kSpanChannels / (Lanes::kCount * Lanes::kChannels);
    Fp8Piece result{};
    float largest = 0;
    MOE_EP_UNROLL
    for (int turn = 0; turn < Codes::kChunks / kRunChunks; ++turn) {
      if (turn * kBlocks >= blocks_in(piece, hidden)) break;
      if (has_spans && turn % kSpanTurns == 0) {
        largest = largest_in<kSpanTurns * kRunChunks>(values, turn * kRunChunks);
      }
      kernels::Run<Lanes> run{};
      run.map([&](float /*zero*/, int i) {
        return Pair::value(values.at[turn * kRunChunks + i / kChunkChannels].words[i / 2 % 4],
                           i % 2);
      });
      const auto coded = kernels::Codes<Lanes>::of(DispatchFormat::kFp8, run, largest);
      MOE_EP_UNROLL
      for (int i = 0; i < kRunChunks; ++i) {
        result.codes_.at[turn * kRunChunks + i] = {
            {coded.codes[i].words[0], coded.codes[i].words[1]}};
      }
      const float scale =
          Lanes::from(Lanes::index() % kBlocks * (Lanes::kCount / kBlocks), coded.scales[0]);
      if (Lanes::kCount == 1 || Lanes::index() / kBlocks == turn) {
        result.scales_.at[Lanes::kCount == 1 ? turn : 0] = scale;
      }
    }
    return result;
  }

  MOE_EP_HD static Fp8Piece load(std::byte* record, const Record& fields, int piece, int hidden) {
    const float* scales = field_at<float>(record, fields.scales) + int64_t{piece} * kPieceBlocks;
    const int blocks = blocks_in(piece, hidden);
    Fp8Piece result{};
    result.codes_ = Codes::load(record, piece, hidden);
    result.scales_ = Scales::of(blocks, [&](int i) { return i < blocks ? scales[i] : 0.0F; });
    return result;
  }

  MOE_EP_HD void store(std::byte* record, const Record& fields, int piece, int hidden) const {
    float* scales = field_at<float>(record, fields.scales) + int64_t{piece} * kPieceBlocks;
    codes_.store(record, piece, hidden);
    MOE_EP_NO_UNROLL
    for (int i = Lanes::index(); i < blocks_in(piece, hidden); i += Lanes::kCount) {
      scales[i] = scales_.own(i);
    }
  }

  MOE_EP_HD void store_in_bf16(std::byte* row, int piece, int hidden) const {
    MOE_EP_UNROLL
    for (int i = 0; i < Codes::kChunks; ++i) {
      if (piece * kPieceChannels + i * Lanes::kCount * kChunkChannels >= hidden) break;
      const int first = (i * Lanes::kCount + Lanes::index()) * kChunkChannels;
      const ChunkCodes coded{{codes_.at[i]}, {scales_[first / formats::kScaleBlock]}};
      transports::Chunk chunk{};
      MOE_EP_UNROLL
      for (int word = 0; word < 4; ++word) {
        const float pair[] = {coded.value(2 * word), coded.value(2 * word + 1)};
        chunk.words[word] = Pair::of(pair);
      }
      const int channel = piece * kPieceChannels + first;
      if (channel < hidden) *field_at<transports::Chunk>(row, 2 * channel) = chunk;
    }
  }

 private:
  static constexpr int kChunkChannels = kernels::Bf16Chunk::kChannels;
  static constexpr int kPieceBlocks = kPieceChannels / formats::kScaleBlock;

  using Pair = transports::Word<DType::kBFloat16>;
  using ChunkCodes = kernels::Codes<kernels::Bf16Chunk>;
  using Codes = transports::Piece<Lanes, kPieceChannels, ChunkCodes::Eight>;
  using Scales = transports::ByChoice<Lanes, float>;
  static_assert(kPieceBlocks <= protocol::kMaxTopK);

  /// The largest magnitude in `kChunks` of every lane.
  template <int kChunks>
  MOE_EP_HD static float largest_in(const Bf16Piece<Lanes>& values, int first) {
    float largest = 0;
    MOE_EP_UNROLL
    for (int i = 0; i < kChunks * kChunkChannels; ++i) {
      const uint32_t word = values.at[first + i / kChunkChannels].words[i / 2 % 4];
      largest = fmaxf(largest, fabsf(Pair::value(word, i % 2)));
    }
    return formats::bits_float(
        Lanes::largest(formats::float_bits(largest), Lanes::kCount * Lanes::kChannels));
  }

  MOE_EP_HD static int blocks_in(int piece, int hidden) {
    return smaller(ceil_div(hidden, formats::kScaleBlock) - piece * kPieceBlocks, +kPieceBlocks);
  }

  Codes codes_;
  Scales scales_;
};

}  // namespace moe_ep::relay
