// Fault masks, on threads as ranks.
#include "any_layer.h"
#include "world/gate.h"

namespace moe_ep::test::faults_test {
namespace {

using Mask = std::vector<int32_t>;

struct Case {
  Device device;
  Path path;

  friend std::ostream& operator<<(std::ostream& out, const Case& setting) {
    return out << name_of(setting.path);
  }
};

auto cases(Device device) {
  return testing::Values(Case{device, {}}, Case{device, FleetOptions{}},
                         Case{device, FleetOptions{.layout = DispatchLayout::kRankMajor}},
                         Case{device, FleetOptions{.transport = TransportKind::kNixlEp}});
}

class Faults : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (is_missing(GetParam().device)) GTEST_SKIP() << "no GPU";
    if (lacks_library(GetParam().path)) GTEST_SKIP() << "no NIXL";
  }

  void on_layer(const std::function<void(const Bootstrap&, AnyLayer&)>& fn) const {
    run_ranks(
        [&](const Bootstrap& rank) {
          AnyLayer layer(model, rank, GetParam().device, GetParam().path);
          fn(rank, layer);
          barrier(rank);
        },
        4, GetParam().device);
  }

  Model model{WeightFormat::kBf16,
              {.num_experts = 8, .max_tokens_per_rank = 8, .token_hidden_size = 64},
              {.intermediate_size = 64, .top_k = 3, .timeout_s = 1, .masks_ranks = true}};
};

TEST_P(Faults, LeaveOutASilentRankUntilItIsReadmitted) {
  on_layer([&](const Bootstrap& rank, AnyLayer& layer) {
    FaultMask& faults = layer.faults();
    const auto step = [&](int seed) {
      EXPECT_TRUE(layer.sums_live_experts(model.tokens(8 - seed, (seed * 4) + rank.rank))) << seed;
    };
    step(0);
    EXPECT_FALSE(faults.has_fault(rank.stream));
    if (rank.rank != 2) {
      step(1);
      step(2);
      EXPECT_TRUE(faults.has_fault(rank.stream));
      EXPECT_EQ(faults.reconcile(rank, 30, 10), (Mask{1, 1, 0, 1}));
      EXPECT_TRUE(refuses([&] { faults.set_active(Mask{1, 1, 1, 1}, rank.stream); }, {"readmit"}));
      faults.clear(rank.stream);
      EXPECT_FALSE(faults.has_fault(rank.stream));
      EXPECT_EQ(faults.epoch(rank.stream), 1U);
    }
    barrier(rank);
    if (rank.rank == 2) {
      EXPECT_TRUE(raises<RankEvictedError>([&] { faults.reconcile(rank, 30, 10); }, {"Rank 2"}));
    }
    faults.readmit(rank);
    step(3);
    EXPECT_EQ(layer.active(), (Mask{1, 1, 1, 1}));
  });
}

TEST_P(Faults, AgreeOnEveryRankThatAnyViewMasks) {
  on_layer([&](const Bootstrap& rank, AnyLayer& layer) {
    FaultMask& faults = layer.faults();
    const auto set = [&](const Mask& mask) { faults.set_active(mask, rank.stream); };
    EXPECT_TRUE(refuses([&] { set({0, 0, 0, 0}); }, {"this rank"}));
    EXPECT_TRUE(refuses([&] { set({1, 1}); }, {"2 values", "world_size is 4"}));
    EXPECT_TRUE(refuses([&] { set({1, 2, 1, 1}); }, {"mask[1] is 2"}));
    if (rank.rank == 1) set({1, 1, 1, 0});
    if (rank.rank == 3) {
      EXPECT_TRUE(raises<RankEvictedError>([&] { faults.reconcile(rank, 30, 10); }, {"Rank 3"}));
      return;
    }
    EXPECT_EQ(faults.reconcile(rank, 30, 10), (Mask{1, 1, 1, 0}));
    EXPECT_TRUE(layer.sums_live_experts(model.tokens(8, rank.rank)));
    EXPECT_FALSE(faults.has_fault(rank.stream));
  });
}

const testing::PrintToStringParamName kName;
INSTANTIATE_TEST_SUITE_P(Cpu, Faults, cases(kHost), kName);
INSTANTIATE_TEST_SUITE_P(GpuThreads, Faults, cases(kGpu), kName);

TEST(Reconcile, IgnoresALateRanksViewAndMasksThoseThatDoNotAnswer) {
  const FleetParams params{.num_experts = 5, .max_tokens_per_rank = 1, .token_hidden_size = 8};
  run_ranks(
      [&](const Bootstrap& rank) {
        Fleet fleet(rank, params, kHost, {.masks_ranks = true});
        if (rank.rank == 0) return;
        FaultMask& faults = fleet.faults();
        faults.set_active(rank.rank == 4 ? Mask{0, 0, 0, 0, 1} : Mask{1, 1, 1, 1, 0}, nullptr);
        if (rank.rank == 4) {
          EXPECT_THROW(faults.reconcile(rank, 1, 10), RankEvictedError);
        } else {
          EXPECT_EQ(faults.reconcile(rank, 1, 10), (Mask{0, 1, 1, 1, 0}));
        }
      },
      5);
}

TEST(Reconcile, LetsNoLateRankEvictLiveOnes) {
  const FleetParams params{.num_experts = 3, .max_tokens_per_rank = 1, .token_hidden_size = 8};
  run_ranks(
      [&](const Bootstrap& rank) {
        Fleet fleet(rank, params, kHost, {.masks_ranks = true});
        FaultMask& faults = fleet.faults();
        // Rank 2 has masked both others, and decides alone before they come.
        faults.set_active(rank.rank == 2 ? Mask{0, 0, 1} : Mask{1, 1, 0}, nullptr);
        if (rank.rank == 2) std::ignore = faults.reconcile(rank, 0.05, 10);
        barrier(rank);
        if (rank.rank == 2) return;
        EXPECT_EQ(faults.reconcile(rank, 30, 10), (Mask{1, 1, 0}));
      },
      3);
}

TEST(LaunchGate, GoesOnWithoutAnExcusedRank) {
  world::Gate gate(2);
  gate.enter(0);
  EXPECT_TRUE(gate.pass(0, 0.01, /*excuses=*/true));
  EXPECT_TRUE(gate.pass(0, 1e6, /*excuses=*/true));
  EXPECT_FALSE(gate.pass(0, 0.01));
}

TEST(FaultConfig, IsRefusedWhereItCannotWork) {
  const FleetParams params{.num_experts = 4, .max_tokens_per_rank = 1, .token_hidden_size = 8};
  Fleet plain({}, params, kHost);
  EXPECT_TRUE(raises<FaultToleranceUnsupportedError>([&] { std::ignore = plain.faults(); },
                                                     {"FleetAlgoKnobFaultTolerance"}));
  FleetOptions options{.layout = DispatchLayout::kHighThroughput, .masks_ranks = true};
  EXPECT_TRUE(refuses([&] { validate_fleet(params, options, 2); }, {"low-latency"}));
  options = {.transport = TransportKind::kNcclEp, .masks_ranks = true};
  EXPECT_TRUE(refuses([&] { validate_fleet(params, options, 2); }, {"nccl_ep", "peer"}));
}

}  // namespace
}  // namespace moe_ep::test::faults_test
