#include "transports/nixl/network.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <tuple>

#include "core/text.h"
#include "world/agreement.h"
#include "world/hosts.h"
#include "world/posix.h"

#ifdef MOE_EP_WITH_CUDA
#include "core/cuda_driver.h"
#endif

namespace moe_ep::transports::nixl {
namespace {

namespace fs = std::filesystem;

struct Interface {
  std::string name;
  uint32_t address;
  uint32_t mask;
};

/// Those that are up and have an IPv4 address, but for loopback.
std::vector<Interface> list_interfaces() {
  std::vector<Interface> found;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return found;
  const auto number = [](const sockaddr* address) {
    return ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr);
  };
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != AF_INET ||
        (each->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING) {
      continue;
    }
    found.push_back({each->ifa_name, number(each->ifa_addr), number(each->ifa_netmask)});
  }
  freeifaddrs(first);
  return found;
}

std::string default_interface() {
  std::ifstream routes("/proc/thread-self/net/route");
  for (std::string name, destination, rest;
       routes >> name >> destination && std::getline(routes, rest);) {
    if (destination == "00000000") return name;
  }
  return "";
}

/// Collective. One whose subnet holds another rank, or else that of the default route.
std::string choose_interface(world::Rendezvous& rendezvous) {
  const std::vector<Interface> own = list_interfaces();
  std::string text;
  for (const Interface& each : own) text += concat(each.address, " ");
  std::istringstream words(join(rendezvous.all_gather(text, "its addresses"), " "));
  std::vector<uint32_t> others;
  for (uint32_t address = 0; words >> address;) {
    if (std::ranges::count(own, address, &Interface::address) == 0) others.push_back(address);
  }
  const std::string usual = default_interface();
  const auto best = std::ranges::max_element(own, {}, [&](const Interface& each) {
    const auto is_near = [&](uint32_t other) { return ((other ^ each.address) & each.mask) == 0; };
    return std::tuple(std::ranges::any_of(others, is_near), each.name == usual, ~each.address);
  });
  return best == own.end() ? "" : best->name;
}

/// Those whose first port is active, which is the one that NIXL takes. A container may see the
/// machine's adapters without having been given their device files.
std::vector<std::string> list_adapters() {
  constexpr int kActive = 4;
  std::vector<std::string> adapters;
  std::error_code missing;
  if (!fs::exists("/dev/infiniband", missing)) return adapters;
  for (const auto& adapter : fs::directory_iterator("/sys/class/infiniband", missing)) {
    if (int state = 0;
        std::ifstream(adapter.path() / "ports/1/state") >> state && state == kActive) {
      adapters.push_back(adapter.path().filename());
    }
  }
  return adapters;
}

/// Why an RDMA adapter cannot use this GPU's memory, or nothing.
std::string gpudirect_obstacle([[maybe_unused]] Device device) {
#ifdef MOE_EP_WITH_CUDA
  CUdevice gpu = 0;
  MOE_EP_DRIVER(cuDeviceGet, &gpu, device.index);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    MOE_EP_DRIVER(cuDeviceGetAttribute, &value, which, gpu);
    return value;
  };
  if (attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0 &&
      !fs::exists("/sys/module/nvidia_peermem")) {
    return "has neither dma-buf nor the module nvidia_peermem";
  }
  // Otherwise the proxy would have to flush them, which is a CUDA call.
  if (attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
      CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER) {
    return "has a GPU that does not order an adapter's writes before its own reads";
  }
#endif
  return "";
}

/// Collective. The first rank's obstacle, or nothing.
std::string first_obstacle(world::Rendezvous& rendezvous, const std::string& own) {
  const std::vector<std::string> all = rendezvous.all_gather(own, "its network adapters");
  const auto found = std::ranges::find_if_not(all, &std::string::empty);
  return found == all.end() ? "" : concat("rank ", found - all.begin(), " ", *found);
}

/// Collective. Whether all ranks share a kernel and a network namespace.
bool share_loopback(world::Rendezvous& rendezvous) {
  const std::string own = world::machine_id() + fs::read_symlink("/proc/self/ns/net").string();
  return std::ranges::count(rendezvous.all_gather(own, "its network"), own) ==
         rendezvous.world_size();
}

}  // namespace

bool leaves_out_rdma(std::string transports) {
  const bool is_negated = transports.starts_with('^');
  transports = "," + transports.substr(is_negated ? 1 : 0);
  const auto names = [&](const char* start) { return transports.find(start) != std::string::npos; };
  if (is_negated || transports == ",") return names(",ib");
  return std::ranges::none_of(std::array{",all", ",ib", ",rc", ",dc", ",ud", ",srd"}, names);
}

Network choose_network(world::Rendezvous& rendezvous, Device device) {
  const std::string memory = world::environment("MOE_EP_PROXY_MEMORY");
  if (!memory.empty() && memory != "host" && memory != "device") {
    refuse("MOE_EP_PROXY_MEMORY is \"", memory, "\". Set it to host or device, or unset it.");
  }
  world::require_same(rendezvous, {{"MOE_EP_PROXY_MEMORY", memory.empty() ? "unset" : memory}});
  const std::string devices = world::environment("UCX_NET_DEVICES");
  const bool asks_for_tcp = leaves_out_rdma(world::environment("UCX_TLS")) ||
                            if_nametoindex(devices.substr(0, devices.find(',')).c_str()) != 0;

  // Within a machine UCX would write to a peer's memory itself, even once the peer has freed it.
  // The second setting holds where UCX_TLS overrides the first.
  Network network{.ucx_settings = "TLS=^sm,SHM_DEVICES=^memory"};
  std::string obstacle;
  std::string path;
  if (share_loopback(rendezvous)) {
    obstacle = "all ranks are on one machine";
    network.ucx_settings += ",NET_DEVICES=lo";
    path = "TCP on lo";
  } else {
    const std::vector<std::string> adapters = list_adapters();
    const char* own = asks_for_tcp ? "has been told by UCX's variables to use TCP" : "";
    obstacle = first_obstacle(rendezvous, adapters.empty() ? "has no active RDMA adapter" : own);
    const std::string interface = choose_interface(rendezvous);
    if (obstacle.empty()) {
      if (devices.empty()) network.adapters = join(adapters);
      path = "RDMA on " + join(adapters);
    } else {
      if (!interface.empty()) network.ucx_settings += ",NET_DEVICES=" + interface;
      path = interface.empty() ? "TCP" : "TCP on " + interface;
    }
  }
  // UCX blocks in connect, for minutes if a firewall drops its packets; this makes it 7 s. And a
  // second attempt, to a peer that has just closed, can abort the process.
  if (!obstacle.empty()) network.ucx_settings += ",TCP_SYN_CNT=2,TCP_MAX_CONN_RETRIES=1";
  network.description =
      !devices.empty() ? concat("NIXL over UCX_NET_DEVICES=", devices, ".")
                       : concat("NIXL over ", path, ", as ",
                                obstacle.empty() ? "every rank has an adapter" : obstacle, ".");
  if (device.type == DeviceType::kCpu) return network;

  if (obstacle.empty()) obstacle = first_obstacle(rendezvous, gpudirect_obstacle(device));
  network.uses_device_memory = memory.empty() ? obstacle.empty() : memory == "device";
  // That transport would make CUDA calls on the proxy's thread.
  if (network.uses_device_memory && obstacle.empty()) network.ucx_settings = "TLS=^cuda_ipc";
  network.description += concat(
      " Rows pass through ", network.uses_device_memory ? "GPU memory" : "pinned host memory",
      !memory.empty()    ? ", as MOE_EP_PROXY_MEMORY says."
      : obstacle.empty() ? ", by GPUDirect RDMA."
                         : concat(", without GPUDirect RDMA, as ", obstacle, "."));
  return network;
}

}  // namespace moe_ep::transports::nixl
