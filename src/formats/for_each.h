// Runs an operation over many items, from one source for the CPU and the GPU.
#pragma once

#include <cstdint>
#include <vector>

#include "core/cuda_device.h"
#include "core/host_device.h"
#include "moe_ep/errors.h"
#include "moe_ep/tensor.h"

namespace moe_ep::formats {

/// The threads that work on one item: a warp on the GPU, one thread on the CPU.
struct Team {
  int lane = 0;
  int size = 1;

  /// The largest value in the team. Every lane must call it.
  [[nodiscard]] MOE_EP_HD static uint32_t max(uint32_t value) {
#ifdef __CUDA_ARCH__
    for (int distance = 16; distance > 0; distance /= 2) {
      value = larger(value, __shfl_xor_sync(0xffffffffU, value, distance));
    }
#endif
    return value;
  }

  /// Likewise, their sum.
  [[nodiscard]] MOE_EP_HD static double sum(double value) {
#ifdef __CUDA_ARCH__
    for (int distance = 16; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(0xffffffffU, value, distance);
    }
#endif
    return value;
  }
};

/// Instantiated for each operation in for_each.cu.
template <class Operation>
void for_each_on_gpu(int64_t count, const Operation& operation, Stream stream);

/// Calls `operation(item, team)` for `count` items. A GPU must be current; the work is then queued.
template <class Operation>
void for_each(Device device, int64_t count, const Operation& operation,
              [[maybe_unused]] Stream stream) {
  if (device.type == DeviceType::kCpu) {
    for (int64_t item = 0; item < count; ++item) operation(item, Team{});
    return;
  }
#ifdef MOE_EP_WITH_CUDA
  for_each_on_gpu(count, operation, stream);
#else
  throw NotBuiltError("The weights are on a GPU, but this build has no CUDA.");
#endif
}

/// Keeps what an operation returns in its team's first lane.
template <class Operation>
struct Collect {
  Operation operation;
  typename Operation::Result* results;

  MOE_EP_HD void operator()(int64_t item, Team team) const {
    const auto result = operation(item, team);
    if (team.lane == 0) results[item] = result;
  }
};

/// As `for_each`, but waits, and returns each item's result.
template <class Operation, class Result = typename Operation::Result>
std::vector<Result> collect(Device device, int64_t count, const Operation& operation,
                            Stream stream) {
  const Tensor memory(DType::kUInt8, device, {count, int64_t{sizeof(Result)}});
  auto* found = static_cast<Result*>(memory.view().data);
  for_each(device, count, Collect<Operation>{operation, found}, stream);
  std::vector<Result> results(count);
  gpu::copy(device, results.data(), found, count * sizeof(Result), stream);
  return results;
}

}  // namespace moe_ep::formats
