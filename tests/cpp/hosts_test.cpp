// The fused layer on several hosts, when a connection or a proxy fails.
#include <pthread.h>
#include <sys/socket.h>

#include <csignal>
#include <thread>

#include "comm/atomics.h"
#include "layer_model.h"
#include "moe_ep/libraries.h"
#include "transports/nixl/network.h"

namespace moe_ep::test::hosts_test {
namespace {

using namespace std::chrono_literals;

/// Its largest calls take four rounds.
Model make_model(double timeout_s) {
  return {WeightFormat::kBf16,
          {8, 2048, 64},
          {.intermediate_size = 32, .top_k = 3, .timeout_s = timeout_s}};
}

Bootstrap on_own_host(Bootstrap rank) {
  rank.host = concat(rank.rank);
  return rank;
}

TEST(Network, KnowsWhichOfUcxsTransportsAreRdma) {
  for (const char* with : {"", "all", "tcp,rc_x", "ib,cuda", "srd", "^sm", "^tcp", "^rc"}) {
    EXPECT_FALSE(transports::nixl::leaves_out_rdma(with)) << with;
  }
  for (const char* without : {"tcp", "cuda_ipc,cuda_copy,tcp", "^ib", "^sm,ib"}) {
    EXPECT_TRUE(transports::nixl::leaves_out_rdma(without)) << without;
  }
}

class ProxyProcesses : public testing::TestWithParam<DeviceType> {
 protected:
  void SetUp() override {
    if (is_missing(device())) GTEST_SKIP() << "no GPU";
    if (!probe(Library::kNixl).available) GTEST_SKIP() << "no NIXL";
  }

  static Device device() { return {GetParam(), 0}; }

  static bool is_proxy() {
    std::array<char, 16> name{};
    pthread_getname_np(pthread_self(), name.data(), name.size());
    return std::string_view(name.data()) == "moe_ep proxy";
  }

  /// Rank 1 has the fault. Both ranks then raise, and go on after resynchronising.
  static void recover_from(const std::function<void()>& fault, const std::string& on_rank_0,
                           const std::string& on_rank_1) {
    run_processes(
        [&](const Bootstrap& own) {
          const Bootstrap rank = on_own_host(own);
          const Model model = make_model(0.5);
          MegaLayer layer = model.build(rank, device());
          const Tokens batch = model.tokens(30, rank.rank);
          barrier(rank);
          EXPECT_TRUE(computes(layer, model, batch, nullptr));
          barrier(rank);
          if (rank.rank == 1) fault();
          barrier(rank);
          EXPECT_TRUE(raises<TransportError>([&] { run(layer, model, batch, nullptr); },
                                             {rank.rank == 0 ? on_rank_0 : on_rank_1}));
          barrier(rank);
          comm::delay_step = nullptr;
          layer.resynchronize(rank);
          EXPECT_TRUE(computes(layer, model, batch, nullptr));
        },
        2);
  }
};

TEST_P(ProxyProcesses, ReportAProxyThatHasEnded) {
  const auto fault = [] {
    comm::delay_step = [] {
      if (is_proxy()) throw std::runtime_error("this test ends it");
    };
    std::this_thread::sleep_for(100ms);
  };
  recover_from(fault, "rank 1 did not send", "the proxy thread of rank 1 has stopped");
}

TEST_P(ProxyProcesses, ReportAProxyThatHangs) {
  const auto fault = [] {
    comm::delay_step = [] {
      while (is_proxy() && comm::delay_step != nullptr) std::this_thread::sleep_for(1ms);
    };
    std::this_thread::sleep_for(100ms);
  };
  recover_from(fault, "rank 1 did not send", "the proxy thread of rank 1 has stopped");
}

TEST_P(ProxyProcesses, ReportAFailedTransfer) {
  const auto break_own_connections = [] {
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      const int socket = std::stoi(entry.path().filename());
      sockaddr_storage peer{};
      socklen_t size = sizeof peer;
      if (getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
          (peer.ss_family == AF_INET || peer.ss_family == AF_INET6) && socket > STDERR_FILENO) {
        shutdown(socket, SHUT_RDWR);
      }
    }
  };
  recover_from(break_own_connections, "rank 1 cannot be reached", "rank 0 cannot be reached");
}

TEST_P(ProxyProcesses, SleepWhileTheLayerIsIdle) {
  const auto processor_seconds = [] { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; };
  run_processes(
      [&](const Bootstrap& own) {
        const Bootstrap rank = on_own_host(own);
        const Model model = make_model(30);
        MegaLayer layer = model.build(rank, device());
        EXPECT_TRUE(computes(layer, model, model.tokens(5, 1), nullptr));
        std::this_thread::sleep_for(100ms);
        const double before = processor_seconds();
        std::this_thread::sleep_for(400ms);
        EXPECT_LT(processor_seconds() - before, 0.1);
        EXPECT_TRUE(computes(layer, model, model.tokens(5, 2), nullptr));
      },
      2);
}

TEST_P(ProxyProcesses, LeaveTheProgramItsHangup) {
  run_processes(
      [&](const Bootstrap& own) {
        static volatile std::sig_atomic_t hangups = 0;
        std::signal(SIGHUP, [](int) { hangups = 1; });
        const MegaLayer layer = make_model(30).build(on_own_host(own), device());
        std::raise(SIGHUP);
        EXPECT_EQ(hangups, 1);
      },
      2);
}

TEST_P(ProxyProcesses, DeliverTheLastResultsOfARankThatExits) {
  run_processes(
      [&](const Bootstrap& own) {
        const Bootstrap rank = on_own_host(own);
        const Model model = make_model(30);
        MegaLayer layer = model.build(rank, device());
        EXPECT_TRUE(computes(layer, model, model.tokens(rank.rank * 2048L, 1), nullptr));
        // NOLINTNEXTLINE(concurrency-mt-unsafe): the layer is not destroyed, which is the point.
        std::exit(HasFailure() ? 1 : 0);
      },
      2);
}

INSTANTIATE_TEST_SUITE_P(Cpu, ProxyProcesses, testing::Values(DeviceType::kCpu));
INSTANTIATE_TEST_SUITE_P(Gpu, ProxyProcesses, testing::Values(DeviceType::kCuda));

}  // namespace
}  // namespace moe_ep::test::hosts_test
