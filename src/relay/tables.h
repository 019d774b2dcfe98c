// What the steps of a call across hosts share. See plan.h for the terms.
#pragma once

#include <cstdint>

#include "comm/proxied_channel.h"
#include "protocol/call.h"
#include "relay/plan.h"
#include "transports/round.h"

namespace moe_ep::relay {

/// Where a rank is, and how this one reaches its host.
struct Address {
  int16_t local_rank;
  int16_t first_relay;  ///< Among `Tables::partners`. For a mate it is `Tables::own()`.
  int16_t relays;       ///< 0 for a mate.
};

/// A relay or a source. Each has boxes for each chunk under way, at both ends.
struct Partner {
  int rank;
  int port;
  int boxes_there;  ///< This rank's place among the partner's own partners.
};

/// What one chunk sends to one host, or what one round has of the rank's own tokens.
struct Counts {
  uint32_t records;
  uint32_t results;  ///< Counted only if they travel by route.
};

/// How the blocks of a launch share its work. See step.h.
struct Tickets {
  uint32_t drawn;
  uint32_t done;
};

/// What a source has sent.
struct Arrival {
  int chunks;   ///< In this call.
  int results;  ///< That it awaits for this round's. -1: it has no part in it.
  uint32_t stamp;
};

/// On the rank's device. R is the number of relays, S of sources, and N the kernel's capacity.
/// An own record, and its results, lie within the range that `Schedule::own` gives for its round.
struct Tables {
  Plan plan;
  int relays = 0;
  int sources = 0;
  comm::ProxiedChannel channel;
  comm::RankSet* reported_mask = nullptr;  ///< In host memory.

  const Address* addresses = nullptr;  ///< [W]
  const Partner* partners = nullptr;   ///< [R + S]
  const int* mates = nullptr;
  uint64_t* const* ready_flags = nullptr;  ///< By mate, in its own memory: one from each mate.

  protocol::Counters* counters = nullptr;  ///< Of the whole group: its calls, and its mask.
  comm::RankSet* masked_relays = nullptr;  ///< Bit i: `partners[i]` is masked.
  Tickets* tickets = nullptr;
  uint32_t* host_rounds = nullptr;  ///< That any mate is known to have rows for, in this call.
  Counts* counts = nullptr;         ///< [depth][R]
  Counts* own_counts = nullptr;     ///< [rounds]
  Arrival* arrivals = nullptr;      ///< [S]
  transports::Segment* segments = nullptr;  ///< [S + 1], among the kernel's rows. The last is the
                                            ///< rank's own, whose rows come first.
  transports::Place* places = nullptr;      ///< [M][token_places]. An owner is a relay.
  std::byte* own_records = nullptr;         ///< [M]
  std::byte* own_results = nullptr;  ///< [M][token_results], and N more rows: see `output_of`.

  // The fused kernel's batch.
  int32_t* row_map = nullptr;
  uint16_t* x = nullptr;
  int32_t* ids = nullptr;
  float* weights = nullptr;
  int32_t* first_results = nullptr;  ///< [N]: see `Record`.

  /// Stands for the rank's own host among its relays.
  [[nodiscard]] MOE_EP_HD int own() const { return relays; }

  // Offsets in the channel's block. A partner's boxes of results follow each other without gaps.
  [[nodiscard]] MOE_EP_HD size_t records_offset(int partner, int chunk) const {
    const size_t results_bytes = static_cast<size_t>(plan.most_results()) * plan.result_bytes;
    return partner * round_up<size_t>(plan.depth * (plan.records_bytes + results_bytes), 256) +
           chunk % kDepth * plan.records_bytes;
  }
  [[nodiscard]] MOE_EP_HD int first_result(int chunk) const {
    return chunk % kDepth * plan.most_results();
  }
  [[nodiscard]] MOE_EP_HD size_t results_offset(int partner, int chunk) const {
    return records_offset(partner, 0) + plan.depth * plan.records_bytes +
           static_cast<size_t>(first_result(chunk)) * plan.result_bytes;
  }

  [[nodiscard]] MOE_EP_HD std::byte* record(int partner, int chunk, int index) const {
    return channel.block + records_offset(partner, chunk) + int64_t{index} * plan.record.bytes;
  }
  [[nodiscard]] MOE_EP_HD std::byte* own_record(int index) const {
    return own_records + int64_t{index} * plan.own_record.bytes;
  }
  [[nodiscard]] MOE_EP_HD std::byte* own_result(int index) const {
    return own_results + int64_t{index} * plan.result_bytes;
  }
  [[nodiscard]] MOE_EP_HD Counts& counts_of(int relay, int chunk) const {
    return counts[chunk % kDepth * relays + relay];
  }

  /// The fused kernel's `y`. The sums of the rank's own tokens come first, and so land where they
  /// stay. The sources' pass through the room of later rounds.
  [[nodiscard]] std::byte* output_of(const Schedule& schedule, int round) const {
    if (plan.sums_into_box(schedule, round, sources)) {
      return channel.block + results_offset(relays, round - schedule.lead);
    }
    return own_result(plan.by_route ? schedule.tokens * plan.token_results
                                    : schedule.own(round).begin);
  }
};

template <class T>
MOE_EP_HD T* field_at(std::byte* record, int offset) {
  return reinterpret_cast<T*>(record + offset);
}

}  // namespace moe_ep::relay
