// GPU memory. Processes share it by VMM handles, which keep it alive after its owner has exited.
#include <cstring>
#include <optional>

#include "core/cuda_check.h"
#include "core/cuda_device.h"
#include "core/cuda_driver.h"
#include "core/cuda_release.h"
#include "core/host_device.h"
#include "core/text.h"
#include "world/provider.h"

namespace moe_ep::world {
namespace {

constexpr auto kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
constexpr const char* kPeerRemedy =
    "Use GPUs joined by NVLink (see nvidia-smi topo -m), and list all of them in every rank's "
    "CUDA_VISIBLE_DEVICES. Slurm's --gpus-per-task and --gpu-bind hide the other ranks' GPUs "
    "whatever that says: ask for --gpus-per-node instead, or add --gpu-bind=none.";

using gpu::released_on;

/// Our reference to physical memory. Mappings and file descriptors hold references of their own.
struct Handle {
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (owned) release(value);
  }

  decltype(&cuMemRelease) release = MOE_EP_DRIVER_FUNCTION(cuMemRelease);
  CUmemGenericAllocationHandle value = 0;
  bool owned = false;
};

class CudaProvider final : public Provider {
 public:
  explicit CudaProvider(Device device) : device_(device), guard_(device) {
    gpu::set_device(device);  // Driver calls need a current context, which a new thread lacks.
  }

  [[nodiscard]] size_t free_bytes() const override {
    size_t free = 0;
    size_t total = 0;
    MOE_EP_CUDA(cudaMemGetInfo, &free, &total);
    return free;
  }

  [[nodiscard]] Buffer allocate(const Allocation& request) const override {
    void* address = nullptr;
    const cudaError_t status = cudaMalloc(&address, request.bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      require_free_memory(request);  // Another rank took the memory since we last looked.
    }
    gpu::check(status, "cudaMalloc");
    Buffer memory(static_cast<std::byte*>(address), released_on(device_, cudaFree));
    zero(memory, request);
    return memory;
  }

  // Under unified addressing, which every 64-bit platform has, the GPU uses the host's address.
  [[nodiscard]] Buffer allocate_mapped_host(size_t bytes) const override {
    void* address = nullptr;
    MOE_EP_CUDA(cudaHostAlloc, &address, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
    std::memset(address, 0, bytes);
    return {static_cast<std::byte*>(address), released_on(device_, cudaFreeHost)};
  }

  void reach_thread(const std::string& peer_id) const override {
    const std::optional<int> peer = checked_peer(peer_id);
    if (!peer) return;
    const cudaError_t status = cudaDeviceEnablePeerAccess(*peer, 0);
    if (status == cudaErrorPeerAccessAlreadyEnabled) {
      cudaGetLastError();
    } else {
      gpu::check(status, "cudaDeviceEnablePeerAccess");
    }
  }

  [[nodiscard]] SharedBlock allocate_shared(const Allocation& request) const override {
    const CUmemAllocationProp properties = shareable();
    const size_t bytes = in_whole_pages(request.bytes);
    Handle handle;
    const CUresult status =
        MOE_EP_DRIVER_FUNCTION(cuMemCreate)(&handle.value, bytes, &properties, 0);
    if (status == CUDA_ERROR_OUT_OF_MEMORY) require_free_memory(request);
    gpu::check(status, "cuMemCreate");
    handle.owned = true;

    int descriptor = -1;
    MOE_EP_DRIVER(cuMemExportToShareableHandle, &descriptor, handle.value, kHandleType, 0);
    File file(descriptor);
    Buffer memory = map(handle, bytes);
    zero(memory, request);
    return {std::move(memory), std::move(file)};
  }

  [[nodiscard]] Buffer map_shared(const File& file, size_t bytes,
                                  const std::string& peer_id) const override {
    std::ignore = checked_peer(peer_id);
    try {
      Handle handle;
      // The descriptor itself, not its address.
      void* os_handle = reinterpret_cast<void*>(static_cast<intptr_t>(file.descriptor()));
      MOE_EP_DRIVER(cuMemImportFromShareableHandle, &handle.value, os_handle, kHandleType);
      handle.owned = true;
      return map(handle, in_whole_pages(bytes));
    } catch (const TransportError& error) {
      // A GPU hidden from this process could not be checked beforehand.
      throw TransportError(error.function(), error.code(),
                           concat(error.detail(), ". ", device_, " cannot map the memory of ",
                                  peer_id, ". ", kPeerRemedy, " ", kNetworkRemedy),
                           error.code_name());
    }
  }

  void zero(const Buffer& memory, const Allocation& request) const override {
    if (request.zeroed == 0) return;
    MOE_EP_CUDA(cudaMemsetAsync, memory.get(), 0, request.zeroed,
                static_cast<cudaStream_t>(request.stream));
    gpu::synchronize(request.device, request.stream);
  }

 private:
  /// The index of `peer_id`, if it is another GPU that this process sees. Throws if ours cannot
  /// reach it.
  [[nodiscard]] std::optional<int> checked_peer(const std::string& peer_id) const {
    if (peer_id == gpu::uuid(device_)) return std::nullopt;
    for (int peer = 0; peer < gpu::device_count(); ++peer) {
      if (gpu::uuid({DeviceType::kCuda, peer}) != peer_id) continue;
      int reachable = 0;
      MOE_EP_CUDA(cudaDeviceCanAccessPeer, &reachable, device_.index, peer);
      if (reachable == 0) {
        refuse("device is ", device_, ", which has no peer access to another rank's cuda:", peer,
               " (", peer_id, "). ", kPeerRemedy, " ", kNetworkRemedy);
      }
      return peer;
    }
    return std::nullopt;
  }

  [[nodiscard]] CUmemAllocationProp shareable() const {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = kHandleType;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = device_.index;
    return properties;
  }

  [[nodiscard]] size_t in_whole_pages(size_t bytes) const {
    const CUmemAllocationProp properties = shareable();
    size_t page_bytes = 0;
    MOE_EP_DRIVER(cuMemGetAllocationGranularity, &page_bytes, &properties,
                  CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    return round_up(bytes, page_bytes);
  }

  [[nodiscard]] Buffer map(const Handle& handle, size_t bytes) const {
    const auto unmap = MOE_EP_DRIVER_FUNCTION(cuMemUnmap);
    const auto free_addresses = MOE_EP_DRIVER_FUNCTION(cuMemAddressFree);
    // Unmapping need not wait for kernels, and cudaDeviceSynchronize would ruin a capture. Freeing
    // an ordinary allocation waits for them, and a capture allows it.
    const auto fence = std::make_shared<Buffer>(allocate({.device = device_, .bytes = 1}));
    CUdeviceptr address = 0;
    MOE_EP_DRIVER(cuMemAddressReserve, &address, bytes, 0, 0, 0);
    Buffer memory(reinterpret_cast<std::byte*>(address), released_on(device_, [=](void*) {
                    fence->reset();
                    unmap(address, bytes);
                    free_addresses(address, bytes);
                  }));
    MOE_EP_DRIVER(cuMemMap, address, bytes, 0, handle.value, 0);
    CUmemAccessDesc access{};
    access.location = shareable().location;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    MOE_EP_DRIVER(cuMemSetAccess, address, bytes, &access, 1);
    return memory;
  }

  Device device_;
  gpu::DeviceGuard guard_;
};

}  // namespace

std::unique_ptr<Provider> make_cuda_provider(Device device) {
  return std::make_unique<CudaProvider>(device);
}

}  // namespace moe_ep::world
