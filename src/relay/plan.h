// Who relays for whom when a group spans hosts, and how a call is cut into rounds.
//
// The ranks of a host, which are mates, run the fused kernel on their own experts. A token travels
// to each other host that it has routes on, once, to the rank there that is its rank's relay. The
// relay passes it to the kernel beside its own tokens, and sends the host's sum back. The ranks
// that a relay serves are its sources.
#pragma once

#include <cstddef>
#include <vector>

#include "protocol/geometry.h"
#include "world/hosts.h"

namespace moe_ep::relay {

/// Rounds whose rows or results may be under way at once.
inline constexpr int kDepth = comm::Mailbox::kFlags;

/// A token as it travels: its row, and then these, at offsets in bytes.
struct Record {
  int scales = 0;        ///< float for each 128 channels, with FP8 activations.
  int first_result = 0;  ///< int32: where in the box its results go.
  int weights = 0;       ///< float [K]
  int slots = 0;         ///< uint16 [K], counted within the host. Others' routes have kNoSlot.
  int bytes = 0;
};

/// The same on every rank.
struct Plan {
  /// Every call has them all, since ranks do not know each other's tokens. Those that no token
  /// needs use no network, and without masks their launches end at once.
  int rounds = 1;
  int most_tokens = 0;   ///< Of one rank, in a round.
  int least_tokens = 0;  ///< A call with no more takes one round.
  int most_results = 0;
  bool by_route = false;  ///< Each route's result travels back, and not the host's sum.
  Record record;
  Record own_record;  ///< For the rank's own host. In place of the row, it has the token's number.
  size_t results_offset = 0;  ///< A box holds a round's records, and from here its results.
  size_t box_bytes = 0;

  Plan() = default;
  Plan(const protocol::Geometry& geometry, bool batch_invariant, const world::Hosts& hosts);

  [[nodiscard]] MOE_EP_HD int depth() const { return smaller(rounds, kDepth); }

  /// In each round of a call with this many.
  [[nodiscard]] int tokens_a_round(int tokens) const;
  [[nodiscard]] int rounds_for(int tokens) const;
};

/// The ranks of other hosts that one rank exchanges with.
struct Partners {
  /// By host. With masks each has a second, which takes over once the first is masked.
  std::vector<int> relays;
  std::vector<int> sources;

  Partners(const world::Hosts& hosts, int rank, bool masks_ranks);
};

/// That of the fused kernel on a host. Its experts are the host's slots.
[[nodiscard]] protocol::Geometry geometry_on(int host, const protocol::Geometry& geometry,
                                             const Plan& plan, const world::Hosts& hosts);

}  // namespace moe_ep::relay
