// One rank of mpi_test.cpp, started by mpiexec. Exits with 0 if its checks pass.
#include <chrono>
#include <thread>

#include "layer_model.h"
#include "moe_ep/mpi.h"
#include "world/rendezvous.h"

namespace moe_ep::test {
namespace {

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

void expect_a_right_layer(const Bootstrap& place) {
  const Model model{WeightFormat::kBf16, {8, 16, 160}, {.intermediate_size = 160, .top_k = 3}, 1};
  MegaLayer layer = model.build(place, Device{});
  EXPECT_TRUE(computes(layer, model, model.tokens(int64_t{5} * place.rank, place.rank), nullptr));
}

TEST(Mpi, LayersRunOnTheWorldAndOnItsHalves) {
  const Bootstrap world = bootstrap_from_mpi(MPI_COMM_WORLD);
  EXPECT_EQ(world.world_size, 4);
  EXPECT_EQ(world.rank, world_rank());
  expect_a_right_layer(world);

  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world.rank % 2, -world.rank, &half);
  const Bootstrap reversed = bootstrap_from_mpi(half);
  MPI_Comm_free(&half);
  EXPECT_EQ(reversed.rank, 1 - world.rank / 2);
  expect_a_right_layer(reversed);
}

TEST(Mpi, LongValuesReachALateRank) {
  const auto value_of = [](int rank) {
    return std::string(size_t{1} << 20, static_cast<char>(rank));
  };
  world::Rendezvous::run(bootstrap_from_mpi(MPI_COMM_WORLD), "gather", [&](auto& group) {
    if (group.rank() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    const auto values = group.all_gather(value_of(group.rank()), "its value");
    for (int rank = 0; rank < 4; ++rank) EXPECT_TRUE(values.at(rank) == value_of(rank));
  });
}

TEST(Mpi, AFailureReachesAllAndASilentRankIsNamed) {
  Bootstrap place = bootstrap_from_mpi(MPI_COMM_WORLD);
  const auto fail_on_one = [](world::Rendezvous& group) {
    if (group.rank() == 1) refuse("top_k is 0.");
  };
  EXPECT_TRUE(raises<std::exception>([&] { world::Rendezvous::run(place, "build", fail_on_one); },
                                     {"top_k is 0."}));
  barrier(place);
  place.timeout_s = 0.2;
  if (place.rank != 3) {
    EXPECT_TRUE(raises<TransportError>([&] { barrier(place); }, {"rank 3 to report"}));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace moe_ep::test

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  const moe_ep::Bootstrap outlives_mpi = moe_ep::bootstrap_from_mpi(MPI_COMM_WORLD);
  moe_ep::barrier(outlives_mpi);
  MPI_Finalize();
  return status;
}
