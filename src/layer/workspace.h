// The buffers that calls go through. On each rank, like layers share one.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <utility>

#include "comm/error_records.h"
#include "comm/recovery.h"
#include "core/call_lock.h"
#include "core/call_order.h"
#include "kernels/kernel.h"
#include "world/launch_gate.h"
#include "world/mask_book.h"
#include "world/pool.h"
#include "world/symmetric_memory.h"

namespace moe_ep::layer {

/// The spec's device must be current in every call. See across_hosts.h for groups that span hosts.
class Workspace {
 public:
  using Pool = world::Pool<std::pair<Device, protocol::Geometry>, Workspace>;
  using Acquired = Pool::Acquired;

  /// Collective. Reuses the workspace of this group, device and geometry if every rank still holds
  /// it and no wait on it has failed. Otherwise every rank allocates a new one. The ranks must just
  /// have met in another collective, so that none is still at the launch gate.
  [[nodiscard]] static Acquired acquire(world::Rendezvous& rendezvous,
                                        const kernels::KernelSpec& spec);

  /// Collective.
  Workspace(world::Rendezvous& rendezvous, const kernels::KernelSpec& spec);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  virtual ~Workspace() = default;

  /// Runs or queues one call, after the last eager one. Order in a graph is up to its owner.
  /// Returns whether the call was captured.
  bool launch(const kernels::Kernel& kernel, kernels::Weights weights, kernels::Batch batch,
              double timeout_s, Stream stream);

  /// Waits for the eager calls.
  void wait() const { order_.wait(); }

  /// Waits for them and for `stream`, unless it is interrupted.
  void wait(Stream stream) const;

  [[nodiscard]] comm::FailureRecord& failure() { return failure_; }

  /// Collective. An id for one more layer.
  [[nodiscard]] virtual comm::LayerId enrol(world::Rendezvous& rendezvous) {
    return layers_.enrol(rendezvous);
  }

  /// Adds one to a count of the rank's history, after the eager calls. With peers, it waits for
  /// `stream`, unless that is being captured.
  virtual void count(uint64_t comm::History::* events, Stream stream);

  /// For ranks that have just met in a collective with their calls ended, and so are in step.
  void forget_history(Stream stream);

  /// Collective. See `MegaLayer::resynchronize`.
  virtual void resynchronize(const Bootstrap& bootstrap, double timeout_s);

  [[nodiscard]] virtual bool is_reusable() const;

  /// Makes every later call look at its layer's placement table. Waits for the eager calls.
  virtual void expect_placements(Stream stream);

  /// Only if the geometry masks ranks.
  [[nodiscard]] FaultMask& faults() { return masks_.value(); }

  [[nodiscard]] virtual size_t bytes() const { return size_.shared + size_.local; }
  [[nodiscard]] virtual int worker_share() const { return shared_.workers(); }

 protected:
  [[nodiscard]] world::MaskBook::Access mask_access();
  [[nodiscard]] protocol::Counters* counters() const {
    return reinterpret_cast<protocol::Counters*>(local_.get());
  }
  void announce_restart(int rank, Stream stream);
  void restart(world::Rendezvous& rendezvous);

  Device device_;
  protocol::Geometry geometry_;
  CallLock lock_;  ///< Layers that share this workspace may be called from several threads.
  world::LaunchGate gate_;
  kernels::WorkspaceSize size_;
  world::Buffer local_;
  comm::FailureRecord failure_;
  world::SymmetricMemory shared_;
  gpu::CallOrder order_;
  comm::LikeLayers layers_;
  comm::History history_;
  std::optional<world::MaskBook> masks_;
};

}  // namespace moe_ep::layer
