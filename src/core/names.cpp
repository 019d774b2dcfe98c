// The names of the option enums, in the order of their values.
#include <algorithm>
#include <array>

#include "core/text.h"
#include "moe_ep/config.h"
#include "moe_ep/fleet.h"

namespace moe_ep {
namespace {

using namespace std::string_view_literals;

constexpr std::array kWeightFormats{"bf16"sv,  "fp8_block"sv, "fp8_tensor"sv, "mxfp8"sv,
                                    "mxfp4"sv, "nvfp4"sv,     "int4"sv};
constexpr std::array kActivationFormats{"bf16"sv, "fp8"sv};
constexpr std::array kActivations{"swiglu"sv, "swiglu_oai"sv, "relu2"sv, "situ"sv, "geglu"sv};
constexpr std::array kW13Orders{"gate_up"sv, "up_gate"sv, "interleaved"sv};
constexpr std::array kRouteWeightings{"in_combine"sv, "before_fc2"sv, "on_input"sv};
constexpr std::array kActivationRoundings{"none"sv,       "fp8_e4m3"sv,   "fp8_e5m2"sv,
                                          "mxfp8_e4m3"sv, "mxfp8_e5m2"sv, "nvfp4"sv};
constexpr std::array kCombineRoundings{"none"sv, "mxfp8"sv, "nvfp4"sv, "fp8"sv, "fp8_grouped"sv};
constexpr std::array kTransports{"peer"sv, "nccl_ep"sv, "nixl_ep"sv};
constexpr std::array kLayouts{"expert_major"sv, "rank_major"sv, "high_throughput"sv};
constexpr std::array kDispatchFormats{"as_given"sv, "fp8"sv, "fp8_power_of_two"sv, "mxfp8"sv};

template <class Enum, size_t N>
Enum parse(const char* field, std::string_view name, const std::array<std::string_view, N>& names,
           const char* other_choices = "") {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    refuse(field, " is \"", name, "\", which is unknown. Choose one of: ", other_choices,
           join(names), ".");
  }
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

std::string_view name_of(WeightFormat format) {
  return kWeightFormats.at(static_cast<size_t>(format));
}

std::string_view name_of(ActivationFormat format) {
  return kActivationFormats.at(static_cast<size_t>(format));
}

std::string_view name_of(ActivationKind kind) { return kActivations.at(static_cast<size_t>(kind)); }

std::string_view name_of(W13Order order) { return kW13Orders.at(static_cast<size_t>(order)); }

std::string_view name_of(RouteWeighting weighting) {
  return kRouteWeightings.at(static_cast<size_t>(weighting));
}

std::string_view name_of(ActivationRounding rounding) {
  return kActivationRoundings.at(static_cast<size_t>(rounding));
}

std::string_view name_of(CombineRounding rounding) {
  return kCombineRoundings.at(static_cast<size_t>(rounding));
}

std::string_view name_of(TransportKind kind) { return kTransports.at(static_cast<size_t>(kind)); }

std::string_view name_of(DispatchLayout layout) { return kLayouts.at(static_cast<size_t>(layout)); }

std::string_view name_of(DispatchFormat format) {
  return kDispatchFormats.at(static_cast<size_t>(format));
}

TransportKind parse_transport(std::string_view name) {
  return parse<TransportKind>("backend", name, kTransports);
}

DispatchLayout parse_dispatch_layout(std::string_view name) {
  return parse<DispatchLayout>("layout", name, kLayouts);
}

DispatchFormat parse_dispatch_format(std::string_view name) {
  return parse<DispatchFormat>("format", name, kDispatchFormats);
}

ActivationRounding parse_activation_rounding(std::string_view name) {
  return parse<ActivationRounding>("emulation.activations", name, kActivationRoundings);
}

CombineRounding parse_combine_rounding(std::string_view name) {
  return parse<CombineRounding>("emulation.combine", name, kCombineRoundings);
}

WeightFormat parse_weight_format(std::string_view name) {
  return parse<WeightFormat>("weight_format", name, kWeightFormats);
}

std::optional<ActivationFormat> parse_activation_format(std::string_view name) {
  if (name == "auto") return std::nullopt;
  return parse<ActivationFormat>("activation_format", name, kActivationFormats, "auto, ");
}

ActivationKind parse_activation(std::string_view name) {
  return parse<ActivationKind>("activation", name, kActivations);
}

W13Order parse_w13_order(std::string_view name) {
  return parse<W13Order>("w13_order", name, kW13Orders);
}

RouteWeighting parse_route_weighting(std::string_view name) {
  return parse<RouteWeighting>("route_weighting", name, kRouteWeightings);
}

}  // namespace moe_ep
