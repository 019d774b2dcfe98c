// What differs between memory on the host and on a GPU.
#pragma once

#include <cstddef>
#include <string>

#include "world/buffer.h"
#include "world/posix.h"

namespace moe_ep::world {

/// Ends the error of ranks that cannot map each other's memory.
inline constexpr const char* kNetworkRemedy =
    "Or let them meet over the network: give them different hosts, by BootstrapConfig(host=...) or "
    "MOE_EP_HOST, and use the mega path, or the split path with comm=NvepConfig() or "
    "comm=NcclEpConfig().";

struct SharedBlock {
  Buffer memory;
  File file;  ///< Lets another process map it.
};

/// The memory of one device, which is current while this lives. Free memory is checked by callers.
class Provider {
 public:
  Provider() = default;
  Provider(const Provider&) = delete;
  Provider& operator=(const Provider&) = delete;
  virtual ~Provider() = default;

  [[nodiscard]] virtual size_t free_bytes() const = 0;
  [[nodiscard]] virtual Buffer allocate(const Allocation& request) const = 0;
  [[nodiscard]] virtual Buffer allocate_mapped_host(size_t bytes) const = 0;

  /// Zeroes as much of `memory` as `request` asks, and waits.
  virtual void zero(const Buffer& memory, const Allocation& request) const = 0;

  /// Lets this device address what another thread allocated on `peer_id`, a `gpu::uuid`.
  virtual void reach_thread(const std::string& peer_id) const = 0;

  [[nodiscard]] virtual SharedBlock allocate_shared(const Allocation& request) const = 0;

  /// Maps the block of `bytes` that another process made by `allocate_shared` on `peer_id`.
  [[nodiscard]] virtual Buffer map_shared(const File& file, size_t bytes,
                                          const std::string& peer_id) const = 0;
};

/// Throws if `device` cannot be used.
[[nodiscard]] std::unique_ptr<Provider> make_provider(Device device);

[[nodiscard]] std::unique_ptr<Provider> make_host_provider();

/// In CUDA builds only.
[[nodiscard]] std::unique_ptr<Provider> make_cuda_provider(Device device);

}  // namespace moe_ep::world
