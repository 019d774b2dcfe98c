// Launches a kernel that waits for other ranks.
#pragma once

#include <cstdint>
#include <memory>

#include "moe_ep/world.h"

namespace moe_ep::world {

/// Does nothing unless the ranks are threads on GPUs. See `ThreadGroup::pass_launch_gate`.
class LaunchGate {
 public:
  LaunchGate(const Bootstrap& bootstrap, Device device, bool masks_ranks = false)
      : threads_(device.type == DeviceType::kCuda && bootstrap.world_size > 1 ? bootstrap.threads
                                                                              : nullptr),
        rank_(bootstrap.rank),
        masks_ranks_(masks_ranks) {}

  /// Building anew, or readmitting, is how ranks recover from a missed call. They must just have
  /// met in a collective, so that none is still at the gate, and meet in another before their next
  /// launch.
  static void reset(const Bootstrap& bootstrap) {
    if (bootstrap.threads) bootstrap.threads->reset_launch_gate(bootstrap.rank);
  }

  /// Calls `launch(timeout_ns)`. Record events only afterwards: in a hardware queue that two ranks'
  /// streams share, one that waits for this kernel would hold back the peer's kernel, for which
  /// this one waits.
  template <class Launch>
  void around(Stream stream, double timeout_s, Launch launch) const {
    // Once a rank is found missing the waiting is over, and the kernel only has to record who is
    // silent. This is long enough for the ranks that did come to launch.
    constexpr double kMissedTimeoutSeconds = 0.1;
    if (!pass(stream, timeout_s)) timeout_s = kMissedTimeoutSeconds;
    launch(static_cast<uint64_t>(timeout_s * 1e9));
    pass(stream, timeout_s);  // If a rank is missing here, the kernel's own deadline reports it.
  }

 private:
  bool pass(Stream stream, double timeout_s) const {
    return !threads_ || threads_->pass_launch_gate(rank_, stream, timeout_s, masks_ranks_);
  }

  std::shared_ptr<ThreadGroup> threads_;
  int rank_;
  bool masks_ranks_;
};

}  // namespace moe_ep::world
