// The names of the option enums, in the order of their values.
#include <algorithm>
#include <array>
#include <span>

#include "core/text.h"
#include "moe_ep/config.h"
#include "moe_ep/fleet.h"
#include "moe_ep/router.h"

namespace moe_ep {
namespace {

size_t index_of(const char* field, std::string_view name, std::span<const char* const> names,
                const char* other_choices = "") {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    refuse(field, " is \"", name, "\", which is unknown. Choose one of: ", other_choices,
           join(names), ".");
  }
  return found - names.begin();
}

constexpr std::array kActivationFormats{"bf16", "fp8"};

}  // namespace

/// Defines `name_of(value)` for an enum, and `parse`, whose errors name `field`.
#define MOE_EP_NAMES(Enum, value, parse, field, ...)                          \
  std::string_view name_of(Enum value) {                                      \
    return std::array{__VA_ARGS__}.at(static_cast<size_t>(value));            \
  }                                                                           \
  Enum parse(std::string_view name) {                                         \
    return static_cast<Enum>(index_of(field, name, std::array{__VA_ARGS__})); \
  }

MOE_EP_NAMES(WeightFormat, format, parse_weight_format, "weight_format", "bf16", "fp8_block",
             "fp8_tensor", "mxfp8", "mxfp4", "nvfp4", "int4", "fp8_channel", "int8", "bf16_12bit")
MOE_EP_NAMES(ActivationKind, kind, parse_activation, "activation", "swiglu", "swiglu_oai", "relu2",
             "situ", "geglu")
MOE_EP_NAMES(W13Order, order, parse_w13_order, "w13_order", "gate_up", "up_gate", "interleaved")
MOE_EP_NAMES(RouteWeighting, weighting, parse_route_weighting, "route_weighting", "in_combine",
             "before_fc2", "on_input")
MOE_EP_NAMES(ActivationRounding, rounding, parse_activation_rounding, "emulation.activations",
             "none", "fp8_e4m3", "fp8_e5m2", "mxfp8_e4m3", "mxfp8_e5m2", "nvfp4")
MOE_EP_NAMES(CombineRounding, rounding, parse_combine_rounding, "emulation.combine", "none",
             "mxfp8", "nvfp4", "fp8", "fp8_grouped")
MOE_EP_NAMES(TransportKind, kind, parse_transport, "backend", "peer", "nccl_ep", "nixl_ep")
MOE_EP_NAMES(DispatchLayout, layout, parse_dispatch_layout, "layout", "expert_major", "rank_major",
             "high_throughput")
MOE_EP_NAMES(DispatchFormat, format, parse_dispatch_format, "format", "as_given", "fp8",
             "fp8_power_of_two", "mxfp8")
MOE_EP_NAMES(Scoring, scoring, parse_scoring, "scoring", "softmax", "sigmoid", "sqrtsoftplus")
#undef MOE_EP_NAMES

std::string_view name_of(ActivationFormat format) {
  return kActivationFormats.at(static_cast<size_t>(format));
}

std::optional<ActivationFormat> parse_activation_format(std::string_view name) {
  if (name == "auto") return std::nullopt;
  return static_cast<ActivationFormat>(
      index_of("activation_format", name, kActivationFormats, "auto, "));
}

}  // namespace moe_ep
