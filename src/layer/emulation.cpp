#include "layer/emulation.h"

#include <array>

#include "core/cuda_device.h"
#include "core/text.h"
#include "core/views.h"

namespace moe_ep::layer {
namespace {

using kernels::emulation::kFromData;
using kernels::emulation::Rules;

// Kernels multiply by reciprocals, which must be normal numbers.
constexpr float kLeastScale = 1e-30F;
constexpr float kMostScale = 1e30F;

struct Field {
  const char* name;
  std::optional<TensorView> ExpertConstants::* view;
  const float* kernels::Batch::* pointer;
  float least;
};

constexpr std::array kFields{
    Field{"fc1_alpha", &ExpertConstants::fc1_alpha, &kernels::Batch::fc1_alpha, -kMostScale},
    Field{"fc2_alpha", &ExpertConstants::fc2_alpha, &kernels::Batch::fc2_alpha, -kMostScale},
    Field{"fc1_norm_const", &ExpertConstants::fc1_norm_const, &kernels::Batch::fc1_norm_const,
          kLeastScale},
};

void check_value(std::string_view name, float value, float least) {
  if (value >= least && value <= kMostScale) return;
  refuse(name, " is ", value, ". Set it between ", least, " and ", kMostScale, ".");
}

void check_scale(const char* name, std::optional<float> value, bool is_read, const Rules& rules) {
  if (!value) return;
  check_value(name, *value, kLeastScale);
  if (*value != 1 && !is_read) {
    refuse(name, " is ", *value, ", but activations with rounding ", rules.activations,
           " have no use for it. Leave it out.");
  }
}

int64_t local_experts(const kernels::KernelSpec& spec) { return spec.geometry.slots(); }

void check_constant(const kernels::KernelSpec& spec, const char* name, const TensorView& view) {
  if (!spec.emulation.is_nvfp4()) {
    refuse(name, " is given, but this layer's activations are not NVFP4. Leave it out.");
  }
  if (view.dtype != DType::kFloat32 || view.ndim != 1 || view.shape[0] != local_experts(spec)) {
    refuse(name, " is ", view.dtype, " ", shape_of(view), ". Pass float32 [", local_experts(spec),
           "], a value for each local expert.");
  }
  require_aligned(name, view, sizeof(float));
}

}  // namespace

Rules rules_of(const Emulation& emulation) {
  Rules rules{.activations = emulation.activations,
              .combine = emulation.combine,
              .fc1_to_bf16 = emulation.fc1_to_bf16,
              .prequantized = !emulation.quantize_input};
  const auto scale = [](std::optional<float> given, bool is_rounded_here) {
    return given.value_or(is_rounded_here ? kFromData : 1);
  };
  const bool fixed = rules.has_fixed_scale();
  rules.input_norm_const =
      scale(emulation.input_norm_const, rules.is_nvfp4() && !rules.prequantized);
  rules.fc1_input_scale =
      scale(emulation.fc1_activation_dequant_scale, fixed && !rules.prequantized);
  rules.fc2_input_scale = scale(emulation.fc2_activation_dequant_scale, fixed);
  return rules;
}

void validate_emulation(const MegaConfig& config) {
  const Rules rules = rules_of(config.emulation);
  const bool fixed = rules.has_fixed_scale();
  check_scale("input_norm_const", config.emulation.input_norm_const, rules.is_nvfp4(), rules);
  check_scale("fc1_activation_dequant_scale", config.emulation.fc1_activation_dequant_scale, fixed,
              rules);
  check_scale("fc2_activation_dequant_scale", config.emulation.fc2_activation_dequant_scale, fixed,
              rules);
  if (!rules.rounds_activations()) {
    if (!rules.fc1_to_bf16) return;
    refuse("fc1_to_bf16 is set, but emulation.activations is none. Choose a rounding there.");
  }
  if (config.activation_format == ActivationFormat::kFp8) {
    refuse("activation_format is fp8, but activations that are rounded to ", rules.activations,
           " are carried in bf16. Leave activation_format at auto.");
  }
  if (config.activation == ActivationKind::kRelu2) {
    refuse("activation is relu2, but rounding to ", rules.activations,
           " is emulated only with a gate. Choose another activation, or no emulation.");
  }
}

void require_emulable(const kernels::KernelSpec& spec) {
  const Rules& rules = spec.emulation;
  if (!rules.any()) return;
  const bool blocks = spec.weight_format == WeightFormat::kFp8Block;
  const kernels::EncodingInfo& info = info_of(spec.encoding);
  if (!info.has_emulation || (info.activations == ActivationFormat::kFp8 && !blocks)) {
    refuse("These ", spec.weight_format, " weights run as ", spec.encoding,
           ", which has no emulation. Use e4m3 fp8_block weights, or bf16 activations with "
           "bf16, fp8_tensor, mxfp8, mxfp4 or nvfp4.");
  }
  if (rules.prequantized && !rules.rounds_activations() && !blocks) {
    refuse("quantize_input is false, but this layer's tokens are bf16. Set it to true.");
  }
  if (spec.has_biases && rules.rounds_activations()) {
    refuse("w13_bias or w2_bias is given, but rounding to ", rules.activations,
           " is emulated only without biases. Leave them out, or use no emulation.");
  }
}

std::optional<TokenCodes> token_codes(const Rules& rules) {
  using enum DType;
  if (!rules.prequantized) return std::nullopt;
  const DType fp8 = rules.is_e5m2() ? kFloat8E5M2 : kFloat8E4M3;
  if (!rules.rounds_activations()) return TokenCodes{{fp8}, 1, {kFloat32}, formats::kScaleBlock, 4};
  if (rules.has_fixed_scale()) return TokenCodes{{fp8}};
  if (rules.is_nvfp4()) {
    return TokenCodes{
        {kUInt8, kFloat4E2M1x2}, 2, {kFloat8E4M3}, kernels::emulation::kNvfp4Channels};
  }
  return TokenCodes{{fp8}, 1, {kFloat8E8M0, kUInt8, kInt32}, kernels::kMxChannels};
}

void describe_emulation(const Rules& rules, std::vector<std::string>& notes) {
  if (rules.rounds_activations()) {
    notes.push_back(concat("Activations are rounded to ", rules.activations, ", carried in bf16."));
  }
  if (rules.input_norm_const == kFromData || rules.fc1_input_scale == kFromData ||
      rules.fc2_input_scale == kFromData) {
    notes.emplace_back(
        "Activation scales that were not given are chosen from each block's values.");
  }
  if (rules.combine == CombineRounding::kFp8Grouped) {
    notes.push_back(
        concat("Returned rows travel in bf16, and are rounded to ", rules.combine, "."));
  } else if (rules.combine != CombineRounding::kNone) {
    notes.push_back(concat("Returned rows travel in ", rules.combine, "."));
  }
}

Constants::Constants(const kernels::KernelSpec& spec, const ExpertConstants& given, Stream stream) {
  const int64_t experts = local_experts(spec);
  std::vector<float> values;
  for (const Field& field : kFields) {
    const std::optional<TensorView>& view = given.*field.view;
    if (!view) {
      values.insert(values.end(), experts, 1);
      continue;
    }
    check_constant(spec, field.name, *view);
    given_ = field.name;
    is_given_.at(&field - kFields.data()) = true;
    // `stream` belongs to the layer's GPU. On another, the source's is the default stream.
    const gpu::DeviceGuard guard(view->device);
    const Staging staging(*view, Device{});
    const TensorView host = staging.copy(*view, view->device == spec.device ? stream : nullptr);
    for (int64_t expert = 0; expert < experts; ++expert) {
      values.push_back(static_cast<const float*>(host.data)[expert * host.strides[0]]);
      check_value(concat(field.name, "[", expert, "]"), values.back(), field.least);
    }
  }
  if (given_ == nullptr) return;
  const Tensor& copy =
      values_.emplace(DType::kFloat32, spec.device, Shape{kFields.size(), experts});
  gpu::copy(spec.device, copy.view().data, values.data(), values.size() * sizeof(float), stream);
}

Constants Constants::regrouped(const kernels::KernelSpec& spec, Stream stream) const {
  if (given_ != nullptr) {
    refuse(given_, " is given in the config, for experts that update_topology would move. Pass ",
           "it with each call instead, or build a new layer.");
  }
  return {spec, {}, stream};
}

void Constants::bind(const kernels::KernelSpec& spec, const ExpertConstants& of_call,
                     kernels::Batch& batch) {
  for (size_t i = 0; i < kFields.size(); ++i) {
    const Field& field = kFields.at(i);
    if (const std::optional<TensorView>& view = of_call.*field.view) {
      check_constant(spec, field.name, *view);
      if (view->device != spec.device || !is_dense(*view)) {
        refuse(field.name, " is on ", view->device, " with stride ", view->strides[0],
               ". Pass a contiguous tensor on ", spec.device, ".");
      }
      batch.*field.pointer = static_cast<const float*>(view->data);
      of_calls_ = field.name;
    } else if (is_given_.at(i)) {
      batch.*field.pointer =
          static_cast<const float*>(values_->view().data) + (i * local_experts(spec));
    }
  }
}

}  // namespace moe_ep::layer
