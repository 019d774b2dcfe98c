#include "layer/in_place.h"

#include <utility>

#include "core/cuda_device.h"
#include "core/text.h"
#include "formats/pack.h"
#include "layer/fit.h"

namespace moe_ep::layer {
namespace {

using kernels::Storage;

constexpr const char* kOwnACopy =
    "Build the layer without weights_in_place, so that it keeps a converted copy.";

void require_readable(const WeightPack& weights, WeightFormat format) {
  if (format != WeightFormat::kBf16 && format != WeightFormat::kFp8Block &&
      format != WeightFormat::kFp8Tensor && format != WeightFormat::kFp8Channel) {
    refuse("weights_in_place is set, but the weights are ", format,
           ", and only bf16, fp8_block, fp8_tensor and fp8_channel are read in place. ", kOwnACopy);
  }
  const DType wanted = format == WeightFormat::kBf16 ? DType::kBFloat16 : DType::kFloat8E4M3;
  for (const auto& [name, dtype] :
       {std::pair{"w13", weights.w13.dtype}, {"w2", weights.w2.dtype}}) {
    if (dtype == wanted) continue;
    refuse("weights_in_place is set, but ", name, " is ", dtype, ", and ", format,
           " weights are read in place only as ", wanted, ". ", kOwnACopy);
  }
}

void require_on_device(const kernels::KernelSpec& spec, const WeightPack& weights) {
  if (weights.w13.device == spec.device) return;
  refuse("w13 is on ", weights.w13.device, ", but the layer reads its weights in place on ",
         spec.device, ". Move them there.");
}

}  // namespace

void keep_in_place(Recipe& recipe, const WeightPack& weights) {
  kernels::KernelSpec& spec = recipe.spec;
  require_readable(weights, recipe.source_format);
  if (spec.weight_format != recipe.source_format) {
    refuse("weights_in_place is set, but weight_format is ", spec.weight_format,
           " and the weights are ", recipe.source_format, ". ", kOwnACopy);
  }
  if (spec.emulation.any()) {
    refuse("weights_in_place is set, but the kernel emulates another's rounding. ", kOwnACopy);
  }
  if (spec.weight_format != WeightFormat::kBf16 &&
      spec.geometry.activation_format == ActivationFormat::kBf16) {
    refuse("weights_in_place is set, but activation_format is bf16 and the weights are ",
           spec.weight_format, ". ", kOwnACopy);
  }
  require_on_device(spec, weights);
  spec.storage = kernels::storage_of(spec, weights);
}

std::optional<kernels::StoredWeights> weights_of_call(const Recipe& recipe, Slots& slots,
                                                      const WeightPack* weights, Stream stream) {
  const kernels::KernelSpec& spec = recipe.spec;
  if (spec.storage == Storage::kPacked) {
    if (weights == nullptr) return std::nullopt;
    refuse("weights is given, but the layer runs its own copy. Leave it out and call ",
           "update_weights, or build the layer with weights_in_place.");
  }
  if (weights == nullptr) {
    refuse("weights is missing, but the layer was built with weights_in_place. Pass this rank's ",
           "weights in every call.");
  }
  const protocol::Geometry& geometry = spec.geometry;
  const WeightFormat format =
      formats::validate_pack(*weights, spec.w13_order,
                             {geometry.slots(), geometry.hidden, geometry.intermediate,
                              spec.activation != ActivationKind::kRelu2,
                              "as the layer's are. Pass an expert for each slot."});
  if (format != spec.weight_format) {
    refuse("The weights are ", format, ", but the layer was built for ", spec.weight_format,
           ". Build a new one.");
  }
  require_readable(*weights, format);
  require_whole(recipe, *weights, format);
  require_on_device(spec, *weights);
  kernels::KernelSpec as_given = spec;
  as_given.storage = kernels::storage_of(spec, *weights);
  if ((weights->w13_bias || weights->w2_bias) &&
      spec.route_weighting == RouteWeighting::kBeforeFc2) {
    refuse("A bias is given, but route_weighting is before_fc2, which takes none. Use in_combine.");
  }
  require_fit(spec, slots, *weights);
  if (slots.has_stale()) {
    if (weights->expert_ids.empty()) {
      refuse("expert_ids is missing, but this rank's experts have changed. Pass the weights of ",
             "its row of the placement, with that row as expert_ids.");
    }
    gpu::refuse_capture("The first call after a change of experts", spec.device, stream);
    slots.mark_written(slots.choose({}, *weights), *weights, stream);
  }
  return kernels::stored_weights(as_given, *weights);
}

}  // namespace moe_ep::layer
