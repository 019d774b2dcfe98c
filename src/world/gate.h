// A barrier among rank threads that gives up rather than hangs.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace moe_ep::world {

class Gate {
 public:
  explicit Gate(int world_size) : ranks_(world_size) {}

  /// Makes the calling thread the rank's own.
  void enter(int rank);
  void leave(int rank, bool failed);
  [[nodiscard]] std::optional<int> failed_rank() const;

  /// Waits until every rank has called this as often as `rank` has, and returns whether they have.
  /// Stops waiting once a rank fails or an awaited one leaves. A thread that is not the rank's own
  /// passes at once and is not counted.
  ///
  /// With `excuses`, a rank that has left or misses the deadline is not awaited again, by such
  /// calls, until its `reset`, and passes them at once.
  bool pass(int rank, double timeout_s, bool excuses = false);

  /// Zeroes the rank's count. No rank may be waiting in `pass`.
  void reset(int rank);

 private:
  struct Rank {
    std::thread::id thread{};
    bool left = false;
    bool excused = false;
    uint64_t passes = 0;
  };

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Rank> ranks_;
  std::optional<int> failed_rank_;
};

}  // namespace moe_ep::world
