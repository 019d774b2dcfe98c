// Turns the events that a kernel recorded into spans.
#pragma once

#include <span>

#include "moe_ep/timeline.h"
#include "protocol/trace.h"

namespace moe_ep::layer {

/// `events` is a host copy of a protocol::Trace of that `capacity`.
[[nodiscard]] Timeline decode_timeline(std::span<const protocol::TraceEvent> events, int capacity);

}  // namespace moe_ep::layer
