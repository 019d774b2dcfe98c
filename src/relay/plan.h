// Who relays for whom when a group spans hosts, and how a call is cut into rounds.
//
// The ranks of a host, which are mates, run the fused kernel on their own experts. A token travels
// to each other host that it has routes on, once, to the rank there that is its rank's relay. The
// relay passes it to the kernel beside its own tokens, and sends the host's sum back. The ranks
// that a relay serves are its sources.
//
// A round is a launch of the fused kernel. A chunk is a run of a rank's tokens whose records travel
// together. Each box holds one chunk's records, or their results.
#pragma once

#include <cstddef>
#include <vector>

#include "protocol/call.h"
#include "world/hosts.h"

namespace moe_ep::relay {

/// Chunks whose rows or results may be under way at once.
inline constexpr int kDepth = comm::Mailbox::kFlags;

/// A token as it travels: its row, and then these, at offsets in bytes.
struct Record {
  int scales = 0;        ///< float for each 128 channels, with FP8 activations.
  int first_result = 0;  ///< int32: where in the box its results go.
  int weights = 0;       ///< float [K]
  int slots = 0;         ///< uint16 [K], counted within the host. Others' routes have kNoSlot.
  int bytes = 0;
};

/// How one rank cuts one call. Routes within its own host need no network, so it keeps them for the
/// first round, while the first chunk travels, and for the last, while the last results do.
struct Schedule {
  int tokens = 0;
  int rounds = 1;
  int chunks = 1;
  int chunk_tokens = 0;
  int lead = 0;        ///< The rank takes each source's chunk c into round c + lead.
  int first_late = 0;  ///< From this token on, the own host's routes wait for the last round.

  [[nodiscard]] MOE_EP_HD protocol::Range chunk(int index) const {
    return {smaller(index * chunk_tokens, tokens), smaller((index + 1) * chunk_tokens, tokens)};
  }

  /// The tokens whose routes within the rank's own host are in this round.
  [[nodiscard]] MOE_EP_HD protocol::Range own(int round) const {
    if (round >= rounds - 1) return {round < rounds ? first_late : tokens, tokens};
    return {smaller(round * chunk_tokens, first_late),
            smaller((round + 1) * chunk_tokens, first_late)};
  }
  [[nodiscard]] MOE_EP_HD int own_round_of(int token) const {
    return token < first_late ? token / chunk_tokens : rounds - 1;
  }

  /// The chunks that have left when this round starts. Each leaves at least a round early, but only
  /// after the results of the one that had its box have been summed.
  [[nodiscard]] int sent_by(int round) const {
    return round < 0 ? 0 : smaller(chunks, larger(kDepth, round + 2 - lead));
  }

  /// The tokens that would give a rank as many routes as this round does, if all ranks had this
  /// schedule, and `own_share` of them were on its host.
  [[nodiscard]] int load(int round, double own_share) const;
};

/// The same on every rank.
struct Plan {
  /// Every call has them all, since ranks do not know each other's tokens. Those that no token
  /// needs use no network, and without masks their launches end at once.
  int rounds = 1;
  int depth = 1;                ///< Boxes of each kind, for each partner.
  int most_tokens = 0;          ///< In a chunk.
  int least_tokens = 0;         ///< A call has a round for each this many.
  int token_results = 1;        ///< The most that one record brings back.
  int token_places = 1;         ///< The most results that one token sums.
  bool by_route = false;        ///< Each route's result travels back, and not the host's sum.
  bool has_own_rounds = false;  ///< Enough routes stay within a host to fill rounds by themselves.
  Record record;
  Record own_record;  ///< For the rank's own host. In place of the row, it has the token's number.
  int result_bytes = 0;
  size_t records_bytes = 0;  ///< Of a box.

  Plan() = default;
  Plan(const protocol::Geometry& geometry, bool batch_invariant, const world::Hosts& hosts);

  [[nodiscard]] MOE_EP_HD int most_results() const { return most_tokens * token_results; }

  [[nodiscard]] Schedule schedule(int tokens) const;

  /// Whether the fused kernel writes a round's sums straight into a box: they are all for one
  /// source.
  [[nodiscard]] bool sums_into_box(const Schedule& schedule, int round, int sources) const {
    return sources == 1 && !by_route && schedule.own(round).begin == schedule.own(round).end;
  }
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
