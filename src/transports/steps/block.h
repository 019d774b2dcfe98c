// How steps divide their work.
//
// A step is a function object with `kThreads`. It is called with a `Block`: a thread block on the
// GPU, and one thread on the CPU. That has:
//   index(), size(), sync()   as a team of protocol/call.h
//   any(vote)                 syncs, and tells whether any thread voted true
//   share(value)              syncs, and gives thread 0's value. Another sync precedes the next
//   number(), count()         this block, of how many
//   Lanes                     its warps; see kernels/lanes.h
#pragma once

#include <cstddef>

#include "kernels/lanes.h"
#include "transports/round.h"

namespace moe_ep::transports {

/// For steps that fill the GPU. A warp takes a piece of a row at a time.
inline constexpr int kWideThreads = 256;
inline constexpr int64_t kWideWarps = kWideThreads / 32;
inline constexpr int kPieceBytes = 2048;

template <class Block>
MOE_EP_HD int thread_in_grid(const Block& block) {
  return block.number() * block.size() + block.index();
}
template <class Block>
MOE_EP_HD int threads_in_grid(const Block& block) {
  return block.count() * block.size();
}

/// Calls `body(segment, index, row, piece)` for this warp's share of the pieces of all rows.
/// `segment_at(index)` is called for each index in turn; `row` counts from the segment's first.
template <class Block, class SegmentAt, class Body>
MOE_EP_HD void for_each_piece(const Block& block, int segments, int pieces, SegmentAt segment_at,
                              Body body) {
  const int warps = threads_in_grid(block) / Block::Lanes::kCount;
  int next = thread_in_grid(block) / Block::Lanes::kCount;
  MOE_EP_NO_UNROLL
  for (int index = 0; index < segments; ++index) {
    const Segment segment = segment_at(index);
    const int items = segment.rows * pieces;
    MOE_EP_NO_UNROLL
    for (; next < items; next += warps) body(segment, index, next / pieces, next % pieces);
    next -= items;
  }
}

/// Calls `body(token, piece)` likewise.
template <class Block, class Body>
MOE_EP_HD void for_each_token_piece(const Block& block, int tokens, int pieces, Body body) {
  for_each_piece(
      block, 1, pieces, [&](int /*index*/) { return Segment{0, tokens}; },
      [&](Segment /*all*/, int /*index*/, int token, int piece) { body(token, piece); });
}

/// Delivered rows, as `Received` has them.
struct RowsInUse {
  const int* counts = nullptr;
  int groups = 0;  ///< The first two dimensions of the rows.
  int group_rows = 0;
  bool are_packed = false;  ///< The groups' rows follow each other without gaps.

  /// For each group in turn. `earlier` counts their rows.
  MOE_EP_HD Segment next(int group, int& earlier) const {
    const int count = smaller(larger(counts[group], 0), group_rows);
    earlier += count;
    return {are_packed ? earlier - count : group * group_rows, count};
  }
};

/// In place of a callback.
struct Ignore {
  template <class... Arguments>
  MOE_EP_HD void operator()(Arguments... /*all*/) const {}
};

/// One thread sums `load(i)` below `count`, and calls `visit(i, earlier_sum, value)` for each.
/// Loads go out in batches, since stores between them would expose each one's latency.
template <class Load, class Visit = Ignore>
MOE_EP_HD int scan(int count, Load load, Visit visit = {}) {
  constexpr int kBatch = 16;
  int sum = 0;
  MOE_EP_NO_UNROLL
  for (int first = 0; first < count; first += kBatch) {
    int values[kBatch];
    MOE_EP_UNROLL
    for (int i = 0; i < kBatch; ++i) values[i] = first + i < count ? load(first + i) : 0;
    MOE_EP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= count) break;
      visit(first + i, sum, values[i]);
      sum += values[i];
    }
  }
  return sum;
}

/// A value for each choice of a token, spread over a warp. All lanes make every call.
template <class Lanes, class T>
struct ByChoice {
  T at[protocol::kMaxTopK / Lanes::kCount];

  /// `value_of(choice)` may be asked about choices from `top_k` on.
  template <class ValueOf>
  MOE_EP_HD static ByChoice of(int top_k, ValueOf value_of) {
    ByChoice result{};
    if constexpr (Lanes::kCount == 1) {
      for (int choice = 0; choice < top_k; ++choice) result.at[choice] = value_of(choice);
    } else {
      result.at[0] = value_of(Lanes::index());
    }
    return result;
  }
  /// For one of this lane's choices.
  [[nodiscard]] MOE_EP_HD T own(int choice) const { return at[Lanes::kCount == 1 ? choice : 0]; }
  [[nodiscard]] MOE_EP_HD T operator[](int choice) const {
    return Lanes::from(choice, own(choice));
  }
};

/// A lane's chunks of a piece of a row, or its smaller units.
template <class Lanes, int kBytes = kPieceBytes, class Unit = Chunk>
struct Piece {
  static constexpr int kUnitBytes = sizeof(Unit);
  static constexpr int kChunks = kBytes / kUnitBytes / Lanes::kCount;

  Unit at[kChunks];

  /// Calls `body(i, offset)` for each of them that lies within the row.
  template <class Body>
  MOE_EP_HD static void for_each_chunk(int piece, int row_bytes, Body body) {
    MOE_EP_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const int offset = piece * kBytes + (i * Lanes::kCount + Lanes::index()) * kUnitBytes;
      if (offset < row_bytes) body(i, offset);
    }
  }
  MOE_EP_HD static Piece load(const std::byte* row, int piece, int row_bytes) {
    Piece result{};
    for_each_chunk(piece, row_bytes, [&](int i, int offset) {
      result.at[i] = *reinterpret_cast<const Unit*>(row + offset);
    });
    return result;
  }
  MOE_EP_HD void store(std::byte* row, int piece, int row_bytes) const {
    for_each_chunk(piece, row_bytes,
                   [&](int i, int offset) { *reinterpret_cast<Unit*>(row + offset) = at[i]; });
  }
};

}  // namespace moe_ep::transports
