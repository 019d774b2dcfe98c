#include "layer/tuning.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/text.h"

namespace moe_ep {
namespace {

using protocol::Tiling;

struct Knob {
  std::string_view name;
  int Tiling::* field;
  int least;
  std::array<int, 5> candidates;
};

constexpr int kMostValue = 10'000;

// In the order of the search. Counts of tiles are percentages of the workers, so that they carry
// over to a layer with fewer SMs.
constexpr auto kKnobs = std::to_array<Knob>({
    {"block_tokens",
     &Tiling::block_capacity,
     protocol::kLeastBlockCapacity,
     {64, 96, 128, 160, 192}},
    {"narrow_fc1_percent", &Tiling::narrow_fc1_below, 0, {0, 50, 100, 200, 400}},
    {"narrow_tail_percent", &Tiling::narrow_tail, 0, {0, 25, 50, 100, 200}},
    {"fc2_lag_percent", &Tiling::fc2_lag_tiles, 0, {50, 100, 200, 400, 1600}},
    {"patch_blocks", &Tiling::patch_blocks, 1, {2, 4, 8, 16, 32}},
});

/// A smaller gain is as likely to be noise.
constexpr double kClearlyFaster = 0.99;

constexpr int kMostCalls = 10'000;

/// The largest of every rank's `value`.
int64_t largest(world::Rendezvous& rendezvous, int64_t value) {
  for (const std::string& text : rendezvous.all_gather(std::to_string(value), "its turn to tune")) {
    value = std::max<int64_t>(value, std::stoll(text));
  }
  return value;
}

void validate(const TuneOptions& options) {
  const auto require = [](const char* name, int value, int least) {
    if (value >= least && value <= kMostCalls) return;
    refuse(name, " is ", value, ". Pass ", least, " to ", kMostCalls, ".");
  };
  require("warmup_calls", options.warmup_calls, 0);
  require("timed_calls", options.timed_calls, 1);
  require("max_candidates", options.max_candidates.value_or(1), 1);
}

}  // namespace

std::vector<std::string_view> knob_names() {
  std::vector<std::string_view> names(kKnobs.size());
  std::ranges::transform(kKnobs, names.begin(), &Knob::name);
  return names;
}

void validate_knobs(const Knobs& knobs) {
  for (const auto& [name, value] : knobs) {
    const auto* knob = std::ranges::find(kKnobs, name, &Knob::name);
    if (knob == kKnobs.end()) {
      refuse("There is no knob \"", name, "\". The choices are: ", join(knob_names()), ".");
    }
    if (value < knob->least || value > kMostValue) {
      refuse("The knob ", name, " is ", value, ". Pass ", knob->least, " to ", kMostValue, ".");
    }
  }
}

namespace layer {

Tiling apply_knobs(const Knobs& knobs, Tiling defaults, const kernels::KernelSpec& spec) {
  Tiling tiling = defaults;
  for (const Knob& knob : kKnobs) {
    const auto given = knobs.find(std::string(knob.name));
    if (given == knobs.end()) continue;
    const auto value = static_cast<int>(given->second);
    tiling.*knob.field = knob.name.ends_with("_percent") ? value * spec.workers / 100 : value;
  }
  // The default is the most that the kernel holds.
  tiling.block_capacity =
      std::min(round_up(tiling.block_capacity, tiling.block_step), defaults.block_capacity);
  // A line of FP8 takes both slabs of a tile.
  if (spec.geometry.activation_format == ActivationFormat::kFp8) tiling.narrow_fc1_below = 0;
  return tiling;
}

std::optional<Tuning> search_knobs(world::Rendezvous& rendezvous, const Subject& subject,
                                   const TuneOptions& options) {
  validate(options);
  if (largest(rendezvous, subject.has_tokens ? 1 : 0) == 0) return std::nullopt;
  const auto attempt = [&](const Knobs& knobs) {
    std::vector<double> times =
        subject.time_calls(knobs, options.warmup_calls + options.timed_calls);
    std::sort(times.begin() + options.warmup_calls, times.end());
    const double median_ms = times[options.warmup_calls + options.timed_calls / 2];
    return Trial{knobs,
                 static_cast<double>(largest(rendezvous, std::llround(median_ms * 1e6))) / 1e3};
  };

  Tuning tuning{.start = attempt(subject.start), .candidates = 1};
  tuning.best = tuning.start;
  for (const Knob& knob : kKnobs) {
    if (options.keeps_blocks && knob.field == &Tiling::block_capacity) continue;
    std::vector tried{subject.tiling_of(tuning.best.knobs).*knob.field};
    for (const int value : knob.candidates) {
      if (tuning.candidates == options.max_candidates) break;
      Knobs knobs = tuning.best.knobs;
      knobs[std::string(knob.name)] = value;
      const int effect = subject.tiling_of(knobs).*knob.field;
      if (largest(rendezvous, std::ranges::count(tried, effect) == 0 ? 1 : 0) == 0) continue;
      tried.push_back(effect);
      ++tuning.candidates;
      Trial trial = attempt(knobs);
      if (trial.p50_us < kClearlyFaster * tuning.best.p50_us) tuning.best = std::move(trial);
    }
  }
  if (tuning.best.knobs != tuning.start.knobs) {
    // The least of many times flatters its candidate, and clocks drift. So the two meet again.
    tuning.start = attempt(tuning.start.knobs);
    tuning.best = attempt(tuning.best.knobs);
    if (tuning.best.p50_us >= kClearlyFaster * tuning.start.p50_us) tuning.best = tuning.start;
  }
  return tuning;
}

}  // namespace layer
}  // namespace moe_ep
