// Times the work on a stream, or on the CPU the calling thread's.
#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "moe_ep/tensor.h"

namespace moe_ep::gpu {

/// Starts when it is made. The device must be current.
class Stopwatch {
 public:
  Stopwatch(Device device, Stream stream) : device_(device), stream_(stream) { lap(); }

  void lap();

  /// Waits for the last lap, and returns the time that each took.
  [[nodiscard]] std::vector<double> milliseconds() const;

 private:
  Device device_;
  [[maybe_unused]] Stream stream_;
  std::vector<std::chrono::steady_clock::time_point> times_;
  std::vector<std::shared_ptr<void>> events_;
};

}  // namespace moe_ep::gpu
