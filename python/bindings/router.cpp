// The routers. Python allocates their results, so that those are ordinary tensors.
#include "moe_ep/router.h"

#include <optional>
#include <string_view>

#include "bound.h"

namespace moe_ep::python {
namespace {

void make_router(Router* self, std::optional<int> gpu, int num_experts, int top_k,
                 std::string_view scoring, int num_groups, int top_groups, int group_top_k,
                 bool renormalize, float epsilon, float scale) {
  new (self) Router({.num_experts = num_experts,
                     .top_k = top_k,
                     .scoring = parse_scoring(scoring),
                     .num_groups = num_groups,
                     .top_groups = top_groups,
                     .group_top_k = group_top_k,
                     .renormalize = renormalize,
                     .epsilon = epsilon,
                     .scale = scale},
                    device_at(gpu));
}

void route_tokens(const Router& router, nb::handle logits, nb::handle bias, nb::handle ids,
                  nb::handle weights, GivenStream stream, bool ids_given) {
  Lender lender;
  const TensorView in = lender.view(logits, "logits");
  const std::optional<TensorView> offsets = lender.optional(bias, "bias");
  const TensorView chosen = lender.view(ids, "topk_ids");
  const TensorView out = lender.view(weights, "topk_weights");
  // A launch may wait for room in a queue, behind a kernel that waits for another thread's rank.
  const nb::gil_scoped_release unlocked;
  if (ids_given) {
    router.weigh(in, chosen, out, stream);
  } else {
    router.route(in, offsets, chosen, out, stream);
  }
}

/// Freeing GPU memory waits for other threads' ranks, which may need the GIL.
using BoundRouter = Bound<BlockRouter>;

void make_block_router(BoundRouter* self, const Router& rule, nb::handle weight,
                       nb::handle logit_bias, nb::handle correction_bias, nb::handle shared_gate,
                       int shared_slots, GivenStream stream, bool in_place) {
  Lender tensors;
  const RouterWeights weights{tensors.view(weight, "weight"),
                              tensors.optional(logit_bias, "logit_bias"),
                              tensors.optional(correction_bias, "correction_bias"),
                              tensors.optional(shared_gate, "shared_gate"), in_place};
  new (self) BoundRouter([&] {
    return BlockRouter(rule.config(), weights, shared_slots, weights.weight.device, stream);
  });
}

/// From None, or a tuple of the fields.
std::optional<LentWeights> lent_weights(nb::handle weights, Lender& lender) {
  if (weights.is_none()) return std::nullopt;
  return LentWeights{lender.view(weights[0], "matrix"), lender.optional(weights[1], "logit_bias"),
                     lender.optional(weights[2], "correction_bias")};
}

void multiply_tokens(const BoundRouter& router, nb::handle x, nb::handle products,
                     GivenStream stream, nb::handle lent) {
  Lender lender;
  const TensorView in = lender.view(x, "x");
  const TensorView out = lender.view(products, "products");
  const std::optional<LentWeights> weights = lent_weights(lent, lender);
  const nb::gil_scoped_release unlocked;
  router.core->multiply(in, out, stream, weights);
}

/// `outputs` has the routes' ids and weights, and then those of a shared expert's own layer.
void route_block(const BoundRouter& router, nb::handle x, nb::handle products, nb::handle logits,
                 nb::handle ids, nb::handle weights, const nb::list& outputs, GivenStream stream,
                 nb::handle lent, nb::handle is_padding) {
  Lender tensors;
  const TensorView tokens = tensors.view(x, "x");
  const GivenRouting given{
      tensors.optional(products, "products"),     tensors.optional(logits, "logits"),
      tensors.optional(ids, "topk_ids"),          tensors.optional(weights, "topk_weights"),
      tensors.optional(is_padding, "is_padding"), lent_weights(lent, tensors)};
  const auto routes_at = [&](size_t first) {
    return Routes{tensors.view(outputs[first], "topk_ids"),
                  tensors.view(outputs[first + 1], "topk_weights")};
  };
  const Routes routes = routes_at(0);
  const auto shared = outputs.size() > 2 ? std::optional(routes_at(2)) : std::nullopt;
  const nb::gil_scoped_release unlocked;
  router.core->route(tokens, given, routes, shared, stream);
}

}  // namespace

void bind_router(nb::module_& module) {
  const RouterConfig usual;
  nb::class_<Router>(module, "Router")
      .def("__init__", &make_router, nb::arg("gpu").none(), nb::arg("num_experts"),
           nb::arg("top_k"), nb::arg("scoring"), nb::arg("num_groups") = usual.num_groups,
           nb::arg("top_groups") = usual.top_groups, nb::arg("group_top_k") = usual.group_top_k,
           nb::arg("renormalize") = usual.renormalize, nb::arg("epsilon") = usual.epsilon,
           nb::arg("scale") = usual.scale, nb::call_guard<nb::gil_scoped_release>())
      .def("route", &route_tokens, nb::arg("logits"), nb::arg("bias").none(), nb::arg("topk_ids"),
           nb::arg("topk_weights"), nb::arg("stream"), nb::arg("ids_given") = false);
  nb::class_<BoundRouter>(module, "BlockRouter")
      .def("__init__", &make_block_router, nb::arg(), nb::arg(), kOrNone, kOrNone, kOrNone,
           nb::arg(), nb::arg(), nb::arg("in_place") = false)
      .def("product_columns",
           [](const BoundRouter& router) { return router.core->product_columns(); })
      .def("few_tokens", [](const BoundRouter& router) { return router.core->few_tokens(); })
      .def("multiply", &multiply_tokens, nb::arg(), nb::arg(), nb::arg(),
           nb::arg("weights") = nb::none())
      .def("route", &route_block, nb::arg(), kOrNone, kOrNone, kOrNone, kOrNone, nb::arg(),
           nb::arg(), nb::arg("weights") = nb::none(), nb::arg("is_padding") = nb::none());
}

}  // namespace moe_ep::python
