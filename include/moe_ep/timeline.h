// What each worker did, and when, during one call of a layer. See MegaLayer::trace.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace moe_ep {

struct TraceOptions {
  /// From 2 to 2^20. A track keeps this many events, at 16 bytes each, and drops later ones.
  int events_per_track = 8192;
  /// Runs between setting the records up and the launch: the place to queue a flush of L2.
  std::function<void()> before_launch{};
};

/// Names are static strings. They describe today's kernels, and change with them.
struct Timeline {
  struct Span {
    std::string_view activity;  ///< Such as "multiply" or "await_inputs".
    int64_t start_ns = 0;       ///< From the call's first event.
    int64_t duration_ns = 0;    ///< Modulo 2^32, which is 4.3 s.
    uint32_t cycles = 0;        ///< Of the SM's clock; 0 on the CPU.
    // The tile being worked on. Without one, `phase` is empty and the rest are 0.
    std::string_view phase{};  ///< "fc1" or "fc2"
    int expert = 0;            ///< Among this rank's.
    int tokens = 0;
    int slabs = 0;
    bool is_cached = false;  ///< Its 4-bit weights had been expanded by earlier tiles.
  };

  /// One role of one worker. Each span begins where the one before ends.
  struct Track {
    int worker = 0;
    std::string_view role;   ///< "compute0", "compute1", "weights", "publish", "tokens" or "pull"
    bool cut_short = false;  ///< It filled up, and dropped at least one event.
    std::vector<Span> spans{};
  };

  std::vector<Track> tracks;  ///< By worker, then role. A CPU worker has "compute0" and "pull".
};

}  // namespace moe_ep
