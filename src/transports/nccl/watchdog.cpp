#include "transports/nccl/watchdog.h"

#include <algorithm>
#include <cerrno>
#include <condition_variable>

#include "core/text.h"
#include "transports/nccl/mark.h"

namespace moe_ep::transports::nccl {
namespace {

// The GPU writes kBegun and kIdle, and the host turns kBegun into kSeen. While the word stays
// kSeen, the GPU is in the same exchange. A graph could not replay a count.
enum : uint32_t { kIdle, kBegun, kSeen };

}  // namespace

Watchdog::Watchdog(Communicator& communicator, double timeout_s, Stream stream)
    : communicator_(communicator),
      timeout_s_(timeout_s),
      word_(world::allocate_mapped_host(communicator.device(), sizeof(uint32_t))),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {
  mark_end(stream);
}

void Watchdog::mark_begin(Stream stream) const { mark(word(), kBegun, stream); }

void Watchdog::mark_end(Stream stream) const { mark(word(), kIdle, stream); }

bool Watchdog::is_watching() const { return !failed_ && std::atomic_ref(*word()) != kIdle; }

void Watchdog::throw_if_failed() const {
  if (failed_) throw TransportError(*failure_);
}

void Watchdog::watch(const std::stop_token& stop) {
  const std::chrono::duration<double> period(std::clamp(timeout_s_ / 20, 0.001, 0.1));
  std::mutex mutex;
  std::condition_variable_any never;
  std::unique_lock lock(mutex);
  auto deadline = world::deadline_after(timeout_s_);
  while (!failure_) {
    never.wait_for(lock, stop, period, [] { return false; });
    if (stop.stop_requested()) return;
    uint32_t state = kBegun;
    std::atomic_ref(*word()).compare_exchange_strong(state, kSeen);
    if (state != kSeen) {
      deadline = world::deadline_after(timeout_s_);
    } else if (std::chrono::steady_clock::now() < deadline) {
      failure_ = communicator_.background_error();
    } else {
      failure_.emplace(
          "ncclRecv", ETIMEDOUT,
          concat("rank ", communicator_.rank(), " waited ", timeout_s_, " s for an exchange among ",
                 communicator_.world_size(), " ranks; NCCL does not tell which is silent. Check ",
                 "that all are alive and make this call, or raise timeout_s. Then build a new ",
                 "fleet on every rank."),
          kTimeout);
    }
  }
  failed_ = true;  // First, so that whoever sees the exchange end also sees that it failed.
  communicator_.abort();
}

}  // namespace moe_ep::transports::nccl
