#include "protocol/layout.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/arena.h"

namespace moe_ep::protocol {
namespace {

constexpr int kUsualWorkers = 132;  // An H100's.

/// One warp holds a short call's routing.
constexpr int kWarpLanes = 32;

int most_short_tokens(const Geometry& geometry) {
  constexpr int kMostTokens = 8;
  // Past this, the general kernel's faster streaming makes up for its slower start and end.
  constexpr int64_t kMostWeights = int64_t{1} << 29;
  if (geometry.world_size > kMostShortRanks || geometry.absent_ranks > 0 || geometry.masks_ranks ||
      geometry.rows.are_received) {
    return 0;
  }
  const int64_t routes =
      std::min<int64_t>(geometry.world_size > 1 ? kOfferedRoutes : kWarpLanes,
                        kMostWeights / (int64_t{3} * geometry.hidden * geometry.intermediate));
  return std::min({kMostTokens, geometry.max_tokens, static_cast<int>(routes) / geometry.top_k});
}

/// Past these, an expert has so many routes that its products can hide their transfer.
int most_light_tokens(const Geometry& geometry) {
  constexpr int kRoutesAnExpert = 64;
  constexpr int kLeastRoutes = 256;
  // A pull moves a row for each route, and a push one for each rank. With so few ranks that would
  // be over twice the bytes, which a slow link could not hide.
  if (geometry.world_size == 1 || 2 * geometry.world_size <= geometry.top_k)
    return geometry.max_tokens;
  const int routes = std::max(kRoutesAnExpert * geometry.slots(), kLeastRoutes);
  return std::min(geometry.max_tokens, ceil_div(routes, geometry.top_k));
}

/// Enough bytes to outweigh a ticket's round trips, and at most a row for each lane of a warp.
int rows_in_a_pull(int row_bytes) {
  constexpr unsigned kBytes = 64 * 1024;
  return std::clamp(static_cast<int>(std::bit_floor(kBytes / row_bytes)), 1, 32);
}

/// Narrow rows start on lines, which is what a link moves best.
void size_returns(const Geometry& geometry, Layout& layout) {
  const int hidden = geometry.hidden;
  const auto set = [&](int code_bytes, int scale_bytes) {
    layout.return_code_bytes = round_up(code_bytes, kLineBytes);
    layout.return_bytes = layout.return_code_bytes + round_up(scale_bytes, kLineBytes);
  };
  layout.return_bytes = 2 * hidden;
  if (geometry.return_format == CombineRounding::kFp8) set(hidden, 4 * ceil_div(hidden, 128));
  if (geometry.return_format == CombineRounding::kMxfp8) set(hidden, hidden / 32);
  if (geometry.return_format == CombineRounding::kNvfp4)
    set(hidden / 2, 4 * hidden / kNvfp4Channels);
}

/// A layer with masks holds its results if that saves more memory than a ring of them takes. Its
/// ring then has fewer rows, each with a token and a result.
void choose_returns(const Geometry& geometry, Layout& layout) {
  constexpr int kRingBytes = 112'000'000;  // What `kRingRows` of DeepSeek-V3's tokens take in FP8.
  constexpr int kLeastClaims = 8;          // One for each compute warp.
  layout.ring_rows = kRingRows;
  const int peers = geometry.world_size - 1;
  if (!geometry.masks_ranks || peers == 0) return;
  const int bytes = std::max(kRingBytes, kRingRows * layout.row_stride);
  const int rows = std::min(kRingRows, bytes / (layout.row_stride + layout.return_bytes));
  const int ring_tokens = ceil_div(rows, geometry.top_k);
  const int pushed_tokens = std::min(layout.push_tokens, ring_tokens);
  layout.returns_by_source = peers * geometry.max_tokens <= pushed_tokens + 2 * ring_tokens;
  if (layout.returns_by_source) return;
  layout.ring_rows = rows;
  layout.held = {
      .claims = round_up(std::max(kLeastClaims, rows_in_a_pull(layout.return_bytes)), peers),
      .pushed_tokens = pushed_tokens,
      .first_fetched = pushed_tokens + ring_tokens};
}

/// For tiles of `steps` steps. A share is released when its tile ends, a round of the workers on,
/// and a tile looks for its group's shares about 14 steps before it starts. Tiles differ in length,
/// so most of another round is left to spare.
WeightCache size_cache(int steps) {
  const int lead_percent = 180 + 100 * 14 / std::max(steps, 4);
  // A slot is in use from its first share's plan to its last tile's end.
  const int tiles = kUsualWorkers * (lead_percent + 200) / 100 + kCachedPatchBlocks;
  return {.slots = tiles / kLeastCachedBlocks, .lead_percent = lead_percent};
}

}  // namespace

Layout make_layout(const Geometry& geometry) {
  const bool scaled = geometry.activation_format == ActivationFormat::kFp8;
  const int value_bytes = scaled ? 1 : 2;
  const int local_experts = geometry.slots();
  const auto ranks = static_cast<size_t>(geometry.world_size);
  const auto tokens = static_cast<size_t>(geometry.max_tokens);
  const bool sorted = geometry.rows.are_sorted;
  const size_t own_routes = sorted ? 0 : tokens * geometry.top_k;
  const size_t routes = sorted ? tokens * local_experts : ranks * own_routes;

  Layout layout;
  layout.id_groups = ceil_div(static_cast<int>(own_routes), kGroupRoutes);
  layout.rows_in_place =
      geometry.rows.are_received || (ranks == 1 && !scaled && !geometry.rewrites_rows);
  layout.row_bytes = geometry.hidden * value_bytes;
  layout.row_lines = ceil_div(layout.row_bytes, kLineBytes);
  layout.row_stride = layout.rows_in_place ? layout.row_bytes : layout.row_lines * kLineBytes;
  // Bulk copies move multiples of 16 bytes.
  layout.scale_stride = layout.rows_in_place ? layout.row_lines : round_up(layout.row_lines, 4);
  // Spread out, so that atomics on different experts land on different L2 slices.
  layout.tally_stride = kMaxExperts / local_experts;
  layout.short_tokens = most_short_tokens(geometry);
  const int short_results = layout.short_tokens * geometry.top_k;
  layout.short_routes = std::min(kWarpLanes, geometry.world_size * short_results);
  const int router_rows = round_up(std::min(geometry.num_experts, kMostShortExperts) + 1, 8);
  layout.hand_over_values =
      layout.short_routes * geometry.intermediate + short_results * geometry.hidden +
      (ranks > 1 ? geometry.world_size * layout.short_tokens * geometry.hidden
                 : std::min(layout.short_tokens, kMostRoutedTokens) * 2 * router_rows);
  const size_t hand_over_bytes = 2 * sizeof(uint16_t) * layout.hand_over_values;
  layout.light_tokens = most_light_tokens(geometry);
  layout.push_tokens = std::clamp(kUsualWorkers * kPushBytesAWorker / layout.row_bytes,
                                  layout.light_tokens, geometry.max_tokens);
  const bool stages = layout.light_tokens < geometry.max_tokens;
  const size_t pushed = ranks * layout.push_tokens;
  size_returns(geometry, layout);
  choose_returns(geometry, layout);
  HeldResults& held = layout.held;
  const bool holds = held.claims > 0;
  const bool pulls = stages || holds;
  const size_t ring_rows = pulls ? std::min<size_t>(routes, layout.ring_rows) : 0;
  const int unpulled_tokens =
      holds ? std::min(layout.light_tokens, held.pushed_tokens) : layout.light_tokens;
  layout.unpulled_routes = static_cast<int>(
      pulls ? std::max(ring_rows, ranks * unpulled_tokens * geometry.top_k) : routes);
  layout.pull_rows = pulls ? rows_in_a_pull(layout.row_stride) : 0;

  const size_t rows = layout.rows_in_place ? 0 : pushed + (stages ? tokens : 0);
  Arena shared;
  shared.take(ranks * sizeof(comm::Mailbox));
  if (ranks > 1 && layout.short_tokens > 0) {
    layout.offers = shared.take(2 * ranks * kOfferedRoutes * sizeof(uint64_t));
    layout.hand_over = shared.take(hand_over_bytes);
  }
  if (holds) {
    held.queues = shared.take(ranks * (own_routes + 1) * sizeof(uint64_t));
    held.receipts = shared.take(ranks * ring_rows * sizeof(uint64_t));
    held.tags = shared.take(ring_rows * sizeof(uint64_t));
  }
  layout.ids = shared.take(2 * ranks * layout.id_groups * sizeof(IdGroup));
  layout.route_weights = shared.take(ranks * own_routes * sizeof(float));
  layout.rows = shared.take(rows * layout.row_stride);
  layout.row_scales = shared.take(scaled ? rows * layout.scale_stride * sizeof(float) : 0);
  const size_t returned_rows = (layout.returns_by_source ? ranks : 1) * own_routes +
                               static_cast<size_t>(held.first_fetched) * geometry.top_k;
  layout.returns =
      shared.take(returned_rows * layout.return_bytes + kCombineChannels * sizeof(uint16_t));
  layout.shared_bytes = shared.size();

  // Every expert with a route may end in a partial block.
  const size_t blocks = routes / kLeastBlockCapacity + std::min<size_t>(routes, kMaxExperts);
  Arena local;
  local.take(sizeof(Counters));
  layout.tallies = local.take(kMaxExperts * sizeof(Tally));
  layout.block_progress = local.take(blocks * sizeof(uint32_t));
  const bool caches = geometry.caches_weights && !geometry.rows.are_received;
  const std::array steps{layout.row_lines, ceil_div(geometry.intermediate, kLineBytes)};
  for (int phase = 0; caches && phase < 2; ++phase) {
    WeightCache& cache = layout.caches[phase] = size_cache(steps.at(phase));
    cache.words = local.take(cache.slots * sizeof(uint32_t));
  }
  layout.list = local.take(routes * sizeof(Route));
  if (holds) {
    held.destinations = local.take(ring_rows * sizeof(Route));
    held.places = local.take(sizeof(uint32_t) * kMostWorkers * held.claims);
  }
  if (ranks == 1) layout.hand_over = local.take(hand_over_bytes);
  const auto block_buffer = [&](size_t buffer_rows, int lines) {
    return BlockBuffer{local.take(buffer_rows * lines * kLineBytes),
                       local.take(scaled ? buffer_rows * lines * sizeof(float) : 0), lines};
  };
  layout.intermediate = block_buffer(layout.unpulled_routes,
                                     ceil_div(geometry.intermediate * value_bytes, kLineBytes));
  layout.pulled = block_buffer(ring_rows, layout.row_lines);
  const bool narrows = geometry.return_format != CombineRounding::kNone;
  if (narrows || (stages && !holds)) {
    const int outboxes = narrows ? kMostWorkers : kForwardingWorkers * kOutboxes;
    layout.outbox_rows = static_cast<int>(std::min<size_t>(
        round_up<size_t>(routes, 8), scaled ? kMostFp8BlockTokens : kMostBlockTokens));
    layout.outboxes = local.take(sizeof(uint16_t) * outboxes * layout.outbox_rows * kTileChannels);
  }
  for (int phase = 0; caches && phase < 2; ++phase) {
    WeightCache& cache = layout.caches[phase];
    cache.codes = local.take(size_t{kTileChannels} * kLineBytes * steps.at(phase) * cache.slots);
  }
  if (geometry.rows.are_mapped) {
    const size_t launches = geometry.rows.launches;
    layout.row_map =
        local.take(launches * ((sizeof(int64_t) + sizeof(float)) * kGroupRoutes * layout.id_groups +
                               (tokens + 1) * sizeof(int32_t)));
  }
  layout.local_bytes = local.size();
  return layout;
}

}  // namespace moe_ep::protocol
