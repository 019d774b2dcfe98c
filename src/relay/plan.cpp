#include "relay/plan.h"

#include <algorithm>
#include <cmath>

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

Record record_after(int row_bytes, int scales, int top_k, int alignment) {
  Record record{.scales = row_bytes};
  record.first_result = record.scales + 4 * scales;
  record.weights = record.first_result + 4;
  record.slots = record.weights + 4 * top_k;
  record.bytes = round_up(record.slots + 2 * top_k, alignment);
  return record;
}

// With fewer rounds than these, one more chunk hides more than a round of own routes does.
constexpr int kRoundsToEndAlone = 3;
constexpr int kRoundsToBeginAlone = 5;

int chunks_in(int rounds, bool has_own_rounds) {
  if (!has_own_rounds) return rounds;
  return rounds - (rounds >= kRoundsToEndAlone ? 1 : 0) - (rounds >= kRoundsToBeginAlone ? 1 : 0);
}

/// The rounds of `tokens`: as many as are worthwhile, and enough for chunks of `most_tokens`.
int rounds_for(int tokens, int most_tokens, const Plan& plan) {
  int rounds = std::clamp(tokens / plan.least_tokens, 1, kRoundsToBeginAlone);
  while (chunks_in(rounds, plan.has_own_rounds) < ceil_div(tokens, most_tokens)) ++rounds;
  return rounds;
}

}  // namespace

int Schedule::load(int round, double own_share) const {
  const protocol::Range here = own(round);
  const protocol::Range relayed = chunk(round < lead ? chunks : round - lead);
  return static_cast<int>(std::lround(own_share * (here.end - here.begin) +
                                      (1 - own_share) * (relayed.end - relayed.begin)));
}

Plan::Plan(const protocol::Geometry& geometry, bool batch_invariant, const world::Hosts& hosts)
    : token_results(batch_invariant ? geometry.top_k : 1),
      token_places(batch_invariant ? geometry.top_k : std::min(geometry.top_k, hosts.count())),
      by_route(batch_invariant),
      result_bytes(2 * geometry.hidden) {
  // Each round streams all weights, so it needs enough routes for the products to hide that.
  constexpr int kRoutesAnExpert = 384;
  constexpr int kLeastTokens = 400;
  constexpr int kMostHostsForOwnRounds = 4;
  constexpr int kMostKernelRows = 16384;  // Bounds the memory, however many hosts there are.
  int sources = 0;
  for (int host = 0; host < hosts.count(); ++host) {
    sources = std::max(sources, most_sources(hosts, host, geometry.masks_ranks));
  }
  has_own_rounds = hosts.count() <= kMostHostsForOwnRounds;
  least_tokens = std::max(kLeastTokens, kRoutesAnExpert * geometry.slots() / geometry.top_k);
  rounds = rounds_for(geometry.max_tokens, kMostKernelRows / (sources + 1), *this);
  const int chunks = chunks_in(rounds, has_own_rounds);
  depth = std::min(chunks, kDepth);
  most_tokens = ceil_div(geometry.max_tokens, chunks);

  constexpr int kHostLineBytes = 64;  // PCIe writes parts of one at a third of its rate.
  const bool is_fp8 = geometry.activation_format == ActivationFormat::kFp8;
  record = record_after(geometry.hidden * (is_fp8 ? 1 : 2),
                        is_fp8 ? ceil_div(geometry.hidden, formats::kScaleBlock) : 0,
                        geometry.top_k, kHostLineBytes);
  own_record = record_after(4, 0, geometry.top_k, 4);
  records_bytes = round_up<size_t>(static_cast<size_t>(most_tokens) * record.bytes, 256);
}

Schedule Plan::schedule(int tokens) const {
  Schedule result{.tokens = tokens, .rounds = rounds_for(tokens, most_tokens, *this)};
  result.chunks = chunks_in(result.rounds, has_own_rounds);
  result.chunk_tokens = ceil_div(tokens, result.chunks);
  result.lead = std::max(result.rounds - result.chunks - 1, 0);
  result.first_late = result.chunk(result.chunks - 1).begin;
  if (result.rounds == result.chunks) return result;
  // The fused kernel has room for a chunk of each source and one more. A source with more tokens
  // may have a chunk in this rank's last round, but none has one in the plan's last.
  const int room = result.rounds == rounds ? 2 * most_tokens : most_tokens;
  result.first_late = std::max(result.chunk(result.chunks - 2).begin, tokens - room);
  return result;
}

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
