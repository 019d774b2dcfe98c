// Calls into the CUDA driver without linking it, so that the library loads where there is none.
// For CUDA builds only.
#pragma once

#include <cuda.h>

namespace moe_ep::gpu {

/// The address of a driver function, with the signature that it had in CUDA 12.0.
[[nodiscard]] void* driver_entry_point(const char* name);

/// Throws TransportError unless `status` is success.
void check(CUresult status, const char* function);

}  // namespace moe_ep::gpu

/// A pointer to a driver function, looked up once. Not for names that cuda.h redefines as `_v2`.
#define MOE_EP_DRIVER_FUNCTION(function)                                                       \
  ([] {                                                                                        \
    static const auto entry =                                                                  \
        reinterpret_cast<decltype(&(function))>(::moe_ep::gpu::driver_entry_point(#function)); \
    return entry;                                                                              \
  }())

/// `MOE_EP_DRIVER(cuMemRelease, handle)` makes the call and checks it.
#define MOE_EP_DRIVER(function, ...) \
  ::moe_ep::gpu::check(MOE_EP_DRIVER_FUNCTION(function)(__VA_ARGS__), #function)
