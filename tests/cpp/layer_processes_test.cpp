// The layer on ranks that are processes.
#include <array>

#include "layer_model.h"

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

const testing::PrintToStringParamName kName;
INSTANTIATE_TEST_SUITE_P(Cpu, LayerProcesses, settings(kHost, {2}), kName);
INSTANTIATE_TEST_SUITE_P(GpuTwoProcesses, LayerProcesses, settings(kGpu, {2}), kName);

}  // namespace
}  // namespace moe_ep::test::layer_processes_test
