#include "relay/survey.h"

#include <algorithm>
#include <cerrno>
#include <numeric>
#include <optional>

#include "core/limits.h"
#include "core/text.h"
#include "relay/bounce.h"
#include "transports/launcher.h"
#include "transports/nixl/courier.h"
#include "world/agreement.h"
#include "world/hosts.h"
#include "world/symmetric_memory.h"
#include "world/waiting.h"

namespace moe_ep::relay {
namespace {

// A block holds mailboxes, room for the few bytes of a signal, an outbox and an inbox.
constexpr size_t kSmallOffset = comm::kMaxRanks * sizeof(comm::Mailbox);
constexpr size_t kSmallBytes = 256;
constexpr size_t kBulkBytes = size_t{8} << 20;
constexpr size_t kOutbox = kSmallOffset + kSmallBytes;
constexpr size_t kInbox = kOutbox + kBulkBytes;
constexpr int kBulkTrips = 3;

std::vector<uint32_t> pattern_of(int rank) {
  std::vector<uint32_t> words(kBulkBytes / sizeof(uint32_t));
  std::iota(words.begin(), words.end(), static_cast<uint32_t>(rank) << 24);
  return words;
}

class Surveyor {
 public:
  Surveyor(world::Rendezvous& rendezvous, Device device, int trips)
      : rank_(rendezvous.rank()),
        trips_(trips),
        device_(device),
        stream_(rendezvous.bootstrap().stream),
        timeout_s_(std::min(rendezvous.bootstrap().timeout_s, 1e6)),
        launcher_(device),
        hosts_(world::Hosts::gather(rendezvous)),
        memory_(world::allocate_mapped_host(device, sizeof(Words))),
        failed_(world::allocate({device, sizeof(uint32_t), sizeof(uint32_t), stream_})) {
    const world::Allocation block{device, kInbox + kBulkBytes, kOutbox, stream_, "the survey"};
    launcher_.load<Bounce>();
    world::Rendezvous mates = rendezvous.among(hosts_.members(hosts_.host_of(rank_)));
    check_range("The number of ranks on a host", mates.world_size(), comm::kMaxRanks);
    shared_.emplace(mates, block);
    if (hosts_.count() > 1) courier_.emplace(rendezvous, block);
    for (std::byte* own : {block_of(rank_), courier_ ? courier_->link().channel.block : nullptr}) {
      if (own == nullptr) continue;
      gpu::copy(device, own + kOutbox, pattern_of(rank_).data(), kBulkBytes, stream_);
    }
  }

  /// Both ranks call it, and each leads once.
  Reach measure(int peer) {
    const bool is_mate = hosts_.host_of(peer) == hosts_.host_of(rank_);
    Reach reach{peer, is_mate ? concat("Shared memory (", shared_->provider(), ").")
                              : courier_->proxy().network().description};
    Bounce step = bounce_with(peer, is_mate);
    for (const bool leads : {rank_<peer, rank_> peer}) {
      step.leads = leads;
      const double small_us = run(step, trips_, {kOutbox, kSmallOffset, kSmallBytes});
      const double bulk_us = is_mate
                                 ? copy_to_mate(step)
                                 : run(step, kBulkTrips, {kOutbox, kInbox, leads ? kBulkBytes : 0});
      if (leads) {
        reach.latency_us = small_us / 2;
        reach.gb_per_s = kBulkBytes / bulk_us / 1e3;
      } else {
        require_pattern(peer, is_mate ? block_of(rank_) : step.link.channel.block);
      }
    }
    return reach;
  }

 private:
  struct Words {
    comm::Failure failure;
    uint64_t elapsed_ns;
  };

  [[nodiscard]] Words& words() const { return *reinterpret_cast<Words*>(memory_.get()); }

  [[nodiscard]] std::byte* block_of(int mate) const {
    return shared_->peers()[hosts_.local_rank(mate)];
  }

  [[nodiscard]] Bounce bounce_with(int peer, bool is_mate) const {
    const auto mailbox = [&](int owner, int source) {
      auto* all = reinterpret_cast<comm::Mailbox*>(is_mate ? block_of(owner) : nullptr);
      return is_mate ? all + hosts_.local_rank(source) : nullptr;
    };
    return {.link = {rank_, courier_ ? courier_->link().channel : comm::ProxiedChannel{},
                     &words().failure, reinterpret_cast<uint32_t*>(failed_.get())},
            .peer = peer,
            .to_mate = mailbox(peer, rank_),
            .from_mate = mailbox(rank_, peer),
            .timeout_ns = static_cast<uint64_t>(timeout_s_ * 1e9),
            .elapsed_ns = &words().elapsed_ns,
            .first_epoch = 1};
  }

  /// Returns the microseconds of a round trip.
  double run(Bounce& step, int trips, comm::Put put) {
    step.trips = trips;
    step.put = put;
    if (courier_) courier_->proxy().wake();
    launcher_.run(step, stream_);
    world::await_stream(device_, stream_);
    if (comm::is_recorded(words().failure)) {
      throw TransportError("survey", ETIMEDOUT,
                           concat("rank ", rank_, " got no answer from rank ", step.peer, "."),
                           kTimeout);
    }
    step.first_epoch += trips + 1;
    return static_cast<double>(words().elapsed_ns) / 1e3 / trips;
  }

  /// Returns the microseconds of a copy.
  double copy_to_mate(Bounce& step) {
    uint64_t start_ns = 0;
    for (int trip = 0; step.leads && trip <= kBulkTrips; ++trip) {
      if (trip == 1) start_ns = comm::now_ns();
      gpu::copy(device_, block_of(step.peer) + kInbox, block_of(rank_) + kOutbox, kBulkBytes,
                stream_);
    }
    const auto elapsed_ns = static_cast<double>(comm::now_ns() - start_ns);
    run(step, 1, {});
    return elapsed_ns / 1e3 / kBulkTrips;
  }

  void require_pattern(int peer, const std::byte* block) const {
    std::vector<uint32_t> arrived(kBulkBytes / sizeof(uint32_t));
    gpu::copy(device_, arrived.data(), block + kInbox, kBulkBytes, stream_);
    if (arrived == pattern_of(peer)) return;
    throw TransportError("survey", EIO,
                         concat("what rank ", peer, " sent to rank ", rank_, " arrived changed."),
                         kMismatch);
  }

  int rank_;
  int trips_;
  Device device_;
  Stream stream_;
  double timeout_s_;
  transports::Launcher launcher_;
  world::Hosts hosts_;
  world::Buffer memory_;
  world::Buffer failed_;
  std::optional<world::SymmetricMemory> shared_;
  std::optional<transports::nixl::Courier> courier_;
};

}  // namespace

std::vector<Reach> survey(const Bootstrap& bootstrap, Device device, int trips) {
  std::vector<Reach> reaches;
  world::Rendezvous::run(bootstrap, "survey", [&](world::Rendezvous& rendezvous) {
    const int ranks = rendezvous.world_size();
    check_range("world_size", ranks, comm::kMaxRanksInAll);
    gpu::require_device(device);
    world::require_same(rendezvous, {{"device", device.type == DeviceType::kCpu ? "cpu" : "cuda"}});
    const gpu::DeviceGuard guard(device);
    Surveyor surveyor(rendezvous, device, trips);
    for (int turn = 0; turn < ranks; ++turn) {
      rendezvous.barrier("that it has tested its last peer");
      const int peer = (turn + ranks - rendezvous.rank()) % ranks;
      if (peer != rendezvous.rank()) reaches.push_back(surveyor.measure(peer));
    }
    rendezvous.barrier("that it has tested its last peer");  // Freeing would stall their kernels.
  });
  std::ranges::sort(reaches, {}, &Reach::peer);
  return reaches;
}

}  // namespace moe_ep::relay
