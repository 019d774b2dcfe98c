// An NCCL communicator, our own or a caller's, and the exchanges that it carries.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "transports/nccl/api.h"
#include "transports/wire.h"
#include "world/waiting.h"

namespace moe_ep::transports::nccl {

class Communicator {
 public:
  /// Collective. `max_blocks` bounds the blocks of NCCL's kernels.
  [[nodiscard]] static std::shared_ptr<Communicator> create(world::Rendezvous& rendezvous,
                                                            Device device,
                                                            std::optional<int> max_blocks);

  /// Throws ConfigError unless `comm` has the rank and size of `place`.
  [[nodiscard]] static std::shared_ptr<Communicator> borrow(Comm comm, const Bootstrap& place);

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// Frees our own communicator. NCCL first waits for the host's other ranks, and until no graph
  /// holds an exchange, so this may go on in the background.
  ~Communicator();

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int world_size() const { return world_size_; }

  /// Queues one group of sends and receives. The first to each peer waits for it on the host.
  void exchange(const Exchange& exchange, const std::byte* outbox, std::byte* inbox, Stream stream);

  /// Every rank's `text`, of under 512 bytes and with no NUL. Waits, and only `abort` ends that.
  [[nodiscard]] std::vector<std::string> gather(const std::string& text);

  /// What NCCL's own threads have met, such as a closed connection. For any thread.
  [[nodiscard]] std::optional<TransportError> background_error();

  /// Makes NCCL's kernels and calls give up, for good. For any thread; repeatable. A borrowed
  /// communicator is revoked, which leaves it for its owner to destroy.
  void abort();

 private:
  Communicator(Device device, int rank, int world_size)
      : device_(device), rank_(rank), world_size_(world_size) {}

  void initialize(const UniqueId& id, std::optional<int> max_blocks);

  /// A non-blocking communicator queues its work on a thread of NCCL's. Waits for that.
  void settle(const char* function) const;

  Device device_;
  int rank_;
  int world_size_;
  Comm comm_ = nullptr;
  std::optional<Function<Comm, int>> revoke_;  ///< Set if `comm_` is borrowed.

  std::timed_mutex in_use_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace moe_ep::transports::nccl
