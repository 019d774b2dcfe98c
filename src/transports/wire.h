// What a transport needs of a communication library: moving bytes between all pairs of ranks.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "moe_ep/fleet.h"
#include "world/rendezvous.h"

namespace moe_ep::transports {

struct WireSpec {
  Device device;  ///< Current in every call.
  FleetOptions options;

  /// Two blocks of `bytes` on the device, the same size on every rank. They outlive the wire.
  std::byte* outbox = nullptr;
  std::byte* inbox = nullptr;
  size_t bytes = 0;
};

/// Rank p gets `send_bytes[p]` from `outbox + p * stride`, at its `inbox + rank * stride`. All
/// ranks give one stride, and sizes that match. Either may be 0, as both are for the rank itself.
struct Exchange {
  size_t stride = 0;
  std::span<const size_t> send_bytes;
  std::span<const size_t> receive_bytes;
};

/// Every rank makes the same exchanges, one at a time. A wait on a peer that passes
/// `options.timeout_s` throws TransportError (kTimeout), after which the wire is only destroyed.
/// Destruction is not collective, and does not hang on a dead peer.
class Wire {
 public:
  Wire() = default;
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  virtual ~Wire() = default;

  /// Whether exchanges are only queued on the stream, so that a graph can capture them.
  [[nodiscard]] virtual bool is_queued() const = 0;

  /// Starts after the work on `stream`: neither the outbox is read nor this rank's inbox written
  /// before that has ended, however far ahead a peer is. The spans are not kept.
  virtual void begin(const Exchange& exchange, Stream stream) = 0;

  /// Later work on `stream` sees the inbox filled, and may overwrite the outbox.
  virtual void finish(Stream stream) = 0;

  /// Blocks the host until the work on `stream`, which may hold exchanges, has ended.
  virtual void synchronize(Stream stream) = 0;
};

/// Collective. They throw NotBuiltError, naming the package to install, without their library.
[[nodiscard]] std::unique_ptr<Wire> make_nccl_wire(world::Rendezvous& rendezvous,
                                                   const WireSpec& spec);
[[nodiscard]] std::unique_ptr<Wire> make_nixl_wire(world::Rendezvous& rendezvous,
                                                   const WireSpec& spec);

}  // namespace moe_ep::transports
