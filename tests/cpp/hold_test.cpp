// Layers with masks that hold their results. A token's bits do not depend on how it returns.
#include <array>

#include "any_layer.h"
#include "protocol/pull.h"
#include "relay/plan.h"
#include "world/buffer.h"

namespace moe_ep::test::hold_test {
namespace {

using Mask = std::vector<int32_t>;

protocol::Geometry geometry_of(const Model& model, int ranks, WeightFormat format) {
  return {.world_size = ranks,
          .num_experts = static_cast<int>(model.fleet.num_experts),
          .max_tokens = static_cast<int>(model.fleet.max_tokens_per_rank),
          .top_k = static_cast<int>(model.config.top_k),
          .hidden = static_cast<int>(model.fleet.token_hidden_size),
          .intermediate = static_cast<int>(model.config.intermediate_size),
          .activation_format =
              format == WeightFormat::kBf16 ? ActivationFormat::kBf16 : ActivationFormat::kFp8,
          .return_format = model.config.emulation.combine,
          .masks_ranks = true};
}

class Holds : public LayerFixture {
 protected:
  /// With room for so many tokens that it holds results.
  static Model holding_model(int64_t hidden, int64_t width, int workers, int64_t experts = 4) {
    const int ranks = GetParam().ranks;
    Model model = make_model(
        {.intermediate_size = width, .top_k = 3, .max_sms = workers, .masks_ranks = true},
        {experts, 16'000 / (ranks - 1), hidden});
    EXPECT_GT(protocol::make_layout(geometry_of(model, ranks, GetParam().format)).held.claims, 0);
    return model;
  }
};

TEST_P(Holds, MixFetchingPushedAndEmptyRanks) {
  // Rows of several pieces, of which the last is partial.
  Model model = holding_model(2208, 160, 3);
  constexpr std::array kCounts{150, 5, 0, 87};
  for (const CombineRounding returns : {CombineRounding::kNone, CombineRounding::kFp8}) {
    model.config.emulation.combine = returns;
    model.config.batch_invariant = true;
    Model plain = holding_model(2208, 160, 3);
    plain.config = model.config;
    plain.config.masks_ranks = false;
    on_ranks([&](const Bootstrap& rank) {
      MegaLayer layer = model.build(rank, device());
      MegaLayer unmasked = plain.build(rank, device());
      for (int turn = 0; turn < 2; ++turn) {
        const Tokens batch = model.tokens(kCounts.at((rank.rank + turn) % 4), rank.rank + turn);
        const std::vector<uint16_t> expected = run(unmasked, plain, batch, rank.stream);
        EXPECT_TRUE(run(layer, model, batch, rank.stream) == expected) << "turn " << turn;
      }
      EXPECT_FALSE(layer.faults().has_fault(rank.stream));
    });
  }
}

TEST_P(Holds, GoRoundTheRingWhenOneRankGetsEveryRoute) {
  const int64_t tokens = 5 * protocol::kRingRows / 2 / 3 / GetParam().ranks;
  // On Hopper, these sizes and 16 SMs make pairs.
  const int64_t width = device() == kHost ? 32 : 512;
  for (const int workers : {1, device() == kHost ? 3 : 16}) {
    Model model = holding_model(2 * width, width, workers, 12);
    model.config.route_weighting = RouteWeighting::kBeforeFc2;
    on_ranks([&](const Bootstrap& rank) {
      MegaLayer layer = model.build(rank, device());
      Tokens few = model.tokens(17, rank.rank);
      for (int64_t& id : few.ids) id = (id + 1) % 3;
      EXPECT_TRUE(repeats_its_bits(layer, model, few, tokens, rank.stream));
      EXPECT_TRUE(repeats_its_bits(layer, model, model.tokens(19, 9), tokens, rank.stream));
      EXPECT_FALSE(layer.faults().has_fault(rank.stream));
    });
  }
}

TEST_P(Holds, ServeAnyCallWithoutASilentRankUntilItIsReadmitted) {
  Model model = holding_model(192, 32, 2);
  model.config.timeout_s = 1;
  on_ranks([&](const Bootstrap& rank) {
    AnyLayer layer(model, rank, device(), {});
    const auto steps = [&] {
      for (const int tokens : {300 * (rank.rank % 2), 1, 0, 200}) {
        EXPECT_TRUE(layer.sums_live_experts(model.tokens(tokens, rank.rank))) << tokens;
      }
    };
    if (rank.rank != 1) {
      steps();
      Mask survivors(rank.world_size, 1);
      survivors[1] = 0;
      EXPECT_EQ(layer.active(), survivors);
    }
    barrier(rank);
    layer.faults().readmit(rank);
    steps();
    EXPECT_EQ(layer.active(), Mask(rank.world_size, 1));
  });
}

const testing::PrintToStringParamName kName;
INSTANTIATE_TEST_SUITE_P(Cpu, Holds, settings(kHost, {4}), kName);
INSTANTIATE_TEST_SUITE_P(GpuThreads, Holds, settings(kGpu, {2, 4}), kName);

class HostProcesses : public testing::TestWithParam<DeviceType> {};

TEST_P(HostProcesses, ReturnFetchedResultsByRoute) {
  const Device device{GetParam(), 0};
  if (is_missing(device)) GTEST_SKIP() << "no GPU";
  if (!probe(Library::kNixl).available) GTEST_SKIP() << "no NIXL";
  // With so many routes a token, few tokens fill the ring.
  constexpr int kTopK = 32;
  const Model model(
      WeightFormat::kBf16, {3, 1500, 32},
      {.intermediate_size = 32, .top_k = kTopK, .masks_ranks = true, .batch_invariant = true});
  const std::vector<std::string> names{"a", "a", "b"};
  const world::Hosts hosts(names);
  const protocol::Geometry whole = geometry_of(model, 3, WeightFormat::kBf16);
  const relay::Plan plan(whole, true, hosts);
  const protocol::HeldResults held =
      protocol::make_layout(relay::geometry_on(0, whole, plan, hosts)).held;
  ASSERT_GT(held.claims, 0);
  ASSERT_GT(plan.most_tokens, held.pushed_tokens);
  run_processes(
      [&](Bootstrap rank) {
        rank.host = names[rank.rank];
        MegaLayer layer = model.build(rank, device);
        Tokens few = model.tokens(11, rank.rank);
        for (int64_t i = 0; i < std::ssize(few.ids); ++i) few.ids[i] = i % 9 == 0 ? i / 9 % 3 : -1;
        EXPECT_TRUE(repeats_its_bits(layer, model, few, 1500, nullptr));
      },
      3);
}

INSTANTIATE_TEST_SUITE_P(Cpu, HostProcesses, testing::Values(DeviceType::kCpu));
INSTANTIATE_TEST_SUITE_P(Gpu, HostProcesses, testing::Values(DeviceType::kCuda));

/// Rank 0 holds rank 1's results, step by step. Its waits give up at their first look at the clock.
class Receipts : public testing::Test {
 protected:
  static constexpr uint32_t kEpoch = 5;
  static constexpr int kHolder = 0;
  static constexpr int kFetcher = 1;

  struct Solo {
    static int index() { return 0; }
    static int size() { return 1; }
  };

  Receipts() {
    for (int rank = 0; rank < 2; ++rank) {
      protocol::Call& call = calls_.at(rank);
      call = {.geometry = {2, 2, 2000, 32, 32, 32}, .rank = rank};
      call.geometry.masks_ranks = true;
      call.layout = protocol::make_layout(call.geometry);
      for (const size_t bytes : {call.layout.shared_bytes, call.layout.local_bytes}) {
        memory_.push_back(world::allocate({kHost, bytes, bytes}));
      }
      call.local = memory_.back().get();
    }
    for (protocol::Call& call : calls_) {
      for (int rank = 0; rank < 2; ++rank) call.channel.blocks[rank] = memory_[2L * rank].get();
    }
    claim_.renew(calls_[kFetcher]);
  }

  /// A block of one of the fetcher's tokens takes the ring's first row.
  void assign(int token, uint32_t epoch = kEpoch) {
    calls_[kHolder].list()[0] = protocol::Route::of(kFetcher, token, 0);
    protocol::assign_rows(calls_[kHolder], epoch, Solo{}, work_, kBlock, {0, 1});
  }
  void post() { protocol::post_rows(calls_[kHolder], Solo{}, work_, kBlock); }
  [[nodiscard]] protocol::Post look() const { return claim_.look(calls_[kFetcher]); }
  void settle(protocol::Post post) const { claim_.settle(calls_[kFetcher], kEpoch, post); }
  [[nodiscard]] uint64_t unserved() const { return protocol::unserved(calls_[kHolder]); }
  [[nodiscard]] bool holder_hears_results() const {
    protocol::raise_flags(calls_[kFetcher], kEpoch, comm::Awaited::kResults, 0, 0);
    return protocol::await_flag(calls_[kHolder], kEpoch, comm::Awaited::kResults, kFetcher).heard;
  }
  [[nodiscard]] uint64_t& left_out_by(int rank) const { return calls_.at(rank).counters().silent; }

 private:
  static constexpr protocol::Tile kBlock{.tokens = 1};
  static constexpr std::array<int, 4> kGroupsAndModes{0, 0, 0, protocol::kFetches};

  std::vector<world::Buffer> memory_;
  std::array<protocol::Call, 2> calls_;
  protocol::Work work_{.source_groups = kGroupsAndModes.data()};
  protocol::Claim claim_{0, 0};
};

TEST_F(Receipts, FreeARowOnceEach) {
  for (const int token : {7, 8}) {
    assign(token);
    EXPECT_EQ(look().bits, 0U);
    post();
    EXPECT_EQ(look().route().token(), token);
    settle(look());
  }
  assign(9);
  EXPECT_EQ(unserved(), 0U);
  EXPECT_EQ(left_out_by(kFetcher), 0U);
  assign(10);
  EXPECT_EQ(unserved(), 1U << kFetcher);
}

// Or the holder would turn to reconciling alone, and its live peers would mask it.
TEST_F(Receipts, OneThatIsMissingMasksNoRankWhoseResultsHaveCome) {
  assign(7);
  assign(8);
  post();
  EXPECT_EQ(look().bits, 0U);
  EXPECT_TRUE(holder_hears_results());
  EXPECT_EQ(left_out_by(kHolder), 0U);
}

TEST_F(Receipts, AFetchThatEndsAfterTheDeadlineMasksTheHolder) {
  assign(7);
  post();
  const protocol::Post late = look();
  assign(8);
  settle(late);
  EXPECT_EQ(left_out_by(kFetcher), 1U << kHolder);
}

TEST_F(Receipts, AFetchThatEndsInTheHoldersNextCallMasksIt) {
  assign(7);
  post();
  left_out_by(kHolder) = 1U << kFetcher;
  assign(7, kEpoch + 1);
  settle(look());
  EXPECT_EQ(left_out_by(kFetcher), 1U << kHolder);
}

TEST(Workspace, GrowsLittleWithMasks) {
  for (const int ranks : {2, 8, 64}) {
    const auto bytes = [&](bool masks) {
      protocol::Geometry geometry{ranks, 256, 8192, 8, 7168, 2048, ActivationFormat::kFp8};
      geometry.masks_ranks = masks;
      const protocol::Layout layout = protocol::make_layout(geometry);
      return static_cast<double>(layout.shared_bytes + layout.local_bytes);
    };
    EXPECT_LT(bytes(true), 1.05 * bytes(false)) << ranks;
  }
}

}  // namespace
}  // namespace moe_ep::test::hold_test
