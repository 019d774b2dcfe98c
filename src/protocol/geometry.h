// The sizes on which all ranks agree. They fix the workspace, so like layers can share one.
#pragma once

#include <cstdint>

#include "comm/mailbox.h"
#include "moe_ep/config.h"

namespace moe_ep::protocol {

using comm::kMaxRanks;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxSlots = 32768;  ///< Of all ranks together.
inline constexpr int kMaxTokensPerRank = 131072;
inline constexpr int kMaxWidth = 32768;  ///< Of the hidden and intermediate sizes.
inline constexpr int kWidthMultiple = 32;

/// What a call is given: this rank's tokens and their routing, unless it says otherwise.
struct RowSource {
  /// By the split path, whose experts are a one-rank call. They are read in place, so they are in
  /// the activation format already. A row without an expert gets no result.
  bool are_received = false;
  /// There are `max_tokens` rows for each expert, and counts of those in use. Nothing is summed.
  bool are_sorted = false;
  /// Far fewer may be in use than there is room for, so a call comes with a map of those.
  bool are_mapped = false;
  /// Received rows that are mapped may take so many launches, of `max_tokens` each.
  int launches = 1;

  bool operator==(const RowSource&) const = default;
};

struct Geometry {
  int world_size = 0;
  int num_experts = 0;
  int max_tokens = 0;
  int top_k = 0;
  int hidden = 0;
  int intermediate = 0;
  ActivationFormat activation_format = ActivationFormat::kBf16;
  bool rewrites_rows = false;  ///< Tokens change as they are sent, so even one rank sends them.
  CombineRounding return_format = CombineRounding::kNone;  ///< Never a grouped one.
  RowSource rows;
  int spare_slots = 0;
  int absent_ranks = 0;         ///< Those that the capacity counts on, past `world_size`.
  bool masks_ranks = false;     ///< See comm/failure.h.
  bool caches_weights = false;  ///< See cache.h.

  /// The experts that a rank has room for. Kernels call them its local experts.
  [[nodiscard]] int slots() const {
    return num_experts / (world_size + absent_ranks) + spare_slots;
  }

  bool operator==(const Geometry&) const = default;
};

}  // namespace moe_ep::protocol
