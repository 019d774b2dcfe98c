// Runs the formats' operations on the GPU, one warp to an item.
#include "core/cuda_check.h"
#include "formats/for_each.h"
#include "formats/operations.h"

namespace moe_ep::formats {
namespace {

constexpr int kWarpSize = 32;
constexpr int kWarpsPerBlock = 8;
constexpr int kThreads = kWarpsPerBlock * kWarpSize;
constexpr int64_t kMaxBlocks = 1 << 16;

template <class Operation>
__global__ void __launch_bounds__(kThreads) run_items(int64_t count, Operation operation) {
  const Team team{static_cast<int>(threadIdx.x % kWarpSize), kWarpSize};
  const int64_t first = (int64_t{blockIdx.x} * kWarpsPerBlock) + (threadIdx.x / kWarpSize);
  for (int64_t item = first; item < count; item += int64_t{gridDim.x} * kWarpsPerBlock) {
    operation(item, team);
  }
}

}  // namespace

template <class Operation>
void for_each_on_gpu(int64_t count, const Operation& operation, Stream stream) {
  cudaLaunchConfig_t launch{};
  launch.gridDim =
      dim3(static_cast<unsigned>(smaller(ceil_div<int64_t>(count, kWarpsPerBlock), kMaxBlocks)));
  launch.blockDim = dim3(kThreads);
  launch.stream = static_cast<cudaStream_t>(stream);
  MOE_EP_CUDA(cudaLaunchKernelEx, &launch, run_items<Operation>, count, operation);
}

template void for_each_on_gpu(int64_t, const Collect<FindBadScale>&, Stream);
template void for_each_on_gpu(int64_t, const Collect<FindAmax>&, Stream);
template void for_each_on_gpu(int64_t, const FindScale&, Stream);
template void for_each_on_gpu(int64_t, const Collect<Encode>&, Stream);

}  // namespace moe_ep::formats
