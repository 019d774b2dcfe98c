// The fused layer on several hosts, when a process, a connection or a proxy fails. MOE_EP_TRIALS
// sets the number of processes that are killed or stopped.
#include <pthread.h>
#include <sys/socket.h>

#include <csignal>
#include <thread>

#include "any_layer.h"
#include "comm/atomics.h"

namespace moe_ep::test::hosts_test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kRanks = 4;
// On an overloaded machine, a waiting rank's first heartbeat can take a second.
constexpr double kTimeoutSeconds = 2;

/// Its largest calls take four rounds.
Model make_model(bool masks, double timeout_s = kTimeoutSeconds) {
  return {WeightFormat::kBf16,
          {8, 2048, 64},
          {.intermediate_size = 32, .top_k = 3, .timeout_s = timeout_s, .masks_ranks = masks}};
}

Bootstrap on_host(Bootstrap rank, std::string_view hosts) {
  rank.host = hosts.substr(rank.rank, 1);
  return rank;
}

Tokens without_ranks(Tokens batch, const std::vector<int32_t>& active) {
  for (int64_t& id : batch.ids) {
    if (id >= 0 && active[id / 2] == 0) id = -1;
  }
  return batch;
}

struct Trial {
  Device device;
  int number;

  // Every twelve trials go through all the combinations.
  [[nodiscard]] bool masks() const { return number % 2 == 0; }
  [[nodiscard]] bool kills() const { return number / 2 % 2 == 1; }
  [[nodiscard]] std::string_view hosts() const {
    return std::array{"aabb", "abcd", "aaab"}.at(number % 3);
  }

  friend std::ostream& operator<<(std::ostream& out, const Trial& trial) {
    return out << trial.number << "_" << trial.hosts() << (trial.kills() ? "_kill" : "_stop")
               << (trial.masks() ? "_masked" : "");
  }
};

class HostTrialProcesses : public testing::TestWithParam<Trial> {
 protected:
  static constexpr int kFirstRiskyStep = 2;
  static constexpr int kWakingStep = 8;
  static constexpr int kSteps = 14;

  /// In the call that masks a token's relay, the token may lack all experts of that host.
  static void step_with_masks(AnyLayer& layer, const Model& model, const Tokens& batch, int rank) {
    const std::vector<int32_t> before = layer.active();
    const Call call(model, batch, GetParam().device, nullptr);
    layer.forward(call);
    layer.check();
    const std::vector<int32_t> after = layer.active();
    const std::vector<uint16_t> y = call.output();
    if (before == after) {
      EXPECT_TRUE(model.matches(without_ranks(batch, after), y));
      return;
    }
    const auto may_be = [&](const std::vector<int32_t>& active) {
      const std::string_view hosts = GetParam().hosts();
      for (int other = 0; other < kRanks; ++other) {
        bool may_lack = after[other] == 0;
        for (int lost = 0; lost < kRanks; ++lost) {
          may_lack |= before[lost] != after[lost] && hosts[lost] == hosts[other] &&
                      hosts[lost] != hosts[rank];
        }
        if (active[other] == 1 ? before[other] == 0 : !may_lack) return false;
      }
      return true;
    };
    const auto part = [](const auto& all, int64_t token, int64_t width) {
      return std::vector(all.begin() + token * width, all.begin() + (token + 1) * width);
    };
    for (int64_t token = 0; token < batch.count; ++token) {
      const Tokens one{1, part(batch.x, token, 64), part(batch.ids, token, 3),
                       part(batch.weights, token, 3)};
      bool is_right = false;
      for (int bits = 0; bits < 1 << kRanks && !is_right; ++bits) {
        const std::vector<int32_t> active{bits & 1, bits >> 1 & 1, bits >> 2 & 1, bits >> 3};
        is_right = may_be(active) && model.matches(without_ranks(one, active), part(y, token, 64));
      }
      ASSERT_TRUE(is_right) << "token " << token;
    }
  }

  /// Without masks, a step is right, or else throws in time and names the victim.
  static bool step_or_fail(AnyLayer& layer, const Model& model, const Tokens& batch, int victim) {
    const Call call(model, batch, GetParam().device, nullptr);
    const auto start = Clock::now();
    try {
      layer.forward(call);
      layer.check();
    } catch (const TransportError& error) {
      EXPECT_TRUE(victim < 0 || error.detail().find(concat("rank ", victim, " ")) < 30)
          << error.what();
      EXPECT_LT(std::chrono::duration<double>(Clock::now() - start).count(), 30 * kTimeoutSeconds);
      return false;
    }
    EXPECT_TRUE(model.matches(batch, call.output()));
    return true;
  }

  static void take_part(const Bootstrap& rank, int victim, double moment) {
    const Trial& trial = GetParam();
    const Model model = make_model(trial.masks());
    if (rank.rank == victim) rank.store->set("victim", concat(getpid()));
    AnyLayer layer(model, rank, trial.device, {});
    barrier(rank);

    const bool strikes = rank.rank == (victim + 1) % kRanks;
    const pid_t target = std::stoi(rank.store->get("victim").value());
    std::jthread striker;
    const auto wake = [&] {
      if (striker.joinable()) striker.join();
      if (strikes && !trial.kills()) kill(target, SIGCONT);
    };
    Clock::duration step_time{};
    bool going = true;
    for (int step = 0; step < kSteps && going; ++step) {
      if (strikes && step == kFirstRiskyStep) {
        striker = std::jthread([=, &trial] {
          std::this_thread::sleep_for(2 * moment * step_time);
          kill(target, trial.kills() ? SIGKILL : SIGSTOP);
        });
      }
      // The others then need some steps without the victim, or they might never miss it.
      if (strikes && step == kWakingStep - 3) striker.join();
      if (step == kWakingStep) wake();
      const auto start = Clock::now();
      const int count = (step + (3 * rank.rank)) % 13 * ((step + trial.number) % 4 < 3 ? 3 : 170);
      const Tokens batch = model.tokens(count, (step * kRanks) + rank.rank);
      SCOPED_TRACE(concat("step ", step));
      if (trial.masks()) {
        step_with_masks(layer, model, batch, rank.rank);
      } else {
        going = step_or_fail(layer, model, batch, rank.rank == victim ? -1 : victim);
      }
      if (step < kFirstRiskyStep) step_time = std::min<Clock::duration>(Clock::now() - start, 50ms);
    }
    wake();
    if (rank.rank == victim) return;
    std::vector<int32_t> survivors(kRanks, 1);
    survivors[victim] = 0;
    if (trial.masks()) {
      EXPECT_EQ(layer.active(), survivors);
    } else {
      EXPECT_FALSE(going);
    }
  }
};

TEST_P(HostTrialProcesses, EndWithNoHangAndNoWrongOutput) {
  const Trial& trial = GetParam();
  if (is_missing(trial.device)) GTEST_SKIP() << "no GPU";
  if (!probe(Library::kNixl).available) GTEST_SKIP() << "no NIXL";
  std::mt19937 random(trial.number);
  const auto victim = static_cast<int>(random() % kRanks);
  const double moment = std::uniform_real_distribution()(random);
  run_processes(
      [&](const Bootstrap& rank) { take_part(on_host(rank, trial.hosts()), victim, moment); },
      kRanks, trial.kills() ? victim : -1);
}

auto trials(Device device) {
  std::vector<Trial> all(count_from("MOE_EP_TRIALS", 4), {device, 0});
  for (int number = 0; Trial& trial : all) trial.number = number++;
  return testing::ValuesIn(all);
}

INSTANTIATE_TEST_SUITE_P(Cpu, HostTrialProcesses, trials(kHost), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, HostTrialProcesses, trials(kGpu), testing::PrintToStringParamName());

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
          const Bootstrap rank = on_host(own, "ab");
          const Model model = make_model(false, 0.5);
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
        const Bootstrap rank = on_host(own, "ab");
        const Model model = make_model(false, 30);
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

TEST_P(ProxyProcesses, DeliverTheLastResultsOfARankThatExits) {
  run_processes(
      [&](const Bootstrap& own) {
        const Bootstrap rank = on_host(own, "ab");
        const Model model = make_model(false, 30);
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
