// Kills or stops a random process at a random moment, on one host or several. MOE_EP_TRIALS sets
// the number of trials.
#include <csignal>
#include <future>
#include <thread>

#include "any_layer.h"

namespace moe_ep::test::trials_test {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kRanks = 4;
constexpr double kTimeoutSeconds = 1;

Tokens without_ranks(Tokens batch, const std::vector<int32_t>& active) {
  for (int64_t& id : batch.ids) {
    if (id >= 0 && active[id / 2] == 0) id = -1;
  }
  return batch;
}

struct Trial {
  Device device;
  int number;
  TransportKind transport = TransportKind::kPeer;
  bool spans_hosts = false;
  bool holds = false;  ///< Its results, in calls that go round the ring.

  // Every twelve trials go through all the combinations.
  [[nodiscard]] bool masks() const { return number % 2 == 0; }
  [[nodiscard]] bool kills() const { return number / 2 % 2 == 1; }
  [[nodiscard]] Path path() const {
    if (spans_hosts || holds || (number % 3 == 0 && transport == TransportKind::kPeer)) return {};
    return FleetOptions{
        .transport = transport,
        .layout = number % 3 == 1 ? DispatchLayout::kRankMajor : DispatchLayout::kExpertMajor};
  }

  [[nodiscard]] std::string hosts() const {
    return spans_hosts ? std::array{"aabb", "abcd", "aaab"}.at(number % 3) : "aaaa";
  }

  [[nodiscard]] Model model() const {
    MegaConfig config{
        .intermediate_size = 64, .top_k = 3, .timeout_s = kTimeoutSeconds, .masks_ranks = masks()};
    if (holds) {
      config.intermediate_size = 32;
      config.max_sms = 2;
      config.timeout_s *= 4;  // Under a sanitizer, the busy rank's honest work can take a second.
      return {WeightFormat::kBf16, {8, 6000, 32}, config};
    }
    if (!spans_hosts) {
      if (number / 6 % 2 == 0) config.max_sms = 2;
      return {WeightFormat::kBf16, {8, 120, 192}, config};
    }
    config.intermediate_size = 32;
    config.timeout_s *=
        2;  // On an overloaded machine, a proxy's first heartbeat can take a second.
    return {WeightFormat::kBf16, {8, 2048, 64}, config};
  }

  /// Past 86 tokens on two workers, the mega path pulls. Across hosts, 2,040 take five rounds.
  [[nodiscard]] int tokens(int step, int rank) const {
    const int count = (step + (3 * rank)) % 13;
    if (spans_hosts) return count * ((step + number) % 4 < 3 ? 3 : 170);
    if (holds) return step % 4 == 0 || step > 7 ? count : 6000 - count;
    return count * (step % 3 == 0 ? 1 : 10);
  }

  friend std::ostream& operator<<(std::ostream& out, const Trial& trial) {
    return out << trial.number << "_"
               << (trial.spans_hosts ? "hosts_" + trial.hosts() : name_of(trial.path()))
               << (trial.holds ? "_held" : "") << (trial.kills() ? "_kill" : "_stop")
               << (trial.masks() ? "_masked" : "");
  }
};

auto trials(Device device) {
  const int count = count_from("MOE_EP_TRIALS", 6);
  std::vector<Trial> all;
  all.reserve(count);
  for (int number = 0; number < count; ++number) {
    all.push_back({device, number});
  }
  for (int number = 0; number < count_from("MOE_EP_TRIALS", 4); number += 2) {
    all.push_back({device, number, TransportKind::kNixlEp});  // With masks.
  }
  for (int number = 0; number < count_from("MOE_EP_TRIALS", 4); ++number) {
    all.push_back({.device = device, .number = number, .spans_hosts = true});
  }
  for (int number = 0; number < count_from("MOE_EP_TRIALS", 2); ++number) {
    all.push_back({.device = device, .number = 2 * number, .holds = true});
  }
  return testing::ValuesIn(all);
}

class TrialProcesses : public testing::TestWithParam<Trial> {
 protected:
  static constexpr int kFirstRiskyStep = 2;
  static constexpr int kWakingStep = 8;

  /// In the call that masks a token's relay, the token may lack all experts of that host.
  static void step_with_masked_relays(AnyLayer& layer, const Model& model, const Tokens& batch,
                                      int rank) {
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
      const std::string hosts = GetParam().hosts();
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

  /// A GPU goes on while its process is stopped. So the victim's kernel may find that its own proxy
  /// has stopped, and must then fail instead of masking the ranks that it cannot hear.
  static bool step_with_masks(AnyLayer& layer, const Model& model, const Tokens& batch, int rank,
                              int victim) {
    try {
      if (GetParam().spans_hosts) {
        step_with_masked_relays(layer, model, batch, rank);
      } else {
        EXPECT_TRUE(layer.sums_live_experts(batch));
      }
    } catch (const TransportError& error) {
      if (rank != victim || GetParam().device.type != DeviceType::kCuda) throw;
      EXPECT_TRUE(error.detail().starts_with(concat("the proxy thread of rank ", victim, " ")))
          << error.what();
      return false;
    }
    return true;
  }

  /// Without masks, a step is right or throws, and then in time. Across hosts, a survivor also
  /// names the victim.
  static bool step_or_fail(AnyLayer& layer, const Model& model, const Tokens& batch, int rank,
                           int victim) {
    const Call call(model, batch, GetParam().device, nullptr);
    const auto start = Clock::now();
    try {
      layer.forward(call);
      layer.check();
    } catch (const TransportError& error) {
      if (!GetParam().spans_hosts) {
        EXPECT_EQ(error.code_name(), kTimeout);
      } else if (rank != victim) {
        EXPECT_LT(error.detail().find(concat("rank ", victim, " ")), 30U) << error.what();
      }
      EXPECT_LT(std::chrono::duration<double>(Clock::now() - start).count(),
                30 * model.config.timeout_s);
      return false;
    }
    EXPECT_TRUE(model.matches(batch, call.output()));
    return true;
  }

  static void take_part(Bootstrap rank, int victim, double moment) {
    const Trial& trial = GetParam();
    const Model model = trial.model();
    if (trial.spans_hosts) rank.host = trial.hosts().substr(rank.rank, 1);
    if (rank.rank == victim) {
      // When the shell that started these tests exits, Linux wakes their whole process group.
      setpgid(0, 0);
      rank.store->set("victim", concat(getpid()));
    }
    AnyLayer layer(model, rank, trial.device, trial.path());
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
    for (int step = 0; step < (trial.spans_hosts ? 14 : 24) && going; ++step) {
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
      Tokens batch = model.tokens(trial.tokens(step, rank.rank), (step * kRanks) + rank.rank);
      // Only a busy rank's ring wraps. The busy one changes, so the victim holds and fetches.
      for (size_t i = 0; trial.holds && i < batch.ids.size(); i += 3) {
        batch.ids[i] = batch.ids[i + 1] = (step + trial.number / 4L) % kRanks * 2;
      }
      SCOPED_TRACE(concat("step ", step));
      going = trial.masks() ? step_with_masks(layer, model, batch, rank.rank, victim)
                            : step_or_fail(layer, model, batch, rank.rank, victim);
      if (step < kFirstRiskyStep)
        step_time = std::min<Clock::duration>(Clock::now() - start, std::chrono::milliseconds(50));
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

TEST_P(TrialProcesses, EndWithNoHangAndNoWrongOutput) {
  if (is_missing(GetParam().device)) GTEST_SKIP() << "no GPU";
  if (lacks_library(GetParam().path()) ||
      (GetParam().spans_hosts && !probe(Library::kNixl).available)) {
    GTEST_SKIP() << "no NIXL";
  }
  std::mt19937 random(GetParam().number);
  const auto victim = static_cast<int>(random() % kRanks);
  const double moment = std::uniform_real_distribution()(random);
  run_processes([&](const Bootstrap& rank) { take_part(rank, victim, moment); }, kRanks,
                GetParam().kills() ? victim : -1);
}

class StoppedProcesses : public testing::TestWithParam<Trial> {};

TEST_P(StoppedProcesses, HoldUpNoDestruction) {
  const Trial& trial = GetParam();
  if (is_missing(trial.device)) GTEST_SKIP() << "no GPU";
  if (lacks_library(trial.path())) GTEST_SKIP() << "no NIXL";
  const auto take_part = [&](const Bootstrap& rank) {
    const Model model(WeightFormat::kBf16, {4, 12, 64},
                      {.intermediate_size = 32,
                       .top_k = 2,
                       .timeout_s = kTimeoutSeconds,
                       .masks_ranks = trial.masks()});
    const Call call(model, model.tokens(12, rank.rank), trial.device, nullptr);
    rank.store->set(concat("process ", rank.rank), concat(getpid()));
    std::optional<AnyLayer> layer(std::in_place, model, rank, trial.device, trial.path());
    layer->forward(call);
    layer->check();
    barrier(rank);
    if (rank.rank == 0) {
      const pid_t peer = std::stoi(rank.store->get("process 1").value());
      kill(peer, SIGSTOP);
      auto end = std::async(std::launch::async, [&] {
        try {
          layer->forward(call);
        } catch (const TransportError&) {  // NOLINT(bugprone-empty-catch): the CPU throws at once.
        }
        layer.reset();
      });
      EXPECT_EQ(end.wait_for(std::chrono::seconds(30)), std::future_status::ready);
      kill(peer, SIGCONT);
    }
    barrier(rank);
  };
  run_processes(take_part, 2);
}

auto stops(Device device) {
  return testing::Values(Trial{device, 9}, Trial{device, 1},
                         Trial{device, 1, TransportKind::kNixlEp},
                         Trial{device, 4, TransportKind::kNixlEp});
}

const testing::PrintToStringParamName kName;
INSTANTIATE_TEST_SUITE_P(Cpu, StoppedProcesses, stops(kHost), kName);
INSTANTIATE_TEST_SUITE_P(Gpu, StoppedProcesses, stops(kGpu), kName);
INSTANTIATE_TEST_SUITE_P(Cpu, TrialProcesses, trials(kHost), kName);
INSTANTIATE_TEST_SUITE_P(Gpu, TrialProcesses, trials(kGpu), kName);

}  // namespace
}  // namespace moe_ep::test::trials_test
