// With masks, a rank's workers agree on a peer whose flag comes just as their deadline passes.
#include <gtest/gtest.h>

#include <array>
#include <chrono>
#include <future>
#include <random>
#include <thread>

#include "protocol/signals.h"

namespace moe_ep::verdicts_test {
namespace {

using comm::Awaited;
using protocol::Answer;
using std::chrono::microseconds;

constexpr int kWorkers = 4;
constexpr int kPeer = 1;
constexpr uint32_t kEpoch = 5;
constexpr uint32_t kPayload = 77;

/// Rank 0 of two, whose waits give up at their first look at the clock.
struct Rank {
  protocol::Counters counters{};
  std::array<comm::Mailbox, 2> mailboxes{};
  protocol::Call call{.geometry = {.world_size = 2, .masks_ranks = true}};

  Rank() {
    call.local = reinterpret_cast<std::byte*>(&counters);
    call.channel.blocks[0] = reinterpret_cast<std::byte*>(mailboxes.data());
  }
  void raise(Awaited what) const {
    comm::store_after_fence(protocol::flag_from(call, kPeer, what, kEpoch),
                            comm::flag_word(kEpoch, kPayload));
  }
  [[nodiscard]] Answer await(Awaited what) const {
    return protocol::await_flag(call, kEpoch, what, kPeer);
  }
};

TEST(Verdicts, AFlagThatComesAfterTheVerdictIsNotHeard) {
  for (const Awaited missed : {Awaited::kRouting, Awaited::kRows, Awaited::kResults}) {
    Rank rank;
    EXPECT_FALSE(rank.await(missed).heard);
    rank.raise(Awaited::kResults);
    EXPECT_FALSE(rank.await(Awaited::kResults).heard);
    EXPECT_EQ(rank.counters.silent, 1U << kPeer);
  }
}

TEST(Verdicts, ARankThatHasFailedMasksNobody) {
  Rank rank;
  rank.counters.failed = 1;
  EXPECT_FALSE(rank.await(Awaited::kResults).heard);
  EXPECT_EQ(rank.counters.silent, 0U);
}

TEST(Verdicts, ResultsThatHaveComeStandInForTheRows) {
  Rank rank;
  rank.raise(Awaited::kResults);
  EXPECT_TRUE(rank.await(Awaited::kRows).heard);
  EXPECT_EQ(rank.counters.silent, 0U);
}

TEST(Verdicts, WorkersAgreeWheneverTheFlagComes) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests repeat.
  const auto draw = [&] { return microseconds(random() % 1000); };
  for (int trial = 0; trial < 200; ++trial) {
    const Awaited what = trial % 2 == 0 ? Awaited::kRouting : Awaited::kResults;
    Rank rank;
    std::array<std::future<Answer>, kWorkers> workers;
    for (std::future<Answer>& worker : workers) {
      worker = std::async(std::launch::async, [&, delay = draw()] {
        std::this_thread::sleep_for(delay);
        return rank.await(what);
      });
    }
    std::this_thread::sleep_for(draw());
    rank.raise(what);
    std::array<Answer, kWorkers> answers;
    for (int i = 0; i < kWorkers; ++i) answers[i] = workers[i].get();
    const bool heard = rank.counters.silent == 0;
    for (const Answer& answer : answers) {
      ASSERT_EQ(answer.heard, heard) << "trial " << trial;
      ASSERT_EQ(answer.payload, heard ? kPayload : 0) << "trial " << trial;
    }
  }
}

}  // namespace
}  // namespace moe_ep::verdicts_test
