// Predicts a layer's time and memory on each path, for GPUs that are not at hand. docs/planning.md
// gives the model. Times are in microseconds, so rates are per microsecond.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "moe_ep/config.h"
#include "moe_ep/fleet.h"

namespace moe_ep::layer {

/// One card's constants, fitted to the benchmark.
struct Calibration {
  double launch_us = 0;     ///< A call of the fused kernel that has no work.
  double read_rate = 0;     ///< Bytes of weights.
  double flop_rate = 0;     ///< Of the format in question.
  double result_rate = 0;   ///< Bytes of fc2's rows, each written and then summed.
  double padding_rows = 0;  ///< That an expert multiplies besides its own.
  double overlap = 0;       ///< The p of the p-norm that joins two times spent side by side.
  double mega_sync_us = 0;  ///< What having peers adds to a mega call.
  double step_us = 0;       ///< The kernels of a dispatch or a combine that has no rows.
  double meeting_us = 0;    ///< One barrier of `peer`.
  double copy_rate = 0;     ///< Bytes read plus bytes written by those kernels.
};

struct Deployment {
  int gpus = 1;
  int gpus_per_node = 1;
  double link_rate = 0;     ///< Bytes that one GPU sends within its node,
  double network_rate = 0;  ///< and to other nodes.
  int64_t tokens = 0;       ///< On each GPU.
  double imbalance = 1;     ///< The busiest GPU's routes over the mean, apart from chance.
  int layers = 1;
  double memory_bytes = 0;        ///< Of each GPU.
  double other_weight_bytes = 0;  ///< That each GPU holds beside the layers.
};

/// Empty for the mega path.
using Path = std::optional<FleetOptions>;

struct Forecast {
  Path path;
  std::string obstacle;  ///< Why the path cannot run. If it is set, no figure is.
  bool graphs = false;   ///< Whether a CUDA graph can capture it.
  bool fits = false;

  // These add up. A mega call's combine is the traffic that the experts do not hide.
  double dispatch_us = 0;
  double experts_us = 0;
  double combine_us = 0;
  // The time that bytes spend on links, hidden or not.
  double dispatch_link_us = 0;
  double combine_link_us = 0;
  // On the mega path: what the last GPU's tokens send to other hosts, and what comes back.
  double dispatch_network_bytes = 0;
  double combine_network_bytes = 0;

  // Of one GPU, as `describe` gives them.
  size_t packed_weight_bytes = 0;
  size_t workspace_bytes = 0;
  size_t fleet_bytes = 0;
  size_t total_bytes = 0;     ///< Of all layers, which share the last two.
  size_t kv_cache_bytes = 0;  ///< What they and the other weights leave.

  [[nodiscard]] double us() const { return dispatch_us + experts_us + combine_us; }
};

struct Scenario {
  FleetParams fleet;
  MegaConfig config;  ///< Experts with kSwigluOai are taken to have biases.
  Deployment deployment;
  Calibration calibration;
};

/// Throws ConfigError for sizes that no path takes.
[[nodiscard]] Forecast forecast(const Scenario& scenario, const Path& path);

/// Every path: those that fit, those that do not, then those that cannot run. Fastest first.
[[nodiscard]] std::vector<Forecast> rank_paths(const Scenario& scenario);

}  // namespace moe_ep::layer
