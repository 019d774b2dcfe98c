#include "layer/recipe.h"

#include <algorithm>

#include "core/text.h"
#include "formats/matrix.h"
#include "layer/emulation.h"
#include "layer/in_place.h"

namespace moe_ep::layer {
namespace {

using kernels::Encoding;

constexpr int kWideGroup = 128;

bool runs_with(WeightFormat weights, ActivationFormat activations, bool emulates = false) {
  return std::ranges::any_of(kernels::all_encodings(), [&](const kernels::EncodingInfo& info) {
    return info.formats.has(weights) && info.activations == activations &&
           (info.has_emulation || !emulates);
  });
}

ActivationFormat usual_activations(WeightFormat weights) {
  constexpr kernels::FormatSet kFp8{WeightFormat::kFp8Block, WeightFormat::kFp8Tensor,
                                    WeightFormat::kFp8Channel, WeightFormat::kMxfp8};
  return kFp8.has(weights) ? ActivationFormat::kFp8 : ActivationFormat::kBf16;
}

WeightFormat tensors_of(WeightFormat format) {
  return format == WeightFormat::kBf16In12Bits ? WeightFormat::kBf16 : format;
}

/// Why an encoding for the spec's formats cannot hold these weights. Empty if it can.
std::string obstacle_to(const kernels::EncodingInfo& info, const kernels::KernelSpec& spec,
                        const WeightPack& layout) {
  const auto [w13, w2] = formats::matrices_of(layout, spec.weight_format, spec.w13_order);
  const int group = std::min(w13.group_columns(), w2.group_columns());
  const DType codes = layout.w13.dtype;
  if (codes != DType::kInt8 && info.codes.value_or(codes) != codes) {
    return concat("w13 is ", codes, ", and ", spec.weight_format, " weights need ",
                  info.codes.value_or(codes), " for that");
  }
  if ((layout.w13_zero_point || layout.w2_zero_point) && !info.has_zero_points) {
    return concat(layout.w13_zero_point ? "w13" : "w2", "_zero_point is given, and ",
                  spec.weight_format, " weights must be symmetric for that");
  }
  // A step has a scale for each 32 channels of gate and of up.
  const bool up_starts_a_block =
      w13.section_rows < w13.rows() || w13.interleaved || spec.activation == ActivationKind::kRelu2;
  if (spec.weight_format == WeightFormat::kFp8Block && !info.is_expanded &&
      spec.intermediate_padding > 0 && !up_starts_a_block) {
    refuse("w13_scale has blocks that span gate and up, but intermediate_size is ",
           spec.own_intermediate(), ", which is no multiple of ", protocol::kWidthMultiple,
           ". Block them apart, or set activation_format=\"bf16\".");
  }
  if (group >= info.least_group) return {};
  return concat(w13.group_columns() == group ? "w13_scale" : "w2_scale", " has groups of ", group,
                ", and ", spec.weight_format, " weights need groups of ", info.least_group,
                " for that");
}

/// The first that holds the weights, whose format runs with the spec's activations.
Encoding choose_encoding(const kernels::KernelSpec& spec, const WeightPack& layout) {
  const ActivationFormat activations = spec.geometry.activation_format;
  std::string obstacle;
  for (uint8_t place = 0; const kernels::EncodingInfo& info : kernels::all_encodings()) {
    const Encoding encoding{place++};
    if (!info.formats.has(spec.weight_format) || info.activations != activations) continue;
    obstacle = obstacle_to(info, spec, layout);
    if (obstacle.empty()) return encoding;
  }
  refuse("activation_format is ", activations, ", but ", obstacle, ". Set activation_format=\"",
         usual_activations(spec.weight_format), "\".");
}

/// The first encoding for these formats need not be the one that a layer has.
Encoding keep_encoding(const kernels::KernelSpec& spec, const WeightPack& layout) {
  const std::string obstacle = obstacle_to(info_of(spec.encoding), spec, layout);
  if (obstacle.empty()) return spec.encoding;
  refuse("The layer's weights are held as ", spec.encoding, ", but ", obstacle,
         ". Quantise them as those that it was built with, or build a new layer.");
}

}  // namespace

GivenFields given_fields(const WeightPack& weights) {
  GivenFields given{};
  std::ranges::transform(formats::kOptionalFields, given.begin(),
                         [&](const auto& field) { return (weights.*field.view).has_value(); });
  return given;
}

ActivationFormat activations_for(WeightFormat weights, const MegaConfig& config) {
  if (const auto rounding = config.emulation.activations; rounding != ActivationRounding::kNone) {
    if (runs_with(weights, ActivationFormat::kBf16, /*emulates=*/true))
      return ActivationFormat::kBf16;
    refuse("emulation.activations is ", rounding, ", which has no kernel for ", weights,
           " weights. Change weight_format.");
  }
  const ActivationFormat chosen = config.activation_format.value_or(usual_activations(weights));
  if (runs_with(weights, chosen)) return chosen;
  refuse("activation_format is ", chosen, ", but ", weights, " weights run with ",
         usual_activations(weights),
         " activations. Leave activation_format at auto, or change weight_format.");
}

Recipe make_recipe(const kernels::KernelSpec& spec, const WeightPack& weights,
                   WeightFormat source_format, const MegaConfig& config, bool is_update) {
  const WeightFormat format = config.weight_format.value_or(source_format);
  const ActivationFormat activations = activations_for(format, config);
  Recipe recipe{.spec = spec,
                .source_format = source_format,
                .given = given_fields(weights),
                .may_expand = format == WeightFormat::kBf16In12Bits ||
                              (format == WeightFormat::kMxfp8 && !config.activation_format &&
                               activations == ActivationFormat::kFp8)};
  WeightPack layout = weights;
  if (tensors_of(format) != tensors_of(source_format)) {
    Quantization& target = recipe.conversion.emplace(tensors_of(format));
    if (format == WeightFormat::kInt4 && activations == ActivationFormat::kFp8) {
      target.group_size = kWideGroup;
    }
    if (is_update) {
      const kernels::EncodingInfo& held = info_of(spec.encoding);
      if (format == WeightFormat::kInt4) target.group_size = held.least_group;
      if (held.codes && format != WeightFormat::kInt8) target.dtype = held.codes;
    }
    // The kernels that are emulated hold weights as they hold activations.
    if (format == WeightFormat::kNvfp4 && spec.emulation.is_nvfp4()) target.global_scale = false;
    if ((format == WeightFormat::kMxfp8 || format == WeightFormat::kFp8Tensor) &&
        spec.emulation.is_e5m2()) {
      target.dtype = DType::kFloat8E5M2;
    }
    layout = quantized_layout(weights, target, spec.w13_order);
  }
  const auto pad = [](int& width, int& padding) {
    const int missing = round_up(width, protocol::kWidthMultiple) - width;
    width += missing;
    padding += missing;
  };
  pad(recipe.spec.geometry.hidden, recipe.spec.hidden_padding);
  pad(recipe.spec.geometry.intermediate, recipe.spec.intermediate_padding);
  recipe.spec.weight_format = format;
  recipe.spec.geometry.activation_format = activations;
  recipe.spec.encoding = (is_update ? keep_encoding : choose_encoding)(recipe.spec, layout);
  recipe.spec.geometry.rewrites_rows = spec.emulation.rounds_activations();
  if (spec.emulation.combine != CombineRounding::kFp8Grouped) {
    recipe.spec.geometry.return_format = spec.emulation.combine;
  }
  recipe.spec.geometry.caches_weights = recipe.spec.may_cache_weights();
  require_emulable(recipe.spec);
  if (config.weights_in_place) keep_in_place(recipe, weights);
  return recipe;
}

}  // namespace moe_ep::layer
