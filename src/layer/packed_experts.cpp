#include "layer/packed_experts.h"

#include <vector>

#include "core/cuda_device.h"
#include "core/views.h"
#include "formats/pack.h"

namespace moe_ep::layer {
namespace {

std::vector<TensorView*> views_of(WeightPack& pack) {
  if (!pack.w13_scale || !pack.w2_scale) return {&pack.w13, &pack.w2};
  return {&pack.w13, &pack.w2, &*pack.w13_scale, &*pack.w2_scale};
}

// Gives `pack` the finite scales that the spec's format needs, and returns those it allocated.
// The codes are made later, by the packer, so no quantised copy of the weights ever exists.
std::vector<Tensor> provide_scales(const kernels::KernelSpec& spec, WeightPack& pack,
                                   Stream stream) {
  const gpu::DeviceGuard guard(pack.w13.device);
  if (format_of(pack, spec.w13_order) == spec.weight_format) {
    formats::require_finite_scales(pack, stream);
    return {};
  }
  const WeightPack layout = quantized_layout(pack, spec.weight_format, spec.w13_order);
  std::vector<Tensor> scales;
  const auto allocate = [&](const TensorView& like) {
    return scales.emplace_back(like.dtype, like.device, shape_of(like)).view();
  };
  pack.w13_scale = allocate(layout.w13_scale.value());
  pack.w2_scale = allocate(layout.w2_scale.value());
  pack.format = spec.weight_format;
  formats::find_scales(pack, spec.weight_format, spec.w13_order, stream);
  return scales;
}

// Brings the experts over from another GPU one at a time. Returns the bytes that this took.
size_t pack_from_other_gpu(const kernels::KernelSpec& spec, WeightPack source, std::byte* packed,
                           Stream stream) {
  const std::vector<TensorView*> from = views_of(source);
  std::vector<Staging> staging;
  size_t staging_bytes = 0;
  for (const TensorView* view : from) {
    staging_bytes += staging.emplace_back(slice_one(*view, 0), spec.device).bytes();
  }
  WeightPack staged = source;
  const std::vector<TensorView*> to = views_of(staged);
  for (int64_t expert = 0; expert < source.w13.shape[0]; ++expert) {
    for (size_t i = 0; i < from.size(); ++i) {
      *to[i] = staging[i].copy(slice_one(*from[i], expert), stream);
    }
    kernels::pack_weights(spec, staged, packed + (expert * kernels::packed_expert_bytes(spec)),
                          stream);
  }
  gpu::synchronize(spec.device, stream);
  return staging_bytes;
}

}  // namespace

PackedExperts pack_experts(const kernels::KernelSpec& spec, const WeightPack& source,
                           Stream stream) {
  PackedExperts packed;
  packed.bytes = source.w13.shape[0] * kernels::packed_expert_bytes(spec);
  packed.memory = world::allocate({.device = spec.device,
                                   .bytes = packed.bytes,
                                   .stream = stream,
                                   .what = "the packed weights",
                                   .remedy = "Spread the experts over more ranks."});

  // `stream` belongs to the layer's GPU. On another GPU, the source's is the default stream.
  const bool local = source.w13.device == spec.device;
  WeightPack scaled = source;
  const std::vector<Tensor> scales = provide_scales(spec, scaled, local ? stream : nullptr);
  for (const Tensor& scale : scales) packed.scratch_bytes += extent_of(scale.view()).bytes;

  if (local) {
    kernels::pack_weights(spec, scaled, packed.memory.get(), stream);
    gpu::synchronize(spec.device, stream);
  } else {
    gpu::synchronize(source.w13.device, nullptr);
    packed.scratch_bytes += pack_from_other_gpu(spec, scaled, packed.memory.get(), stream);
  }
  return packed;
}

}  // namespace moe_ep::layer
