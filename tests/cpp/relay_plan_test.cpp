// How a call across hosts is cut into rounds and chunks.
#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "relay/plan.h"

namespace moe_ep::relay::relay_plan_test {
namespace {

int size_of(protocol::Range range) { return range.end - range.begin; }

void check_own_tokens(const Schedule& own, const Plan& plan) {
  int next = 0;
  for (int round = 0; round < plan.rounds; ++round) {
    const protocol::Range tokens = own.own(round);
    ASSERT_EQ(tokens.begin, next);
    next = tokens.end;
    if (size_of(tokens) == 0) continue;
    ASSERT_EQ(own.own_round_of(tokens.begin), round);
    ASSERT_EQ(own.own_round_of(tokens.end - 1), round);
    ASSERT_LE(tokens.end, own.chunk(own.sent_by(round) - 1).end) << "not packed yet";
  }
  ASSERT_EQ(next, own.tokens);
  for (int round = 0; round < plan.rounds; ++round) {
    ASSERT_GE(own.sent_by(round), std::min(own.chunks, round + 1)) << "a relay would wait in vain";
    const int summed = own.sent_by(round) - kDepth;
    if (summed <= 0) continue;
    ASSERT_LE(own.sent_by(round) - own.sent_by(round - 1), 1) << "too many stages";
    ASSERT_LE(own.chunk(summed - 1).end, own.own(round).begin) << "summed before its own routes";
    ASSERT_LT(summed, round) << "a relay with a lead has not answered yet";
  }
}

TEST(RelayPlan, AnyTwoSchedulesFitEachOtherAndTheBuffers) {
  std::mt19937 random(0);  // NOLINT(*-random-generator-seed, cert-*): a test repeats itself.
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<std::string> names;
    for (int host = up_to(6); host >= 0; --host) {
      names.insert(names.end(), up_to(8), std::to_string(host));
    }
    const world::Hosts hosts(names);
    const auto ranks = static_cast<int>(names.size());
    const protocol::Geometry geometry{.world_size = ranks,
                                      .num_experts = ranks * up_to(16),
                                      .max_tokens = up_to(1 << up_to(16)),
                                      .top_k = up_to(8),
                                      .hidden = 128,
                                      .intermediate = 128};
    const Plan plan(geometry, /*batch_invariant=*/false, hosts);
    const int sources = static_cast<int>(Partners(hosts, 0, false).sources.size());
    const Schedule own = plan.schedule(up_to(geometry.max_tokens + 1) - 1);
    const Schedule source = plan.schedule(up_to(geometry.max_tokens));
    SCOPED_TRACE(trial);
    ASSERT_NO_FATAL_FAILURE(check_own_tokens(own, plan));
    ASSERT_EQ(own.chunk(own.chunks - 1).end, own.tokens);
    ASSERT_LE(own.chunk_tokens, plan.most_tokens);
    ASSERT_LE(std::min(own.chunks, kDepth), plan.depth);
    ASSERT_LE(std::max(own.rounds, own.lead + source.chunks), plan.rounds);
    for (int round = 0; round < plan.rounds; ++round) {
      const int relayed = round < own.lead ? 0 : size_of(source.chunk(round - own.lead));
      ASSERT_LE(size_of(own.own(round)) + (sources * relayed),
                geometry_on(0, geometry, plan, hosts).max_tokens);
    }
  }
}

TEST(RelayPlan, OnTwoHostsTheFirstAndLastRoundsNeedNoNetwork) {
  const protocol::Geometry geometry{.world_size = 2,
                                    .num_experts = 32,
                                    .max_tokens = 9000,
                                    .top_k = 8,
                                    .hidden = 128,
                                    .intermediate = 128};
  const Plan plan(geometry, /*batch_invariant=*/false, world::Hosts({"a", "b"}));
  const Schedule full = plan.schedule(9000);
  std::vector<int> own;
  std::vector<int> relayed;
  for (int round = 0; round < plan.rounds; ++round) {
    own.push_back(full.load(round, 1));
    relayed.push_back(full.load(round, 0));
  }
  EXPECT_EQ(own, (std::vector{3000, 0, 0, 0, 6000}));
  EXPECT_EQ(relayed, (std::vector{0, 3000, 3000, 3000, 0}));
  EXPECT_EQ(plan.schedule(128).rounds, 1);
}

}  // namespace
}  // namespace moe_ep::relay::relay_plan_test
