// Gives NCCL's kernels the deadline that they lack.
#pragma once

#include <atomic>
#include <optional>
#include <thread>

#include "transports/nccl/communicator.h"
#include "world/buffer.h"

namespace moe_ep::transports::nccl {

/// A thread that aborts the communicator once an exchange has run for `timeout_s`, or has met an
/// error. So a caller that waits for the GPU by its own means is freed too. It reads only host
/// memory, and so cannot disturb a capture.
class Watchdog {
 public:
  /// `communicator` outlives it. Uses `stream` to load its kernel.
  Watchdog(Communicator& communicator, double timeout_s, Stream stream);

  /// Queue these right before and after an exchange.
  void mark_begin(Stream stream) const;
  void mark_end(Stream stream) const;

  /// Whether the GPU is inside an exchange that the watchdog has not yet given up on.
  [[nodiscard]] bool is_watching() const;

  [[nodiscard]] bool has_failed() const { return failed_; }
  void throw_if_failed() const;

 private:
  [[nodiscard]] uint32_t* word() const { return reinterpret_cast<uint32_t*>(word_.get()); }
  void watch(const std::stop_token& stop);

  Communicator& communicator_;
  double timeout_s_;
  world::Buffer word_;
  std::optional<TransportError> failure_;  ///< Written once, before `failed_`.
  std::atomic<bool> failed_ = false;
  std::jthread thread_;
};

}  // namespace moe_ep::transports::nccl
