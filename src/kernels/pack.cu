#include "core/cuda_check.h"
#include "kernels/pack.h"

namespace moe_ep::kernels {
namespace {

struct Block {
  template <class Body>
  MOE_EP_HD static void each([[maybe_unused]] Body body) {
#ifdef __CUDA_ARCH__
    body(static_cast<int>(threadIdx.x));
    __syncthreads();
#endif
  }
};

template <class Pass>
__global__ void __launch_bounds__(kSlabThreads, 4) run_items(const __grid_constant__ Pass pass) {
  using Shared = typename Pass::Shared;
  extern __shared__ __align__(kChunkBytes) std::byte memory[];
  pass.run(static_cast<int>(blockIdx.x), Block{}, *reinterpret_cast<Shared*>(memory));
}

}  // namespace

void run_on_gpu(PackPass pass, const PackJob& job, Stream stream) {
  with_pass(pass, job, [&]<class Pass>(const Pass& chosen) {
    constexpr int kBytes = sizeof(typename Pass::Shared);
    MOE_EP_CUDA(cudaFuncSetAttribute, reinterpret_cast<const void*>(&run_items<Pass>),
                cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
    run_items<<<chosen.items(), kSlabThreads, kBytes, static_cast<cudaStream_t>(stream)>>>(chosen);
  });
  gpu::check(cudaGetLastError(), "pack_weights");
}

}  // namespace moe_ep::kernels
