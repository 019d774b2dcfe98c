#include "layer/shared_experts.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

#include "core/cuda_device.h"
#include "core/text.h"
#include "core/views.h"
#include "formats/format.h"
#include "layer/config.h"
#include "layer/fit.h"

namespace moe_ep {
namespace layer {
namespace {

W13Order order_of(const kernels::KernelSpec& spec, const WeightPack& shared) {
  return shared.w13_order.value_or(spec.w13_order);
}

/// Whether no scale spans a cut, unless it is a whole row's.
bool can_cut(const WeightPack& shared, WeightFormat format, W13Order order, int width) {
  const formats::Matrix w2 = formats::matrices_of(shared, format, order)[1];
  const bool has_groups = w2.scales.columns > 1;
  return width % w2.block_rows == 0 && (!has_groups || width % w2.group_columns() == 0);
}

/// With 0 slots, `obstacle` says why.
struct SharedFit {
  int slots = 0;
  std::string obstacle;
};

SharedFit fit_shared(const Recipe& recipe, const MegaConfig& config, const WeightPack& shared) {
  const auto misfit = [](const auto&... parts) { return SharedFit{0, concat(parts...)}; };
  const kernels::KernelSpec& spec = recipe.spec;
  const W13Order order = order_of(spec, shared);
  const WeightFormat format = format_of(shared, order);
  const auto [w13, w2] = formats::sizes_of(shared, formats::format_info(format));
  const int width = spec.own_intermediate();
  if (w2.experts != 1) return misfit("it has ", w2.experts, " experts, and not one wide one");
  if (w2.rows != spec.own_hidden()) {
    return misfit("its hidden size is ", w2.rows, ", and theirs ", spec.own_hidden());
  }
  if (w2.columns % width != 0 || w2.columns / width >= protocol::kMaxTopK ||
      (w2.columns > width && !can_cut(shared, format, order, width))) {
    return misfit("its width of ", w2.columns, " cannot be cut into pieces of ", width);
  }
  if (!has_activation(spec, shared) || w13.gated == (spec.activation == ActivationKind::kRelu2)) {
    return misfit("it has another formula");
  }
  if ((shared.w13_bias || shared.w2_bias) && !spec.has_biases) return misfit("only it has biases");
  if (config.weights_in_place) return misfit("weights_in_place is set");
  if (spec.emulation.any() || spec.geometry.return_format != CombineRounding::kNone)
    return misfit("the layer would round its tokens or results further");
  if (recipe.may_expand) return misfit("their values decide how they are held");
  const int slots = static_cast<int>(w2.columns / width);
  if (recipe.shared_slots > 0) return {slots, {}};  // An update is converted, as any other is.
  kernels::KernelSpec alone = spec;
  alone.w13_order = order;
  alone = make_recipe(alone, shared, format, {}).spec;
  if (format != spec.weight_format || alone.encoding != spec.encoding) {
    return misfit("it is ", format, " held as ", alone.encoding, ", and they are ",
                  spec.weight_format, " held as ", spec.encoding);
  }
  return {slots, {}};
}

/// How one of a pack's tensors is dealt to the pieces.
enum class Cut : uint8_t { kRows, kHalves, kColumns, kToEach, kToFirst };

/// `source` is in host memory, and has one expert.
Tensor cut_tensor(const TensorView& source, Cut cut, int pieces) {
  Shape shape = shape_of(source);
  shape[0] = pieces;
  if (cut == Cut::kRows || cut == Cut::kHalves) shape[1] /= pieces;
  if (cut == Cut::kColumns) shape[2] /= pieces;
  const Tensor result(source.dtype, {}, shape);
  shape.resize(3, 1);
  const auto [rows, columns] = std::pair(shape[1], shape[2]);
  const auto element = static_cast<int64_t>(element_bytes(source.dtype));
  const int64_t section = cut == Cut::kHalves ? rows / 2 : rows;
  const int64_t run = source.strides[2] == 1 ? columns : 1;
  auto* to = static_cast<std::byte*>(result.view().data);
  std::memset(to, 0, extent_of(result.view()).bytes);
  for (int piece = 0; piece < (cut == Cut::kToFirst ? 1 : pieces); ++piece) {
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t from_row = cut == Cut::kRows || cut == Cut::kHalves
                                   ? (((row / section * pieces) + piece) * section) + row % section
                                   : row;
      for (int64_t column = 0; column < columns; column += run, to += run * element) {
        const int64_t from_column = column + (cut == Cut::kColumns ? piece * columns : 0);
        const int64_t from = (from_row * source.strides[1]) + (from_column * source.strides[2]);
        std::memcpy(to, static_cast<const std::byte*>(source.data) + (from * element),
                    run * element);
      }
    }
  }
  return result;
}

/// Experts on the layer's device whose results add up to that of `shared`.
OwnedWeightPack cut_expert(const kernels::KernelSpec& spec, const WeightPack& shared, int pieces,
                           Stream stream) {
  OwnedWeightPack result{shared, {}};
  const auto replace = [&](TensorView& view, Cut cut) {
    const Staging on_host(view, {});
    const Tensor parts = [&] {
      const gpu::DeviceGuard guard(view.device);
      return cut_tensor(on_host.copy(view, view.device == spec.device ? stream : nullptr), cut,
                        pieces);
    }();
    view = result.tensors.emplace_back(view.dtype, spec.device, shape_of(parts.view())).view();
    gpu::copy(spec.device, view.data, parts.view().data, extent_of(view).bytes, stream);
  };
  const bool has_halves =
      spec.activation != ActivationKind::kRelu2 && order_of(spec, shared) != W13Order::kInterleaved;
  const Cut by_rows = has_halves ? Cut::kHalves : Cut::kRows;
  WeightPack& pack = result.pack;
  replace(pack.w13, by_rows);
  replace(pack.w2, Cut::kColumns);
  for (auto* view : {&pack.w13_scale, &pack.w13_zero_point, &pack.w13_global_scale}) {
    if (*view) replace(**view, (*view)->ndim == 3 ? by_rows : Cut::kToEach);
  }
  for (auto* view : {&pack.w2_scale, &pack.w2_zero_point, &pack.w2_global_scale}) {
    if (!*view) continue;
    replace(**view, (*view)->ndim == 3 && (*view)->shape[2] > 1 ? Cut::kColumns : Cut::kToEach);
  }
  if (pack.w13_bias) replace(*pack.w13_bias, by_rows);
  if (pack.w2_bias) replace(*pack.w2_bias, Cut::kToFirst);
  return result;
}

}  // namespace

kernels::KernelSpec launch_spec(const Recipe& recipe) {
  kernels::KernelSpec spec = recipe.spec;
  protocol::Geometry& geometry = spec.geometry;
  const int slots = geometry.slots() + recipe.shared_slots;
  geometry.num_experts += recipe.shared_slots;
  geometry.spare_slots += slots - geometry.slots();
  spec.has_placement |= recipe.shared_slots > 0 && geometry.world_size > 1;
  return spec;
}

int require_shared_slots(const Recipe& recipe, const MegaConfig& config, const WeightPack& shared) {
  const auto [slots, obstacle] = fit_shared(recipe, config, shared);
  if (slots > 0) return slots;
  refuse("The shared expert cannot run with the routed ones, as ", obstacle,
         recipe.shared_slots > 0 ? ". Pass one like the layer's first."
                                 : ". Give it a layer of its own, with one rank.");
}

void require_room_for_shared(const Recipe& recipe) {
  const protocol::Geometry geometry = launch_spec(recipe).geometry;
  if (geometry.num_experts > protocol::kMaxExperts ||
      geometry.slots() * (geometry.world_size + geometry.absent_ranks) > protocol::kMaxSlots) {
    refuse("The shared expert's ", recipe.shared_slots, " slots take the layer past ",
           protocol::kMaxExperts, " experts or ", protocol::kMaxSlots,
           " slots. Give it a layer of its own, with one rank.");
  }
}

void write_shared(const Recipe& recipe, const MegaConfig& config, const WeightPack& shared,
                  PackedExperts& packed, Stream stream) {
  if (recipe.shared_slots == 0) {
    refuse("The layer was built without a shared expert. Build a new one with it.");
  }
  const int pieces = require_shared_slots(recipe, config, shared);
  if (pieces != recipe.shared_slots) {
    const int width = recipe.spec.own_intermediate();
    refuse("The shared expert has a width of ", pieces * width, ", but the layer's has ",
           recipe.shared_slots * width, ". Pass one of that width.");
  }
  Recipe own = recipe;
  own.source_format = recipe.spec.weight_format;
  own.given = recipe.shared_given;
  OwnedWeightPack cut{shared, {}};
  if (pieces > 1) cut = cut_expert(recipe.spec, shared, pieces, stream);
  cut.pack.format = format_of(shared, order_of(recipe.spec, shared));
  cut.pack.formula.reset();  // Its routes are weighted as the layer's others are.
  std::vector<int> slots(pieces);
  std::iota(slots.begin(), slots.end(), recipe.spec.geometry.slots());
  replace_experts(own, config, cut.pack, slots, packed, stream);
}

}  // namespace layer

int shared_expert_slots(const Bootstrap& bootstrap, const FleetParams& fleet,
                        const WeightPack& weights, const MegaConfig& config,
                        const WeightPack& shared) {
  const layer::Recipe recipe = layer::resolve(bootstrap, fleet, weights, config);
  const int slots = layer::fit_shared(recipe, config, shared).slots;
  return config.top_k + slots <= protocol::kMaxTopK ? slots : 0;
}

}  // namespace moe_ep
