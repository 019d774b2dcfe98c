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

/// A relay or a source. Each has a box for each round under way, at both ends.
struct Partner {
  int rank;
  int port;
  int boxes_there;  ///< This rank's place among the partner's own partners.
};

/// What one round sends to one host.
struct Counts {
  uint32_t records;
  uint32_t results;
};

/// What a source has sent.
struct Arrival {
  int rounds;   ///< In this call.
  int results;  ///< That it awaits for this round. -1: it has no part in it.
  uint32_t stamp;
};

/// On the rank's device. R is the number of relays, S of sources, and N the kernel's capacity.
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

  protocol::Counters* counters = nullptr;   ///< Of the whole group: its calls, and its mask.
  comm::RankSet* masked_relays = nullptr;   ///< Bit i: `partners[i]` is masked.
  int* host_rounds = nullptr;               ///< That any mate has rows for, in this call.
  Counts* counts = nullptr;                 ///< [depth][R + 1]
  Arrival* arrivals = nullptr;              ///< [S]
  transports::Segment* segments = nullptr;  ///< [S + 1], among the kernel's rows. The own is last.
  transports::Place* places = nullptr;      ///< [depth][most_tokens][K]. An owner is a relay.
  std::byte* own_records = nullptr;         ///< [depth][most_tokens]
  std::byte* own_results = nullptr;         ///< [depth][most_results]

  // The fused kernel's batch.
  int32_t* row_map = nullptr;
  uint16_t* x = nullptr;
  int32_t* ids = nullptr;
  float* weights = nullptr;
  uint16_t* y = nullptr;
  int32_t* first_results = nullptr;  ///< [N]: see `Record`.

  /// Stands for the rank's own host among its relays.
  [[nodiscard]] MOE_EP_HD int own() const { return relays; }

  [[nodiscard]] MOE_EP_HD size_t box_offset(int partner, int round) const {
    return (static_cast<size_t>(partner) * plan.depth() + round % kDepth) * plan.box_bytes;
  }
  [[nodiscard]] MOE_EP_HD std::byte* records_of(int partner, int round) const {
    return channel.block + box_offset(partner, round);
  }
  [[nodiscard]] MOE_EP_HD std::byte* results_of(int partner, int round) const {
    return records_of(partner, round) + plan.results_offset;
  }
  [[nodiscard]] MOE_EP_HD std::byte* own_record(int round, int index) const {
    return own_records +
           (static_cast<size_t>(round % kDepth) * plan.most_tokens + index) * plan.own_record.bytes;
  }
  [[nodiscard]] MOE_EP_HD std::byte* own_results_of(int round, int hidden) const {
    return own_results + size_t{2} * (round % kDepth) * plan.most_results * hidden;
  }
  [[nodiscard]] MOE_EP_HD Counts& counts_of(int relay, int round) const {
    return counts[round % kDepth * (relays + 1) + relay];
  }
  [[nodiscard]] MOE_EP_HD transports::Place* places_of(int round, int top_k) const {
    return places + static_cast<size_t>(round % kDepth) * plan.most_tokens * top_k;
  }
};

template <class T>
MOE_EP_HD T* field_at(std::byte* record, int offset) {
  return reinterpret_cast<T*>(record + offset);
}

}  // namespace moe_ep::relay
