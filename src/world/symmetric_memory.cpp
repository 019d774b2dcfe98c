#include "world/symmetric_memory.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <mutex>
#include <set>

#include "core/cuda_device.h"
#include "core/text.h"
#include "world/file_exchange.h"
#include "world/gpu_sharing.h"
#include "world/hosts.h"
#include "world/nvshmem_heap.h"
#include "world/provider.h"

namespace moe_ep::world {
namespace {

/// Where a rank runs, and what it asks for.
struct Member {
  size_t bytes = 0;
  std::string memory;
  std::string device_id;
  std::string process_id;
  std::string machine_id;
  std::string host_name;
  std::string chosen_host;
};

/// "nvshmem", "host" or "default".
std::string wanted_memory() {
  const std::string value = environment("MOE_EP_MEMORY");
  if (!value.empty() && value != "nvshmem" && value != "host") {
    refuse("MOE_EP_MEMORY is \"", value, "\". Set it to nvshmem or host, or unset it.");
  }
  return value.empty() ? "default" : value;
}

std::vector<Member> gather_members(Rendezvous& rendezvous, Device device, size_t bytes) {
  const std::string ours = concat(bytes, " ", wanted_memory(), " ", gpu::uuid(device), " ",
                                  process_token(), " ", machine_id(), " ", std::quoted(host_name()),
                                  " ", std::quoted(chosen_host(rendezvous.bootstrap())));
  std::vector<Member> members;
  for (const std::string& text : rendezvous.all_gather(ours, "where it runs")) {
    Member& member = members.emplace_back();
    std::istringstream(text) >> member.bytes >> member.memory >> member.device_id >>
        member.process_id >> member.machine_id >> std::quoted(member.host_name) >>
        std::quoted(member.chosen_host);
  }
  return members;
}

/// Compares with rank 0, so that every rank gives the same message.
void require_agreement(const std::vector<Member>& members) {
  const Member& first = members.front();
  for (size_t rank = 1; rank < members.size(); ++rank) {
    const Member& other = members[rank];
    const bool by_choice = other.chosen_host != first.chosen_host;
    if (by_choice || other.machine_id != first.machine_id) {
      const auto name_of = [&](const Member& member) {
        return by_choice && !member.chosen_host.empty() ? member.chosen_host : member.host_name;
      };
      refuse(
          "rank 0 runs on host ", name_of(first), " and rank ", rank, " on host ", name_of(other),
          ", so they cannot map each other's memory. Form the group from the ",
          "ranks of one host. Or use the mega path, or the split path with comm=NvepConfig() or ",
          "comm=NcclEpConfig().");
    }
    if ((other.device_id == "cpu") != (first.device_id == "cpu")) {
      refuse("device is ", first.device_id, " on rank 0, but ", other.device_id, " on rank ", rank,
             ". Put all ranks on the CPU, or all on GPUs.");
    }
    if (other.memory != first.memory) {
      refuse("MOE_EP_MEMORY is set on only one of rank 0 and rank ", rank,
             ", or differently. Set it alike on all ranks, or on none.");
    }
    if (other.bytes != first.bytes) {
      refuse("the shared memory has ", first.bytes, " bytes on rank 0, but ", other.bytes,
             " on rank ", rank, ". Use the same sizes on every rank.");
    }
  }
}

void require_gpu_processes(Device device, const std::vector<Member>& members) {
  std::set<std::string> processes;
  for (const Member& member : members) processes.insert(member.process_id);
  if (device.type == DeviceType::kCuda && processes.size() == members.size()) return;
  refuse("MOE_EP_MEMORY is \"nvshmem\", but the ranks ",
         device.type == DeviceType::kCpu ? "are on the CPU" : "are threads",
         ". Start a process with a GPU for each rank, or unset MOE_EP_MEMORY.");
}

int worker_share(Device device, const std::vector<Member>& members, const Member& self) {
  const int processors = gpu::processor_count(device);
  if (device.type == DeviceType::kCpu) {
    const auto sharers = std::ranges::count(members, self.machine_id, &Member::machine_id);
    return std::max(1, processors / static_cast<int>(sharers));
  }
  // Kernels of different processes take turns on a GPU. Those of one process must all fit at once.
  const auto sharers = static_cast<int>(std::ranges::count_if(members, [&](const Member& other) {
    return other.process_id == self.process_id && other.device_id == self.device_id;
  }));
  if (sharers == 1) return processors;
  constexpr int kSpareSms = 4;  // For the kernels that a rank runs while its peers already wait.
  const int usable = processors - kSpareSms;
  if (sharers > usable) {
    refuse("world_size puts ", sharers, " ranks on ", device, ", which has SMs for ", usable,
           ". Use fewer ranks.");
  }
  return usable / sharers;
}

// Threads use one address for each block. ThreadSanitizer would not connect two mappings of it.
std::vector<Buffer> join_threads(Rendezvous& rendezvous, const Provider& provider,
                                 const std::vector<Member>& members, const Allocation& request) {
  std::set<std::string> devices;
  for (const Member& member : members) devices.insert(member.device_id);
  for (const std::string& device_id : devices) provider.reach_thread(device_id);
  const Buffer ours = members.front().memory == "host"
                          ? provider.allocate_mapped_host(request.bytes)
                          : provider.allocate(request);

  // While a block lives, other threads can take a share in it by naming its token.
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<std::byte>> offers;
  const std::string token = random_token();
  {
    const std::scoped_lock lock(mutex);
    std::erase_if(offers, [](const auto& offer) { return offer.second.expired(); });
    offers[token] = ours;
  }
  const std::vector<std::string> tokens = rendezvous.all_gather(token, "its shared memory");
  std::vector<Buffer> blocks(tokens.size());
  rendezvous.wait_for("its shared memory", [&] {
    const std::scoped_lock lock(mutex);
    std::vector<int> withdrawn;  // By ranks that have failed, and are about to say why.
    for (int peer = 0; peer < std::ssize(tokens); ++peer) {
      if (!blocks[peer]) blocks[peer] = offers[tokens[peer]].lock();
      if (!blocks[peer]) withdrawn.push_back(peer);
    }
    return withdrawn;
  });
  rendezvous.barrier("that it has everyone's shared memory");  // Only then may it be dropped.
  return blocks;
}

std::vector<Buffer> join_processes(Rendezvous& rendezvous, const Provider& provider,
                                   const std::vector<Member>& members, const Allocation& request) {
  const SharedBlock ours = provider.allocate_shared(request);
  const std::vector<File> files = exchange_files(rendezvous, ours.file);
  std::vector<Buffer> blocks(members.size());
  for (int peer = 0; peer < std::ssize(members); ++peer) {
    blocks[peer] = peer == rendezvous.rank()
                       ? ours.memory
                       : provider.map_shared(files[peer], request.bytes, members[peer].device_id);
  }
  return blocks;
}

}  // namespace

int share_of_device(Rendezvous& rendezvous, Device device) {
  const std::vector<Member> members = gather_members(rendezvous, device, 0);
  return worker_share(device, members, members[rendezvous.rank()]);
}

// Each rank zeroes its block before it hands it out, so whoever holds a block holds a zeroed one.
SymmetricMemory::SymmetricMemory(Rendezvous& rendezvous, const Allocation& request) {
  require_free_memory(request);
  const auto provider = make_provider(request.device);
  const std::vector<Member> members = gather_members(rendezvous, request.device, request.bytes);
  require_agreement(members);
  const Member& self = members[rendezvous.rank()];
  workers_ = worker_share(request.device, members, self);

  const bool on_cpu = request.device.type == DeviceType::kCpu;
  if (!on_cpu) refuse_sharing_by_default(rendezvous, request.device);
  const auto is_our_thread = [&](const Member& other) {
    return other.process_id == self.process_id;
  };
  if (members.size() == 1) {
    provider_ = "single";
    blocks_ = {provider->allocate(request)};
  } else if (self.memory == "nvshmem") {
    require_gpu_processes(request.device, members);
    provider_ = "nvshmem";
    blocks_ = allocate_on_nvshmem(rendezvous, request);
  } else if (std::ranges::all_of(members, is_our_thread)) {
    provider_ = on_cpu || self.memory == "host" ? "host_threads" : "cuda_threads";
    blocks_ = join_threads(rendezvous, *provider, members, request);
  } else if (self.memory == "host" && !on_cpu) {
    refuse(
        "MOE_EP_MEMORY is \"host\", but the ranks are processes. Run them as threads, or unset "
        "it.");
  } else {
    provider_ = on_cpu ? "host_memfd" : "cuda_vmm";
    blocks_ = join_processes(rendezvous, *provider, members, request);
  }
  for (const Buffer& block : blocks_) peers_.push_back(block.get());
}

}  // namespace moe_ep::world
