// The host's side of the errors that calls record. Each is raised, or else printed.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "comm/report.h"
#include "world/buffer.h"

namespace moe_ep::comm {

/// Calls `raise`, and prints what it throws to stderr. For an error that no caller can be given.
void print_error(const std::function<void()>& raise) noexcept;

/// Prints the errors that live records hold, for a program that exits without destroying them.
void print_unraised_errors() noexcept;

/// Prints what `raise` throws when it is destroyed, and in `print_unraised_errors`.
class LastResort {
 public:
  explicit LastResort(std::function<void()> raise);
  LastResort(const LastResort&) = delete;
  LastResort& operator=(const LastResort&) = delete;
  ~LastResort();

 private:
  uint64_t fork_depth_;
  std::function<void()> raise_;

  friend void print_unraised_errors() noexcept;
};

/// The bad ids of one layer or fleet. No method waits for the device.
class BadIdRecord {
 public:
  BadIdRecord(Device device, int num_experts);

  [[nodiscard]] BadId* get() const { return reinterpret_cast<BadId*>(memory_.get()); }

  /// Throws RoutingError, once, if an id has been recorded.
  void raise();

  /// A call raises only once it has been made, to keep the ranks in step. On the CPU it then raises
  /// its own bad id. On a GPU it raises one that was recorded before it began.
  void before_call();
  void after_call();

 private:
  Device device_;
  int num_experts_;
  world::Buffer memory_;
  bool was_recorded_ = false;
  LastResort last_resort_{[this] { raise(); }};
};

/// The failure of a workspace or fleet. No method waits for the device.
class FailureRecord {
 public:
  /// `owner` is "layer" or "fleet".
  FailureRecord(Device device, const char* owner);

  [[nodiscard]] Failure& get() const { return *reinterpret_cast<Failure*>(memory_.get()); }
  [[nodiscard]] bool is_recorded() const { return comm::is_recorded(get()); }

  /// The deadline of the calls, for the message.
  void set_timeout(double timeout_s) { timeout_s_.store(timeout_s, std::memory_order_relaxed); }

  /// For a group that spans hosts: the ranks of this one.
  void set_mates(std::vector<int> mates) { mates_ = std::move(mates); }

  /// Throws TransportError if there is a failure.
  void raise(const char* function);

  /// Likewise, unless it has been raised before.
  void raise_if_new(const char* function);

  /// For a caller that throws the failure's cause itself.
  void count_as_raised();

  /// With the rank idle: records that it has begun to resynchronise.
  void record_restart(int rank);

  /// With the rank idle. Prints the failure if it was never raised.
  void clear();

 private:
  const char* owner_;
  world::Buffer memory_;
  std::vector<int> mates_;
  std::atomic<double> timeout_s_ = 0;
  std::atomic<bool> was_raised_ = false;
  LastResort last_resort_{[this] { raise_if_new("A call"); }};
};

}  // namespace moe_ep::comm
