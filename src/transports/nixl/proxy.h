// The thread behind a `comm::ProxiedChannel`, which hands its puts and signals to NIXL.
//
// NIXL sends a transfer's notification once UCX has flushed its data, and the receiver's proxy then
// raises the flag. The thread makes no CUDA call of its own, so a kernel may wait for it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "comm/proxied_channel.h"
#include "core/call_lock.h"
#include "transports/nixl/agent.h"
#include "transports/nixl/network.h"
#include "world/buffer.h"

namespace moe_ep::transports::nixl {

struct ProxySpec {
  world::Allocation block;  ///< Its device is the one whose code uses the channel.
  std::vector<int> peers;   ///< By port. Each of them lists this rank too.

  // These are in host memory, and outlive the proxy.
  comm::Failure* failure = nullptr;  ///< The peers are told once it is recorded.
  comm::RankSet* masked = nullptr;   ///< Ranks that are sent nothing.
  std::vector<int> mates{};          ///< See `comm::among_all_ranks`. Empty: all ranks.
};

class Proxy {
 public:
  /// Collective. Returns once every peer has been heard. Throws NotBuiltError without NIXL.
  Proxy(world::Rendezvous& rendezvous, ProxySpec spec);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;

  /// Not collective. First delivers what has been signalled, unless the rank has failed.
  ~Proxy();

  [[nodiscard]] comm::ProxiedChannel channel() const;
  /// That of the channel. A copy keeps it valid.
  [[nodiscard]] const world::Buffer& block() const { return block_; }
  [[nodiscard]] const Network& network() const { return network_; }

  /// Ends the thread's sleep. Without this it finds a signal within `kLongestSleep`.
  void wake();

  /// With every rank idle. Drops whatever is under way.
  void stop();

  /// Collective, after `stop`. All flags are zero afterwards, and no address has changed.
  void start(world::Rendezvous& rendezvous);

  static constexpr std::chrono::milliseconds kLongestSleep{2};

 private:
  enum class Order : uint8_t { kRun, kClose, kStop };
  struct Message;

  /// A small put with its notification, a slice of a large one, or the notification after those.
  struct Transfer {
    comm::Put put;
    std::string notification;
    Object request;  ///< Null until NIXL has it.
  };

  struct Peer {
    int rank = 0;
    std::string name;
    Block block;
    comm::Mailbox sent{};            ///< The flags that have been taken up.
    std::deque<Transfer> transfers;  ///< In the order of their signals.
    bool has_notice = false;         ///< It has been told of this rank's failure.
    bool has_left = false;           ///< It has said goodbye,
    bool was_left = false;           ///< and has been told that.
    bool is_broken = false;
  };

  void run() noexcept;
  bool receive();
  bool serve(size_t port, bool beats, bool closes);
  bool take_signals(size_t port);
  bool advance_transfers(Peer& peer);
  void leave_notice(size_t port, uint64_t notice) const;
  void cut_off(size_t port) const;
  [[nodiscard]] bool is_masked(const Peer& peer) const;
  [[nodiscard]] bool may_close(uint64_t closing_ns, uint64_t timeout_ns) const;
  void pause(uint64_t idle_ns, bool is_busy);
  void end(Order order);
  static void close_all();

  ProxySpec spec_;
  int rank_;
  HomeProcess home_;
  Network network_;
  world::Buffer control_;
  world::Buffer block_;

  std::atomic<Order> order_ = Order::kRun;
  std::atomic<bool> is_woken_ = false;
  std::mutex mutex_;
  std::condition_variable woken_;
  std::thread thread_;

  // While the thread runs, these are its own.
  std::optional<Agent> agent_;
  std::vector<Peer> peers_;
  std::map<std::string, size_t> port_of_;
  bool is_failure_old_ = false;  ///< It is from before `start`, and about to be cleared.
};

}  // namespace moe_ep::transports::nixl
