// How a rank reaches ranks whose memory it cannot map: a thread on its host, the proxy, carries its
// puts and signals to them, and raises the flags that they signal. See channel.h for the rest.
//
// A signal is a store to the peer's outgoing mailbox, in host memory. So there is no queue to
// overflow: a flag is raised again only once the peer has answered it. Flags keep no order among
// each other.
#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/wait.h"

namespace moe_ep::comm {

/// What travels with a signal, and lands before it. Offsets count from the ranks' blocks.
struct Put {
  uint64_t from = 0;
  uint64_t to = 0;
  uint64_t bytes = 0;
  uint64_t word = 0;  ///< For what the flag's payload has no room for.
};

/// All that passes between this rank and one peer.
struct Port {
  Mailbox incoming;  ///< The proxy writes this and `words`,
  Mailbox outgoing;  ///< and the device this and `puts`. Each has one entry for each flag.
  Put puts[Mailbox::kFlags][2];
  uint64_t words[Mailbox::kFlags][2];
};

struct ProxyState {
  uint64_t timeout_ns;         ///< Not zero: a call is under way, so the proxy sends heartbeats.
  alignas(64) uint64_t polls;  ///< The proxy counts these,
  uint64_t has_stopped;        ///< unless an error has ended it.
};

/// The ranks of this host keep their numbers, and the peer at port p is `kFirstPort + p`.
inline constexpr int kFirstPort = kMaxRanks;

struct ProxiedChannel {
  ProxyState* state = nullptr;
  Port* ports = nullptr;
  std::byte* block = nullptr;  ///< Puts leave from here, and land here.
  const MappedChannel* mates = nullptr;

  [[nodiscard]] MOE_EP_HD Mailbox& mailbox(int owner, int source) const {
    if (owner >= kFirstPort) return ports[owner - kFirstPort].outgoing;
    return source >= kFirstPort ? ports[source - kFirstPort].incoming
                                : mates->mailbox(owner, source);
  }
};

/// Sends `put`, and then raises the flag. That releases all that this thread wrote or acquired.
template <class Link>
MOE_EP_HD void put_and_signal(const Link& link, int port, const Put& put, int flag, uint32_t epoch,
                              uint32_t payload) {
  link.channel.ports[port].puts[flag][epoch & 1U] = put;
  release_fence();
  signal(link, kFirstPort + port, flag, epoch, payload);
}

/// For a notice that numbers all ranks, and not those of one host.
MOE_EP_HD Awaited among_all(Awaited awaited) {
  return static_cast<Awaited>(static_cast<uint32_t>(awaited) | kAmongAllRanks);
}

/// The end of a wait for a peer behind the proxy.
struct Heard {
  uint64_t flag = 0;      ///< As last read.
  uint64_t word = 0;      ///< `Put::word`, if the flag came.
  uint64_t notice = 0;    ///< If it did not: the peer's or the proxy's notice, or 0.
  bool by_proxy = false;  ///< If it did not: this rank's own proxy is at fault.

  /// For a flag that did not come. Neither a peer that made another call is masked, nor one that
  /// this rank has been unable to hear.
  [[nodiscard]] MOE_EP_HD bool may_be_masked() const {
    const auto awaited = static_cast<uint32_t>(FailureNotice::decode(notice).awaited);
    return notice == 0 ? !by_proxy : !is_mismatch(static_cast<Awaited>(awaited & ~kAmongAllRanks));
  }

  /// The peer's notice if it left one, or else one of these.
  [[nodiscard]] MOE_EP_HD FailureNotice blame(FailureNotice peer, FailureNotice proxy) const {
    if (notice != 0) return FailureNotice::decode(notice);
    return by_proxy ? proxy : peer;
  }
};

/// Acquires a flag and its put, unless the rank has failed, the peer leaves a notice, or it has
/// been silent for the timeout. A peer that is within a call is not silent.
template <class Link>
MOE_EP_HD Heard await_port(const Link& link, int port, int index, uint32_t epoch,
                           uint64_t timeout_ns) {
  const int peer = kFirstPort + port;
  uint64_t& flag = mail_from(link, peer).flag(index, epoch);
  Heard heard{load_acquire(flag)};
  if (!has_reached(heard.flag, epoch)) {
    ProxyState& proxy = *link.channel.state;
    uint64_t polls = 0;
    Deadline stalled;
    heard.flag = await_unless_silent(link, flag, epoch, peer, timeout_ns, [&] {
      const uint64_t latest = load_acquire(proxy.polls);
      if (latest != polls) stalled = {};
      polls = latest;
      const bool has_stopped = load_acquire(proxy.has_stopped) != 0;
      heard.by_proxy = stalled.has_passed(timeout_ns / 2) || has_stopped;
      heard.notice = notice_from(link, peer);
      return has_stopped || heard.notice != 0 || has_failed(link);
    });
  }
  if (has_reached(heard.flag, epoch))
    heard.word = link.channel.ports[port].words[index][epoch & 1U];
  return heard;
}

}  // namespace moe_ep::comm
