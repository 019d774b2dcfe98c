// Every transport and layout, on ranks that are processes.
#include "fleet_round.h"
#include "moe_ep/libraries.h"

namespace moe_ep::test::fleet_processes_test {
namespace {

struct Case {
  Device device;
  TransportKind transport;

  friend std::ostream& operator<<(std::ostream& out, const Case& setting) {
    return out << name_of(setting.transport);
  }
};

class FleetProcesses : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (is_missing(GetParam().device)) GTEST_SKIP() << "no GPU";
    if (GetParam().transport == TransportKind::kPeer) return;
    const bool nccl = GetParam().transport == TransportKind::kNcclEp;
    const LibraryStatus status = probe(nccl ? Library::kNccl : Library::kNixl);
    if (!status.available) GTEST_SKIP() << status.detail;
  }
};

TEST_P(FleetProcesses, DeliverAndCombineInEveryLayout) {
  const auto body = [](const Bootstrap& rank) {
    // NOLINTBEGIN(concurrency-mt-unsafe): NCCL lets only different hosts share a GPU.
    setenv("NCCL_HOSTID", concat("rank", rank.rank).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    // NOLINTEND(concurrency-mt-unsafe)
    const auto [device, transport] = GetParam();
    const FleetParams params{
        .num_experts = 12, .max_tokens_per_rank = 260, .token_hidden_size = 160};
    for (const DispatchLayout layout : kLayouts) {
      const bool fp8 = layout == DispatchLayout::kRankMajor;
      const FleetOptions options{.transport = transport,
                                 .layout = layout,
                                 .format = fp8 ? DispatchFormat::kMxfp8 : DispatchFormat::kAsGiven};
      Fleet fleet(rank, params, device, options);
      const auto round = [&](const FleetRound::Sizes& sizes) {
        return FleetRound(rank, device, params, options, sizes);
      };
      round({.tokens = {260, 0, 7}}).run(fleet, /*in_place=*/!fp8);
      round({.tokens = {0}}).run(fleet, false);
      round({.tokens = {1, 30}, .top_k = 7, .seed = 1}).run(fleet, false, /*staged=*/true);
    }
  };
  run_processes(body, 3);
}

const testing::PrintToStringParamName kName;
INSTANTIATE_TEST_SUITE_P(Cpu, FleetProcesses,
                         testing::Values(Case{kHost, TransportKind::kPeer},
                                         Case{kHost, TransportKind::kNixlEp}),
                         kName);
INSTANTIATE_TEST_SUITE_P(Gpu, FleetProcesses,
                         testing::Values(Case{kGpu, TransportKind::kPeer},
                                         Case{kGpu, TransportKind::kNcclEp},
                                         Case{kGpu, TransportKind::kNixlEp}),
                         kName);

}  // namespace
}  // namespace moe_ep::test::fleet_processes_test
