#include "comm/report.h"

#include <atomic>
#include <cerrno>

#include "comm/stamp.h"
#include "core/text.h"
#include "moe_ep/world.h"

namespace moe_ep::comm {
namespace {

const char* what_was_missed(Awaited awaited) {
  switch (awaited) {
    case Awaited::kRouting:
      return "did not send its routing, which begins a call";
    case Awaited::kRows:
      return "sent its routing, but not its tokens";
    case Awaited::kResults:
      return "did not return its experts' results";
    case Awaited::kReading:
      return "did not finish its combine";
    default:
      return "did not finish its own work";
  }
}

std::string describe_mismatch(const Failure& failure) {
  const std::string ranks = concat("ranks ", failure.peer, " and ", failure.reporter);
  switch (failure.awaited) {
    case Awaited::kSameLayer:
      return ranks +
             " called different layers. One may have skipped a call after an error, or its threads "
             "may have called the layers in another order. Call the layers in the same order on "
             "every rank";
    case Awaited::kSameStep:
      return ranks +
             " differ in the calls that they have refused, and their weights may have changed "
             "since, so they may be at different steps with different weights";
    case Awaited::kFullSlots:
      return concat("rank ", failure.peer, " replayed a graph while one of its slots lacked the ",
                    "weights of its expert. Call update_weights for each slot that changes");
    case Awaited::kOwnTurn:
      return concat("rank ", failure.peer, " replayed a graph while another call was running in ",
                    "the same workspace, which like layers share. Replay on one stream, or make "
                    "each stream wait for the other");
    case Awaited::kNoRestart:
      return concat("rank ", failure.peer, " has called resynchronize, and awaits the others");
    default:
      return ranks +
             " made different calls. Dispatch and combine in the same order on every rank, with "
             "the same top-k, row width and dtype. Over nccl_ep, all ranks replay a graph or none "
             "does";
  }
}

}  // namespace

bool is_recorded(BadId& bad_id) {
  return std::atomic_ref(bad_id.id).load(std::memory_order_relaxed) != 0;
}

bool is_recorded(Failure& failure) {
  // Pairs with the kernel's release, which follows its stores to the other fields.
  return std::atomic_ref(failure.recorded).load(std::memory_order_acquire) != 0;
}

Failure among_all_ranks(const Failure& failure, std::span<const int> mates) {
  const auto awaited = static_cast<uint32_t>(failure.awaited);
  const auto numbered = [&](int rank) {
    return (awaited & kAmongAllRanks) != 0 || mates.empty() ? rank : mates[rank];
  };
  return {.recorded = 1,
          .awaited = static_cast<Awaited>(awaited & ~kAmongAllRanks),
          .peer = numbered(failure.peer),
          .reporter = numbered(failure.reporter),
          .expected_epoch = failure.expected_epoch,
          .observed_epoch = failure.observed_epoch,
          .masked = 0};
}

void throw_if_recorded(Failure& failure, const char* function, double timeout_s,
                       const char* owner) {
  if (!is_recorded(failure)) return;
  const std::string remedy = concat(". To go on, call resynchronize on every rank's ", owner, ".");
  constexpr const char* kIfDead = " If a rank is dead, leave it out with update_topology instead.";
  if (failure.awaited == Awaited::kNothing) {
    throw TransportError(function, EINTR,
                         concat("rank ", failure.peer, " was interrupted in a call", remedy),
                         kInterrupted);
  }
  if (failure.awaited == Awaited::kNetwork) {
    throw TransportError(
        function, ECONNRESET,
        concat("rank ", failure.peer, " cannot be reached from rank ", failure.reporter,
               ". Make sure that it is alive and still holds its ", owner, ". NIXL logs the cause",
               remedy, kIfDead),
        kPeerFailed);
  }
  if (failure.awaited == Awaited::kProxy) {
    throw TransportError(function, EIO,
                         concat("the proxy thread of rank ", failure.peer, " has stopped, so that ",
                                "rank cannot reach other hosts. See its log", remedy),
                         kPeerFailed);
  }
  if (is_mismatch(failure.awaited)) {
    throw TransportError(function, EPROTO, describe_mismatch(failure) + remedy, kMismatch);
  }
  throw TransportError(
      function, ETIMEDOUT,
      concat("rank ", failure.peer, " ", what_was_missed(failure.awaited), ". Rank ",
             failure.reporter, " stopped waiting (expected epoch ", failure.expected_epoch,
             ", saw ", failure.observed_epoch, "; timeout_s is ", timeout_s,
             " here). Make sure that every rank is alive and makes the same calls, or raise "
             "timeout_s",
             remedy, kIfDead),
      kTimeout);
}

void throw_and_clear(BadId& bad_id, int num_experts) {
  if (!is_recorded(bad_id)) return;
  if (const int64_t id = std::atomic_ref(bad_id.id).exchange(0); id != 0) {
    throw RoutingError(concat("topk_ids held ", id, ", but num_experts is ", num_experts,
                              ", so that token's output is NaN. Use ids from 0 to ",
                              num_experts - 1, ", and -1 for no expert."));
  }
}

}  // namespace moe_ep::comm
