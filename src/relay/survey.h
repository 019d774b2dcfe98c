// Tests the way between every two ranks of a group, for `moe-ep doctor`.
#pragma once

#include <string>
#include <vector>

#include "moe_ep/world.h"

namespace moe_ep::relay {

/// From this rank to one other.
struct Reach {
  int peer = 0;
  std::string path;
  double latency_us = 0;  ///< Of a signal with a few bytes: half a round trip.
  double gb_per_s = 0;
};

/// Collective. All ranks work at once, in pairs. Throws TransportError, naming both ranks, if one
/// stays silent or its bytes arrive changed.
[[nodiscard]] std::vector<Reach> survey(const Bootstrap& bootstrap, Device device, int trips = 50);

}  // namespace moe_ep::relay
