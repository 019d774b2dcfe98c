// Lists the received rows that are in use, with their routing, so that the experts cost what those
// do and not what the fleet's capacity would. A step of transports/steps/block.h.
#pragma once

#include <memory>

#include "kernels/kernel.h"
#include "transports/steps/block.h"

namespace moe_ep::layer {

struct MapRows {
  static constexpr int kThreads = transports::kWideThreads;

  transports::RowsInUse rows;
  int most = 0;         ///< In use.
  int launch_rows = 0;  ///< Each launch of the experts takes so many.
  int top_k = 0;
  const void* ids = nullptr;
  bool ids_are_int64 = false;
  const float* weights = nullptr;

  int64_t* mapped_ids = nullptr;  ///< Padded with -1 to whole id groups.
  float* mapped_weights = nullptr;
  int32_t* map = nullptr;  ///< One for each launch: see `protocol::Batch::row_map`.

  [[nodiscard]] MOE_EP_HD int32_t* map_of(int launch) const {
    return map + int64_t{launch} * (launch_rows + 1);
  }

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    using Lanes = typename Block::Lanes;
    int earlier = 0;
    transports::for_each_piece(
        block, rows.groups, 1, [&](int group) { return rows.next(group, earlier); },
        [&](transports::Segment segment, int /*group*/, int index, int /*piece*/) {
          const int token = earlier - segment.rows + index;
          if (token >= most) return;
          const int row = segment.first_row + index;
          if (Lanes::index() == 0) map_of(token / launch_rows)[token % launch_rows + 1] = row;
          for (int choice = Lanes::index(); choice < top_k; choice += Lanes::kCount) {
            const int64_t from = int64_t{row} * top_k + choice;
            const int64_t to = int64_t{token} * top_k + choice;
            mapped_ids[to] = ids_are_int64 ? static_cast<const int64_t*>(ids)[from]
                                           : static_cast<const int32_t*>(ids)[from];
            mapped_weights[to] = weights[from];
          }
        });
    if (transports::thread_in_grid(block) != 0) return;
    const int tokens = smaller(earlier, most);
    for (int first = 0; first < most; first += launch_rows) {
      *map_of(first / launch_rows) =
          first < tokens ? smaller(tokens - first, launch_rows) : protocol::kSkipped;
    }
    for (int64_t end = int64_t{tokens} * top_k; end % protocol::kGroupRoutes != 0; ++end)
      mapped_ids[end] = -1;
  }
};

/// `experts`, for a geometry with mapped rows. It takes the batch of all rows, with their
/// `row_counts`, and runs those in use. The counts of `rows` are not read.
[[nodiscard]] std::unique_ptr<kernels::Kernel> with_row_map(
    std::unique_ptr<kernels::Kernel> experts, const kernels::KernelSpec& spec,
    transports::RowsInUse rows);

}  // namespace moe_ep::layer
