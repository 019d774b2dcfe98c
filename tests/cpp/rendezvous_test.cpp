#include "world/rendezvous.h"

#include <fstream>
#include <limits>
#include <set>
#include <thread>

#include "ranks.h"
#include "world/waiting.h"

namespace moe_ep::world::rendezvous_test {
namespace {

using test::raises;
using Strings = std::vector<std::string>;

Strings gather(const Bootstrap& bootstrap, const std::string& bytes) {
  Strings values;
  Rendezvous::run(bootstrap, "gather",
                  [&](Rendezvous& group) { values = group.all_gather(bytes, "its value"); });
  return values;
}

std::string member_id(const Bootstrap& bootstrap) {
  std::string id;
  Rendezvous::run(bootstrap, "name", [&](Rendezvous& group) { id = group.member_id(); });
  return id;
}

TEST(Store, KeepsAnyKeysAndBytesApart) {
  const test::ScratchFolder folder;
  const Strings keys{"a/b", "a%47_b", "..", "", std::string("a\0b", 3), "a"};
  for (const auto& store : {make_memory_store(), make_file_store(folder.path() + "/new/deep")}) {
    for (const std::string& key : keys) {
      EXPECT_EQ(store->get(key), std::nullopt);
      store->set(key, "old");
      store->set(key, key);
    }
    for (const std::string& key : keys) EXPECT_EQ(store->get(key), key);
  }
}

TEST(Store, NamesAFolderItCannotUse) {
  const test::ScratchFolder folder;
  const std::string file = folder.path() + "/file";
  std::ofstream(file) << "text";
  EXPECT_TRUE(raises<ConfigError>([&] { std::ignore = make_file_store(file); }, {file}));

  const auto store = make_file_store(folder.path() + "/gone");
  std::filesystem::remove(folder.path() + "/gone");
  EXPECT_TRUE(raises<TransportError>([&] { store->set("key", "value"); }, {"/gone/"}));
}

TEST(Rendezvous, RefusesABadBootstrap) {
  const auto refused = [](const Bootstrap& bootstrap, const std::string& part) {
    return raises<ConfigError>([&] { barrier(bootstrap); }, {part});
  };
  EXPECT_TRUE(refused({.world_size = 0}, "world_size is 0"));
  EXPECT_TRUE(refused({.world_size = 2, .rank = 2}, "rank is 2"));
  EXPECT_TRUE(refused({.rank = -1}, "rank is -1"));
  EXPECT_TRUE(refused({.world_size = 2}, "store is null"));
  EXPECT_TRUE(refused({.device = -3}, "device is -3"));
  EXPECT_TRUE(refused({.timeout_s = std::numeric_limits<double>::quiet_NaN()}, "timeout_s is nan"));
}

TEST(Rendezvous, OneRankNeedsNoStore) { EXPECT_EQ(gather({}, "mine"), Strings{"mine"}); }

TEST(Rendezvous, FreshStoreObjectsNeverSeeEarlierValues) {
  const test::ScratchFolder folder;
  run_ranks(
      [&](const Bootstrap& thread) {
        for (int round = 0; round < 5; ++round) {
          const Bootstrap fresh{.world_size = 3,
                                .rank = thread.rank,
                                .store = make_file_store(folder.path()),
                                .timeout_s = std::numeric_limits<double>::infinity()};
          EXPECT_EQ(gather(fresh, concat(round, thread.rank)),
                    (Strings{concat(round, 0), concat(round, 1), concat(round, 2)}));
        }
      },
      3);
}

TEST(Rendezvous, SubGroupsShareAStore) {
  std::vector<Strings> ids(4);
  run_ranks(
      [&](const Bootstrap& all) {
        const int first = all.rank / 2 * 2;
        const Bootstrap pair{
            .world_size = 2, .rank = all.rank % 2, .store = all.store, .group = concat(first)};
        ids[all.rank] = {member_id(all), member_id(pair)};
        // One pair does more than the other, which must not put the whole group out of step.
        for (int round = 0; round <= first; ++round) {
          EXPECT_EQ(gather(pair, concat(all.rank)), (Strings{concat(first), concat(first + 1)}));
        }
        EXPECT_EQ(ids[all.rank], (Strings{member_id(all), member_id(pair)}));
      },
      4);
  std::set<std::string> distinct;
  for (const Strings& of_rank : ids) distinct.insert(of_rank.begin(), of_rank.end());
  EXPECT_EQ(distinct.size(), 8U);
}

TEST(Rendezvous, TimeoutNamesTheSilentRanks) {
  const auto store = make_memory_store();
  const auto alone = [&](int rank) {
    return [=] { gather({.world_size = 3, .rank = rank, .store = store, .timeout_s = 0.01}, ""); };
  };
  EXPECT_TRUE(raises<TransportError>(alone(1), {kTimeout, "for rank 0, rank 2 ", "its value"}));
  // A rank that comes late learns what happened.
  EXPECT_TRUE(raises<TransportError>(alone(2), {kPeerFailed, "rank 1 raised", "for rank 0"}));
}

void fail_on_rank_one_then_recover(const Bootstrap& bootstrap) {
  for (const int gathers_before_failing : {0, 1, 2}) {
    const auto build = [&] {
      Rendezvous::run(bootstrap, "build", [&](Rendezvous& group) {
        for (int step = 0;; ++step) {
          if (group.rank() == 1 && step == gathers_before_failing) refuse("w13 is wrong");
          if (step == 2) return;
          group.barrier("a step");
        }
      });
    };
    EXPECT_TRUE(bootstrap.rank == 1
                    ? raises<ConfigError>(build, {"w13 is wrong"})
                    : raises<TransportError>(build, {kPeerFailed, "rank 1 raised: w13 is wrong"}));
  }
  EXPECT_EQ(gather(bootstrap, concat(bootstrap.rank)), (Strings{"0", "1", "2"}));
}

TEST(Rendezvous, OneThreadsFailureReachesTheOthers) { run_ranks(fail_on_rank_one_then_recover, 3); }

TEST(Rendezvous, OneProcessFailureReachesTheOthers) {
  test::run_processes(fail_on_rank_one_then_recover, 3);
}

TEST(Rendezvous, RanksThatAllRejectGatheredValuesRaiseTheirOwnError) {
  run_ranks(
      [](const Bootstrap& bootstrap) {
        const auto disagree = [](Rendezvous& group) {
          group.barrier("its geometry");
          refuse("top_k differs");
        };
        for (int round = 0; round < 30; ++round) {
          EXPECT_TRUE(raises<ConfigError>([&] { Rendezvous::run(bootstrap, "build", disagree); },
                                          {"top_k differs"}));
        }
      },
      8);
}

TEST(Rendezvous, WaitsForALibrarysCallOnlyUntilTheDeadlineOrAFailure) {
  const auto wait_for = [](const Bootstrap& place, const std::function<void()>& call) {
    Rendezvous::run(place, "build", [&](Rendezvous& group) {
      group.wait_for("to the library", DetachedCall({}, call));
    });
  };
  std::promise<void> release;
  const auto stuck = [released = release.get_future().share()] { released.wait(); };
  run_ranks(
      [&](const Bootstrap& place) {
        wait_for(place, [] {});
        const auto fails_on_one = [stuck, rank = place.rank] {
          if (rank == 1) refuse("no such GPU");
          stuck();
        };
        EXPECT_TRUE(
            raises<std::exception>([&] { wait_for(place, fails_on_one); }, {"no such GPU"}));
      },
      2);
  EXPECT_TRUE(raises<TransportError>(
      [&] { wait_for({.world_size = 2, .store = make_memory_store(), .timeout_s = 0.01}, stuck); },
      {kTimeout, "to report to the library"}));
  release.set_value();
}

}  // namespace
}  // namespace moe_ep::world::rendezvous_test
