// Knobs change how a layer cuts and orders its work, and never its results. docs/tuning.md
// describes each.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace moe_ep {

/// By name. A knob that is left out has the kernel's default. Ranks need not agree on them.
using Knobs = std::map<std::string, int64_t>;

[[nodiscard]] std::vector<std::string_view> knob_names();

/// Throws ConfigError for an unknown name, or a value out of its range.
void validate_knobs(const Knobs& knobs);

/// The same on every rank.
struct TuneOptions {
  int warmup_calls = 3;  ///< Of each candidate, as are the timed ones.
  int timed_calls = 10;
  std::optional<int> max_candidates;  ///< The layer's present knobs count as one.
  bool keeps_blocks = false;          ///< Leaves `block_tokens` as it is.
};

struct Trial {
  Knobs knobs;
  double p50_us = 0;  ///< The slowest rank's median call.
};

struct Tuning {
  Trial start;
  Trial best;
  int candidates = 0;
};

}  // namespace moe_ep
