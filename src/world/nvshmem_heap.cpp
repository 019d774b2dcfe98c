#include "world/nvshmem_heap.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "core/cuda_device.h"
#include "core/text.h"
#include "world/libraries.h"
#include "world/nvshmem_api.h"
#include "world/provider.h"
#include "world/waiting.h"

namespace moe_ep::world {
namespace {

template <class Result, class... Args>
Result call(const char* name, Args... args) {
  return function<Result(Args...)>(Library::kNvshmem, name)(args...);
}

template <class... Args>
void checked_call(const char* name, Args... args) {
  const int status = call<int>(name, args...);
  if (status == 0) return;
  throw TransportError(name, status,
                       "see NVSHMEM's own message, and set NVSHMEM_DEBUG=INFO for more.",
                       concat("NVSHMEM status ", status));
}

/// The ranks are on one host and only map memory. A value that the user chose stays.
void set_defaults() {
  // NOLINTBEGIN(concurrency-mt-unsafe): NVSHMEM takes options in no other way.
  setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo", 0);
  setenv("NVSHMEM_REMOTE_TRANSPORT", "none", 0);
  setenv("NVSHMEM_DISABLE_NCCL", "1", 0);
  setenv("NVSHMEM_DISABLE_LOCAL_ONLY_PROXY", "1", 0);  // A thread that would spin on a core.
  // NOLINTEND(concurrency-mt-unsafe)
}

/// NVSHMEM is never finalised: that is collective, and has no deadline.
class Heap {
 public:
  std::vector<Buffer> allocate(Rendezvous& rendezvous, const Allocation& request) {
    const std::scoped_lock lock(mutex_);
    if (broken_) {
      refuse(
          "MOE_EP_MEMORY is \"nvshmem\", but an earlier call into NVSHMEM did not end well, and ",
          "NVSHMEM cannot recover. Restart the ranks, or unset MOE_EP_MEMORY.");
    }
    const std::vector<int> pes = join_job(rendezvous, request.device);
    free_dropped_blocks(rendezvous, request.device);
    const Buffer ours = allocate_block(rendezvous, request);
    make_provider(request.device)->zero(ours, request);

    std::vector<Buffer> blocks;
    for (int rank = 0; rank < std::ssize(pes); ++rank) {
      void* address = call<void*, const void*>("nvshmem_ptr", ours.get(), pes[rank]);
      if (address == nullptr) {
        refuse("NVSHMEM cannot map the memory of rank ", rank, " into rank ", rendezvous.rank(),
               ". Use GPUs joined by NVLink. ", kNetworkRemedy);
      }
      blocks.emplace_back(ours, static_cast<std::byte*>(address));
    }
    rendezvous.barrier("that its shared memory is zeroed");
    return blocks;
  }

 private:
  struct Block {
    void* address;
    std::weak_ptr<std::byte> users;
  };

  /// Runs one of NVSHMEM's collectives, which have no deadline, once all ranks are known to come.
  void collective(Rendezvous& rendezvous, Device device, std::function<void()> calls) {
    rendezvous.barrier("that it is ready for NVSHMEM");
    broken_ = true;
    rendezvous.wait_for("to NVSHMEM", DetachedCall(device, std::move(calls)));
    broken_ = false;
  }

  /// Each rank's number in NVSHMEM's job.
  std::vector<int> join_job(Rendezvous& rendezvous, Device device) {
    const bool started = call<int>("nvshmemx_init_status") != nvshmem::kNotStarted;
    if (!started) blocks_.clear();
    const auto states = rendezvous.all_gather(started ? job_ : "", "the state of its NVSHMEM");
    if (std::ranges::count(states, states.front()) != std::ssize(states) ||
        (started && call<int>("nvshmem_n_pes") != rendezvous.world_size())) {
      refuse("MOE_EP_MEMORY is \"nvshmem\", but NVSHMEM was started for other ranks than these ",
             rendezvous.world_size(),
             ", and a process can start it only once. Build all layers on ",
             "one group, or unset MOE_EP_MEMORY.");
    }
    if (!started) start(rendezvous, device);
    if (device_.value_or(device) != device) {
      refuse("device is ", device, ", but this process's NVSHMEM heap is on ", *device_,
             ". Use that GPU, or unset MOE_EP_MEMORY.");
    }
    device_ = device;
    std::vector<int> pes;
    for (const auto& pe : rendezvous.all_gather(concat(call<int>("nvshmem_my_pe")), "its PE")) {
      pes.push_back(std::stoi(pe));
    }
    return pes;
  }

  void start(Rendezvous& rendezvous, Device device) {
    set_defaults();
    // NVSHMEM keeps pointers to these.
    static nvshmem::UniqueId id;
    static nvshmem::Attributes attributes;
    if (rendezvous.rank() == 0) checked_call("nvshmemx_get_uniqueid", &id);
    auto* const id_bytes = reinterpret_cast<char*>(&id);
    rendezvous.all_gather({id_bytes, sizeof id}, "NVSHMEM's id").front().copy(id_bytes, sizeof id);
    job_.assign(id_bytes, sizeof id);
    attributes.arguments.place = {
        .id = &id, .rank = rendezvous.rank(), .world_size = rendezvous.world_size()};
    collective(rendezvous, device, [] {
      checked_call("nvshmemx_hostlib_init_attr", nvshmem::kInitWithUniqueId, &attributes);
    });
  }

  // Every rank lists the same blocks, since all take part in each allocation.
  void free_dropped_blocks(Rendezvous& rendezvous, Device device) {
    std::string ours;
    for (const Block& block : blocks_) ours += block.users.expired() ? 'd' : 'u';
    if (ours.find('d') != std::string::npos) gpu::synchronize_device(device);
    const std::vector<std::string> all = rendezvous.all_gather(ours, "the blocks that it uses");
    std::vector<void*> dropped;
    std::vector<Block> kept;
    for (size_t i = 0; i < blocks_.size(); ++i) {
      if (std::ranges::all_of(all, [&](const std::string& uses) { return uses.at(i) == 'd'; })) {
        dropped.push_back(blocks_[i].address);
      } else {
        kept.push_back(blocks_[i]);
      }
    }
    if (dropped.empty()) return;
    collective(rendezvous, device, [dropped] {
      for (void* address : dropped) call<void>("nvshmem_free", address);
    });
    blocks_ = std::move(kept);
  }

  Buffer allocate_block(Rendezvous& rendezvous, const Allocation& request) {
    const auto address = std::make_shared<void*>();
    collective(rendezvous, request.device, [address, bytes = request.bytes] {
      *address = call<void*>("nvshmem_align", size_t{256}, bytes);
    });
    if (*address == nullptr) {
      refuse(request.what, " needs ", request.bytes,
             " bytes, for which NVSHMEM's heap has no room. ",
             "Raise NVSHMEM_SYMMETRIC_SIZE or NVSHMEM_MAX_MEMORY_PER_GPU. ", request.remedy);
    }
    Buffer block(static_cast<std::byte*>(*address), [](std::byte* /*freed_later*/) {});
    blocks_.push_back({*address, block});
    return block;
  }

  std::mutex mutex_;
  std::string job_ = "the program's";  ///< Or the id with which we started it.
  std::optional<Device> device_;
  std::vector<Block> blocks_;
  bool broken_ = false;
};

}  // namespace

std::vector<Buffer> allocate_on_nvshmem(Rendezvous& rendezvous, const Allocation& request) {
  static Heap heap;
  return heap.allocate(rendezvous, request);
}

}  // namespace moe_ep::world
