// Makes a kernel of a step, in the one file that instantiates it.
#pragma once

#include "core/cuda_check.h"
#include "transports/launcher.h"

namespace moe_ep::transports {

struct ThreadBlock {
  using Lanes = kernels::WarpLanes;

  __device__ static int index() { return static_cast<int>(threadIdx.x); }
  __device__ static int size() { return static_cast<int>(blockDim.x); }
  __device__ static void sync() { __syncthreads(); }
  __device__ static bool any(bool vote) { return __syncthreads_or(vote ? 1 : 0) != 0; }
  __device__ static int share(int value) {
    __shared__ int shared;
    if (threadIdx.x == 0) shared = value;
    __syncthreads();
    return shared;
  }
  __device__ static int number() { return static_cast<int>(blockIdx.x); }
  __device__ static int count() { return static_cast<int>(gridDim.x); }
};

/// A step may state this, to get more registers.
template <class Step>
inline constexpr int kBlocksAnSm = 2;
template <class Step>
  requires(Step::kBlocksAnSm > 0)
inline constexpr int kBlocksAnSm<Step> = Step::kBlocksAnSm;

template <class Step>
__global__ void __launch_bounds__(Step::kThreads, kBlocksAnSm<Step>)
    run_step(const __grid_constant__ Step step) {
  step(ThreadBlock{});
}

template <class Step>
void launch_on_gpu(const Step& step, int blocks, Stream stream) {
  cudaLaunchConfig_t launch{};
  launch.gridDim = dim3(blocks);
  launch.blockDim = dim3(Step::kThreads);
  launch.stream = static_cast<cudaStream_t>(stream);
  MOE_EP_CUDA(cudaLaunchKernelEx, &launch, run_step<Step>, step);
}

template <class Step>
void load_on_gpu() {
  cudaFuncAttributes attributes{};
  MOE_EP_CUDA(cudaFuncGetAttributes, &attributes, run_step<Step>);
}

}  // namespace moe_ep::transports
