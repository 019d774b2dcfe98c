// The wire over NIXL. For each pair with bytes to move, the receiver says that its inbox is free,
// and the sender then writes, with a notification that follows the data. Neither message can get an
// exchange ahead of the other, so they need no epoch.
#include "transports/wire.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <thread>

#include "core/cuda_device.h"
#include "core/text.h"
#include "transports/nixl/agent.h"
#include "world/waiting.h"

namespace moe_ep::transports {
namespace {

using namespace std::chrono_literals;

constexpr const char* kInboxFree = "free";
constexpr const char* kWritten = "written";
constexpr const char* kGaveUp = "gave up";

/// Whether all ranks share a kernel and a network namespace.
bool share_loopback(world::Rendezvous& rendezvous) {
  std::string network;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> network;
  network += std::filesystem::read_symlink("/proc/self/ns/net");
  const auto networks = rendezvous.all_gather(network, "its network");
  return std::ranges::count(networks, network) == rendezvous.world_size();
}

struct Peer {
  std::string name;
  nixl::Block inbox;
  bool inbox_free = false;  ///< It has said so, and we have not written since.
  bool gave_up = false;

  // What is left of the current exchange.
  size_t unsent_bytes = 0;
  nixl::Object transfer;
  bool expected = false;

  [[nodiscard]] bool is_pending() const { return unsent_bytes > 0 || transfer || expected; }
};

class NixlWire final : public Wire {
 public:
  NixlWire(world::Rendezvous& rendezvous, const WireSpec& spec)
      : spec_(spec),
        rank_(rendezvous.rank()),
        agent_(concat("rank ", rank_), share_loopback(rendezvous)),
        peers_(rendezvous.world_size()) {
    agent_.expose(block(spec.outbox, spec.bytes));
    const nixl::Block inbox = block(spec.inbox, spec.bytes);
    agent_.expose(inbox);
    const auto inboxes =
        rendezvous.all_gather(concat(inbox.address, " ", inbox.device.index), "its inbox");
    const auto metadata = rendezvous.all_gather(agent_.metadata(), "its NIXL metadata");
    for (int rank = 0; rank < rendezvous.world_size(); ++rank) {
      if (rank == rank_) continue;
      Peer& peer = peers_[rank];
      peer.name = agent_.add_peer(metadata[rank]);
      peer.inbox = inbox;
      std::istringstream(inboxes[rank]) >> peer.inbox.address >> peer.inbox.device.index;
      by_name_[peer.name] = &peer;
    }
  }

  ~NixlWire() override {
    abandoned_ = true;
    if (running_.valid()) running_.wait();
    // Our inbox is about to be freed. On one host, nothing else stops a late peer's write to it.
    for (const Peer& peer : peers_) {
      try {
        if (peer.is_pending()) agent_.notify(peer.name, kGaveUp);
      } catch (const TransportError&) {  // NOLINT(bugprone-empty-catch): the dead do not write.
      }
    }
  }

  [[nodiscard]] bool is_queued() const override { return false; }

  // A thread carries the exchange, so that it goes on while the caller does other work.
  void begin(const Exchange& exchange, Stream stream) override {
    finish(stream);  // In case the last one was interrupted.
    gpu::synchronize(spec_.device, stream);
    for (size_t rank = 0; rank < peers_.size(); ++rank) {
      Peer& peer = peers_[rank];
      peer.unsent_bytes = exchange.send_bytes[rank];
      peer.expected = exchange.receive_bytes[rank] > 0;
      if (peer.expected) agent_.notify(peer.name, kInboxFree);
    }
    running_ = std::async(std::launch::async, &NixlWire::run, this, exchange.stride);
  }

  void finish(Stream /*stream*/) override {
    if (!running_.valid()) return;
    world::Pauses pauses;  // They let Ctrl-C in, which only the caller's thread can.
    while (running_.wait_for(20ms) == std::future_status::timeout) pauses.next();
    running_.get();
  }

  void synchronize(Stream stream) override { gpu::synchronize(spec_.device, stream); }

 private:
  [[nodiscard]] nixl::Block block(const std::byte* address, size_t bytes) const {
    return {spec_.device, reinterpret_cast<uintptr_t>(address), bytes};
  }

  void run(size_t stride) {
    using Clock = std::chrono::steady_clock;
    gpu::set_device(spec_.device);
    const auto deadline = world::deadline_after(spec_.options.timeout_s);
    const auto spin_until = Clock::now() + 1ms;
    while (!advance(stride) && !abandoned_) {
      const auto now = Clock::now();
      if (now >= deadline) time_out();
      if (now < spin_until) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(50us);  // Ranks may outnumber the cores.
      }
    }
  }

  /// Does what can be done without waiting, and returns whether the exchange has ended.
  bool advance(size_t stride) {
    for (const auto& [sender, text] : agent_.notifications()) {
      Peer& peer = *by_name_.at(sender);
      if (text == kInboxFree) peer.inbox_free = true;
      if (text == kWritten) peer.expected = false;
      if (text == kGaveUp) peer.gave_up = true;
    }
    // Each rank starts with its successor, so that not all write to rank 0 at once.
    for (size_t step = 1; step < peers_.size(); ++step) {
      const size_t rank = (rank_ + step) % peers_.size();
      Peer& peer = peers_[rank];
      if (peer.gave_up && peer.is_pending()) {
        throw TransportError("nixl_ep", ECANCELED,
                             concat(peer.name, " destroyed its fleet in an exchange with rank ",
                                    rank_, ". See its error, and build the fleet again."),
                             kPeerFailed);
      }
      if (peer.unsent_bytes > 0 && std::exchange(peer.inbox_free, false)) {
        const size_t bytes = std::exchange(peer.unsent_bytes, 0);
        peer.transfer =
            agent_.write(block(spec_.outbox + rank * stride, bytes), peer.name,
                         {peer.inbox.device, peer.inbox.address + rank_ * stride, bytes}, kWritten);
      }
      if (peer.transfer && agent_.is_done(peer.transfer, peer.name)) peer.transfer.reset();
    }
    return std::ranges::none_of(peers_, &Peer::is_pending);
  }

  [[noreturn]] void time_out() const {
    std::vector<std::string> awaited;
    for (const Peer& peer : peers_) {
      if (!peer.is_pending()) continue;
      awaited.push_back(peer.name + (peer.expected ? " to send" : " to receive"));
    }
    throw TransportError(
        "nixl_ep", ETIMEDOUT,
        concat("rank ", rank_, " waited ", spec_.options.timeout_s, " s for ", join(awaited),
               ". Check that all ", peers_.size(), " ranks are alive and make the same calls, ",
               "or raise timeout_s."),
        kTimeout);
  }

  WireSpec spec_;
  int rank_;
  nixl::Agent agent_;
  std::vector<Peer> peers_;
  std::map<std::string, Peer*> by_name_;
  std::atomic<bool> abandoned_ = false;
  std::future<void> running_;  ///< While it is valid, its thread owns the agent and the peers.
};

}  // namespace

std::unique_ptr<Wire> make_nixl_wire(world::Rendezvous& rendezvous, const WireSpec& spec) {
  return std::make_unique<NixlWire>(rendezvous, spec);
}

}  // namespace moe_ep::transports
