// A call's timeline: when each role of each worker began which activity.
#pragma once

#include <cstdint>

namespace moe_ep::protocol {

/// The CPU back end's workers have only the first and the last.
enum class Role : uint8_t { kCompute0, kCompute1, kWeights, kPublish, kTokens, kPull };
inline constexpr int kRoles = 6;

/// An activity lasts until its role's next event.
enum class Activity : uint8_t {
  kNone,  ///< Not an event: the role's records end here.
  kSend,
  kSchedule,  ///< Includes the wait for every rank's routing.
  kList,
  kAwaitTile,
  kAwaitInputs,
  kLoad,
  kMultiply,
  kStore,  ///< The activation, or the return of results.
  kPublish,
  kCombine,  ///< Includes the wait for every rank's results.
  kLeave,
  kDone,
};

struct alignas(16) TraceEvent {
  uint32_t time_ns;  ///< Wraps. All of a device's workers share this clock.
  uint32_t cycles;   ///< Wraps. The SM's own clock, which power limits slow down.
  Activity activity;
  // The tile being worked on, if `tokens` is not zero.
  uint8_t phase;  ///< 0 for fc1, 1 for fc2.
  uint8_t slabs;
  bool is_cached;
  uint16_t tokens;
  uint16_t expert;
};

/// Zeroed `TraceEvent[workers][kRoles][capacity]` on the call's device. Later events are dropped.
struct Trace {
  TraceEvent* events = nullptr;
  int capacity = 0;
};

}  // namespace moe_ep::protocol
