// What a transport needs of a communication library: moving bytes between all pairs of ranks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "comm/report.h"
#include "moe_ep/fleet.h"
#include "world/rendezvous.h"

namespace moe_ep::transports {

struct WireSpec {
  Device device;  ///< Current in every call.
  FleetOptions options;

  /// Two blocks of `bytes` on the device, the same size on every rank. They outlive the wire. Null
  /// for a wire that has its `own_boxes`.
  std::byte* outbox = nullptr;
  std::byte* inbox = nullptr;
  size_t bytes = 0;

  /// The fleet's, as in `Round`. With `options.masks_ranks`, a rank that falls silent is no error,
  /// but is added to `masked` before the work that follows `finish`.
  comm::Failure* failure = nullptr;
  uint32_t* failed = nullptr;
  uint64_t* masked = nullptr;
};

/// Rank p gets `send_bytes[p]` from `outbox + p * stride`, at its `inbox + rank * stride`. All
/// ranks give one stride, and sizes that match. Either may be 0, as both are for the rank itself.
struct Exchange {
  size_t stride = 0;
  std::span<const size_t> send_bytes;
  std::span<const size_t> receive_bytes;

  // A wire with its own boxes reads these instead, on the device: p gets a header and `records[p]`.
  size_t header_bytes = 0;
  size_t record_bytes = 0;
  const int* records = nullptr;
};

/// Every rank makes the same exchanges, one at a time. They are only queued on the stream, so a
/// graph can capture them. After a wait on a peer has passed `options.timeout_s`, the wire is only
/// restarted or destroyed. Destruction is not collective, and does not hang on a dead peer.
class Wire {
 public:
  Wire() = default;
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  virtual ~Wire() = default;

  /// The outbox and then the inbox, if the wire chooses their memory.
  [[nodiscard]] virtual std::byte* own_boxes() const { return nullptr; }

  /// Throws if a queued exchange is known to have failed, and no step records that. Does not wait.
  virtual void throw_if_failed() {}

  /// Collective, while every rank is idle. Puts all in step again, and returns true. A wire that
  /// cannot do that leaves it: it is then in step only if no exchange of any rank has failed.
  virtual bool restart(world::Rendezvous& /*rendezvous*/) { return false; }

  /// Comes first in an exchange, which is for `step`. Later work on `stream` may write the outbox.
  virtual void await_outbox(comm::Awaited /*step*/, Stream /*stream*/) {}

  /// Starts after the work on `stream`. The spans are not kept.
  virtual void begin(const Exchange& exchange, Stream stream) = 0;

  /// Later work on `stream` sees the inbox filled, unless the wire has its own boxes.
  virtual void finish(Stream stream) = 0;

  /// In place of `finish`, for any wire: `read` queues all the work that reads the inbox.
  virtual void receive(Stream stream, const std::function<void()>& read) {
    finish(stream);
    read();
  }

  /// Blocks the host until the work on `stream`, which may hold exchanges, has ended.
  virtual void synchronize(Stream stream) = 0;
};

/// Collective. They throw NotBuiltError, naming the package to install, without their library.
[[nodiscard]] std::unique_ptr<Wire> make_nccl_wire(world::Rendezvous& rendezvous,
                                                   const WireSpec& spec);
[[nodiscard]] std::unique_ptr<Wire> make_nixl_wire(world::Rendezvous& rendezvous,
                                                   const WireSpec& spec);

}  // namespace moe_ep::transports
