#include "core/cuda_check.h"
#include "kernels/pack.h"

namespace moe_ep::kernels {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) pack_steps(const __grid_constant__ MatrixPacker packer) {
  for (int chunk = static_cast<int>(threadIdx.x); chunk < MatrixPacker::kStepChunks;
       chunk += kThreads) {
    packer.pack(blockIdx.x, chunk);
  }
}

}  // namespace

void pack_on_gpu(const MatrixPacker& packer, Stream stream) {
  pack_steps<<<static_cast<unsigned>(packer.steps()), kThreads, 0,
               static_cast<cudaStream_t>(stream)>>>(packer);
  gpu::check(cudaGetLastError(), "pack_weights");
}

}  // namespace moe_ep::kernels
