#include "layer/saved_weights.h"

#include <cmath>
#include <iomanip>
#include <limits>

#include "core/cuda_device.h"
#include "core/text.h"
#include "core/views.h"

namespace moe_ep::layer {
namespace {

// Raise it with any change to the bytes that a packed expert has. test_state_dict.py pins those.
constexpr int kPackedVersion = 2;

void require_loadable(int32_t expert, const TensorView& view, size_t bytes, Device device) {
  const Shape shape{static_cast<int64_t>(bytes)};
  if (view.dtype != DType::kUInt8 || shape_of(view) != shape || !is_dense(view)) {
    refuse("Saved expert ", expert, " is ", view.dtype, " ", shape_of(view),
           ". Pass it as it was saved: contiguous uint8 ", shape, ".");
  }
  if (view.device != Device{} && view.device != device) {
    refuse("Saved expert ", expert, " is on ", view.device, ", but the layer is on ", device,
           ". Move it there, or to the CPU.");
  }
  require_aligned("A saved expert", view, 1);
}

/// The expert in each slot, or -1. A shared expert's pieces come last.
std::vector<int32_t> held_experts(const Recipe& recipe, const FleetParams& fleet,
                                  const Slots& slots) {
  std::vector<int32_t> held = slots.own_experts();
  for (int piece = 0; piece < recipe.shared_slots; ++piece) {
    held.push_back(static_cast<int32_t>(fleet.num_experts) + piece);
  }
  return held;
}

}  // namespace

std::string packed_layout(const Recipe& recipe, const FleetParams& fleet) {
  const kernels::KernelSpec& spec = recipe.spec;
  return concat(
      "version ", kPackedVersion, ": ", fleet.num_experts, " experts of ", spec.own_hidden(), " x ",
      spec.own_intermediate(), ", ", recipe.held_format(), " held as ", spec.encoding,
      spec.has_biases ? ", with biases, " : ", no biases, ", spec.activation, ", clamp ",
      std::setprecision(std::numeric_limits<float>::max_digits10), spec.clamp.value_or(INFINITY),
      spec.route_weighting == RouteWeighting::kOnInput ? ", weighted on input" : "",
      recipe.shared_slots > 0 ? concat(", and ", recipe.shared_slots, " shared") : "");
}

void require_own_weights(const kernels::KernelSpec& spec) {
  if (spec.storage == kernels::Storage::kPacked) return;
  refuse("The layer was built with weights_in_place, so it holds no weights. Use the tensors ",
         "that you pass it.");
}

SavedWeights save_experts(const Recipe& recipe, const FleetParams& fleet,
                          const PackedExperts& packed, const Slots& slots, Stream stream) {
  const kernels::KernelSpec& spec = recipe.spec;
  require_own_weights(spec);
  slots.require_weights();
  const size_t bytes = kernels::packed_expert_bytes(spec);
  const std::vector<int32_t> own = held_experts(recipe, fleet, slots);
  SavedWeights saved{.layout = packed_layout(recipe, fleet)};
  for (size_t slot = 0; slot < own.size(); ++slot) {
    if (own[slot] < 0) continue;
    const TensorView copy =
        saved.tensors.emplace_back(DType::kUInt8, Device{}, Shape{static_cast<int64_t>(bytes)})
            .view();
    gpu::copy(spec.device, copy.data, packed.memory.get() + (slot * bytes), bytes, stream);
    saved.experts[own[slot]] = copy;
  }
  return saved;
}

bool load_experts(const Recipe& recipe, const FleetParams& fleet, const SavedWeights& saved,
                  PackedExperts& packed, Slots& slots, Stream stream) {
  const kernels::KernelSpec& spec = recipe.spec;
  require_own_weights(spec);
  slots.require_settled();
  if (const std::string layout = packed_layout(recipe, fleet); saved.layout != layout) {
    refuse("The saved layout is \"", saved.layout, "\", but the layer's is \"", layout,
           "\". Build the layer as the saved one was, with a release of that version, or call ",
           "update_weights with the weights' source.");
  }
  const size_t bytes = kernels::packed_expert_bytes(spec);
  const std::vector<int32_t> own = held_experts(recipe, fleet, slots);
  std::vector<int> filled;
  WeightPack written;  // Only its ids count.
  for (int slot = 0; slot < std::ssize(own); ++slot) {
    if (own[slot] < 0) continue;
    const auto found = saved.experts.find(own[slot]);
    if (found == saved.experts.end()) {
      refuse("The saved weights lack expert ", own[slot], ", which this rank serves. Merge those ",
             "of all ranks, or load this rank's own after set_placement with the saved placement.");
    }
    require_loadable(own[slot], found->second, bytes, spec.device);
    if (own[slot] >= fleet.num_experts) continue;
    filled.push_back(slot);
    written.expert_ids.push_back(own[slot]);
  }
  for (size_t slot = 0; slot < own.size(); ++slot) {
    if (own[slot] < 0) continue;
    gpu::copy(spec.device, packed.memory.get() + (slot * bytes), saved.experts.at(own[slot]).data,
              bytes, stream);
  }
  slots.demand_ids();
  const bool is_update = slots.renew(filled);
  slots.mark_written(filled, written, stream);
  return is_update;
}

}  // namespace moe_ep::layer
