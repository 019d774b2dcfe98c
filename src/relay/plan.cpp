#include "relay/plan.h"

#include <algorithm>

#include "formats/numbers.h"

namespace moe_ep::relay {
namespace {

int relays_a_host(int mates, bool masks_ranks) { return masks_ranks ? std::min(2, mates) : 1; }

bool is_relay(const world::Hosts& hosts, int relay, int source, bool masks_ranks) {
  const int host = hosts.host_of(relay);
  const int mates = static_cast<int>(hosts.members(host).size());
  const int turn = (hosts.local_rank(relay) + mates - hosts.local_rank(source) % mates) % mates;
  return host != hosts.host_of(source) && turn < relays_a_host(mates, masks_ranks);
}

int most_sources(const world::Hosts& hosts, int host, bool masks_ranks) {
  size_t most = 0;
  for (const int rank : hosts.members(host)) {
    most = std::max(most, Partners(hosts, rank, masks_ranks).sources.size());
  }
  return static_cast<int>(most);
}

Record record_after(int row_bytes, int scales, int top_k) {
  Record record{.scales = row_bytes};
  record.first_result = record.scales + 4 * scales;
  record.weights = record.first_result + 4;
  record.slots = record.weights + 4 * top_k;
  record.bytes = round_up(record.slots + 2 * top_k, 16);
  return record;
}

}  // namespace

Plan::Plan(const protocol::Geometry& geometry, bool batch_invariant, const world::Hosts& hosts)
    : by_route(batch_invariant) {
  // Each round streams all weights, so it needs enough routes for the products to hide that. Only
  // the first round's rows and the last one's results cross the network while nothing else runs.
  constexpr int kRoutesAnExpert = 768;
  constexpr int kLeastTokens = 512;
  constexpr int kRoundsToOverlap = 4;
  constexpr int kMostKernelRows = 16384;  // Bounds the memory, however many hosts there are.
  int sources = 0;
  for (int host = 0; host < hosts.count(); ++host) {
    sources = std::max(sources, most_sources(hosts, host, geometry.masks_ranks));
  }
  const int tokens = geometry.max_tokens;
  const int worthwhile =
      std::max(kLeastTokens, kRoutesAnExpert * geometry.slots() / geometry.top_k);
  rounds = std::max(std::clamp(tokens / worthwhile, 1, kRoundsToOverlap),
                    ceil_div(tokens, kMostKernelRows / (sources + 1)));
  most_tokens = ceil_div(tokens, rounds);
  least_tokens = std::min(worthwhile, most_tokens);
  most_results = most_tokens * (by_route ? geometry.top_k : 1);

  const bool is_fp8 = geometry.activation_format == ActivationFormat::kFp8;
  record =
      record_after(geometry.hidden * (is_fp8 ? 1 : 2),
                   is_fp8 ? ceil_div(geometry.hidden, formats::kScaleBlock) : 0, geometry.top_k);
  own_record = record_after(4, 0, geometry.top_k);
  results_offset = round_up<size_t>(static_cast<size_t>(most_tokens) * record.bytes, 256);
  box_bytes = results_offset + round_up<size_t>(size_t{2} * most_results * geometry.hidden, 256);
}

int Plan::rounds_for(int tokens) const {
  return std::clamp(std::max(tokens / least_tokens, ceil_div(tokens, most_tokens)), 1, rounds);
}

int Plan::tokens_a_round(int tokens) const { return ceil_div(tokens, rounds_for(tokens)); }

Partners::Partners(const world::Hosts& hosts, int rank, bool masks_ranks) {
  for (int host = 0; host < hosts.count(); ++host) {
    if (host == hosts.host_of(rank)) continue;
    const std::vector<int>& members = hosts.members(host);
    const int mates = static_cast<int>(members.size());
    for (int turn = 0; turn < relays_a_host(mates, masks_ranks); ++turn) {
      relays.push_back(members[(hosts.local_rank(rank) + turn) % mates]);
    }
    for (const int other : members) {
      if (is_relay(hosts, rank, other, masks_ranks)) sources.push_back(other);
    }
  }
}

protocol::Geometry geometry_on(int host, const protocol::Geometry& geometry, const Plan& plan,
                               const world::Hosts& hosts) {
  protocol::Geometry own = geometry;
  own.world_size = static_cast<int>(hosts.members(host).size());
  own.num_experts = own.world_size * geometry.slots();
  own.max_tokens = (most_sources(hosts, host, geometry.masks_ranks) + 1) * plan.most_tokens;
  own.rows.are_mapped = true;
  own.spare_slots = own.absent_ranks = 0;
  return own;
}

}  // namespace moe_ep::relay
