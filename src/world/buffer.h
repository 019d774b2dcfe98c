// Owned memory on the host or on a GPU.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "moe_ep/tensor.h"

namespace moe_ep::world {

struct Allocation {
  Device device;
  size_t bytes = 0;
  size_t zeroed = 0;        ///< This many leading bytes are zero on return; the rest is undefined.
  Stream stream = nullptr;  ///< Zeroes them, and is waited for. Must not be capturing.
  std::string what{};       ///< For errors: "the workspace".
  std::string remedy{};     ///< For errors: "Lower max_tokens_per_rank."
};

/// Aligned to 256 bytes; null for zero bytes. Dropping the last copy of GPU or pinned memory waits
/// for the whole GPU.
using Buffer = std::shared_ptr<std::byte>;

/// Throws ConfigError, with both figures, if `request.bytes` is past the device's free memory.
void require_free_memory(const Allocation& request);

/// Checks free memory first. Host pages cost nothing until they are touched.
[[nodiscard]] Buffer allocate(const Allocation& request);

/// Zeroed host memory that kernels on `device` can write, at the same address.
[[nodiscard]] Buffer allocate_mapped_host(Device device, size_t bytes);

}  // namespace moe_ep::world
