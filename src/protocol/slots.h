// From a route's expert id to the slot that serves it.
//
// Slots are numbered through all ranks. Without a placement, an expert's slot is its id.
#pragma once

#include <cstdint>

#include "protocol/call.h"
#include "protocol/masks.h"

namespace moe_ep::protocol {

/// Past every rank's slots, like any other id that is to be skipped.
inline constexpr uint32_t kNoSlot = 0xffff;

/// What turns routes from their usual slots. It stays the same throughout a call.
struct Detours {
  const Choices* choices;  ///< Null without a placement.
  RankSet masked;

  MOE_EP_HD static Detours of(const Call& call) {
    const PlacementTable* table = call.batch.placement;
    return {table != nullptr && table->in_use != 0 ? table->choices() : nullptr, call.masked()};
  }

  /// For the route at `position`. `id` is in range, or kNoSlot.
  [[nodiscard]] MOE_EP_HD uint32_t first_choice(const Call& call, uint32_t id, int position) const {
    if (choices == nullptr || id == kNoSlot) return id;
    return choices[id].slots[turn(call, position) % Choices::kCount];
  }

  /// If `slot` is on a masked rank, a replica that is not, or kNoSlot.
  [[nodiscard]] MOE_EP_HD uint32_t avoid_masked(const Call& call, uint32_t id, int position,
                                                uint32_t slot) const {
    MOE_EP_NO_UNROLL
    for (uint32_t tries = 1; slot != kNoSlot && holds(masked, call.owner_of(slot)); ++tries) {
      if (choices == nullptr || tries == Choices::kCount) return kNoSlot;
      slot = choices[id].slots[(turn(call, position) + tries) % Choices::kCount];
    }
    return slot;
  }

 private:
  /// Multiples of the golden ratio spread any regular pattern of routes evenly.
  MOE_EP_HD static uint32_t turn(const Call& call, int position) {
    return static_cast<uint32_t>(position + call.rank * 1021) * 0x9e3779b9U >> 26;
  }
};

/// The slot for one of this rank's own routes, or kNoSlot.
MOE_EP_HD uint32_t slot_of(const Call& call, int position) {
  const Detours detours = Detours::of(call);
  const int64_t given = call.given_id(position);
  const uint32_t id = call.is_expert(given) ? static_cast<uint32_t>(given) : kNoSlot;
  const uint32_t slot = detours.first_choice(call, id, position);
  return detours.masked == 0 ? slot : detours.avoid_masked(call, id, position, slot);
}

}  // namespace moe_ep::protocol
