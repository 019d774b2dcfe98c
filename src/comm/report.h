// What a call tells the host. These records live in host memory that the device can write.
#pragma once

#include <cstdint>
#include <span>

namespace moe_ep::comm {

/// What a failed wait was waiting for.
enum class Awaited : uint32_t {
  kRouting,    ///< `peer` never began the call.
  kRows,       ///< `peer` sent its routing, but not its tokens.
  kResults,    ///< `peer` did not return its experts' outputs.
  kLocalWork,  ///< Another worker of this rank.
  kReading,    ///< On the split path: `peer` did not finish reading this rank's results.
  kNothing,    ///< `peer` was interrupted.
  kNetwork,    ///< A transfer to `peer` failed.
  kProxy,      ///< The thread that carries `peer`'s transfers has stopped.
  // In the rest `peer` came, but with the wrong call. See stamp.h.
  kSameCall,   ///< On the split path: with another step, top-k, row width or dtype.
  kSameLayer,  ///< With another layer's.
  kSameStep,   ///< With a history that conflicts.
  kFullSlots,  ///< With a replay of a graph, while a slot lacked its expert's weights.
  kOwnTurn,    ///< With a replay of a graph, while another call was using the workspace.
  kNoRestart,  ///< With none: it waits for the ranks to resynchronise.
};

/// Where a group spans hosts, kernels number the ranks of their own host. With this bit in its
/// `Awaited`, a failure or a notice numbers all ranks instead.
inline constexpr uint32_t kAmongAllRanks = 0x80;

/// The first failed wait of a workspace. No call succeeds until the ranks have resynchronised.
struct Failure {
  uint32_t recorded;  ///< Stored last, with release; load it with acquire.
  Awaited awaited;
  int32_t peer;      ///< The silent rank.
  int32_t reporter;  ///< The rank whose deadline passed: this one, or a peer that told it.
  uint32_t expected_epoch;
  uint32_t observed_epoch;

  uint64_t masked;  ///< Apart from that: the ranks left out, as of the last call's end.
};

/// An expert id that was neither -1 nor in range. The host clears it between calls.
struct BadId {
  int64_t id;  ///< 0, which is always valid, means none.
};

[[nodiscard]] bool is_recorded(Failure& failure);
[[nodiscard]] bool is_recorded(BadId& bad_id);

/// A recorded failure, with all ranks numbered. `mates` are those of this rank's host.
[[nodiscard]] Failure among_all_ranks(const Failure& failure, std::span<const int> mates);

/// Throws the failure as a TransportError. `owner` is what has failed: "layer".
void throw_if_recorded(Failure& failure, const char* function, double timeout_s, const char* owner);

/// Throws RoutingError if an id is recorded.
void throw_and_clear(BadId& bad_id, int num_experts);

}  // namespace moe_ep::comm
