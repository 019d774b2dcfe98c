// The wire over NIXL. For each pair with bytes to move, the receiver says that its inbox is free,
// and the sender then writes, with a notification that follows the data. Both messages bear the
// number of their exchange, so that ranks which masks have put out of step never pair up.
#include "transports/wire.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <thread>

#include "comm/wait.h"
#include "core/cuda_device.h"
#include "core/text.h"
#include "transports/nixl/agent.h"
#include "world/gpu_sharing.h"
#include "world/waiting.h"

namespace moe_ep::transports {
namespace {

using namespace std::chrono_literals;

constexpr const char* kInboxFree = "free ";
constexpr const char* kWritten = "written ";
constexpr const char* kRestarts = "restarts ";
constexpr const char* kHeartbeat = "heartbeat";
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
  std::string last_free;  ///< Its last such message, which may come an exchange early.
  std::string restarts;   ///< Likewise: it resynchronises in place of that exchange.
  bool gave_up = false;   ///< It has left us, or we it.

  // What is left of the current exchange.
  size_t unsent_bytes = 0;
  nixl::Object transfer;
  bool uninvited = false;
  bool expected = false;
  bool has_heartbeat = false;  ///< One has come since the last look at its silence.
  comm::Silence silence;

  [[nodiscard]] bool is_pending() const { return unsent_bytes > 0 || transfer || expected; }
};

class NixlWire final : public Wire {
 public:
  NixlWire(world::Rendezvous& rendezvous, const WireSpec& spec)
      : spec_(spec), rank_(rendezvous.rank()) {
    restart(rendezvous);
  }

  ~NixlWire() override {
    abandoned_ = true;
    if (running_.valid()) running_.wait();
    for (Peer& peer : peers_) {
      if (peer.is_pending()) give_up(peer);
    }
  }

  [[nodiscard]] bool is_queued() const override { return false; }

  void announce_restart() override {
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if (rank != rank_ && !is_masked(rank)) tell(peers_[rank], concat(kRestarts, exchanges_));
    }
  }

  // A new agent has no broken connection, and gets no message that was meant for the old one.
  bool restart(world::Rendezvous& rendezvous) override {
    abandoned_ = true;  // In case the last exchange was interrupted.
    if (running_.valid()) std::exchange(running_, {}).wait();
    abandoned_ = false;
    peers_ = std::vector<Peer>(rendezvous.world_size());
    exchanges_ = 0;
    agent_.emplace(concat("rank ", rank_), share_loopback(rendezvous) ? "NET_DEVICES=lo" : "",
                   true);
    agent_->expose(block(spec_.outbox, spec_.bytes));
    const nixl::Block inbox = block(spec_.inbox, spec_.bytes);
    agent_->expose(inbox);
    const auto inboxes =
        rendezvous.all_gather(concat(inbox.address, " ", inbox.device.index), "its inbox");
    const auto metadata = rendezvous.all_gather(agent_->metadata(), "its NIXL metadata");
    for (int rank = 0; rank < rendezvous.world_size(); ++rank) {
      if (rank == rank_) continue;
      Peer& peer = peers_[rank];
      peer.name = agent_->add_peer(metadata[rank]);
      peer.inbox = inbox;
      std::istringstream(inboxes[rank]) >> peer.inbox.address >> peer.inbox.device.index;
      rank_of_[peer.name] = rank;
    }
    return true;
  }

  // A thread carries the exchange, so that it goes on while the caller does other work.
  void begin(const Exchange& exchange, Stream stream) override {
    finish(stream);  // In case the last one was interrupted.
    gpu::synchronize(spec_.device, stream);
    if (spec_.options.masks_ranks) masked_ = *spec_.masked;
    stride_ = exchange.stride;
    free_ = kInboxFree + std::to_string(exchanges_);
    restarts_ = kRestarts + std::to_string(exchanges_);
    written_ = kWritten + std::to_string(exchanges_++);
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if (is_masked(rank)) continue;
      Peer& peer = peers_[rank];
      peer.unsent_bytes = exchange.send_bytes[rank];
      peer.uninvited = peer.expected = exchange.receive_bytes[rank] > 0;
      peer.has_heartbeat = false;
      peer.silence = {};
    }
    running_ = std::async(std::launch::async, &NixlWire::run, this);
  }

  void finish(Stream stream) override {
    if (!running_.valid()) return;
    world::Pauses pauses;  // They let Ctrl-C in, which only the caller's thread can.
    while (running_.wait_for(20ms) == std::future_status::timeout) pauses.next();
    running_.get();
    if (!spec_.options.masks_ranks || (masked_ & ~*spec_.masked) == 0) return;
    *spec_.masked |= masked_;
    gpu::copy(spec_.device, spec_.masked_on_device, spec_.masked, sizeof(masked_), stream);
  }

  void synchronize(Stream stream) override { gpu::synchronize(spec_.device, stream); }

 private:
  [[nodiscard]] nixl::Block block(const std::byte* address, size_t bytes) const {
    return {spec_.device, reinterpret_cast<uintptr_t>(address), bytes};
  }

  [[nodiscard]] bool is_masked(int rank) const {
    return spec_.options.masks_ranks && comm::holds(masked_, rank);
  }

  void run() {
    gpu::set_device(spec_.device);
    constexpr uint64_t kSpinNs = 1'000'000;
    const uint64_t start_ns = comm::now_ns();
    for (comm::Heartbeats heartbeats;;) {
      const uint64_t time_ns = comm::now_ns();  // First, so that whatever came before it counts.
      read_messages();
      // Each rank starts with its successor, so that not all write to rank 0 at once.
      for (size_t step = 1; step < peers_.size(); ++step) {
        serve(static_cast<int>((rank_ + step) % peers_.size()), time_ns);
      }
      if (abandoned_ || std::ranges::none_of(peers_, &Peer::is_pending)) return;
      if (spec_.options.masks_ranks && heartbeats.is_due(time_ns, timeout_ns_)) send_heartbeats();
      if (time_ns < start_ns + kSpinNs) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(50us);  // Ranks may outnumber the cores.
      }
    }
  }

  void read_messages() {
    for (const auto& [sender, text] : agent_->notifications()) {
      Peer& peer = peers_[rank_of_.at(sender)];
      if (text.starts_with(kInboxFree)) peer.last_free = text;
      if (text.starts_with(kRestarts)) peer.restarts = text;
      if (text == written_) peer.expected = false;
      if (text == kGaveUp) peer.gave_up = true;
      if (text == kHeartbeat) peer.has_heartbeat = true;
    }
  }

  /// Does for one peer what can be done without waiting. With masks, its failure is no error.
  void serve(int rank, uint64_t time_ns) {
    Peer& peer = peers_[rank];
    if (!peer.is_pending()) return;
    if (peer.restarts == restarts_) {
      throw TransportError("nixl_ep", EPROTO,
                           concat(peer.name, " has called resynchronize, and awaits the others. ",
                                  "To go on, call resynchronize on every rank's fleet."),
                           kMismatch);
    }
    try {
      if (peer.gave_up) {
        throw TransportError("nixl_ep", ECANCELED,
                             concat(peer.name, " destroyed its fleet in an exchange with rank ",
                                    rank_, ". See its error, and build the fleet again."),
                             kPeerFailed);
      }
      if (std::exchange(peer.uninvited, false)) agent_->notify(peer.name, free_);
      if (peer.unsent_bytes > 0 && peer.last_free == free_) {
        const size_t bytes = std::exchange(peer.unsent_bytes, 0);
        const nixl::Block box{peer.inbox.device, peer.inbox.address + rank_ * stride_, bytes};
        peer.transfer =
            agent_->write(block(spec_.outbox + rank * stride_, bytes), peer.name, box, written_);
      }
      if (peer.transfer && agent_->is_done(peer.transfer, peer.name)) peer.transfer.reset();
      const bool heard = std::exchange(peer.has_heartbeat, false);
      if (peer.is_pending() && peer.silence.is_too_long(time_ns, timeout_ns_, heard)) time_out();
    } catch (const TransportError&) {
      if (!spec_.options.masks_ranks) throw;
      masked_ |= uint64_t{1} << rank;
      give_up(peer);
    }
  }

  void send_heartbeats() {
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      const Peer& peer = peers_[rank];
      if (rank != rank_ && !is_masked(rank) && !peer.is_pending()) tell(peer, kHeartbeat);
    }
  }

  /// Takes back the invitation to our inbox, which may be freed before the peer wakes. On one host,
  /// nothing else would stop its write.
  void give_up(Peer& peer) {
    peer.unsent_bytes = 0;
    peer.transfer.reset();
    peer.expected = false;
    if (!std::exchange(peer.gave_up, true)) tell(peer, kGaveUp);
  }

  void tell(const Peer& peer, const std::string& text) {
    try {
      agent_->notify(peer.name, text);
    } catch (const TransportError&) {  // NOLINT(bugprone-empty-catch): the dead need not know.
    }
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
  uint64_t timeout_ns_ = static_cast<uint64_t>(spec_.options.timeout_s * 1e9);
  std::map<std::string, int> rank_of_;
  uint64_t exchanges_ = 0;
  std::atomic<bool> abandoned_ = false;

  // While `running_` is valid, its thread owns these.
  std::optional<nixl::Agent> agent_;
  std::vector<Peer> peers_;
  comm::RankSet masked_ = 0;
  size_t stride_ = 0;
  std::string free_;
  std::string written_;
  std::string restarts_;
  std::future<void> running_;
};

}  // namespace

std::unique_ptr<Wire> make_nixl_wire(world::Rendezvous& rendezvous, const WireSpec& spec) {
  world::refuse_sharing_by_default(rendezvous, spec.device);
  return std::make_unique<NixlWire>(rendezvous, spec);
}

}  // namespace moe_ep::transports
