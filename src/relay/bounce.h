// A step that times round trips between two ranks, as a layer's steps would make them.
#pragma once

#include <cstdint>

#include "transports/nixl/link.h"

namespace moe_ep::relay {

struct Bounce {
  static constexpr int kThreads = 32;

  transports::nixl::Link link;  ///< For a mate, only its failure is used.
  int peer = 0;
  comm::Mailbox* to_mate = nullptr;  ///< Both are null for a rank of another host.
  comm::Mailbox* from_mate = nullptr;
  uint64_t timeout_ns = 0;
  uint64_t* elapsed_ns = nullptr;  ///< In host memory.

  uint32_t first_epoch = 0;
  int trips = 0;  ///< After one that is not timed.
  bool leads = false;
  comm::Put put;  ///< What this rank sends in each.

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    if (block.index() != 0) return;
    uint64_t start_ns = 0;
    for (int trip = 0; trip <= trips; ++trip) {
      if (trip == 1) start_ns = comm::now_ns();
      if (leads) send(first_epoch + trip);
      if (!hear(first_epoch + trip)) return;
      if (!leads) send(first_epoch + trip);
    }
    *elapsed_ns = comm::now_ns() - start_ns;
  }

 private:
  MOE_EP_HD void send(uint32_t epoch) const {
    if (to_mate == nullptr) return comm::put_and_signal(link, link.port_of(peer), put, 0, epoch, 0);
    comm::release_fence();
    comm::store_after_fence(to_mate->flag(0, epoch), comm::flag_word(epoch, 0));
  }

  [[nodiscard]] MOE_EP_HD bool hear(uint32_t epoch) const {
    if (from_mate == nullptr) return link.hear(peer, 0, epoch, comm::Awaited::kRows, timeout_ns);
    comm::Deadline deadline;
    const uint64_t flag = comm::poll_word(from_mate->flag(0, epoch), epoch,
                                          [&] { return deadline.has_passed(timeout_ns); });
    if (comm::has_reached(flag, epoch)) return true;
    comm::record_failure(link, {comm::Awaited::kRows, peer, link.own_rank}, epoch, 0);
    return false;
  }
};

}  // namespace moe_ep::relay
