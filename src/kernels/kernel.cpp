#include "kernels/kernel.h"

#include <algorithm>
#include <array>

#include "core/cuda_device.h"
#include "core/text.h"
#include "kernels/cpu/kernel.h"
#include "kernels/encodings/all.h"
#include "kernels/in_place.h"
#include "kernels/job.h"
#include "kernels/sm80/kernel.h"
#include "kernels/sm90/kernel.h"
#include "protocol/pull.h"
#include "world/posix.h"

namespace moe_ep::kernels {

std::span<const EncodingInfo> all_encodings() {
  static constexpr auto kInfos = []<class... All>(EncodingList<All...>) {
    return std::array{All::kInfo...};
  }(Encodings{});
  return kInfos;
}

std::string kernel_name(std::string_view family, const KernelSpec& spec) {
  constexpr std::array kStorages{"", "_in_place", "_transposed_in_place"};
  return concat(family, "_", spec.encoding, kStorages.at(static_cast<size_t>(spec.storage)));
}

WorkspaceSize workspace_size(const protocol::Geometry& geometry) {
  const protocol::Layout layout = protocol::make_layout(geometry);
  // The list is zeroed too, since a failed call drains through whatever it holds. So is the
  // hand-over, where zero means that a value has not come.
  return {.shared = layout.shared_bytes,
          .shared_zeroed = layout.ids,
          .local = layout.local_bytes,
          .local_zeroed = layout.intermediate.codes};
}

Job make_job(const KernelSpec& spec) {
  Job job;
  job.weight_layout = make_weight_layout(spec);
  job.tiling.fc1_slabs = job.weight_layout.of(Phase::kFc1).slabs;
  job.tiling.fc2_slabs = job.weight_layout.of(Phase::kFc2).slabs;
  job.activation = {.kind = spec.activation,
                    .weighting = spec.route_weighting,
                    .clamps = spec.clamp.has_value(),
                    .clamp = spec.clamp.value_or(0)};
  const WeightLayout& layout = job.weight_layout;
  job.adjusts_sums = layout.has_factors || layout.has_row_factors || layout.has_biases ||
                     spec.storage != Storage::kPacked ||
                     spec.route_weighting == RouteWeighting::kOnInput;
  job.emulation = spec.emulation;
  job.call.geometry = spec.geometry;
  job.call.rank = spec.rank;
  job.call.workers = spec.workers;
  job.call.sends_route_weights = spec.route_weighting != RouteWeighting::kInCombine;
  job.call.has_spans = spec.has_spans();
  job.call.layout = protocol::make_layout(spec.geometry);
  return job;
}

void bind_call(Job& job, const WorkspaceView& workspace, Weights weights, const Batch& batch) {
  job.weights = weights.packed;
  job.in_place = weights.in_place;
  job.call.batch = batch;
  job.call.failure = workspace.failure;
  job.call.local = workspace.local;
  std::ranges::copy(workspace.shared, std::begin(job.call.channel.blocks));
  protocol::derive_work(job.call);
  if (job.call.layout.pull_rows > 0) protocol::fit_to_ring(job.call.layout, job.tiling);
}

GpuKernel choose_gpu_kernel(Device device, int compute_capability, std::string_view request) {
  if (!request.empty() && request != "auto" && request != "portable") {
    refuse("MOE_EP_KERNEL is \"", request, "\". Set it to \"auto\" or \"portable\", or unset it.");
  }
  if (compute_capability < 80) {
    throw ArchError(
        concat("device ", device, " has compute capability ", compute_capability / 10, ".",
               compute_capability % 10,
               ", but the GPU kernels need 8.0 or later. Use an A100 or a newer GPU, or "
               "keep the weights on the CPU."));
  }
  return compute_capability == 90 && request != "portable" ? GpuKernel::kHopper
                                                           : GpuKernel::kPortable;
}

namespace {

std::unique_ptr<Kernel> make_for_storage(const KernelSpec& spec) {
  gpu::require_device(spec.device);
#ifdef MOE_EP_WITH_CUDA
  if (spec.device.type == DeviceType::kCuda) {
    const GpuKernel chosen = choose_gpu_kernel(spec.device, gpu::compute_capability(spec.device),
                                               world::environment("MOE_EP_KERNEL"));
    return chosen == GpuKernel::kHopper ? sm90::make_kernel(spec) : sm80::make_kernel(spec);
  }
#endif
  return cpu::make_kernel(spec);
}

/// bf16 weights in place may be transposed in one call and not in the next. Both kernels are loaded
/// now, since a load could stall behind a peer's call.
class EitherWay final : public Kernel {
 public:
  explicit EitherWay(KernelSpec spec)
      : first_storage_(spec.storage), first_(make_for_storage(spec)) {
    spec.storage = spec.storage == Storage::kRows ? Storage::kColumns : Storage::kRows;
    other_ = make_for_storage(spec);
  }

  [[nodiscard]] std::string name() const override { return first_->name(); }

  [[nodiscard]] protocol::Tiling& tiling() override { return first_->tiling(); }

  void launch(const WorkspaceView& workspace, Weights weights, const Batch& batch,
              Stream stream) const override {
    const bool by_rows =
        weights.in_place->of(Phase::kFc1).source.codes.first.stride == sizeof(uint16_t);
    if (by_rows == (first_storage_ == Storage::kRows)) {
      return first_->launch(workspace, weights, batch, stream);
    }
    other_->tiling() = first_->tiling();
    other_->launch(workspace, weights, batch, stream);
  }

 private:
  Storage first_storage_;
  std::unique_ptr<Kernel> first_;
  std::unique_ptr<Kernel> other_;
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec) {
  const bool may_transpose = spec.storage != Storage::kPacked && spec.encoding == Encoding::kBf16 &&
                             spec.device.type == DeviceType::kCuda;
  return may_transpose ? std::make_unique<EitherWay>(spec) : make_for_storage(spec);
}

}  // namespace moe_ep::kernels
