#include "layer/timeline.h"

#include <algorithm>
#include <array>

namespace moe_ep::layer {
namespace {

using protocol::Activity;
using protocol::TraceEvent;

constexpr std::array<std::string_view, protocol::kRoles> kRoleNames{
    "compute0", "compute1", "weights", "publish", "tokens", "pull"};

std::string_view name_of(Activity activity) {
  switch (activity) {
    case Activity::kSend:
      return "send";
    case Activity::kSchedule:
      return "plan";
    case Activity::kList:
      return "list";
    case Activity::kAwaitTile:
      return "await_tile";
    case Activity::kAwaitInputs:
      return "await_inputs";
    case Activity::kLoad:
      return "load";
    case Activity::kMultiply:
      return "multiply";
    case Activity::kStore:
      return "store";
    case Activity::kPublish:
      return "publish";
    case Activity::kCombine:
      return "combine";
    case Activity::kLeave:
      return "leave";
    case Activity::kNone:
    case Activity::kDone:
      break;
  }
  return "done";
}

Timeline::Span span_between(const TraceEvent& event, const TraceEvent& next, int64_t start_ns) {
  Timeline::Span span{.activity = name_of(event.activity),
                      .start_ns = start_ns,
                      .duration_ns = next.time_ns - event.time_ns,
                      .cycles = next.cycles - event.cycles};
  if (event.tokens != 0) {
    span.phase = event.phase == 0 ? "fc1" : "fc2";
    span.expert = event.expert;
    span.tokens = event.tokens;
    span.slabs = event.slabs;
    span.is_cached = event.is_cached;
  } else if (event.slabs != 0) {
    span.activity = "rehearse";
  }
  return span;
}

}  // namespace

Timeline decode_timeline(std::span<const TraceEvent> events, int capacity) {
  Timeline timeline;
  int64_t earliest = 0;
  for (size_t index = 0; index * capacity < events.size(); ++index) {
    auto records = events.subspan(index * capacity, capacity);
    records = {records.begin(), std::ranges::find(records, Activity::kNone, &TraceEvent::activity)};
    if (records.empty()) continue;
    Timeline::Track& track = timeline.tracks.emplace_back(
        Timeline::Track{.worker = static_cast<int>(index / protocol::kRoles),
                        .role = kRoleNames.at(index % protocol::kRoles),
                        .cut_short = records.back().activity != Activity::kDone});
    // Every role begins with the call, though its clock may have wrapped.
    int64_t ns = static_cast<int32_t>(records[0].time_ns - events.front().time_ns);
    earliest = std::min(earliest, ns);
    for (size_t i = 1; i < records.size(); ++i) {
      ns += track.spans.emplace_back(span_between(records[i - 1], records[i], ns)).duration_ns;
    }
  }
  for (Timeline::Track& track : timeline.tracks) {
    for (Timeline::Span& span : track.spans) span.start_ns -= earliest;
  }
  return timeline;
}

}  // namespace moe_ep::layer
