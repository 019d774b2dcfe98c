#include "core/stopwatch.h"

#ifdef MOE_EP_WITH_CUDA
#include "core/cuda_check.h"
#endif

namespace moe_ep::gpu {

void Stopwatch::lap() {
  if (device_.type == DeviceType::kCpu) return times_.push_back(std::chrono::steady_clock::now());
#ifdef MOE_EP_WITH_CUDA
  cudaEvent_t event = nullptr;
  MOE_EP_CUDA(cudaEventCreate, &event);
  events_.emplace_back(event, cudaEventDestroy);
  MOE_EP_CUDA(cudaEventRecord, event, static_cast<cudaStream_t>(stream_));
#endif
}

std::vector<double> Stopwatch::milliseconds() const {
  std::vector<double> laps;
  for (size_t i = 1; i < times_.size(); ++i) {
    laps.push_back(std::chrono::duration<double, std::milli>(times_[i] - times_[i - 1]).count());
  }
#ifdef MOE_EP_WITH_CUDA
  for (size_t i = 1; i < events_.size(); ++i) {
    auto* end = static_cast<cudaEvent_t>(events_[i].get());
    float elapsed = 0;
    MOE_EP_CUDA(cudaEventSynchronize, end);
    MOE_EP_CUDA(cudaEventElapsedTime, &elapsed, static_cast<cudaEvent_t>(events_[i - 1].get()),
                end);
    laps.push_back(elapsed);
  }
#endif
  return laps;
}

}  // namespace moe_ep::gpu
