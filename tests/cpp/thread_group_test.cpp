#include <atomic>
#include <set>
#include <thread>

#include "ranks.h"
#include "world/gate.h"

namespace moe_ep::world::thread_group_test {
namespace {

using test::raises;

// Where a test passes this, a wait that ran to its deadline would show as a hang.
constexpr double kNever = 1e6;

TEST(RunRanks, GivesEachRankItsOwnThread) {
  std::vector<std::thread::id> threads(5);
  run_ranks(
      [&](const Bootstrap& bootstrap) {
        EXPECT_EQ(bootstrap.world_size, 5);
        EXPECT_EQ(bootstrap.device, std::nullopt);
        threads.at(bootstrap.rank) = std::this_thread::get_id();
        barrier(bootstrap);
        EXPECT_EQ(std::set(threads.begin(), threads.end()).size(), 5U);
      },
      5);
}

TEST(RunRanks, RethrowsTheCauseAndReleasesTheOthers) {
  std::atomic<int> released = 0;
  const auto fn = [&](Bootstrap bootstrap) {
    if (bootstrap.rank == 2) throw std::out_of_range("the cause");
    bootstrap.timeout_s = kNever;
    released +=
        raises<TransportError>([&] { barrier(bootstrap); }, {kPeerFailed, "rank 2"}) ? 1 : 0;
    barrier(bootstrap);
  };
  EXPECT_TRUE(raises<std::out_of_range>([&] { run_ranks(fn, 4); }, {"the cause"}));
  EXPECT_EQ(released, 3);
}

TEST(RunRanks, RefusesBadArguments) {
  const auto nothing = [](const Bootstrap& /*bootstrap*/) { FAIL(); };
  EXPECT_TRUE(raises<ConfigError>([&] { run_ranks(nothing, -1); }, {"world_size is -1"}));
  EXPECT_TRUE(raises<std::exception>([&] { run_ranks(nothing, 2, {DeviceType::kCuda, 99}); },
                                     {"device is cuda:99"}));
}

TEST(RunRanks, GpuRanksHaveTheirOwnStreamsAndAGate) {
  if (gpu::device_count() == 0) GTEST_SKIP() << "no GPU";
  std::vector<Stream> streams(4);
  run_ranks(
      [&](const Bootstrap& self) {
        EXPECT_EQ(self.device, 0);
        EXPECT_NE(self.stream, nullptr);
        streams[self.rank] = self.stream;
        EXPECT_TRUE(self.threads->pass_launch_gate(self.rank, self.stream, 60));
        EXPECT_EQ(std::set(streams.begin(), streams.end()).size(), 4U);
      },
      4, {.type = DeviceType::kCuda});
}

TEST(Gate, KeepsRanksInStep) {
  constexpr int kRanks = 4;
  Gate gate(kRanks);
  std::vector<int> rounds(kRanks);  // Plain ints, so ThreadSanitizer checks the ordering too.
  run_ranks(
      [&](const Bootstrap& self) {
        gate.enter(self.rank);
        for (int round = 1; round <= 200; ++round) {
          rounds[self.rank] = round;
          EXPECT_TRUE(gate.pass(self.rank, kNever));
          EXPECT_EQ(rounds, std::vector(kRanks, round));
          EXPECT_TRUE(gate.pass(self.rank, kNever));
        }
        gate.leave(self.rank, /*failed=*/false);
      },
      kRanks);
}

TEST(Gate, TimesOutAndLetsTheLateRankThrough) {
  Gate gate(2);
  gate.enter(0);
  gate.enter(1);
  EXPECT_FALSE(gate.pass(0, 0.01));
  EXPECT_TRUE(gate.pass(1, kNever));
}

TEST(Gate, IsInStepAgainAfterAReset) {
  Gate gate(2);
  gate.enter(0);
  gate.enter(1);
  EXPECT_FALSE(gate.pass(0, 0.01));
  gate.reset(0);
  gate.reset(1);
  EXPECT_FALSE(gate.pass(1, 0.01));  // Rank 0's earlier visit no longer counts.
  EXPECT_TRUE(gate.pass(0, kNever));
}

TEST(Gate, DoesNotWaitForARankThatLeftOrAfterAFailure) {
  for (const bool failed : {false, true}) {
    Gate gate(3);  // Rank 2 never comes.
    gate.enter(0);
    const std::jthread leaver([&] { gate.leave(1, failed); });
    EXPECT_FALSE(gate.pass(0, kNever));
    EXPECT_EQ(gate.failed_rank(), failed ? std::optional(1) : std::nullopt);
  }
}

TEST(Gate, LetsOneThreadDriveAllRanks) {
  Gate gate(2);
  std::jthread([&] { gate.enter(0); }).join();
  EXPECT_TRUE(gate.pass(0, kNever));
  EXPECT_TRUE(gate.pass(1, kNever));
}

}  // namespace
}  // namespace moe_ep::world::thread_group_test
