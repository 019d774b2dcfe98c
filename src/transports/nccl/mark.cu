#include "core/cuda_check.h"
#include "transports/nccl/mark.h"

namespace moe_ep::transports::nccl {
namespace {

__global__ void store_word(uint32_t* word, uint32_t value) { *word = value; }

}  // namespace

void mark(uint32_t* word, uint32_t value, Stream stream) {
  void* arguments[] = {static_cast<void*>(&word), &value};
  MOE_EP_CUDA(cudaLaunchKernel, reinterpret_cast<const void*>(store_word), dim3(1), dim3(1),
              arguments, 0, static_cast<cudaStream_t>(stream));
}

}  // namespace moe_ep::transports::nccl
