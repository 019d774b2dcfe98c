#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "core/arena.h"
#include "core/call_lock.h"
#include "core/call_order.h"
#include "core/inputs.h"
#include "core/limits.h"
#include "core/views.h"
#include "layer/block_steps.h"
#include "layer/router_checks.h"
#include "moe_ep/router.h"
#include "transports/launcher.h"
#include "world/buffer.h"

namespace moe_ep {
namespace {

using layer::check_router_tensor;
using layer::ChooseExperts;
using layer::ProductMail;
using layer::RouterProduct;

/// Row by row. `shape` has one or two dimensions.
std::vector<float> values_of(const char* name, const TensorView& view, const Shape& shape,
                             Device device, Stream stream) {
  const bool is_float = view.dtype == DType::kFloat32;
  if ((!is_float && view.dtype != DType::kBFloat16) || shape_of(view) != shape ||
      (view.device != device && view.device.type != DeviceType::kCpu)) {
    refuse(name, " is ", view.dtype, " ", shape_of(view), " on ", view.device,
           ". Pass bfloat16 or float32 ", shape, " on ", device, ".");
  }
  require_aligned(name, view, element_bytes(view.dtype));
  const Staging staging(view, {});
  const TensorView host = staging.copy(view, stream);
  const int64_t columns = shape.size() == 2 ? shape[1] : 1;
  std::vector<float> values;
  values.reserve(shape[0] * columns);
  for (int64_t row = 0; row < shape[0]; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t at = (row * host.strides[0]) + (column * host.strides[1]);
      values.push_back(is_float ? static_cast<const float*>(host.data)[at]
                                : formats::from_bf16(static_cast<const uint16_t*>(host.data)[at]));
      if (std::isfinite(values.back())) continue;
      refuse(name, " holds ", values.back(), " in row ", row, ". Pass finite weights.");
    }
  }
  return values;
}

/// As few planes as hold the values. Each takes the next eight bits of what is left.
std::vector<uint16_t> planes_of(std::vector<float> values) {
  constexpr size_t kMostPlanes = 3;
  std::vector<uint16_t> planes;
  for (bool is_left = true; is_left && planes.size() < kMostPlanes * values.size();) {
    is_left = false;
    for (float& value : values) {
      planes.push_back(static_cast<uint16_t>(formats::float_bits(value) >> 16));
      value -= formats::from_bf16(planes.back());
      is_left |= value != 0;
    }
  }
  return planes;
}

void multiply_on_cpu(const RouterProduct& product, float* products) {
  constexpr int kSums = 16;  // Each is short, and the compiler may take them together.
  for (int64_t token = 0; token < product.tokens; ++token) {
    const uint16_t* x = product.x + (token * product.hidden);
    for (int64_t row = 0; row < product.rows; ++row) {
      std::array<float, kSums> sums{};
      for (int64_t plane = 0; plane < product.planes; ++plane) {
        const uint16_t* w = product.matrix + ((plane * product.rows + row) * product.hidden);
        for (int first = 0; first < product.hidden; first += kSums) {
          for (int i = 0; i < kSums; ++i) {
            sums[i] += formats::from_bf16(x[first + i]) * formats::from_bf16(w[first + i]);
          }
        }
      }
      float& total = products[(token * product.rows) + row] = 0;
      for (const float sum : sums) total += sum;
    }
  }
}

}  // namespace

struct BlockRouter::State {
  explicit State(Device place) : device(place), launcher(place), order(place) {}

  /// `product` for these tokens.
  [[nodiscard]] RouterProduct bind(const TensorView& x,
                                   const std::optional<LentWeights>& lent) const {
    const int64_t tokens = x.ndim == 2 ? x.shape[0] : 0;
    check_router_tensor("hidden_states", x, DType::kBFloat16, {tokens, product.hidden}, device);
    require_aligned("hidden_states", x, sizeof(kernels::Bf16Chunk));
    if (tokens != 0) check_range("The number of tokens", tokens, int64_t{1} << 30);
    RouterProduct bound = product;
    bound.x = static_cast<const uint16_t*>(x.data);
    bound.tokens = static_cast<int>(tokens);
    if (lent.has_value() != (product.matrix == nullptr)) {
      refuse(lent ? "weights is given, but the router has its own. Build it with in_place."
                  : "weights is not given, but the router was built with in_place. Pass them.");
    }
    if (lent) {
      check_router_tensor("matrix", lent->matrix, DType::kBFloat16, {product.rows, product.hidden},
                          device);
      require_aligned("matrix", lent->matrix, sizeof(kernels::Bf16Chunk));
      bound.matrix = static_cast<const uint16_t*>(lent->matrix.data);
    }
    return bound;
  }

  /// `choose` for these arguments.
  [[nodiscard]] ChooseExperts bind(int tokens, const GivenRouting& given, const Routes& routes,
                                   const std::optional<Routes>& shared) const {
    const int top_k = choose.rule.top_k;
    const auto rows = [&](const char* name, const TensorView& view, int columns) {
      const ChooseExperts::Rows found = layer::check_logits(name, view, columns, device);
      if (view.shape[0] == tokens) return found;
      refuse(name, " has ", view.shape[0], " rows, but hidden_states has ", tokens,
             ". Pass one row for each token.");
    };
    const auto columns = [&](const Routes& out, int count) {
      check_router_tensor("The routes' topk_ids", out.topk_ids, DType::kInt32, {tokens, count},
                          device);
      check_router_tensor("The routes' topk_weights", out.topk_weights, DType::kFloat32,
                          {tokens, count}, device);
      return ChooseExperts::Columns{static_cast<int32_t*>(out.topk_ids.data),
                                    static_cast<float*>(out.topk_weights.data), count};
    };
    ChooseExperts step = choose;
    step.tokens = tokens;
    const auto vector = [&](const char* name, const std::optional<TensorView>& view, DType dtype,
                            int length) -> const void* {
      if (view) check_router_tensor(name, *view, dtype, {length}, device);
      return view ? view->data : nullptr;
    };
    step.is_padding =
        static_cast<const uint8_t*>(vector("is_padding", given.is_padding, DType::kBool, tokens));
    if (const auto& lent = given.weights) {
      const auto bias = [&](const char* name, const std::optional<TensorView>& view) {
        return static_cast<const float*>(
            vector(name, view, DType::kFloat32, step.rule.num_experts));
      };
      step.logit_bias = bias("logit_bias", lent->logit_bias);
      step.bias = bias("correction_bias", lent->correction_bias);
    }
    if (given.products) step.products = rows("products", *given.products, product.rows);
    if (given.logits) step.logits = rows("logits", *given.logits, choose.rule.num_experts);
    if (const auto& ids = given.topk_ids) {
      step.ids_are_int64 = ids->dtype == DType::kInt64;
      check_router_tensor("topk_ids", *ids, step.ids_are_int64 ? DType::kInt64 : DType::kInt32,
                          {tokens, top_k}, device);
      step.given_ids = ids->data;
    }
    if (const auto& weights = given.topk_weights) {
      if (!given.topk_ids || given.logits) {
        refuse(
            "topk_weights is given without topk_ids, or with logits. Pass it with topk_ids alone.");
      }
      check_router_tensor("topk_weights", *weights, DType::kFloat32, {tokens, top_k}, device);
      step.given_weights = static_cast<const float*>(weights->data);
    }
    step.routed = columns(routes, top_k + step.shared_slots);
    if (step.shared_slots > 0) {
      if (shared) refuse("shared is given, but the router has shared_slots. Leave it out.");
      step.shared = {step.routed.ids + top_k, step.routed.weights + top_k, step.routed.stride};
      step.shared_columns = step.shared_slots;
      step.first_shared_id = step.rule.num_experts;
    } else if (shared) {
      step.shared = columns(*shared, 1);
      step.shared_columns = 1;
    }
    return step;
  }

  /// Checks the arguments of a call.
  [[nodiscard]] kernels::RouterJob bind(const TensorView& x, const GivenRouting& given,
                                        const Routes& routes,
                                        const std::optional<Routes>& shared) const {
    kernels::RouterJob job{.product = bind(x, given.weights)};
    job.choose = bind(job.product.tokens, given, routes, shared);
    const auto address = [](const std::optional<TensorView>& view) {
      return view ? &*view : nullptr;
    };
    constexpr size_t kOutputs = 4;
    const std::array views{&routes.topk_ids,
                           &routes.topk_weights,
                           shared ? &shared->topk_ids : nullptr,
                           shared ? &shared->topk_weights : nullptr,
                           &x,
                           address(given.products),
                           address(given.logits),
                           address(given.topk_ids),
                           address(given.topk_weights)};
    for (size_t out = 0; out < kOutputs && views.at(out) != nullptr; ++out) {
      for (const TensorView* other : std::span(views).subspan(out + 1)) {
        if (other == nullptr || !overlap(*views.at(out), *other)) continue;
        refuse("The routes overlap another argument. Give each tensor memory of its own.");
      }
    }
    return job;
  }

  /// Past these, two launches are quicker.
  [[nodiscard]] int few_tokens() const {
    constexpr int kLongRows = 4096;
    const int most = choose.rule.num_experts > ChooseExperts::kUsualExperts ? 1
                     : product.planes * product.hidden > kLongRows          ? 2
                                                                            : mail.groups;
    return std::min(most, mail.groups) * ProductMail::kGroupTokens;
  }

  void multiply_and_choose(const kernels::RouterJob& job, Stream stream) {
    const RouterProduct& bound = job.product;
    if (bound.tokens == 0) return;
    if (bound.tokens > few_tokens()) {
      refuse("hidden_states has ", bound.tokens, " tokens, and products is not given. Past ",
             few_tokens(), " tokens, pass the result of multiply.");
    }
    if (device.type == DeviceType::kCpu) {
      std::vector<float> products(static_cast<size_t>(bound.tokens) * bound.rows);
      multiply_on_cpu(bound, products.data());
      layer::ChooseStep step{job.choose};
      step.products = {products.data(), bound.rows};
      return launcher.run(step, stream);
    }
#ifdef MOE_EP_WITH_CUDA
    const auto turn = lock.take("route");
    const bool is_eager = !gpu::is_capturing(device, stream);
    if (is_eager) order.before_call(stream);
    layer::multiply_and_choose_on_gpu(job, mail, stream);
    if (is_eager) order.after_call(stream);
#endif
  }

  Device device;
  transports::Launcher launcher;
  RouterProduct product;
  ChooseExperts choose;
  ProductMail mail;
  world::Buffer memory;  ///< One piece, since each page that a call first touches costs it time.
  CallLock lock;
  gpu::CallOrder order;
};

BlockRouter::BlockRouter(const RouterConfig& config, const RouterWeights& weights, int shared_slots,
                         Device device, Stream stream) {
  layer::check_rule(config);
  if (shared_slots < 0 || config.top_k + shared_slots > protocol::kMaxTopK) {
    refuse("shared_slots is ", shared_slots, ". Set it between 0 and ",
           protocol::kMaxTopK - config.top_k, ".");
  }
  const int64_t experts = config.num_experts;
  const int64_t hidden = weights.weight.shape[1];
  check_width("The width of the router's weight", hidden, protocol::kWidthMultiple,
              protocol::kMaxWidth);
  gpu::require_device(device);
  const gpu::DeviceGuard guard(device);
  gpu::refuse_capture("Building a router", device, stream);
  const auto read = [&](const char* name, const std::optional<TensorView>& view,
                        const Shape& shape) {
    if (!view || weights.in_place) return std::vector<float>();
    return values_of(name, *view, shape, device, stream);
  };
  std::vector<float> values = read("The router's weight", weights.weight, {experts, hidden});
  const std::vector<float> gate = read("shared_gate", weights.shared_gate, {1, hidden});
  const std::vector<float> logit_bias = read("logit_bias", weights.logit_bias, {experts});
  const std::vector<float> bias = read("correction_bias", weights.correction_bias, {experts});
  values.insert(values.end(), gate.begin(), gate.end());
  const bool has_gate = weights.shared_gate.has_value();
  const int rows = round_up(config.num_experts + (has_gate ? 1 : 0), RouterProduct::kRowMultiple);
  if (!weights.in_place) values.resize(rows * hidden);
  const std::vector<uint16_t> planes = planes_of(values);

  State& self = *(state_ = std::make_shared<State>(device));
  // Each group of tokens needs SMs of its own.
  const int groups = std::clamp(gpu::processor_count(device) / (rows / RouterProduct::kRowMultiple),
                                1, ProductMail::kMostGroups);
  Arena arena;
  arena.take(sizeof(uint64_t) * groups);
  const size_t words = arena.take(sizeof(uint64_t) * groups * ProductMail::kGroupTokens * rows);
  const size_t logit_bias_at = arena.take(logit_bias.size() * sizeof(float));
  const size_t bias_at = arena.take(bias.size() * sizeof(float));
  const size_t planes_at = arena.take(planes.size() * sizeof(uint16_t));
  self.memory = world::allocate({device, arena.size(), planes_at, stream, "the router"});
  const auto upload = [&]<class T>(const std::vector<T>& from, size_t offset) -> const T* {
    if (from.empty()) return nullptr;
    gpu::copy(device, self.memory.get() + offset, from.data(), from.size() * sizeof(T), stream);
    return reinterpret_cast<const T*>(self.memory.get() + offset);
  };
  self.mail = {reinterpret_cast<uint64_t*>(self.memory.get()),
               reinterpret_cast<uint64_t*>(self.memory.get() + words), groups};
  self.product = {.matrix = upload(planes, planes_at),
                  .planes = weights.in_place ? 1 : static_cast<int>(planes.size() / values.size()),
                  .rows = rows,
                  .hidden = static_cast<int>(hidden)};
  self.choose = {.rule = config,
                 .has_gate = has_gate,
                 .logit_bias = upload(logit_bias, logit_bias_at),
                 .bias = upload(bias, bias_at),
                 .shared_slots = shared_slots};
  self.launcher.load<layer::ChooseStep>();
#ifdef MOE_EP_WITH_CUDA
  if (device.type == DeviceType::kCuda) layer::load_block_kernels();
#endif
}

int BlockRouter::product_columns() const { return state_->product.rows; }

int BlockRouter::few_tokens() const { return state_->few_tokens(); }

bool BlockRouter::needs_products(const GivenRouting& given) const {
  return state_->choose.has_gate || !(given.logits || given.topk_weights);
}

void BlockRouter::multiply(const TensorView& hidden_states, const TensorView& products,
                           [[maybe_unused]] Stream stream,
                           const std::optional<LentWeights>& weights) const {
  const Device device = state_->device;
  const RouterProduct product = state_->bind(hidden_states, weights);
  check_router_tensor("products", products, DType::kFloat32, {product.tokens, product.rows},
                      device);
  if (overlap(products, hidden_states)) {
    refuse("products overlaps hidden_states. Give it memory of its own.");
  }
  auto* const out = static_cast<float*>(products.data);
  if (device.type == DeviceType::kCpu) return multiply_on_cpu(product, out);
#ifdef MOE_EP_WITH_CUDA
  const gpu::DeviceGuard guard(device);
  if (product.tokens > 0) layer::multiply_on_gpu(product, out, stream);
#endif
}

void BlockRouter::route(const TensorView& hidden_states, const GivenRouting& given,
                        const Routes& routes, const std::optional<Routes>& shared,
                        Stream stream) const {
  State& self = *state_;
  const kernels::RouterJob job = self.bind(hidden_states, given, routes, shared);
  if (job.product.tokens == 0) return;
  const gpu::DeviceGuard guard(self.device);
  if (!given.products && needs_products(given)) return self.multiply_and_choose(job, stream);
  self.launcher.run_wide(layer::ChooseStep{job.choose}, stream, job.product.tokens);
}

kernels::RouterJob BlockRouter::job_for(const TensorView& hidden_states,
                                        const Routes& routes) const {
  return state_->bind(hidden_states, {}, routes, {});
}

void BlockRouter::launch(const kernels::RouterJob& job, Stream stream) const {
  state_->multiply_and_choose(job, stream);
}

}  // namespace moe_ep
