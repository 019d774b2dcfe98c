// The wire over the real NIXL, between processes.
#include <netdb.h>
#include <sys/socket.h>

#include <chrono>
#include <random>
#include <set>
#include <thread>

#include "moe_ep/libraries.h"
#include "ranks.h"
#include "transports/wire.h"
#include "world/buffer.h"

namespace moe_ep::test::nixl_wire_test {
namespace {

using namespace std::chrono_literals;
using Bytes = std::vector<uint8_t>;

constexpr size_t kStride = 1 << 20;
constexpr uint8_t kUntouched = 0xff;

/// What every rank knows of one exchange.
struct Round {
  int number = 0;
  size_t fixed_size = 0;  ///< 0: a third are empty, and the rest of any magnitude.

  [[nodiscard]] size_t size(int from, int to) const {
    if (from == to) return 0;
    if (fixed_size > 0) return fixed_size;
    std::mt19937 random(number * 4096 + from * 64 + to);
    if (random() % 3 == 0) return 0;
    const size_t most = kStride >> random() % 18;
    return 1 + random() % most;
  }

  void fill(int from, int to, uint8_t* bytes) const {
    const size_t count = size(from, to);
    const int first = number * 31 + from * 7 + to;
    for (size_t at = 0; at < count; ++at) bytes[at] = static_cast<uint8_t>((first + at) % 251);
  }
};

class Rank {
 public:
  Rank(const Bootstrap& bootstrap, Device device, double timeout_s = 60)
      : rank_(bootstrap.rank),
        ranks_(bootstrap.world_size),
        device_(device),
        outbox_(world::allocate({device, ranks_ * kStride})),
        inbox_(world::allocate({device, ranks_ * kStride})) {
    world::Rendezvous::run(bootstrap, "wire", [&](world::Rendezvous& rendezvous) {
      wire_ = transports::make_nixl_wire(
          rendezvous,
          {device, {.timeout_s = timeout_s}, outbox_.get(), inbox_.get(), ranks_ * kStride});
    });
  }

  void begin(const Round& round) {
    Bytes bytes(ranks_ * kStride, kUntouched);
    gpu::copy(device_, inbox_.get(), bytes.data(), bytes.size(), nullptr);
    std::vector<size_t> sent;
    std::vector<size_t> received;
    for (int peer = 0; peer < ranks_; ++peer) {
      round.fill(rank_, peer, &bytes[peer * kStride]);
      sent.push_back(round.size(rank_, peer));
      received.push_back(round.size(peer, rank_));
    }
    gpu::copy(device_, outbox_.get(), bytes.data(), bytes.size(), nullptr);
    wire_->begin({kStride, sent, received}, nullptr);
  }

  void finish() { wire_->finish(nullptr); }

  /// Whether the inbox has what `round` sends, and nothing else.
  [[nodiscard]] bool holds(const Round& round) const {
    Bytes found(ranks_ * kStride);
    gpu::copy(device_, found.data(), inbox_.get(), found.size(), nullptr);
    Bytes wanted(found.size(), kUntouched);
    for (int peer = 0; peer < ranks_; ++peer) round.fill(peer, rank_, &wanted[peer * kStride]);
    return found == wanted;
  }

  [[nodiscard]] bool exchanges(const Round& round) {
    begin(round);
    finish();
    return holds(round);
  }

 private:
  int rank_;
  int ranks_;
  Device device_;
  world::Buffer outbox_;
  world::Buffer inbox_;
  std::unique_ptr<transports::Wire> wire_;
};

/// The addresses on which this process accepts TCP connections.
std::set<std::string> listening_addresses() {
  std::set<std::string> addresses;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int socket = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t size = sizeof listens;
    if (getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || !listens) continue;
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    size = sizeof storage;
    getsockname(socket, address, &size);
    if (storage.ss_family == AF_UNIX) continue;
    std::array<char, NI_MAXHOST> host{};
    getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
    addresses.insert(host.data());
  }
  return addresses;
}

class NixlProcesses : public testing::TestWithParam<DeviceType> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceType::kCuda && gpu::device_count() == 0) GTEST_SKIP() << "No GPU.";
    const LibraryStatus status = probe(Library::kNixl);
    if (!status.available) GTEST_SKIP() << status.detail;
  }

  static Device device() { return {GetParam(), 0}; }
};

TEST_P(NixlProcesses, DeliverUnevenAndEmptyMessagesOnLoopback) {
  const auto body = [](const Bootstrap& bootstrap) {
    Rank rank(bootstrap, device());
    for (const std::string& address : listening_addresses()) {
      EXPECT_TRUE(address == "127.0.0.1" || address == "::1") << address;
    }
    for (int number = 0; number < 30; ++number) EXPECT_TRUE(rank.exchanges({number})) << number;
    EXPECT_TRUE(rank.exchanges({30, kStride}));
  };
  run_processes(body, 4);
}

TEST_P(NixlProcesses, KeepTheOrderOfExchanges) {
  const auto body = [](const Bootstrap& bootstrap) {
    Rank rank(bootstrap, device());
    // Rank 1 is an exchange ahead, which must not reach rank 0's inbox yet.
    EXPECT_TRUE(rank.exchanges({0, 4096}));
    if (bootstrap.rank == 1) rank.begin({1, 4096});
    barrier(bootstrap);
    if (bootstrap.rank == 0) {
      std::this_thread::sleep_for(50ms);
      EXPECT_TRUE(rank.holds({0, 4096}));
      EXPECT_TRUE(rank.exchanges({1, 4096}));  // Though rank 1 has not called finish.
    }
    barrier(bootstrap);
    rank.finish();
    EXPECT_TRUE(rank.holds({1, 4096}));
  };
  run_processes(body, 2);
}

TEST_P(NixlProcesses, MayLeaveAsSoonAsTheyHaveFinished) {
  const auto body = [](const Bootstrap& bootstrap) {
    for (int number = 0; number < 4; ++number) {
      EXPECT_TRUE(Rank(bootstrap, device()).exchanges({number})) << number;
    }
  };
  run_processes(body, 3);
}

TEST_P(NixlProcesses, NameASilentPeer) {
  const auto body = [](const Bootstrap& bootstrap) {
    Rank rank(bootstrap, device(), 0.2);
    if (bootstrap.rank == 0) {
      rank.begin({0, 64});
      EXPECT_TRUE(raises<TransportError>([&] { rank.finish(); },
                                         {kTimeout, "0.2 s for rank 1 to send", "timeout_s"}));
    }
    barrier(bootstrap);
  };
  run_processes(body, 2);
}

TEST_P(NixlProcesses, OutliveAPeerThatDiesInAnExchange) {
  const auto body = [](const Bootstrap& bootstrap) {
    Rank rank(bootstrap, device(), 0.5);
    if (bootstrap.rank == 1) {
      rank.begin({0, kStride});
      barrier(bootstrap);
      std::_Exit(0);
    }
    barrier(bootstrap);
    std::this_thread::sleep_for(100ms);
    EXPECT_TRUE(
        raises<TransportError>([&] { std::ignore = rank.exchanges({0, kStride}); }, {"rank 1"}));
  };
  run_processes(body, 2);
}

TEST_P(NixlProcesses, DoNotWriteToAPeerThatGaveUp) {
  const auto body = [](const Bootstrap& bootstrap) {
    auto rank = std::make_unique<Rank>(bootstrap, device());
    EXPECT_TRUE(rank->exchanges({0, 64}));
    if (bootstrap.rank == 0) {
      rank->begin({1, kStride});
      rank.reset();
    }
    barrier(bootstrap);
    if (bootstrap.rank == 1) {
      std::this_thread::sleep_for(100ms);
      EXPECT_TRUE(raises<TransportError>([&] { std::ignore = rank->exchanges({1, kStride}); },
                                         {kPeerFailed, "rank 0"}));
    }
    barrier(bootstrap);
  };
  run_processes(body, 2);
}

INSTANTIATE_TEST_SUITE_P(Cpu, NixlProcesses, testing::Values(DeviceType::kCpu));
INSTANTIATE_TEST_SUITE_P(Gpu, NixlProcesses, testing::Values(DeviceType::kCuda));

}  // namespace
}  // namespace moe_ep::test::nixl_wire_test
