#include "world/symmetric_memory.h"

#include <algorithm>
#include <csignal>
#include <fstream>
#include <set>

#include "moe_ep/libraries.h"
#include "ranks.h"

namespace moe_ep::world::symmetric_memory_test {
namespace {

using test::raises;

constexpr size_t kBytes = (size_t{3} << 20) + 256;  // Not a whole number of pages anywhere.
constexpr size_t kZeroed = 4096;
constexpr size_t kPastAnyMemory = size_t{1} << 46;

SymmetricMemory make_memory(const Bootstrap& bootstrap, Device device, size_t bytes = kBytes) {
  std::optional<SymmetricMemory> memory;
  Rendezvous::run(bootstrap, "allocate", [&](Rendezvous& group) {
    memory.emplace(group, Allocation{.device = device,
                                     .bytes = bytes,
                                     .zeroed = kZeroed,
                                     .stream = bootstrap.stream,
                                     .what = "the workspace"});
  });
  return std::move(memory).value();
}

class Memory : public testing::TestWithParam<DeviceType> {
 protected:
  void SetUp() override {
    if (on_gpu() && gpu::device_count() == 0) GTEST_SKIP() << "no GPU";
  }

  static bool on_gpu() { return GetParam() == DeviceType::kCuda; }
  static Device device() { return {.type = GetParam()}; }

  static void write(const Bootstrap& bootstrap, std::byte* to, int value) {
    gpu::copy(device(), to, &value, sizeof value, bootstrap.stream);
  }

  static std::vector<int> read(const Bootstrap& bootstrap, const std::byte* from, size_t count) {
    std::vector<int> values(count, -1);
    gpu::copy(device(), values.data(), from, count * sizeof(int), bootstrap.stream);
    return values;
  }

  /// Every rank writes to the end of every block, and all read all. The second round is likely to
  /// get the memory that the first dirtied.
  static void exchange(const Bootstrap& bootstrap, const std::string& provider) {
    const int ranks = bootstrap.world_size;
    const size_t tail = kBytes - ranks * sizeof(int);
    for (int round = 0; round < 2; ++round) {
      const SymmetricMemory memory = make_memory(bootstrap, device());
      EXPECT_EQ(memory.provider(), provider);
      ASSERT_EQ(std::ssize(memory.peers()), ranks);
      for (int owner = 0; owner < ranks; ++owner) {
        std::byte* block = memory.peers()[owner];
        EXPECT_EQ(reinterpret_cast<uintptr_t>(block) % 256, 0U);
        EXPECT_EQ(read(bootstrap, block, kZeroed / 4), std::vector<int>(kZeroed / 4, 0));
        write(bootstrap, block + tail + bootstrap.rank * sizeof(int), 100 * owner + bootstrap.rank);
      }
      barrier(bootstrap);
      for (int owner = 0; owner < ranks; ++owner) {
        const std::vector<int> seen = read(bootstrap, memory.peers()[owner] + tail, ranks);
        for (int writer = 0; writer < ranks; ++writer)
          EXPECT_EQ(seen[writer], 100 * owner + writer);
      }
      write(bootstrap, memory.peers()[bootstrap.rank], 7);
    }
  }
};

TEST_P(Memory, OneRankNeedsNoStore) {
  exchange({}, "single");
  EXPECT_EQ(make_memory({}, device()).workers(), gpu::processor_count(device()));
}

TEST_P(Memory, ThreadsSeeEachOther) {
  const std::string provider = on_gpu() ? "cuda_threads" : "host_threads";
  run_ranks([&](const Bootstrap& bootstrap) { exchange(bootstrap, provider); }, 8, device());
}

TEST_P(Memory, ProcessesSeeEachOther) {
  const std::string provider = on_gpu() ? "cuda_vmm" : "host_memfd";
  test::run_processes([&](const Bootstrap& bootstrap) { exchange(bootstrap, provider); },
                      on_gpu() ? 2 : 5);
}

TEST_P(Memory, NvshmemServesGpuProcessesAndReusesDroppedBlocks) {
  if (on_gpu() && !probe(Library::kNvshmem).available) GTEST_SKIP() << "no NVSHMEM";
  const auto body = [](Bootstrap place) {
    alarm(60);  // A hang fails the test.
    place.timeout_s = 30;
    // NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment now.
    const auto make = [&] { make_memory(place, device()); };
    setenv("MOE_EP_MEMORY", "nvshmen", 1);
    EXPECT_TRUE(raises<ConfigError>(make, {"MOE_EP_MEMORY is \"nvshmen\"", "Set it to nvshmem"}));
    setenv("MOE_EP_MEMORY", place.rank == 2 ? "" : "nvshmem", 1);
    EXPECT_TRUE(raises<ConfigError>(make, {"only one of rank 0 and rank 2"}));
    setenv("MOE_EP_MEMORY", "nvshmem", 1);
    // NOLINTEND(concurrency-mt-unsafe)
    exchange({}, "single");
    if (!on_gpu()) {
      EXPECT_TRUE(raises<ConfigError>(make, {"are on the CPU", "unset MOE_EP_MEMORY"}));
      return;
    }
    exchange(place, "nvshmem");

    std::optional<SymmetricMemory> first = make_memory(place, device());
    const std::byte* const address = first->peers()[place.rank];
    if (place.rank != 3) first.reset();
    EXPECT_NE(make_memory(place, device()).peers()[place.rank], address);
    first.reset();
    EXPECT_EQ(make_memory(place, device()).peers()[place.rank], address);

    Bootstrap reversed = place;
    reversed.rank = 3 - place.rank;
    reversed.group = "reversed";
    exchange(reversed, "nvshmem");
    const Bootstrap pair{2, place.rank % 2, place.store, concat("pair ", place.rank / 2)};
    EXPECT_TRUE(raises<ConfigError>([&] { make_memory(pair, device()); }, {"other ranks"}));
  };
  test::run_processes(body, 4);
}

TEST_P(Memory, ThreadsShareOneAddressAndTheProcessors) {
  std::vector<std::optional<SymmetricMemory>> memories(4);
  run_ranks([&](const Bootstrap& self) { memories[self.rank] = make_memory(self, device()); }, 4,
            device());
  const SymmetricMemory survivor = memories[3].value();
  EXPECT_TRUE(std::ranges::equal(memories[0].value().peers(), survivor.peers()));
  EXPECT_GE(survivor.workers(), 1);
  EXPECT_LE(4 * survivor.workers(), std::max(4, gpu::processor_count(device())));

  memories.clear();
  write({}, survivor.peers()[0], 5);
  EXPECT_EQ(read({}, survivor.peers()[0], 1), std::vector{5});
}

TEST_P(Memory, OutlivesTheProcessThatMadeIt) {
  test::run_processes(
      [](const Bootstrap& bootstrap) {
        const SymmetricMemory memory = make_memory(bootstrap, device());
        if (bootstrap.rank == 0) {
          write(bootstrap, memory.peers()[0], getpid());
          barrier(bootstrap);
          _exit(0);  // No destructor runs, as when a rank is killed.
        }
        barrier(bootstrap);
        const pid_t owner = read(bootstrap, memory.peers()[0], 1)[0];
        ASSERT_GT(owner, 0);
        while (kill(owner, 0) == 0) usleep(1000);  // Signal 0 only asks whether it exists.
        EXPECT_EQ(read(bootstrap, memory.peers()[0], 1), std::vector{owner});
        write(bootstrap, memory.peers()[0], 5);
        EXPECT_EQ(read(bootstrap, memory.peers()[0], 1), std::vector{5});
      },
      2);
}

TEST_P(Memory, OneRankPastFreeMemoryFailsAll) {
  run_ranks(
      [](const Bootstrap& self) {
        const auto make = [&] {
          make_memory(self, device(), self.rank == 1 ? kPastAnyMemory : kBytes);
        };
        const std::vector<std::string> parts{concat("the workspace needs ", kPastAnyMemory),
                                             "free"};
        EXPECT_TRUE(self.rank == 1 ? raises<ConfigError>(make, parts)
                                   : raises<TransportError>(make, parts));
      },
      2, device());
}

TEST_P(Memory, BuffersAreZeroedOrRefused) {
  const Buffer buffer = allocate({.device = device(), .bytes = kBytes, .zeroed = kZeroed});
  EXPECT_EQ(read({}, buffer.get(), kZeroed / 4), std::vector<int>(kZeroed / 4, 0));
  EXPECT_EQ(allocate({.device = device()}), nullptr);
  const Allocation huge{
      .device = device(), .bytes = kPastAnyMemory, .what = "the pack", .remedy = "Use more ranks."};
  EXPECT_TRUE(raises<ConfigError>([&] { std::ignore = allocate(huge); },
                                  {"the pack needs", "65536.00 GiB", "Use more ranks."}));
}

TEST_P(Memory, MappedHostMemoryHasOneAddress) {
  const Buffer on_device = allocate({.device = device(), .bytes = 4});
  const Buffer mapped = allocate_mapped_host(device(), 4);
  const auto* value = reinterpret_cast<const int*>(mapped.get());
  EXPECT_EQ(*value, 0);
  write({}, on_device.get(), 9);
  gpu::copy(device(), mapped.get(), on_device.get(), 4, nullptr);
  EXPECT_EQ(*value, 9);
}

INSTANTIATE_TEST_SUITE_P(Cpu, Memory, testing::Values(DeviceType::kCpu));
INSTANTIATE_TEST_SUITE_P(Gpu, Memory, testing::Values(DeviceType::kCuda));

TEST(HostMemory, UnequalSizesAreRefusedOnEveryRank) {
  run_ranks(
      [](const Bootstrap& self) {
        EXPECT_TRUE(raises<ConfigError>([&] { make_memory(self, {}, 8192 + self.rank / 2); },
                                        {"8192 bytes on rank 0", "8193 on rank 2"}));
      },
      3);
}

size_t resident_bytes() {
  size_t mapped_pages = 0;
  size_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * getpagesize();
}

TEST(HostMemory, ProcessesTouchNoPageAndKeepNoDescriptor) {
  const auto open_files = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  test::run_processes(
      [&](const Bootstrap& bootstrap) {
        const auto before = open_files();
        const auto resident_before = resident_bytes();
        const SymmetricMemory memory = make_memory(bootstrap, {}, size_t{256} << 20);
        EXPECT_EQ(open_files(), before);
        EXPECT_LT(resident_bytes(), resident_before + (size_t{64} << 20));
      },
      2);
}

/// The names behind the writable memory that a process shares with others.
std::multiset<std::string> shared_mappings(pid_t process) {
  std::multiset<std::string> names;
  std::ifstream maps(concat("/proc/", process, "/maps"));
  for (std::string line; std::getline(maps, line);) {
    const size_t name = line.find('/');
    if (line.find(" rw-s ") != std::string::npos && name != std::string::npos) {
      names.insert(line.substr(name));
    }
  }
  return names;
}

TEST(HostMemory, AKilledRankLeavesNoFile) {
  const auto body = [](const Bootstrap& place) {
    const pid_t victim = fork();
    const Bootstrap self{.world_size = 2, .rank = victim == 0 ? 1 : 0, .store = place.store};
    const SymmetricMemory memory = make_memory(self, {});
    if (victim == 0) {
      pause();
      _exit(1);
    }
    // Neither block has a name in any file system, so there is nothing to leave.
    const std::string nameless = "/memfd:moe_ep (deleted)";
    EXPECT_EQ(shared_mappings(victim), (std::multiset{nameless, nameless}));
    kill(victim, SIGKILL);
    int status = 0;
    waitpid(victim, &status, 0);
    EXPECT_TRUE(WIFSIGNALED(status));
    EXPECT_EQ(memory.peers()[1][kBytes - 1], std::byte{0});
  };
  test::run_processes(body, 1);
}

/// Shows its rank as running on another machine.
class OtherHostStore final : public Store {
 public:
  explicit OtherHostStore(std::shared_ptr<Store> inner) : inner_(std::move(inner)) {}

  void set(const std::string& key, const std::string& value) override {
    const size_t device = value.find(" cpu ");
    inner_->set(key, device == std::string::npos
                         ? value
                         : value.substr(0, device) + " cpu other-process other-boot node7");
  }
  std::optional<std::string> get(const std::string& key) override { return inner_->get(key); }

 private:
  std::shared_ptr<Store> inner_;
};

TEST(HostMemory, RanksOnTwoHostsAreRefused) {
  run_ranks(
      [](Bootstrap self) {
        if (self.rank == 1) self.store = std::make_shared<OtherHostStore>(self.store);
        const auto make = [&] { make_memory(self, {}); };
        // Rank 1 does not read its own entry back, so it hears of the refusal from rank 0.
        const std::vector<std::string> parts{"rank 1 on host node7", "one host",
                                             "comm=NcclEpConfig()"};
        EXPECT_TRUE(self.rank == 0 ? raises<ConfigError>(make, parts)
                                   : raises<TransportError>(make, parts));
      },
      2);
}

}  // namespace
}  // namespace moe_ep::world::symmetric_memory_test
