// A kernel for each step.
#include "core/cuda_check.h"
#include "transports/launcher.h"
#include "transports/peer/masked_steps.h"
#include "transports/peer/steps.h"
#include "transports/steps/convert.h"
#include "transports/steps/send.h"
#include "transports/wired/steps.h"

namespace moe_ep::transports {
namespace {

struct ThreadBlock {
  using Lanes = kernels::WarpLanes;

  __device__ static int index() { return static_cast<int>(threadIdx.x); }
  __device__ static int size() { return static_cast<int>(blockDim.x); }
  __device__ static void sync() { __syncthreads(); }
  __device__ static bool any(bool vote) { return __syncthreads_or(vote ? 1 : 0) != 0; }
  __device__ static int number() { return static_cast<int>(blockIdx.x); }
  __device__ static int count() { return static_cast<int>(gridDim.x); }
};

template <class Step>
__global__ void __launch_bounds__(Step::kThreads, 2) run_step(const __grid_constant__ Step step) {
  step(ThreadBlock{});
}

}  // namespace

template <class Step>
void launch_on_gpu(const Step& step, int blocks, Stream stream) {
  cudaLaunchConfig_t launch{};
  launch.gridDim = dim3(blocks);
  launch.blockDim = dim3(Step::kThreads);
  launch.stream = static_cast<cudaStream_t>(stream);
  MOE_EP_CUDA(cudaLaunchKernelEx, &launch, run_step<Step>, step);
}

#define MOE_EP_FOR_EACH_STEP(APPLY)    \
  APPLY(Mark)                          \
  APPLY(Send<false>)                   \
  APPLY(Send<true>)                    \
  APPLY(Return)                        \
  APPLY(Sum<DType::kBFloat16>)         \
  APPLY(Sum<DType::kFloat16>)          \
  APPLY(Sum<DType::kFloat32>)          \
  APPLY(Convert)                       \
  APPLY(peer::Plan)                    \
  APPLY(peer::Meet)                    \
  APPLY(peer::Stage<false>)            \
  APPLY(peer::Stage<true>)             \
  APPLY(peer::Offer)                   \
  APPLY(peer::StageAndOffer<false>)    \
  APPLY(peer::StageAndOffer<true>)     \
  APPLY(peer::Pull)                    \
  APPLY(peer::Ready)                   \
  APPLY(peer::Close<DType::kBFloat16>) \
  APPLY(peer::Close<DType::kFloat16>)  \
  APPLY(peer::Close<DType::kFloat32>)  \
  APPLY(wired::Announce)               \
  APPLY(wired::Admit)                  \
  APPLY(wired::Unpack)                 \
  APPLY(wired::Seal)

#define MOE_EP_INSTANTIATE(Step) template void launch_on_gpu(const Step&, int, Stream);
MOE_EP_FOR_EACH_STEP(MOE_EP_INSTANTIATE)

void load_gpu_steps() {
  cudaFuncAttributes attributes{};
#define MOE_EP_LOAD(Step) MOE_EP_CUDA(cudaFuncGetAttributes, &attributes, run_step<Step>);
  MOE_EP_FOR_EACH_STEP(MOE_EP_LOAD)
}

}  // namespace moe_ep::transports
