#include "layer/fit.h"

#include <cmath>

#include "core/text.h"

namespace moe_ep::layer {
namespace {

template <class T>
void require_equal(const char* field, const T& of_layer, const T& of_weights) {
  if (of_layer == of_weights) return;
  refuse(std::boolalpha, field, " is ", of_layer, " in the layer, but ", of_weights,
         " in the weights. Build the layer with the weights' setting, or correct the pack.");
}

float clamp_of(const Formula& formula) {
  return formula.clamp.value_or(formula.activation == ActivationKind::kSwigluOai ? kUsualOaiClamp
                                                                                 : INFINITY);
}

}  // namespace

bool has_activation(const kernels::KernelSpec& spec, const WeightPack& weights) {
  return !weights.formula || (weights.formula->activation == spec.activation &&
                              clamp_of(*weights.formula) == spec.clamp.value_or(INFINITY));
}

void require_formula(const kernels::KernelSpec& spec, const WeightPack& weights) {
  if (!weights.formula) return;
  const Formula& formula = *weights.formula;
  require_equal("activation", spec.activation, formula.activation);
  require_equal("clamp", spec.clamp.value_or(INFINITY), clamp_of(formula));
  require_equal("apply_weight_on_input", spec.route_weighting == RouteWeighting::kOnInput,
                formula.apply_weight_on_input);
}

void require_whole(const Recipe& recipe, const WeightPack& weights, WeightFormat format) {
  for (size_t i = 0; i < recipe.given.size(); ++i) {
    const auto [name, view] = formats::kOptionalFields.at(i);
    const bool is_bias = view == &WeightPack::w13_bias || view == &WeightPack::w2_bias;
    const bool is_zero_point =
        view == &WeightPack::w13_zero_point || view == &WeightPack::w2_zero_point;
    if (!recipe.given.at(i) || weights.*view || (!is_bias && format != recipe.source_format))
      continue;
    refuse(name, " is missing, but the layer was built with one. Pass it, or ",
           is_bias         ? "zeros"
           : is_zero_point ? "eights"
                           : "ones",
           " if these weights have none.");
  }
}

void require_fit(const kernels::KernelSpec& spec, const Slots& slots, const WeightPack& weights) {
  require_formula(spec, weights);
  require_equal("w13_order", spec.w13_order, weights.w13_order.value_or(spec.w13_order));
  slots.require_in_order(weights);
}

}  // namespace moe_ep::layer
