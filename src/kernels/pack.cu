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
  __shared__ alignas(kChunkBytes) std::byte memory[sizeof(Shared)];
  pass.run(static_cast<int>(blockIdx.x), Block{}, *reinterpret_cast<Shared*>(memory));
}

}  // namespace

void run_on_gpu(PackPass pass, const PackJob& job, Stream stream) {
  with_pass(pass, job, [&](const auto& chosen) {
    run_items<<<chosen.items(), kSlabThreads, 0, static_cast<cudaStream_t>(stream)>>>(chosen);
  });
  gpu::check(cudaGetLastError(), "pack_weights");
}

}  // namespace moe_ep::kernels
