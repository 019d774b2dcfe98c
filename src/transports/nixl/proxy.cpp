#include "transports/nixl/proxy.h"

#include <pthread.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

#include "core/cuda_device.h"
#include "core/text.h"
#include "world/waiting.h"

namespace moe_ep::transports::nixl {
namespace {

constexpr uint64_t kMillisecondNs = 1'000'000;

// Notifications and UCX's acknowledgements queue behind all data that has been posted. So a large
// put goes in slices, of which only enough are posted to keep the link busy.
constexpr uint64_t kSliceBytes = 2 << 20;
constexpr uint64_t kPostedBytes = 4 * kSliceBytes;

std::string agent_name(int rank) { return concat("rank ", rank); }

struct LiveProxies {
  std::mutex mutex;
  std::set<Proxy*> members;
};

// Never destroyed, as a static layer may outlive it.
LiveProxies& live_proxies() {
  static auto* const kLive = new LiveProxies;
  return *kLive;
}

}  // namespace

/// The text of a notification. All ranks have one byte order, as their rows do.
struct Proxy::Message {
  enum class Kind : uint32_t { kSignal, kHeartbeat, kNotice, kGoodbye };

  Kind kind;
  uint32_t index = 0;  ///< Of the flag.
  uint64_t value = 0;
  uint64_t word = 0;

  [[nodiscard]] std::string text() const {
    return {reinterpret_cast<const char*>(this), sizeof(Message)};
  }
};

Proxy::Proxy(world::Rendezvous& rendezvous, ProxySpec spec)
    : spec_(std::move(spec)),
      rank_(rendezvous.rank()),
      network_(choose_network(rendezvous, spec_.block.device)) {
  const Device device = spec_.block.device;
  control_ = world::allocate_mapped_host(
      device, sizeof(comm::ProxyState) + spec_.peers.size() * sizeof(comm::Port));
  if (network_.uses_device_memory) {
    block_ = world::allocate(spec_.block);
  } else {
    world::Allocation on_host = spec_.block;
    on_host.device = {};
    world::require_free_memory(on_host);
    block_ = world::allocate_mapped_host(device, spec_.block.bytes);
  }
  start(rendezvous);
  // NIXL has been loaded by now, so this runs before its own clean-up.
  [[maybe_unused]] static const int kAtExit = std::atexit(close_all);
  const std::scoped_lock lock(live_proxies().mutex);
  live_proxies().members.insert(this);
}

Proxy::~Proxy() {
  {
    const std::scoped_lock lock(live_proxies().mutex);
    live_proxies().members.erase(this);
  }
  end(Order::kClose);
}

void Proxy::close_all() {
  const std::scoped_lock lock(live_proxies().mutex);
  for (Proxy* proxy : live_proxies().members) proxy->order_ = Order::kClose;
  for (Proxy* proxy : live_proxies().members) {
    if (proxy->home_.is_current()) proxy->end(Order::kClose);
  }
}

comm::ProxiedChannel Proxy::channel() const {
  auto* state = reinterpret_cast<comm::ProxyState*>(control_.get());
  return {state, reinterpret_cast<comm::Port*>(state + 1), block_.get()};
}

// A new agent has no broken connection, and gets nothing that was meant for the old one.
void Proxy::start(world::Rendezvous& rendezvous) {
  const comm::ProxiedChannel own = channel();
  *own.state = {.timeout_ns = 0, .polls = 0, .has_stopped = 1};
  std::fill_n(own.ports, spec_.peers.size(), comm::Port{});
  const Block block{network_.uses_device_memory ? spec_.block.device : Device{},
                    reinterpret_cast<uintptr_t>(block_.get()), spec_.block.bytes};
  agent_.emplace(agent_name(rank_), network_.ucx_settings, network_.adapters);
  agent_->expose(block);
  const std::vector<std::string> cards = rendezvous.all_gather(
      concat(block.address, " ", block.device.index, "\n", agent_->metadata()), "its NIXL agent");
  for (const int rank : spec_.peers) {
    const std::string& card = cards[rank];
    Peer& peer = peers_.emplace_back();
    peer.rank = rank;
    peer.name = agent_name(rank);
    agent_->add_peer(peer.name, card.substr(card.find('\n') + 1));
    peer.block = block;
    std::istringstream(card) >> peer.block.address >> peer.block.device.index;
    port_of_[peer.name] = peers_.size() - 1;
    agent_->notify(peer.name, Message{Message::Kind::kHeartbeat, 0, 1}.text());
  }
  own.state->has_stopped = 0;
  is_failure_old_ = comm::is_recorded(*spec_.failure);
  order_ = Order::kRun;
  thread_ = std::thread(&Proxy::run, this);
  try {
    rendezvous.wait_for(concat("over the network (", network_.description, ")"), [&] {
      wake();
      std::vector<int> unheard;
      for (size_t port = 0; port < spec_.peers.size(); ++port) {
        if (comm::load_acquire(own.ports[port].incoming.heartbeat) != 0) continue;
        unheard.push_back(spec_.peers[port]);
      }
      return unheard;
    });
  } catch (...) {
    stop();
    throw;
  }
}

void Proxy::stop() { end(Order::kStop); }

void Proxy::end(Order order) {
  order_ = order;
  wake();
  if (thread_.joinable()) thread_.join();
  comm::store_after_fence(channel().state->has_stopped, uint64_t{1});
  peers_.clear();
  agent_.reset();
}

void Proxy::wake() {
  if (is_woken_.exchange(true)) return;
  const std::scoped_lock lock(mutex_);
  woken_.notify_one();
}

void Proxy::run() noexcept {
  pthread_setname_np(pthread_self(), "moe_ep proxy");
  comm::ProxyState& state = *channel().state;
  try {
    if (network_.uses_device_memory) gpu::set_device(spec_.block.device);
    comm::Heartbeats heartbeats;
    uint64_t active_ns = comm::now_ns();
    uint64_t closing_ns = 0;
    uint64_t timeout_ns = 0;
    for (uint64_t polls = 1; order_ != Order::kStop; ++polls) {
      comm::store_after_fence(state.polls, polls);
      const uint64_t time_ns = comm::now_ns();
      const bool closes = order_ == Order::kClose;
      const uint64_t call_timeout_ns = comm::load_acquire(state.timeout_ns);
      if (call_timeout_ns != 0) timeout_ns = call_timeout_ns;
      // A heartbeat also finds a connection that has broken, so a long timeout does not slow them.
      const bool beats = call_timeout_ns != 0 &&
                         heartbeats.is_due(time_ns, std::min(timeout_ns, 2000 * kMillisecondNs));
      bool is_active = false;
      for (size_t port = 0; port < peers_.size(); ++port) is_active |= serve(port, beats, closes);
      is_active |= receive();
      if (closes && closing_ns == 0) active_ns = closing_ns = time_ns;
      if (closes && may_close(time_ns - closing_ns, timeout_ns)) return;
      if (is_active || (is_woken_ && is_woken_.exchange(false))) active_ns = time_ns;
      const auto is_sending = [](const Peer& peer) { return !peer.transfers.empty(); };
      pause(time_ns - active_ns, call_timeout_ns != 0 || std::ranges::any_of(peers_, is_sending));
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "moe_ep: the proxy thread of rank %d has stopped: %s\n", rank_,
                 error.what());
    std::atomic_ref(state.has_stopped).store(1);
  }
}

// A graph's replay cannot wake the thread. So with a GPU it spins through the gaps between a
// model's layers and steps. On the CPU the ranks need the cores.
void Proxy::pause(uint64_t idle_ns, bool is_busy) {
  constexpr uint64_t kBusySleepNs = 200'000;
  const bool has_gpu = spec_.block.device.type == DeviceType::kCuda;
  const uint64_t spin_ns = has_gpu ? (is_busy ? 1000 : 50) * kMillisecondNs : kBusySleepNs;
  if (idle_ns < spin_ns) return std::this_thread::yield();
  const bool is_urgent = is_busy && idle_ns < 1000 * kMillisecondNs;
  const std::chrono::nanoseconds sleep(is_urgent ? std::min(idle_ns / 16, kBusySleepNs)
                                                 : idle_ns / 16);
  std::unique_lock lock(mutex_);
  woken_.wait_for(lock, std::min<std::chrono::nanoseconds>(sleep, kLongestSleep),
                  [&] { return is_woken_.load(); });
}

bool Proxy::receive() {
  const std::vector<Notification> arrived = agent_->notifications();
  bool has_news = false;
  for (const auto& [sender, text] : arrived) {
    const auto found = port_of_.find(sender);
    Message message{};
    if (found == port_of_.end() || text.size() != sizeof(message)) continue;
    std::memcpy(&message, text.data(), sizeof(message));
    comm::Port& port = channel().ports[found->second];
    has_news |= message.kind != Message::Kind::kHeartbeat;
    if (message.kind == Message::Kind::kSignal && message.index < comm::Mailbox::kFlags) {
      const uint32_t parity = comm::progress_of(message.value) & 1U;
      port.words[message.index][parity] = message.word;
      // Pairs with `await_port`.
      comm::store_after_fence(port.incoming.flags[message.index][parity], message.value);
    } else if (message.kind == Message::Kind::kHeartbeat) {
      comm::store_after_fence(port.incoming.heartbeat, message.value);
    } else if (message.kind == Message::Kind::kNotice) {
      leave_notice(found->second, message.value);
    } else if (message.kind == Message::Kind::kGoodbye) {
      peers_[found->second].has_left = true;
      cut_off(found->second);
    }
  }
  return has_news;
}

/// Does for one peer what can be done without waiting. Returns whether there was anything.
bool Proxy::serve(size_t port, bool beats, bool closes) {
  Peer& peer = peers_[port];
  if (peer.is_broken || peer.was_left) return false;
  try {
    // Read first, so that the signals which came before it are seen below.
    const bool is_recorded = comm::is_recorded(*spec_.failure);
    is_failure_old_ &= is_recorded;
    const bool has_failed = is_recorded && !is_failure_old_;
    bool is_active = take_signals(port);
    is_active |= advance_transfers(peer);
    if (beats && !is_masked(peer)) {
      agent_->notify(peer.name, Message{Message::Kind::kHeartbeat, 0, comm::now_ns()}.text());
    }
    // Neither of these may overtake a signal.
    if (!peer.transfers.empty()) return is_active;
    if (has_failed && !std::exchange(peer.has_notice, true) && !is_masked(peer)) {
      const comm::Failure failure = comm::among_all_ranks(*spec_.failure, spec_.mates);
      const comm::FailureNotice notice{comm::among_all(failure.awaited), failure.peer,
                                       failure.reporter};
      agent_->notify(peer.name, Message{Message::Kind::kNotice, 0, notice.encode()}.text());
    }
    if (closes || peer.has_left) {
      peer.was_left = true;
      agent_->notify(peer.name, Message{Message::Kind::kGoodbye}.text());
    }
    return is_active;
  } catch (const TransportError&) {
    peer.is_broken = true;
    peer.transfers.clear();
    receive();  // Its last signals count.
    cut_off(port);
    return true;
  }
}

bool Proxy::take_signals(size_t port) {
  Peer& peer = peers_[port];
  comm::Port& own = channel().ports[port];
  bool has_sent = false;
  for (uint32_t index = 0; index < comm::Mailbox::kFlags; ++index) {
    for (uint32_t parity = 0; parity < 2; ++parity) {
      // Pairs with `put_and_signal`.
      const uint64_t flag = comm::load_acquire(own.outgoing.flags[index][parity]);
      if (std::exchange(peer.sent.flags[index][parity], flag) == flag) continue;
      has_sent = true;
      const comm::Put put = own.puts[index][parity];
      const std::string text = Message{Message::Kind::kSignal, index, flag, put.word}.text();
      if (put.bytes == 0) {
        agent_->notify(peer.name, text);
      } else if (put.bytes <= kSliceBytes) {
        peer.transfers.push_back({put, text, nullptr});
      } else {
        for (uint64_t at = 0; at < put.bytes; at += kSliceBytes) {
          const uint64_t bytes = std::min(kSliceBytes, put.bytes - at);
          peer.transfers.push_back({{put.from + at, put.to + at, bytes}, "", nullptr});
        }
        peer.transfers.push_back({{}, text, nullptr});
      }
    }
  }
  return has_sent;
}

/// Returns whether any has ended.
bool Proxy::advance_transfers(Peer& peer) {
  uint64_t posted = 0;
  for (auto& [put, notification, request] : peer.transfers) {
    if (posted >= kPostedBytes) break;
    posted += put.bytes;
    if (request || put.bytes == 0) continue;
    const Block from{network_.uses_device_memory ? spec_.block.device : Device{},
                     reinterpret_cast<uintptr_t>(block_.get()) + put.from, put.bytes};
    const Block to{peer.block.device, peer.block.address + put.to, put.bytes};
    request = agent_->write(from, peer.name, to, notification);
  }
  const size_t before = peer.transfers.size();
  for (; !peer.transfers.empty(); peer.transfers.pop_front()) {
    const Transfer& first = peer.transfers.front();
    if (first.put.bytes == 0) {
      agent_->notify(peer.name, first.notification);
    } else if (!first.request || !agent_->is_done(first.request, peer.name)) {
      break;
    }
  }
  return peer.transfers.size() < before;
}

void Proxy::leave_notice(size_t port, uint64_t notice) const {
  uint64_t& word = channel().ports[port].incoming.notice;
  if (comm::load_relaxed(word) == 0) comm::store_after_fence(word, notice);
}

void Proxy::cut_off(size_t port) const {
  const comm::Awaited cause = comm::among_all(comm::Awaited::kNetwork);
  leave_notice(port, comm::FailureNotice{cause, peers_[port].rank, rank_}.encode());
}

bool Proxy::is_masked(const Peer& peer) const {
  return peer.rank < comm::kMaxRanks && comm::holds(comm::load_relaxed(*spec_.masked), peer.rank);
}

// A peer's goodbye shows that it has all that it needs of this rank.
bool Proxy::may_close(uint64_t closing_ns, uint64_t timeout_ns) const {
  const auto brief_ns = static_cast<uint64_t>(std::chrono::nanoseconds(world::kBriefWait).count());
  const bool has_failed = comm::is_recorded(*spec_.failure);
  return std::ranges::all_of(peers_, [&](const Peer& peer) {
    if (peer.is_broken || is_masked(peer) || (peer.has_left && peer.was_left)) return true;
    return closing_ns > brief_ns + (peer.transfers.empty() || has_failed ? 0 : timeout_ns);
  });
}

}  // namespace moe_ep::transports::nixl
