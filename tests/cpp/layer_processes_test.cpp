// The layer on ranks that are processes.
#include <array>

#include "layer_model.h"
#include "world/libraries.h"

namespace moe_ep::test::layer_processes_test {
namespace {

using LayerProcesses = LayerFixture;

TEST_P(LayerProcesses, MatchTheReference) {
  const auto body = [](const Bootstrap& rank) {
    const Model model = make_model(kConfig, {8, 200, 160});
    MegaLayer layer = model.build(rank, device());
    for (const auto& counts : {std::array{5, 16}, {0, 3}, {200, 1}, {0, 0}, {7, 7}}) {
      EXPECT_TRUE(computes(layer, model, model.tokens(counts.at(rank.rank), rank.rank), nullptr));
    }
  };
  run_processes(body, GetParam().ranks);
}

/// For compute-sanitizer too, which cannot run threads as ranks. With masks, it holds its results.
void go_round_the_ring(const Setting& setting, bool masks) {
  const auto body = [&](const Bootstrap& rank) {
    const int64_t width = setting.device == kHost ? 32 : 160;
    const Model model(setting.format, {4, masks ? 16'000 : 3000, 2 * width},
                      {.intermediate_size = width, .top_k = 3, .max_sms = 2, .masks_ranks = masks});
    MegaLayer layer = model.build(rank, setting.device);
    Tokens few = model.tokens(17, rank.rank);
    for (int64_t& id : few.ids) id &= 1;
    EXPECT_TRUE(repeats_its_bits(layer, model, few, 3000, nullptr));
  };
  run_processes(body, setting.ranks);
}

TEST_P(LayerProcesses, PullRoundTheRing) { go_round_the_ring(GetParam(), false); }

TEST_P(LayerProcesses, HoldRoundTheRing) { go_round_the_ring(GetParam(), true); }

TEST(NvshmemProcesses, LayersMatchTheReference) {
  if (is_missing(kGpu)) GTEST_SKIP() << "no GPU";
  if (!probe(Library::kNvshmem).available) GTEST_SKIP() << "no NVSHMEM";
  const auto body = [](Bootstrap rank) {
    alarm(40);  // A hang fails the test.
    rank.timeout_s = 20;
    setenv("MOE_EP_MEMORY", "nvshmem", 1);  // NOLINT(concurrency-mt-unsafe): no other thread yet.
    // The second layer gets the block that the first has dirtied.
    for (const WeightFormat format : {WeightFormat::kBf16, WeightFormat::kFp8Block}) {
      const Model model{format, {8, 200, 160}, {.intermediate_size = 160, .top_k = 3}, 1};
      MegaLayer layer = model.build(rank, kGpu);
      for (const auto& counts : {std::array{5, 16, 0, 1}, {0, 0, 0, 0}, {200, 1, 7, 200}}) {
        const int tokens = counts.at(rank.rank);
        EXPECT_TRUE(computes(layer, model, model.tokens(tokens, rank.rank), nullptr));
      }
    }
    EXPECT_EQ(world::function<int()>(Library::kNvshmem, "nvshmem_n_pes")(), 4);
  };
  run_processes(body, 4);
}

const testing::PrintToStringParamName kName;
INSTANTIATE_TEST_SUITE_P(Cpu, LayerProcesses, settings(kHost, {2}), kName);
INSTANTIATE_TEST_SUITE_P(GpuTwoProcesses, LayerProcesses, settings(kGpu, {2}), kName);

}  // namespace
}  // namespace moe_ep::test::layer_processes_test
