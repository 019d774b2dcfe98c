#include "core/cuda_driver.h"

#include "core/cuda_check.h"
#include "core/text.h"

namespace moe_ep::gpu {

void* driver_entry_point(const char* name) {
  constexpr unsigned kAbiVersion = 12000;
  void* entry = nullptr;
  cudaDriverEntryPointQueryResult found = cudaDriverEntryPointSymbolNotFound;
  MOE_EP_CUDA(cudaGetDriverEntryPointByVersion, name, &entry, kAbiVersion, cudaEnableDefault,
              &found);
  if (found != cudaDriverEntryPointSuccess) {
    throw TransportError(name, CUDA_ERROR_NOT_FOUND,
                         "the NVIDIA driver lacks it. Update the driver.", "CUDA_ERROR_NOT_FOUND");
  }
  return entry;
}

void check(CUresult status, const char* function) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* detail = nullptr;
  MOE_EP_DRIVER_FUNCTION(cuGetErrorName)(status, &name);
  MOE_EP_DRIVER_FUNCTION(cuGetErrorString)(status, &detail);
  throw TransportError(function, status, detail != nullptr ? detail : "unknown error",
                       name != nullptr ? name : concat("CUresult ", static_cast<int>(status)));
}

}  // namespace moe_ep::gpu
