#include "records.h"

#include <nanobind/stl/map.h>

#include <bit>
#include <cstdint>
#include <optional>
#include <string>

#include "bound.h"
#include "formats/pack.h"
#include "moe_ep/router.h"

namespace moe_ep::python {
namespace {

int64_t read_size(nb::handle record, const char* field) {
  return read_field<int64_t>(record, field, "a positive integer");
}

std::string read_name(nb::handle record, const char* field) {
  return read_field<std::string>(record, field, "a name");
}

bool read_flag(nb::handle record, const char* field) {
  return read_field<bool>(record, field, "True or False");
}

std::optional<WeightFormat> read_format(nb::handle record, const char* field) {
  const nb::object name = nb::getattr(record, field);
  if (name.is_none()) return std::nullopt;
  return to_weight_format(name, field);
}

/// From a `Formula` or a kernel's config, in which None is the default.
Formula read_formula(nb::handle record) {
  const auto name =
      read_field<std::optional<std::string>>(record, "activation", "a name, such as \"swiglu\"");
  return {parse_activation(name.value_or("swiglu")),
          read_field<std::optional<float>>(record, "clamp", "a number or None"),
          read_field<std::optional<bool>>(record, "apply_weight_on_input", "True or False")
              .value_or(false)};
}

ExpertConstants read_constants(nb::handle record, Lender& lender) {
  return {.fc1_alpha = lender.field(record, "fc1_alpha"),
          .fc2_alpha = lender.field(record, "fc2_alpha"),
          .fc1_norm_const = lender.field(record, "fc1_norm_const")};
}

void read_arithmetic(nb::handle arithmetic, Lender& lender, MegaConfig& config) {
  const auto number = [&](const char* field) {
    return read_field<std::optional<float>>(arithmetic, field, "a number");
  };
  if (config.route_weighting != RouteWeighting::kOnInput) {
    config.route_weighting = parse_route_weighting(read_name(arithmetic, "route_weighting"));
  }
  config.emulation = {
      .activations = parse_activation_rounding(read_name(arithmetic, "activations")),
      .combine = parse_combine_rounding(read_name(arithmetic, "combine")),
      .fc1_to_bf16 = read_flag(arithmetic, "fc1_to_bf16"),
      .quantize_input = read_flag(arithmetic, "quantize_input"),
      .input_norm_const = number("input_norm_const"),
      .fc1_activation_dequant_scale = number("fc1_activation_dequant_scale"),
      .fc2_activation_dequant_scale = number("fc2_activation_dequant_scale"),
      .constants = read_constants(arithmetic, lender)};
}

nb::object export_owned(const Tensor& tensor) {
  return export_tensor(tensor.view(), owner_of(tensor));
}

}  // namespace

WeightFormat to_weight_format(nb::handle name, const char* field) {
  return parse_weight_format(convert<std::string>(name, field, "a name, such as \"bf16\""));
}

W13Order to_w13_order(nb::handle name) {
  if (name.is_none()) return W13Order::kGateUp;
  return parse_w13_order(convert<std::string>(name, "w13_order", "a name, such as \"gate_up\""));
}

SavedWeights to_saved(nb::handle layout, const nb::dict& experts, Lender& lender) {
  SavedWeights saved{.layout = convert<std::string>(layout, "layout", "a saved layout")};
  for (const auto [key, tensor] : experts) {
    const auto id = convert<int32_t>(key, "A saved expert's id", "an expert of this layer");
    saved.experts[id] = lender.view(tensor, "A saved expert");
  }
  return saved;
}

void read(nb::handle handle, Lender& /*lender*/, GivenStream& given) {
  given = {std::bit_cast<Stream>(convert<uintptr_t>(handle, "stream", "a cudaStream_t's value"))};
}

void read(nb::handle slots, Lender& /*lender*/, GivenSlots& given) {
  if (slots.is_none()) return;
  given = {convert<std::vector<int>>(slots, "slots", "a list of slots, or None")};
}

void read(nb::handle batch, Lender& lender, GivenExtras& extras) {
  if (batch.is_none()) return;
  extras.scales = lender.field(batch, "scales");
  extras.constants = read_constants(batch, lender);
  if (const nb::object weights = nb::getattr(batch, "weights", nb::none()); !weights.is_none()) {
    read(weights, lender, extras.pack);
    extras.weights = &extras.pack;
  }
  if (const nb::object router = nb::getattr(batch, "router", nb::none()); !router.is_none()) {
    extras.router = nb::cast<const Bound<BlockRouter>&>(router).core.get();
  }
}

void read(nb::handle weights, Lender& lender, WeightPack& pack) {
  pack.w13 = lender.view(weights.attr("w13"), "w13");
  pack.w2 = lender.view(weights.attr("w2"), "w2");
  for (const auto& [field, member] : formats::kOptionalFields) {
    pack.*member = lender.field(weights, field);
  }
  pack.format = read_format(weights, "format");
  if (!nb::getattr(weights, "expert_ids").is_none()) {
    pack.expert_ids = read_field<std::vector<int32_t>>(weights, "expert_ids", "integers");
    if (pack.expert_ids.empty() && pack.w13.shape[0] > 0) {
      refuse("expert_ids is empty. Pass an id for each expert, or None.");
    }
  }
  if (const nb::object order = nb::getattr(weights, "w13_order"); !order.is_none()) {
    pack.w13_order = to_w13_order(order);
  }
  if (const nb::object formula = nb::getattr(weights, "formula"); !formula.is_none()) {
    pack.formula = read_formula(formula);
  }
}

void read(nb::handle record, Lender& /*lender*/, FleetParams& params) {
  params = {.num_experts = read_size(record, "num_experts"),
            .max_tokens_per_rank = read_size(record, "max_tokens_per_rank"),
            .token_hidden_size = read_size(record, "token_hidden_size")};
}

/// From the record in core/comm/options.py.
void read(nb::handle record, Lender& /*lender*/, FleetOptions& options) {
  const auto count = [&](const char* field) {
    return read_field<std::optional<int>>(record, field, "a count below 2**31");
  };
  options = {.transport = parse_transport(read_name(record, "transport")),
             .layout = parse_dispatch_layout(read_name(record, "layout")),
             .format = parse_dispatch_format(read_name(record, "format")),
             .dtype_bytes = read_field<int>(record, "dtype_bytes", "the size of a token's values"),
             .capacity = count("topology_capacity"),
             .timeout_s = read_field<double>(record, "timeout_s", "a number of seconds"),
             .nccl_comm = std::bit_cast<void*>(
                 read_field<uintptr_t>(record, "nccl_comm", "an ncclComm_t as an integer")),
             .channels = count("channels"),
             .masks_ranks = read_flag(record, "masks_ranks")};
}

void read(nb::handle kernel_config, Lender& lender, MegaConfig& config) {
  config.intermediate_size = read_size(kernel_config, "intermediate_size");
  config.top_k = read_size(kernel_config, "top_k");
  config.weight_format = read_format(kernel_config, "weight_format");
  config.activation_format = parse_activation_format(
      read_field<std::string>(kernel_config, "activation_format", "a name, such as \"auto\""));
  const Formula formula = read_formula(kernel_config);
  config.activation = formula.activation;
  config.clamp = formula.clamp;
  if (formula.apply_weight_on_input) config.route_weighting = RouteWeighting::kOnInput;
  config.w13_order = to_w13_order(nb::getattr(kernel_config, "w13_order"));
  config.max_sms = read_field<std::optional<int>>(kernel_config, "max_sms", "a count or None");
  config.timeout_s = read_field<double>(kernel_config, "timeout_s", "a number of seconds");
  config.spare_slots = read_field<int64_t>(kernel_config, "spare_slots", "a count");
  config.batch_invariant = read_flag(kernel_config, "batch_invariant");
  const auto returns =
      read_field<std::string>(kernel_config, "combine_dtype", "\"bf16\" or \"fp8\"");
  if (returns != "bf16" && returns != "fp8") {
    refuse("combine_dtype is \"", returns, "\". Set it to \"bf16\" or \"fp8\".");
  }
  if (returns == "fp8") config.emulation.combine = CombineRounding::kFp8;
  if (nb::hasattr(kernel_config, "arithmetic")) {
    read_arithmetic(nb::getattr(kernel_config, "arithmetic"), lender, config);
  }
}

nb::dict to_python(const LayerInfo& info) {
  nb::dict facts;
  facts["kernel"] = info.kernel;
  facts["device"] = name_of(info.device);
  facts["weight_format"] = name_of(info.weight_format);
  facts["activation_format"] = name_of(info.activation_format);
  facts["activation"] = name_of(info.activation);
  facts["workers"] = info.workers;
  facts["knobs"] = info.knobs;
  facts["shared_slots"] = info.shared_slots;
  facts["packed_weight_bytes"] = info.packed_weight_bytes;
  facts["workspace_bytes"] = info.workspace_bytes;
  facts["peak_build_bytes"] = info.peak_build_bytes;
  facts["hosts"] = info.hosts;
  facts["network"] = info.network;
  facts["conversion_error"] = info.conversion_error;
  facts["packing_error"] = info.packing_error;
  facts["notes"] = info.notes;
  facts["warning"] = info.warning;
  return facts;
}

nb::tuple to_python(const SavedWeights& saved) {
  nb::dict experts;
  for (const Tensor& tensor : saved.tensors) {
    for (const auto& [id, view] : saved.experts) {
      if (view.data == tensor.view().data) experts[nb::int_(id)] = export_owned(tensor);
    }
  }
  return nb::make_tuple(saved.layout, experts);
}

nb::dict to_python(const OwnedWeightPack& values) {
  const WeightPack& pack = values.pack;
  auto tensor = values.tensors.begin();
  nb::dict tensors;
  tensors["w13"] = export_owned(*tensor++);
  tensors["w2"] = export_owned(*tensor++);
  for (const auto& [field, member] : formats::kOptionalFields) {
    if (pack.*member) tensors[field] = export_owned(*tensor++);
  }
  const Formula formula = pack.formula.value_or(Formula{});
  nb::dict fields;
  fields["tensors"] = tensors;
  fields["expert_ids"] = pack.expert_ids;
  fields["w13_order"] = name_of(pack.w13_order.value_or(W13Order::kGateUp));
  fields["formula"] =
      nb::make_tuple(name_of(formula.activation), formula.clamp, formula.apply_weight_on_input);
  return fields;
}

}  // namespace moe_ep::python
