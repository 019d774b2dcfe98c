#include "moe_ep/router.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/cuda_device.h"
#include "core/inputs.h"
#include "core/limits.h"
#include "core/text.h"
#include "layer/block_steps.h"
#include "layer/router_checks.h"
#include "protocol/geometry.h"
#include "transports/launcher.h"

namespace moe_ep {
namespace layer {

void check_rule(const RouterConfig& rule) {
  check_range("num_experts", rule.num_experts, ChooseExperts::kMaxExperts);
  check_range("num_groups", rule.num_groups, ChooseExperts::kMaxGroups);
  if (rule.num_experts % rule.num_groups != 0) {
    refuse("num_groups is ", rule.num_groups, ", which does not divide the ", rule.num_experts,
           " experts. Choose a number that does.");
  }
  const int group_size = rule.num_experts / rule.num_groups;
  check_range("top_groups", rule.top_groups, rule.num_groups);
  check_range("group_top_k", rule.group_top_k,
              rule.top_groups < rule.num_groups ? std::min(2, group_size) : 2);
  check_range("top_k", rule.top_k, std::min(protocol::kMaxTopK, rule.top_groups * group_size));
  if (!std::isfinite(rule.scale)) refuse("scale is ", rule.scale, ". Set it to a finite number.");
  if (!std::isfinite(rule.epsilon) || rule.epsilon < 0) {
    refuse("epsilon is ", rule.epsilon, ". Set it to 0 or a small positive number.");
  }
}

void check_router_tensor(const char* name, const TensorView& view, DType dtype, const Shape& shape,
                         Device device) {
  if (shape_of(view) != shape) {
    refuse(name, " has shape ", shape_of(view), ". Pass a tensor of shape ", shape, ".");
  }
  check_dense(name, view, std::array{dtype}, device, "router");
}

ChooseExperts::Rows check_logits(const char* name, const TensorView& view, int columns,
                                 Device device) {
  constexpr int64_t kMaxTokens = int64_t{1} << 30;
  if (view.ndim != 2 || view.shape[0] < 0 || view.shape[0] > kMaxTokens ||
      view.shape[1] != columns) {
    refuse(name, " has shape ", shape_of(view), ". Pass a tensor of shape [tokens, ", columns,
           "], with at most ", kMaxTokens, " tokens.");
  }
  TensorView unpadded = view;
  if (view.strides[0] > columns) unpadded.strides[0] = columns;
  check_dense(name, unpadded, std::array{DType::kFloat32}, device, "router");
  return {static_cast<const float*>(view.data), view.strides[0]};
}

}  // namespace layer

namespace {

using layer::check_router_tensor;
using layer::ChooseExperts;

void run_router(ChooseExperts step, Device device, const TensorView& logits,
                const std::optional<TensorView>& bias, const TensorView& ids,
                const TensorView& weights, Stream stream) {
  step.logits = layer::check_logits("logits", logits, step.rule.num_experts, device);
  const Shape routes{logits.shape[0], step.rule.top_k};
  check_router_tensor("topk_ids", ids, DType::kInt32, routes, device);
  check_router_tensor("topk_weights", weights, DType::kFloat32, routes, device);
  if (bias) check_router_tensor("bias", *bias, DType::kFloat32, {step.rule.num_experts}, device);
  const auto is_input = [&](const TensorView& view) {
    return overlap(view, logits) || (bias && overlap(view, *bias));
  };
  if (is_input(ids) || is_input(weights) || overlap(ids, weights)) {
    refuse("topk_ids or topk_weights overlaps another argument. Give each memory of its own.");
  }
  if (logits.shape[0] == 0) return;

  step.tokens = static_cast<int>(logits.shape[0]);
  step.bias = bias ? static_cast<const float*>(bias->data) : nullptr;
  step.routed = {step.given_ids == nullptr ? static_cast<int32_t*>(ids.data) : nullptr,
                 static_cast<float*>(weights.data), step.rule.top_k};
  const gpu::DeviceGuard guard(device);
  transports::Launcher(device).run_wide(layer::ChooseStep{step}, stream, step.tokens);
}

}  // namespace

Router::Router(const RouterConfig& config, Device device) : config_(config), device_(device) {
  layer::check_rule(config);
  gpu::require_device(device);
  const gpu::DeviceGuard guard(device);
  transports::Launcher(device).load<layer::ChooseStep>();
}

void Router::route(const TensorView& logits, const std::optional<TensorView>& bias,
                   const TensorView& topk_ids, const TensorView& topk_weights,
                   Stream stream) const {
  run_router({.rule = config_}, device_, logits, bias, topk_ids, topk_weights, stream);
}

void Router::weigh(const TensorView& logits, const TensorView& topk_ids,
                   const TensorView& topk_weights, Stream stream) const {
  run_router({.rule = config_, .given_ids = topk_ids.data}, device_, logits, {}, topk_ids,
             topk_weights, stream);
}

}  // namespace moe_ep
