// Runs steps: queued on a GPU, and to their end on the CPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>
#include <utility>

#include "core/cuda_device.h"
#include "transports/steps/block.h"

namespace moe_ep::transports {

/// Both are in launcher.cuh.
template <class Step>
void launch_on_gpu(const Step& step, int blocks, Stream stream);
template <class Step>
void load_on_gpu();

/// Stands for all the steps that launcher.cu lists.
struct FleetSteps;
template <>
void load_on_gpu<FleetSteps>();

/// The device must be current in every call.
class Launcher {
 public:
  explicit Launcher(Device device) : device_(device), processors_(gpu::processor_count(device)) {}

  /// A kernel that is loaded by its first launch could stall behind a peer's waiting one.
  template <class Step>
  void load() const {
#ifdef MOE_EP_WITH_CUDA
    if (device_.type == DeviceType::kCuda) load_on_gpu<Step>();
#endif
  }

  template <class Step>
  void run(const Step& step, Stream stream, int blocks = 1) const {
    if (device_.type == DeviceType::kCpu) return step(Solo{});
#ifdef MOE_EP_WITH_CUDA
    launch_on_gpu(step, blocks, stream);
#else
    std::ignore = std::pair(blocks, stream);
#endif
  }

  /// With a warp for each of up to `pieces` pieces of rows, as far as that keeps the GPU busier.
  template <class Step>
  void run_wide(const Step& step, Stream stream, int64_t pieces) const {
    constexpr int64_t kBlocksPerSm = 16;
    run(step, stream,
        static_cast<int>(
            std::clamp<int64_t>(ceil_div(pieces, kWideWarps), 1, kBlocksPerSm * processors_)));
  }

  /// The pieces for which `run_wide` gives each SM a block.
  [[nodiscard]] int64_t pieces_to_fill() const { return kWideWarps * processors_; }

 private:
  struct Solo {
    using Lanes = kernels::OneLane;

    static int index() { return 0; }
    static int size() { return 1; }
    static void sync() {}
    static bool any(bool vote) { return vote; }
    static int share(int value) { return value; }
    static int number() { return 0; }
    static int count() { return 1; }
  };

  Device device_;
  int processors_;
};

}  // namespace moe_ep::transports
