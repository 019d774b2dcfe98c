#include "records.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <string>

#include "formats/pack.h"

namespace moe_ep::python {
namespace {

int64_t read_size(nb::handle record, const char* field) {
  return read_field<int64_t>(record, field, "a positive integer");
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

void read_arithmetic(nb::handle arithmetic, Lender& lender, MegaConfig& config) {
  const auto name = [&](const char* field) {
    return read_field<std::string>(arithmetic, field, "a name");
  };
  const auto flag = [&](const char* field) {
    return read_field<bool>(arithmetic, field, "True or False");
  };
  const auto number = [&](const char* field) {
    return read_field<std::optional<float>>(arithmetic, field, "a number");
  };
  if (config.route_weighting != RouteWeighting::kOnInput) {
    config.route_weighting = parse_route_weighting(name("route_weighting"));
  }
  config.emulation = {.activations = parse_activation_rounding(name("activations")),
                      .combine = parse_combine_rounding(name("combine")),
                      .fc1_to_bf16 = flag("fc1_to_bf16"),
                      .quantize_input = flag("quantize_input"),
                      .input_norm_const = number("input_norm_const"),
                      .fc1_activation_dequant_scale = number("fc1_activation_dequant_scale"),
                      .fc2_activation_dequant_scale = number("fc2_activation_dequant_scale"),
                      .constants = lender.borrow_constants(arithmetic)};
}

}  // namespace

std::optional<TensorView> Lender::borrow(nb::handle record, const char* field) {
  const nb::object tensor = nb::getattr(record, field);
  if (tensor.is_none()) return std::nullopt;
  return tensors_.emplace_back(borrow_tensor(tensor, field)).view;
}

ExpertConstants Lender::borrow_constants(nb::handle record) {
  return {.fc1_alpha = borrow(record, "fc1_alpha"),
          .fc2_alpha = borrow(record, "fc2_alpha"),
          .fc1_norm_const = borrow(record, "fc1_norm_const")};
}

CallExtras Lender::borrow_extras(nb::handle batch) {
  CallExtras extras{borrow(batch, "scales"), borrow_constants(batch)};
  if (const nb::object weights = nb::getattr(batch, "weights", nb::none()); !weights.is_none()) {
    weights_ = borrow_pack(weights);
    extras.weights = &weights_.pack;
  }
  return extras;
}

WeightFormat to_weight_format(nb::handle name, const char* field) {
  return parse_weight_format(convert<std::string>(name, field, "a name, such as \"bf16\""));
}

W13Order to_w13_order(nb::handle name) {
  if (name.is_none()) return W13Order::kGateUp;
  return parse_w13_order(convert<std::string>(name, "w13_order", "a name, such as \"gate_up\""));
}

BorrowedPack borrow_pack(nb::handle weights) {
  BorrowedPack borrowed;
  const auto borrow = [&](const char* field) {
    return borrowed.tensors.emplace_back(borrow_tensor(nb::getattr(weights, field), field)).view;
  };
  borrowed.pack.w13 = borrow("w13");
  borrowed.pack.w2 = borrow("w2");
  for (const auto& [field, member] : formats::kOptionalFields) {
    if (!nb::getattr(weights, field).is_none()) borrowed.pack.*member = borrow(field);
  }
  borrowed.pack.format = read_format(weights, "format");
  if (!nb::getattr(weights, "expert_ids").is_none()) {
    borrowed.pack.expert_ids = read_field<std::vector<int32_t>>(weights, "expert_ids", "integers");
    if (borrowed.pack.expert_ids.empty() && borrowed.pack.w13.shape[0] > 0) {
      refuse("expert_ids is empty. Pass an id for each expert, or None.");
    }
  }
  if (const nb::object order = nb::getattr(weights, "w13_order"); !order.is_none()) {
    borrowed.pack.w13_order = to_w13_order(order);
  }
  if (const nb::object formula = nb::getattr(weights, "formula"); !formula.is_none()) {
    borrowed.pack.formula = read_formula(formula);
  }
  return borrowed;
}

FleetParams to_fleet_params(nb::handle params) {
  return {.num_experts = read_size(params, "num_experts"),
          .max_tokens_per_rank = read_size(params, "max_tokens_per_rank"),
          .token_hidden_size = read_size(params, "token_hidden_size")};
}

MegaConfig to_mega_config(nb::handle kernel_config, Lender& lender) {
  MegaConfig config;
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
  config.batch_invariant = read_field<bool>(kernel_config, "batch_invariant", "True or False");
  const auto returns =
      read_field<std::string>(kernel_config, "combine_dtype", "\"bf16\" or \"fp8\"");
  if (returns != "bf16" && returns != "fp8") {
    refuse("combine_dtype is \"", returns, "\". Set it to \"bf16\" or \"fp8\".");
  }
  if (returns == "fp8") config.emulation.combine = CombineRounding::kFp8;
  if (nb::hasattr(kernel_config, "arithmetic")) {
    read_arithmetic(nb::getattr(kernel_config, "arithmetic"), lender, config);
  }
  return config;
}

nb::dict to_facts(const LayerInfo& info) {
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

}  // namespace moe_ep::python
