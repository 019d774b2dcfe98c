// One block of memory on each rank, mapped by all of them.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "world/buffer.h"
#include "world/rendezvous.h"

namespace moe_ep::world {

/// Collective, for ranks of any hosts. As `SymmetricMemory::workers`.
[[nodiscard]] int share_of_device(Rendezvous& rendezvous, Device device);

/// A block stays valid while any rank holds its SymmetricMemory, even if its owner has died.
/// Destruction is not collective; on a GPU it waits for the whole GPU.
class SymmetricMemory {
 public:
  /// Collective. All ranks ask for the same `bytes`, not zero, on the same type of device. No rank
  /// returns before the first `zeroed` bytes are zero on all of them.
  SymmetricMemory(Rendezvous& rendezvous, const Allocation& request);

  /// Every rank's block, as this rank addresses it. The table itself is in host memory.
  [[nodiscard]] std::span<std::byte* const> peers() const { return peers_; }

  /// "single", "host_threads", "host_memfd", "cuda_threads", "cuda_vmm" or "nvshmem".
  [[nodiscard]] const std::string& provider() const { return provider_; }

  /// This rank's share of its device's SMs or cores, such that all ranks' kernels run at once.
  [[nodiscard]] int workers() const { return workers_; }

 private:
  std::vector<Buffer> blocks_;
  std::vector<std::byte*> peers_;
  std::string provider_;
  int workers_ = 1;
};

}  // namespace moe_ep::world
