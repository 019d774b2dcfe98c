// What the proxy adds to a small put, on two thread ranks over loopback. It prints JSON. With the
// argument "cpu" it needs no GPU.
//
// Both figures are half a round trip of 256 bytes with a signal: between two kernels through their
// proxies, and between two threads that call NIXL themselves.
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "comm/atomics.h"
#include "core/text.h"
#include "relay/survey.h"
#include "transports/nixl/agent.h"
#include "world/buffer.h"
#include "world/rendezvous.h"

namespace moe_ep::bench {
namespace {

namespace nixl = transports::nixl;

constexpr int kTrips = 2000;
constexpr int kRuns = 5;
constexpr size_t kBytes = 256;

double direct_us(world::Rendezvous& rendezvous, Device device) {
  const int peer = 1 - rendezvous.rank();
  const world::Buffer memory = world::allocate_mapped_host(device, 2 * kBytes);
  const auto address = reinterpret_cast<uintptr_t>(memory.get());
  nixl::Agent agent(concat("rank ", rendezvous.rank()), "TLS=^sm,NET_DEVICES=lo", "");
  agent.expose({{}, address, 2 * kBytes});
  const std::string name = concat("rank ", peer);
  agent.add_peer(name, rendezvous.all_gather(agent.metadata(), "it")[peer]);
  const uintptr_t there = std::stoull(rendezvous.all_gather(concat(address), "it")[peer]) + kBytes;
  const auto send = [&] {
    const nixl::Object transfer =
        agent.write({{}, address, kBytes}, name, {{}, there, kBytes}, std::string(24, 's'));
    while (!agent.is_done(transfer, name)) std::this_thread::yield();
  };
  uint64_t start_ns = 0;
  for (int trip = 0; trip <= kTrips; ++trip) {
    if (trip == 1) start_ns = comm::now_ns();
    if (peer == 1) send();
    while (agent.notifications().empty()) std::this_thread::yield();
    if (peer == 0) send();
  }
  const auto elapsed_ns = static_cast<double>(comm::now_ns() - start_ns);
  rendezvous.barrier("that it has ended");
  return elapsed_ns / 1e3 / kTrips / 2;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void measure(Device device) {
  std::vector<double> direct;
  std::vector<double> proxied;
  const auto take_part = [&](Bootstrap rank) {
    rank.host = concat(rank.rank);
    for (int run = 0; run < kRuns; ++run) {
      const double proxied_us = relay::survey(rank, device, kTrips).front().latency_us;
      world::Rendezvous::run(rank, "direct", [&](world::Rendezvous& rendezvous) {
        const double us = direct_us(rendezvous, device);
        if (rank.rank != 0) return;
        proxied.push_back(proxied_us);
        direct.push_back(us);
      });
    }
  };
  run_ranks(take_part, 2, device);
  std::cout << R"({"version": 1, "device": ")" << name_of(device) << R"(", "direct_us": )"
            << median(direct) << R"(, "proxied_us": )" << median(proxied) << "}\n";
}

}  // namespace
}  // namespace moe_ep::bench

int main(int count, char** arguments) {
  using moe_ep::DeviceType;
  const bool on_cpu = count > 1 && std::string_view(arguments[1]) == "cpu";
  try {
    moe_ep::bench::measure({on_cpu ? DeviceType::kCpu : DeviceType::kCuda, 0});
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return EXIT_FAILURE;
  }
}
