// The routers. Python allocates their results, so that those are ordinary tensors.
#include "moe_ep/router.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "bindings.h"
#include "dlpack.h"
#include "split.h"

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
                  nb::handle weights, uintptr_t stream, bool ids_given) {
  const BorrowedTensor in = borrow_tensor(logits, "logits");
  const BorrowedTensor offsets = bias.is_none() ? BorrowedTensor{} : borrow_tensor(bias, "bias");
  const BorrowedTensor chosen = borrow_tensor(ids, "topk_ids");
  const BorrowedTensor out = borrow_tensor(weights, "topk_weights");
  const auto bias_view = bias.is_none() ? std::nullopt : std::optional(offsets.view);
  // A launch may wait for room in a queue, behind a kernel that waits for another thread's rank.
  const nb::gil_scoped_release unlocked;
  if (ids_given) {
    router.weigh(in.view, chosen.view, out.view, to_stream(stream));
  } else {
    router.route(in.view, bias_view, chosen.view, out.view, to_stream(stream));
  }
}

/// Keeps the tensors of one call.
class Borrowed {
 public:
  TensorView view(nb::handle tensor, const char* name) {
    return tensors_.emplace_back(borrow_tensor(tensor, name)).view;
  }
  std::optional<TensorView> optional(nb::handle tensor, const char* name) {
    return tensor.is_none() ? std::nullopt : std::optional(view(tensor, name));
  }

 private:
  std::vector<BorrowedTensor> tensors_;
};

/// Freeing GPU memory waits for other threads' ranks, which may need the GIL.
struct BoundRouter {
  explicit BoundRouter(BlockRouter router)
      : core(std::make_unique<BlockRouter>(std::move(router))) {}
  BoundRouter(const BoundRouter&) = delete;
  BoundRouter& operator=(const BoundRouter&) = delete;
  ~BoundRouter() { turns.drop(core); }

  Turns turns;
  std::unique_ptr<BlockRouter> core;
};

void make_block_router(BoundRouter* self, const Router& rule, nb::handle weight,
                       nb::handle logit_bias, nb::handle correction_bias, nb::handle shared_gate,
                       int shared_slots, uintptr_t stream) {
  Borrowed tensors;
  const RouterWeights weights{tensors.view(weight, "weight"),
                              tensors.optional(logit_bias, "logit_bias"),
                              tensors.optional(correction_bias, "correction_bias"),
                              tensors.optional(shared_gate, "shared_gate")};
  const nb::gil_scoped_release unlocked;
  new (self)
      BoundRouter({rule.config(), weights, shared_slots, weights.weight.device, to_stream(stream)});
}

void multiply_tokens(const BoundRouter& router, nb::handle x, nb::handle products,
                     uintptr_t stream) {
  const BorrowedTensor in = borrow_tensor(x, "x");
  const BorrowedTensor out = borrow_tensor(products, "products");
  const nb::gil_scoped_release unlocked;
  router.core->multiply(in.view, out.view, to_stream(stream));
}

/// `outputs` has the routes' ids and weights, and then those of a shared expert's own layer.
void route_block(const BoundRouter& router, nb::handle x, nb::handle products, nb::handle logits,
                 nb::handle ids, nb::handle weights, const nb::list& outputs, uintptr_t stream) {
  Borrowed tensors;
  const TensorView tokens = tensors.view(x, "x");
  const GivenRouting given{tensors.optional(products, "products"),
                           tensors.optional(logits, "logits"), tensors.optional(ids, "topk_ids"),
                           tensors.optional(weights, "topk_weights")};
  const auto routes_at = [&](size_t first) {
    return Routes{tensors.view(outputs[first], "topk_ids"),
                  tensors.view(outputs[first + 1], "topk_weights")};
  };
  const Routes routes = routes_at(0);
  const auto shared = outputs.size() > 2 ? std::optional(routes_at(2)) : std::nullopt;
  const nb::gil_scoped_release unlocked;
  router.core->route(tokens, given, routes, shared, to_stream(stream));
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
      .def("__init__", &make_block_router, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg().none(), nb::arg(), nb::arg())
      .def("product_columns",
           [](const BoundRouter& router) { return router.core->product_columns(); })
      .def("multiply", &multiply_tokens)
      .def("route", &route_block, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
           nb::arg().none(), nb::arg(), nb::arg());
  module.attr("FEW_TOKENS") = BlockRouter::kFewTokens;
}

}  // namespace moe_ep::python
