#include "transports/config.h"

#include <algorithm>
#include <array>

#include "core/arena.h"
#include "core/limits.h"
#include "world/agreement.h"

namespace moe_ep {

namespace {

void check_masks(const FleetOptions& options, int world_size) {
  if (options.transport == TransportKind::kNcclEp) {
    refuse("Fault tolerance is on, but backend nccl_ep can only abort all its ranks together. Use ",
           "peer or nixl_ep, or call update_topology after a timeout.");
  }
  if (options.layout == DispatchLayout::kHighThroughput) {
    refuse("Fault tolerance is on, but the algorithm is high throughput. Use the low-latency one.");
  }
  check_range("With fault tolerance, world_size", world_size, protocol::kMaxRanks);
}

}  // namespace

// Steps number rows with 32-bit integers, and a rank has at most E * M.
static_assert(int64_t{protocol::kMaxExperts} * protocol::kMaxTokensPerRank <= int64_t{1} << 30);

void validate_fleet(const FleetParams& params, const FleetOptions& options, int world_size) {
  constexpr int kMaxDtypeBytes = 8;
  const bool peer = options.transport == TransportKind::kPeer;
  check_range("world_size", world_size, peer ? protocol::kMaxRanks : protocol::kMaxExperts);
  if (options.transport == TransportKind::kNixlEp) {
    check_range("With nixl_ep, world_size", world_size, comm::kMaxRanksInAll);
  }
  check_range("num_experts", params.num_experts, protocol::kMaxExperts);
  check_range("max_tokens_per_rank", params.max_tokens_per_rank, protocol::kMaxTokensPerRank);
  check_width("token_hidden_size", params.token_hidden_size,
              options.format == DispatchFormat::kAsGiven ? transports::kChunkBytes / 2
                                                         : protocol::kWidthMultiple,
              protocol::kMaxWidth);
  check_range("dtype_bytes", options.dtype_bytes, kMaxDtypeBytes);
  check_timeout(options.timeout_s);
  check_divides_experts(options.capacity ? "the topology capacity" : "world_size",
                        check_capacity(options.capacity, world_size), params.num_experts);
  if (options.masks_ranks) check_masks(options, world_size);
  if (options.channels && *options.channels < 1) {
    refuse("The number of channels is ", *options.channels, ". Set it to 1 or more.");
  }
}

namespace transports {
namespace {

constexpr std::array kFields{&Columns::values, &Columns::scales, &Columns::ids, &Columns::weights};

}  // namespace

FleetShape shape_of(const FleetParams& params, const FleetOptions& options, int world_size) {
  validate_fleet(params, options, world_size);
  const auto hidden = static_cast<int>(params.token_hidden_size);
  return {.world_size = world_size,
          .capacity = options.capacity.value_or(world_size),
          .num_experts = static_cast<int>(params.num_experts),
          .max_tokens = static_cast<int>(params.max_tokens_per_rank),
          .hidden = hidden,
          .row_room = round_up(hidden * std::max(options.dtype_bytes, 2), kChunkBytes),
          .layout = options.layout,
          .format = options.format};
}

void require_agreement(world::Rendezvous& rendezvous, const FleetParams& params,
                       const FleetOptions& options, Device device) {
  world::require_same(
      rendezvous,
      {{"backend", concat(options.transport)},
       {"num_experts", concat(params.num_experts)},
       {"max_tokens_per_rank", concat(params.max_tokens_per_rank)},
       {"token_hidden_size", concat(params.token_hidden_size)},
       {"dtype_bytes", concat(options.dtype_bytes)},
       {"layout", concat(options.layout)},
       {"the dispatch format", concat(options.format)},
       {"the topology capacity", concat(options.capacity.value_or(rendezvous.world_size()))},
       {"fault tolerance", options.masks_ranks ? "on" : "off"},
       {"nccl_comm", options.nccl_comm == nullptr ? "unset" : "set"},
       {"the number of channels", options.channels ? concat(*options.channels) : "unset"},
       {"device", device.type == DeviceType::kCpu ? "cpu" : "cuda"}});
}

Columns columns_of(const FleetShape& shape, int top_k, int value_bytes) {
  Columns columns{.values = {.bytes = value_bytes}};
  if (shape.format != DispatchFormat::kAsGiven) {
    columns.values.bytes = shape.hidden;
    columns.scales.bytes =
        ceil_div(shape.hidden, scale_channels(shape.format)) * scale_bytes(shape.format);
  }
  if (!shape.by_expert()) {
    columns.ids.bytes = top_k * (shape.layout == DispatchLayout::kRankMajor ? 4 : 8);
  }
  if (!shape.by_expert() || top_k == 1) columns.weights.bytes = top_k * 4;
  return columns;
}

DeliveryLayout::DeliveryLayout(const FleetShape& shape)
    : most(columns_of(shape, shape.by_expert() ? 1 : protocol::kMaxTopK, shape.row_room)) {
  const auto rows = static_cast<size_t>(shape.rows());
  Arena arena;
  for (const auto field : kFields) (most.*field).offset = arena.take(rows * (most.*field).bytes);
  results = arena.take(rows * shape.row_room);
  bytes = arena.size();
}

Columns DeliveryLayout::place(Columns columns) const {
  for (const auto field : kFields) {
    (columns.*field).offset = (most.*field).offset;
    (columns.*field).stride = (columns.*field).bytes;
  }
  return columns;
}

}  // namespace transports
}  // namespace moe_ep
