// Copies between a rank's received rows and other memory of its own.
#pragma once

#include "transports/steps/route.h"

namespace moe_ep::transports {

/// Calls `body(source, record, row, piece)`. `record` numbers the rows of one source.
template <class Block, class Body>
MOE_EP_HD void for_each_received(const Round& round, const Block& block, int row_bytes, Body body) {
  const int buckets = round.shape.local_buckets();
  int source = 0;
  int bucket = -1;
  int first_record = 0;
  int records = 0;
  for_each_piece(
      block, round.shape.buckets(), ceil_div(row_bytes, kPieceBytes),
      [&](int index) {
        if (++bucket == buckets) {
          ++source;
          bucket = records = 0;
        }
        const Segment segment = round.tables.received[index];
        first_record = records;
        records += segment.rows;
        return segment;
      },
      [&](Segment segment, int /*index*/, int row, int piece) {
        body(source, first_record + row, segment.first_row + row, piece);
      });
}

/// Copies results to where the ranks that they belong to will find them.
struct Return {
  static constexpr int kThreads = kWideThreads;
  Round round;
  Results results;
  Blocks to;  ///< By source.
  size_t offset = 0;
  bool as_records = false;  ///< If not, rows keep their numbers, and this rank's own are left out.

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    if (comm::has_failed(round)) return;  // Its last boxes may not have been read.
    const int bytes = results.row_bytes;
    for_each_received(round, block, bytes, [&](int source, int record, int row, int piece) {
      if (round.is_masked(source) || (!as_records && source == round.rank)) return;
      const auto place = static_cast<size_t>(as_records ? record : row);
      Piece<typename Block::Lanes>::load(results.rows + static_cast<size_t>(row) * bytes, piece,
                                         bytes)
          .store(to.of(source) + offset + place * bytes, piece, bytes);
    });
  }
};

}  // namespace moe_ep::transports
