#include <array>
#include <string>

#include "core/cuda_check.h"
#include "core/cuda_device.h"
#include "kernels/sm90/block.cuh"
#include "kernels/sm90/kernel.h"
#include "kernels/sm90/variant.h"
#include "moe_ep/errors.h"

namespace moe_ep::kernels::sm90 {

namespace {

constexpr int kSharedBytes = 227 * 1024;

/// With fewer stages than this, loads no longer cover their own latency.
constexpr int kWantedStages = 4;

void require_hopper(int device) {
  int major = 0;
  int minor = 0;
  MOE_EP_CUDA(cudaDeviceGetAttribute, &major, cudaDevAttrComputeCapabilityMajor, device);
  MOE_EP_CUDA(cudaDeviceGetAttribute, &minor, cudaDevAttrComputeCapabilityMinor, device);
  if (major == 9) return;
  throw ArchError("device cuda:" + std::to_string(device) + " has compute capability " +
                  std::to_string(major) + "." + std::to_string(minor) +
                  ", but the GPU kernel needs 9.0. Use a Hopper GPU (H100, H200, H800, H20), or "
                  "keep the weights on the CPU.");
}

Variant variant_for(Encoding encoding) {
  using enum Encoding;
  constexpr std::array kVariants = {&sm90::variant_for<kBf16>,
                                    &sm90::variant_for<kE4m3Blocks>,
                                    &sm90::variant_for<kE5m2Blocks>,
                                    &sm90::variant_for<kMxfp4ToBf16>,
                                    &sm90::variant_for<kNvfp4ToBf16>,
                                    &sm90::variant_for<kInt4By32ToBf16>,
                                    &sm90::variant_for<kInt4By128ToBf16>,
                                    &sm90::variant_for<kMxfp4ToFp8>,
                                    &sm90::variant_for<kInt4By128ToFp8>};
  return kVariants.at(static_cast<size_t>(encoding))();
}

/// The layer has refused every other encoding.
Variant emulating_variant_for(Encoding encoding) {
  using enum Encoding;
  if (encoding == kBf16) return sm90::emulating_variant_for<kBf16>();
  if (encoding == kMxfp4ToBf16) return sm90::emulating_variant_for<kMxfp4ToBf16>();
  if (encoding == kNvfp4ToBf16) return sm90::emulating_variant_for<kNvfp4ToBf16>();
  return sm90::emulating_variant_for<kE4m3Blocks>();
}

Params make_params(const KernelSpec& spec, const Variant& variant) {
  const protocol::Geometry& geometry = spec.geometry;
  const int table_ints =
      protocol::PlanTables::size(geometry.world_size, geometry.num_experts / geometry.world_size);
  Params params;
  params.ring_offset = round_up<int>(variant.control_bytes + table_ints * 4, kOperandAlignment);
  params.ring_bytes = kSharedBytes - params.ring_offset;
  params.job = make_job(spec);

  protocol::Tiling& tiling = params.job.tiling;
  tiling.block_step = variant.block_step;
  tiling.block_capacity = variant.most_tokens;
  while (tiling.block_capacity > variant.least_capacity &&
         kWantedStages * variant.stage_bytes(tiling.block_capacity) > params.ring_bytes) {
    tiling.block_capacity -= variant.block_step;
  }
  // A line of FP8 takes both slabs of a tile, which share its scale.
  const bool whole_lines = geometry.activation_format == ActivationFormat::kFp8;
  tiling.narrow_fc1_below = whole_lines ? 0 : spec.workers / 2;
  // Each of these three is on a plateau: see docs/kernel.md.
  tiling.narrow_tail = spec.workers / 2;
  tiling.patch_blocks = 16;
  tiling.fc2_lag_tiles = 2 * spec.workers;
  return params;
}

class HopperKernel final : public Kernel {
 public:
  explicit HopperKernel(const KernelSpec& spec)
      : variant_(spec.emulation.any() ? emulating_variant_for(spec.encoding)
                                      : variant_for(spec.encoding)),
        params_(make_params(spec, variant_)),
        encoding_(spec.encoding) {
    const gpu::DeviceGuard guard(spec.device);
    // This also loads the kernel, which at its first launch could stall behind a peer's.
    MOE_EP_CUDA(cudaFuncSetAttribute, variant_.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                kSharedBytes);
  }

  [[nodiscard]] std::string name() const override {
    return "sm90_" + std::string(name_of(encoding_));
  }

  void launch(const WorkspaceView& workspace, const std::byte* packed_weights, const Batch& batch,
              Stream stream) const override {
    Params params = params_;
    bind_call(params.job, workspace, packed_weights, batch);
    void* arguments[] = {&params};
    MOE_EP_CUDA(cudaLaunchKernel, variant_.entry, dim3(params.job.call.workers), dim3(kThreads),
                arguments, kSharedBytes, static_cast<cudaStream_t>(stream));
  }

 private:
  Variant variant_;
  Params params_;
  Encoding encoding_;
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec) {
  require_hopper(spec.device.index);
  return std::make_unique<HopperKernel>(spec);
}

}  // namespace moe_ep::kernels::sm90
