#include "protocol/layout.h"

#include <algorithm>

#include "core/arena.h"

namespace moe_ep::protocol {

Layout make_layout(const Geometry& geometry) {
  const bool scaled = geometry.activation_format == ActivationFormat::kFp8;
  const int value_bytes = scaled ? 1 : 2;
  const int local_experts = geometry.slots();
  const auto ranks = static_cast<size_t>(geometry.world_size);
  const auto tokens = static_cast<size_t>(geometry.max_tokens);
  const bool sorted = geometry.intake == Intake::kSortedRows;
  const size_t own_routes = sorted ? 0 : tokens * geometry.top_k;
  const size_t routes = sorted ? tokens * local_experts : ranks * own_routes;

  Layout layout;
  layout.id_groups = ceil_div(static_cast<int>(own_routes), kGroupRoutes);
  layout.rows_in_place =
      geometry.intake != Intake::kTokens || (ranks == 1 && !scaled && !geometry.rewrites_rows);
  layout.row_bytes = geometry.hidden * value_bytes;
  layout.row_lines = ceil_div(layout.row_bytes, kLineBytes);
  layout.row_stride = layout.rows_in_place ? layout.row_bytes : layout.row_lines * kLineBytes;
  layout.middle_lines = ceil_div(geometry.intermediate * value_bytes, kLineBytes);
  // Spread out, so that atomics on different experts land on different L2 slices.
  layout.tally_stride = kMaxExperts / local_experts;

  const size_t rows = layout.rows_in_place ? 0 : ranks * tokens;
  Arena shared;
  shared.take(ranks * sizeof(Mailbox));
  layout.ids = shared.take(2 * ranks * layout.id_groups * sizeof(IdGroup));
  layout.route_weights = shared.take(ranks * own_routes * sizeof(float));
  layout.rows = shared.take(rows * layout.row_stride);
  layout.row_scales = shared.take(scaled ? rows * layout.row_lines * sizeof(float) : 0);
  layout.returns = shared.take((geometry.masks_ranks ? ranks : 1) * own_routes * geometry.hidden *
                                   sizeof(uint16_t) +
                               kCombineChannels * sizeof(uint16_t));
  layout.shared_bytes = shared.size();

  // Every expert with a route may end in a partial block.
  const size_t blocks = routes / kLeastBlockCapacity + std::min<size_t>(routes, kMaxExperts);
  Arena local;
  local.take(sizeof(Counters));
  layout.tallies = local.take(kMaxExperts * sizeof(Tally));
  layout.block_progress = local.take(blocks * sizeof(uint32_t));
  layout.list = local.take(routes * sizeof(Route));
  const size_t short_bytes =
      std::min<size_t>(routes, kMostShortRoutes) * geometry.intermediate * sizeof(uint16_t);
  layout.middle = local.take(std::max(routes * layout.middle_lines * kLineBytes, short_bytes));
  layout.middle_scales = local.take(scaled ? routes * layout.middle_lines * sizeof(float) : 0);
  layout.local_bytes = local.size();
  return layout;
}

}  // namespace moe_ep::protocol
