// Going on without a rank that has fallen silent.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "moe_ep/world.h"

namespace moe_ep {

/// One rank's view of who is alive: a value for each rank, 1 for alive and 0 for masked.
///
/// A peer silent for `timeout_s` is masked, within the first call that goes without it. A masked
/// rank is sent nothing and never awaited, and its experts add zero, unless a live rank holds a
/// replica. Every method waits for queued calls and for its stream, so none can be captured.
class FaultMask {
 public:
  FaultMask() = default;
  FaultMask(const FaultMask&) = delete;
  FaultMask& operator=(const FaultMask&) = delete;
  virtual ~FaultMask() = default;

  [[nodiscard]] virtual std::vector<int32_t> active(Stream stream) = 0;

  /// Changes this rank's view alone. A rank cannot mask itself, nor unmask one that timed out.
  virtual void set_active(std::span<const int32_t> mask, Stream stream) = 0;

  /// Counts the changes of the view that this object has seen.
  [[nodiscard]] virtual uint64_t epoch(Stream stream) = 0;

  /// Whether a timeout has masked a rank since the last `clear` or `readmit`.
  [[nodiscard]] virtual bool has_fault(Stream stream) = 0;

  /// Leaves the view as it is.
  virtual void clear(Stream stream) = 0;

  /// Collective over all ranks, masked ones too. Unmasks them, and puts them in step again.
  virtual void readmit(const Bootstrap& bootstrap) = 0;

  /// Collective over the live ranks. They agree, through the store, on the ranks that no view masks
  /// and that answer within `timeout_s`; views count from the least accused rank on, and that of a
  /// rank which is masked by then does not. The lowest of them decides, or the next after
  /// `takeover_s`. Applies and returns the decision, or throws RankEvictedError if it masks this
  /// rank.
  virtual std::vector<int32_t> reconcile(const Bootstrap& bootstrap, double timeout_s,
                                         double takeover_s) = 0;
};

}  // namespace moe_ep
