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
  int first = 0;  ///< A launch takes the rows in use from this one on,
  int most = 0;   ///< and no more than these.
  int top_k = 0;
  const void* ids = nullptr;
  bool ids_are_int64 = false;
  const float* weights = nullptr;

  int64_t* mapped_ids = nullptr;  ///< Padded with -1 to whole id groups.
  float* mapped_weights = nullptr;
  int32_t* map = nullptr;  ///< See `protocol::Batch::row_map`.

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    using Lanes = typename Block::Lanes;
    int earlier = 0;
    transports::for_each_piece(
        block, rows.groups, 1, [&](int group) { return rows.next(group, earlier); },
        [&](transports::Segment segment, int /*group*/, int index, int /*piece*/) {
          const int token = earlier - segment.rows + index - first;
          if (token < 0 || token >= most) return;
          const int row = segment.first_row + index;
          if (Lanes::index() == 0) map[token + 1] = row;
          for (int choice = Lanes::index(); choice < top_k; choice += Lanes::kCount) {
            const int64_t from = int64_t{row} * top_k + choice;
            mapped_ids[token * top_k + choice] = ids_are_int64
                                                     ? static_cast<const int64_t*>(ids)[from]
                                                     : static_cast<const int32_t*>(ids)[from];
            mapped_weights[token * top_k + choice] = weights[from];
          }
        });
    if (transports::thread_in_grid(block) != 0) return;
    const int tokens = smaller(larger(earlier - first, 0), most);
    map[0] = tokens > 0 ? tokens : protocol::kSkipped;
    for (int end = tokens * top_k; end % protocol::kGroupRoutes != 0; ++end) mapped_ids[end] = -1;
  }
};

/// `experts`, for a geometry with mapped rows. Its launches take the batch of all rows, with their
/// `row_counts`, and run the rows in use from `first_row` on. The counts of `rows` are not read.
[[nodiscard]] std::unique_ptr<kernels::Kernel> with_row_map(
    std::unique_ptr<kernels::Kernel> experts, const kernels::KernelSpec& spec,
    transports::RowsInUse rows);

}  // namespace moe_ep::layer
