// From a route's expert id to the slot that serves it.
//
// Slots are numbered through all ranks. Without a placement, an expert's slot is its id.
#pragma once

#include <cstdint>

#include "protocol/call.h"

namespace moe_ep::protocol {

/// Past every rank's slots, like any other id that is to be skipped.
inline constexpr uint32_t kNoSlot = 0xffff;

/// Whether routes may go elsewhere than to the slot of their id. It holds throughout a call, so a
/// worker reads it once, with the epoch, and passes it on as `remaps`.
MOE_EP_HD bool has_remaps(const Call& call) {
  return (call.counters().has_placements | call.masked()) != 0;
}

/// Null without a placement.
MOE_EP_HD const Choices* choices_of(const Call& call) {
  const PlacementTable* table = call.batch.placement;
  return call.counters().has_placements != 0 && table->in_use != 0 ? table->choices() : nullptr;
}

/// The host refuses such a call, but a graph's replay does not pass there.
MOE_EP_HD bool has_stale_slot(const Call& call) {
  return call.counters().has_placements != 0 && call.batch.placement->stale_slot != 0;
}

/// The route's turn among an expert's choices. Multiples of the golden ratio spread any regular
/// pattern of routes evenly.
MOE_EP_HD uint32_t turn_of(const Call& call, int position) {
  static_assert(Choices::kCount == 1 << 6);
  return static_cast<uint32_t>(position + call.rank * 1021) * 0x9e3779b9U >> 26;
}

/// The slot for a route to expert `id`: its turn's, or the next replica on a rank that is not
/// masked.
MOE_EP_HD uint32_t remap(const Call& call, uint32_t id, int position) {
  const Choices* choices = choices_of(call);
  const RankSet masked = call.masked();
  MOE_EP_NO_UNROLL
  for (uint32_t tries = 0; id != kNoSlot && tries < (choices == nullptr ? 1 : Choices::kCount);
       ++tries) {
    const uint32_t slot =
        choices == nullptr ? id
                           : choices[id].slots[(turn_of(call, position) + tries) % Choices::kCount];
    if (masked == 0 || slot == kNoSlot || !holds(masked, call.owner_of(slot))) return slot;
  }
  return kNoSlot;
}

/// The expert of one of this rank's own routes, or kNoSlot.
MOE_EP_HD uint32_t id_of(const Call& call, int position) {
  const int64_t given = call.given_id(position);
  return call.is_expert(given) ? static_cast<uint32_t>(given) : kNoSlot;
}

/// Whether a token has an id that is neither an expert nor -1. Its output is then NaN.
MOE_EP_HD bool has_bad_id(const Call& call, int token) {
  bool found = false;
  MOE_EP_NO_UNROLL
  for (int choice = 0; choice < call.geometry.top_k; ++choice) {
    const int64_t id = call.given_id(token * call.geometry.top_k + choice);
    found = found || (id != -1 && !call.is_expert(id));
  }
  return found;
}

/// The slot for one of this rank's own routes, or kNoSlot.
MOE_EP_HD uint32_t slot_of(const Call& call, bool remaps, int position) {
  const uint32_t id = id_of(call, position);
  return remaps ? remap(call, id, position) : id;
}

/// The rank that computes one of this rank's routes, or -1.
MOE_EP_HD int rank_of(const Call& call, int token, int choice) {
  const uint32_t slot = slot_of(call, has_remaps(call), token * call.geometry.top_k + choice);
  return slot == kNoSlot ? -1 : call.owner_of(slot);
}

}  // namespace moe_ep::protocol
