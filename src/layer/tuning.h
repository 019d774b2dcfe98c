// What knobs do to a kernel's tiling, and the search for the best ones.
#pragma once

#include <functional>
#include <optional>

#include "kernels/kernel.h"
#include "moe_ep/tuning.h"
#include "world/rendezvous.h"

namespace moe_ep::layer {

/// `defaults` is the tiling that the spec's kernel came with. The knobs are valid.
[[nodiscard]] protocol::Tiling apply_knobs(const Knobs& knobs, protocol::Tiling defaults,
                                           const kernels::KernelSpec& spec);

/// One rank's part in a search.
struct Subject {
  Knobs start;
  bool has_tokens = false;
  std::function<protocol::Tiling(const Knobs&)> tiling_of;
  /// Makes this many calls with the knobs, and returns each one's milliseconds.
  std::function<std::vector<double>(const Knobs&, int)> time_calls;
};

/// Collective: every rank makes the same calls and gets the same result, which is empty if none has
/// tokens. Turns one knob at a time, and keeps each value that is clearly faster.
[[nodiscard]] std::optional<Tuning> search_knobs(world::Rendezvous& rendezvous,
                                                 const Subject& subject,
                                                 const TuneOptions& options);

}  // namespace moe_ep::layer
