#include "kernels/pack.h"

namespace moe_ep::kernels {
namespace {

SourceTensor source_of(const TensorView& view) {
  return {view.data, view.dtype, {view.strides[0], view.strides[1], view.strides[2]}};
}

void run(const MatrixPacker& packer, [[maybe_unused]] Device device,
         [[maybe_unused]] Stream stream) {
#ifdef MOE_EP_WITH_CUDA
  if (device.type == DeviceType::kCuda) {
    pack_on_gpu(packer, stream);
    return;
  }
#endif
  for (int64_t step = 0; step < packer.steps(); ++step) {
    for (int chunk = 0; chunk < MatrixPacker::kStepChunks; ++chunk) packer.pack(step, chunk);
  }
}

}  // namespace

size_t packed_expert_bytes(const KernelSpec& spec) {
  return make_weight_layout(spec).expert_bytes;
}

void pack_weights(const KernelSpec& spec, const WeightPack& source, std::byte* packed,
                  Stream stream) {
  const protocol::Geometry& geometry = spec.geometry;
  const WeightLayout layout = make_weight_layout(spec);
  for (const Phase phase : {Phase::kFc1, Phase::kFc2}) {
    const bool fc1 = phase == Phase::kFc1;
    const auto& scales = fc1 ? source.w13_scale : source.w2_scale;
    const int half_blocks = ceil_div(geometry.intermediate, formats::kScaleBlock);
    run({.values = source_of(fc1 ? source.w13 : source.w2),
         .scales = scales ? source_of(*scales) : SourceTensor{},
         .phase = phase,
         .format = spec.weight_format,
         .activation_format = geometry.activation_format,
         .order = spec.w13_order,
         .halves_blocked_apart = fc1 && scales && scales->shape[1] == int64_t{2} * half_blocks &&
                                 spec.w13_order != W13Order::kInterleaved,
         .experts = static_cast<int>(source.w13.shape[0]),
         .channels = fc1 ? geometry.intermediate : geometry.hidden,
         .columns = fc1 ? geometry.hidden : geometry.intermediate,
         .layout = layout.of(phase),
         .expert_bytes = layout.expert_bytes,
         .packed = packed},
        spec.device, stream);
  }
}

}  // namespace moe_ep::kernels
