// The signals and waits of an exchange through the proxy. Each is one block.
//
// A rank signals its boxes, and each receiver answers once it has read its own. Only then does the
// rank write those boxes again.
#pragma once

#include <cstddef>
#include <cstdint>

#include "transports/nixl/link.h"

namespace moe_ep::transports::nixl {

struct WireStep {
  static constexpr int kThreads = comm::kMaxRanksInAll;
  static constexpr int kSent = 0;  ///< The two flags.
  static constexpr int kRead = 1;

  enum class Kind : uint8_t { kAwaitAnswers, kSend, kAwaitBoxes, kAnswer };

  Link link;
  int world_size = 0;
  /// [W]: the last exchange whose box went to each rank. This rank's own entry counts them all.
  uint32_t* epochs = nullptr;
  comm::RankSet* masked = nullptr;  ///< Null without masks.
  size_t stride = 0;

  Kind kind = Kind::kSend;
  comm::Awaited awaited = comm::Awaited::kRouting;
  uint64_t timeout_ns = 0;
  size_t header_bytes = 0;
  size_t record_bytes = 0;
  const int* records = nullptr;

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    const bool waits = kind == Kind::kAwaitAnswers || kind == Kind::kAwaitBoxes;
    uint64_t& call_timeout_ns = link.channel.state->timeout_ns;
    if (waits && block.index() == 0) comm::store_after_fence(call_timeout_ns, timeout_ns);
    const uint32_t epoch = epochs[link.own_rank] + (kind == Kind::kSend ? 1 : 0);
    const comm::RankSet before = masked == nullptr ? 0 : *masked;
    block.sync();
    for (int peer = block.index(); peer < world_size; peer += block.size()) {
      if (peer != link.own_rank && (before == 0 || !comm::holds(before, peer))) serve(peer, epoch);
    }
    block.sync();
    if (block.index() != 0) return;
    epochs[link.own_rank] = epoch;
    if (masked != nullptr && comm::load_relaxed(*masked) != before) {
      comm::report_masked(link, comm::load_relaxed(*masked));
    }
    if (waits) comm::store_after_fence(call_timeout_ns, uint64_t{0});
  }

 private:
  MOE_EP_HD void serve(int peer, uint32_t epoch) const {
    if (comm::has_failed(link)) return;
    if (kind == Kind::kSend) {
      epochs[peer] = epoch;
      comm::put_and_signal(link, link.port_of(peer),
                           {peer * stride, (world_size + link.own_rank) * stride,
                            header_bytes + records[peer] * record_bytes},
                           kSent, epoch, 0);
    } else if (kind == Kind::kAnswer) {
      comm::put_and_signal(link, link.port_of(peer), {}, kRead, epoch, 0);
    } else {
      const bool is_box = kind == Kind::kAwaitBoxes;
      const bool heard = link.hear(peer, is_box ? kSent : kRead, is_box ? epoch : epochs[peer],
                                   awaited, timeout_ns, masked != nullptr);
      if (!heard && masked != nullptr && !comm::has_failed(link)) comm::mask(*masked, peer);
    }
  }
};

}  // namespace moe_ep::transports::nixl
