// A rank's end of a proxied channel to all other ranks. See comm/channel.h for `Link`.
#pragma once

#include <cstdint>
#include <vector>

#include "comm/proxied_channel.h"

namespace moe_ep::transports::nixl {

struct Link {
  static constexpr int rank = 0;  // NOLINT(readability-identifier-naming): as of any `Link`.

  int own_rank = 0;  ///< Among all. As a `Link` it has no mates, and numbers itself 0.
  comm::ProxiedChannel channel;
  comm::Failure* failure = nullptr;
  uint32_t* has_failed = nullptr;

  MOE_EP_HD static int world_size() { return 0; }
  MOE_EP_HD static comm::RankSet masked() { return 0; }
  [[nodiscard]] MOE_EP_HD uint32_t& failed() const { return *has_failed; }

  [[nodiscard]] MOE_EP_HD int port_of(int peer) const { return peer < own_rank ? peer : peer - 1; }

  /// Returns whether the flag came. If not, the rank has failed, or else `masks` is set and the
  /// peer is to be masked.
  [[nodiscard]] MOE_EP_HD bool hear(int peer, int flag, uint32_t epoch, comm::Awaited what,
                                    uint64_t timeout_ns, bool masks = false) const {
    if (comm::has_failed(*this)) return false;
    const comm::Heard heard = comm::await_port(*this, port_of(peer), flag, epoch, timeout_ns);
    if (comm::has_reached(heard.flag, epoch)) return true;
    if (masks && heard.may_be_masked()) return false;
    comm::record_failure(
        *this, heard.blame({what, peer, own_rank}, {comm::Awaited::kProxy, own_rank, own_rank}),
        epoch, comm::progress_of(heard.flag));
    return false;
  }
};

/// For `ProxySpec::peers`.
inline std::vector<int> all_but(int rank, int world_size) {
  std::vector<int> others;
  for (int other = 0; other < world_size; ++other) {
    if (other != rank) others.push_back(other);
  }
  return others;
}

}  // namespace moe_ep::transports::nixl
