// What a fleet and its handles share: its memory, its transport and the order of its calls.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>

#include "comm/error_records.h"
#include "comm/recovery.h"
#include "core/call_lock.h"
#include "core/call_order.h"
#include "transports/transport.h"
#include "world/mask_book.h"

namespace moe_ep::transports {

/// The `function()` of errors in building a fleet or a split layer.
inline constexpr const char* kConstruction = "Fleet";

/// What a fleet holds on its device.
[[nodiscard]] size_t fleet_bytes(const FleetShape& shape, const FleetOptions& options);

struct HandleState {
  enum class Staged : uint8_t { kNothing, kDispatch, kCombine };

  std::shared_ptr<FleetState> fleet;  ///< Unset within a layer.
  Round round;
  bool stages = false;
  bool weights_in_combine = true;
  uint64_t dispatch_number = 0;  ///< The fleet's, at this handle's last dispatch.
  Staged staged = Staged::kNothing;
  Stream staged_stream = nullptr;
  Results results;
};

class FleetState {
 public:
  /// Collective. The half of construction that allocates nothing.
  static void agree(world::Rendezvous& rendezvous, const FleetParams& params, Device device,
                    const FleetOptions& options);

  /// Collective, after `agree`.
  FleetState(world::Rendezvous& rendezvous, const FleetParams& params, Device device,
             const FleetOptions& options);
  FleetState(const FleetState&) = delete;
  FleetState& operator=(const FleetState&) = delete;
  ~FleetState() { destroy(); }

  [[nodiscard]] HandleState begin(const TensorView& topk_ids, const HandleOptions& options);

  /// `half` is `kSend` or `kBoth`.
  void dispatch(HandleState& handle, const TensorView& tokens, Half half, Stream stream);
  void combine(HandleState& handle, const TensorView& results, const TensorView& output, Half half,
               Stream stream);
  void complete(HandleState& handle, Stream stream);
  [[nodiscard]] Received received(const HandleState& handle) const;

  /// Waits for queued calls and for `stream`, and throws any failure.
  void check(Stream stream);

  /// Waits for the calls that were not captured, and throws a failure that has not been thrown yet.
  void raise_if_new(const char* function);

  /// Collective. See `MegaLayer::resynchronize`.
  void resynchronize(const Bootstrap& bootstrap);

  /// Collective. An id for one more layer.
  [[nodiscard]] comm::LayerId enrol(world::Rendezvous& rendezvous) {
    return layers_.enrol(rendezvous);
  }

  /// As `layer::Workspace::count`.
  void count(uint64_t comm::History::* events, Stream stream);

  /// Those of the fleet's own handles. A layer has its own record.
  [[nodiscard]] comm::BadIdRecord& bad_id() { return *bad_id_; }

  /// Waits for the calls that were not captured, and says whether all succeeded.
  [[nodiscard]] bool is_reusable() noexcept;

  void destroy() noexcept;
  void require_alive(const char* function) const;

  /// Also throws any failure that is known by now.
  void require_usable(const char* function);

  [[nodiscard]] FaultMask& faults();
  [[nodiscard]] size_t bytes() const;
  [[nodiscard]] Device device() const { return spec_.device; }
  [[nodiscard]] bool is_destroyed() const { return !transport_; }

  /// Callers hold this through each call, and layers that share the fleet through a round.
  [[nodiscard]] CallLock::Turn take_turn(const char* function) const {
    return lock_.take(function);
  }

 private:
  /// On a GPU a round goes on after a failure, however soon the host learns of that. So its output
  /// is NaN, and ranks that began the same rounds have made the same exchanges.
  void require_open_round(const char* function);
  void require_idle(const char* function);
  void refuse_staged_call(const char* function) const;

  /// There the call has ended, and so can throw its own failure.
  void raise_on_cpu(const char* function);

  void settle(Stream stream);
  void restart(world::Rendezvous& rendezvous);

  /// Waits for `stream` too, unless it is interrupted. The device must be current.
  void await(const char* function, Stream stream);
  [[nodiscard]] world::MaskBook::Access mask_access();

  /// Calls `call()` on the transport, after the last call.
  template <class Call>
  void run(const char* function, Stream stream, Call call);

  TransportSpec spec_;
  DeliveryLayout layout_;
  Round blank_;  ///< What all rounds have in common.
  world::Buffer tables_;
  std::optional<comm::FailureRecord> failure_;
  std::optional<comm::BadIdRecord> bad_id_;
  std::shared_ptr<void> views_memory_;
  std::shared_ptr<void> waiting_stream_;
  gpu::CallOrder order_;
  std::unique_ptr<Transport> transport_;
  std::optional<world::MaskBook> masks_;
  comm::LikeLayers layers_;
  comm::History history_;
  std::exception_ptr error_;   ///< That the transport threw.
  bool error_is_new_ = false;  ///< No caller has been given it.
  uint64_t dispatches_ = 0;
  bool has_staged_call_ = false;
  bool was_captured_ = false;
  CallLock lock_;
};

}  // namespace moe_ep::transports
