// The seam between a fleet, which checks and orders calls, and what carries its rows.
#pragma once

#include <cstddef>
#include <memory>

#include "transports/config.h"
#include "transports/launcher.h"
#include "transports/round.h"
#include "world/buffer.h"
#include "world/rendezvous.h"

namespace moe_ep::transports {

/// Which parts of a call to make. A staged call makes `kSend`, and later `kReceive`.
enum class Half : uint8_t { kSend, kReceive, kBoth };

struct TransportSpec {
  FleetShape shape;
  FleetOptions options;
  Device device;
  Stream stream = nullptr;
  Tables tables{};
  comm::Failure* failure = nullptr;

  [[nodiscard]] world::Allocation request(size_t bytes, size_t zeroed) const {
    return {.device = device,
            .bytes = bytes,
            .zeroed = zeroed,
            .stream = stream,
            .what = "the fleet",
            .remedy = shape.by_expert()
                          ? "Lower max_tokens_per_rank, or use the high-throughput algorithm, "
                            "whose buffers do not grow with the experts."
                          : "Lower max_tokens_per_rank."};
  }
};

/// The device is current in every call, and the arguments have been checked. One that throws
/// TransportError is not called again before `restart`.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// This rank's block of `DeliveryLayout`. A copy keeps it valid.
  [[nodiscard]] virtual world::Buffer delivery() const = 0;

  /// Whether calls only queue work, so that a graph can capture them.
  [[nodiscard]] virtual bool is_queued() const = 0;

  virtual void dispatch(const Round& round, Half half, Stream stream) = 0;
  virtual void combine(const Round& round, const Results& results, Half half, Stream stream) = 0;

  /// Throws a failure of queued work that no step has recorded. It does not wait.
  virtual void throw_if_failed() {}

  /// With this rank idle, and before it has failed. If the transport can, it makes the next call of
  /// each peer that is not masked fail at once.
  virtual void announce_restart(int rank, Stream stream) = 0;

  /// Collective, with every rank idle. Puts the ranks in step again. Throws TransportError if that
  /// would break the graphs of a rank whose calls have been `captured`.
  virtual void restart(world::Rendezvous& rendezvous, bool captured) = 0;

  /// Blocks the host until the work on `stream` has ended.
  virtual void synchronize(Stream stream) = 0;
};

/// What a transport holds on its device.
[[nodiscard]] size_t peer_transport_bytes(const FleetShape& shape, const FleetOptions& options);
[[nodiscard]] size_t all_to_all_transport_bytes(const FleetShape& shape);

/// Collective.
[[nodiscard]] std::unique_ptr<Transport> make_peer_transport(world::Rendezvous& rendezvous,
                                                             const TransportSpec& spec);
[[nodiscard]] std::unique_ptr<Transport> make_all_to_all_transport(world::Rendezvous& rendezvous,
                                                                   const TransportSpec& spec);

}  // namespace moe_ep::transports
