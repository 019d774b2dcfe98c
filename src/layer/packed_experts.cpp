#include "layer/packed_experts.h"

#include <algorithm>
#include <iomanip>
#include <numeric>
#include <vector>

#include "core/cuda_device.h"
#include "core/text.h"
#include "core/views.h"
#include "formats/convert.h"
#include "formats/pack.h"
#include "layer/emulation.h"
#include "layer/fit.h"
#include "layer/shared_experts.h"

namespace moe_ep::layer {
namespace {

// MXFP8 is folded only while that moves every matrix by less than this.
constexpr double kMaxFoldError = 1e-4;

// Two roundings to bf16 move a value by less than this.
constexpr double kMaxRoundingError = 1e-2;

// Whether each code times its scale is rounded to bf16.
bool rounds_products(const kernels::KernelSpec& spec) {
  constexpr kernels::FormatSet kRounded{WeightFormat::kInt4, WeightFormat::kInt8,
                                        WeightFormat::kFp8Block};
  return kRounded.has(spec.weight_format) &&
         spec.geometry.activation_format == ActivationFormat::kBf16;
}

constexpr uintptr_t kStorageAlignment = 64;  // That of torch's host memory.

std::string figure(double error) { return concat(std::setprecision(2), error); }

// The experts on the layer's device and in its format. Those that must be copied from another GPU,
// or converted, come one at a time, so that no second copy of the weights ever exists.
class Parts {
 public:
  Parts(const Recipe& recipe, const WeightPack& source, bool singly, Stream stream)
      : source_(source), order_(recipe.spec.w13_order), singly_(singly), stream_(stream) {
    source_.format = recipe.source_format;
    WeightPack one = slice(0);
    if (source.w13.device != recipe.spec.device) {
      for (TensorView* view : formats::views_of(one)) {
        scratch_bytes_ += staging_.emplace_back(*view, recipe.spec.device).bytes();
        view->device = recipe.spec.device;
      }
    }
    if (recipe.conversion) {
      converted_ = formats::allocate(quantized_layout(one, *recipe.conversion, order_));
      for (const Tensor& tensor : converted_->tensors) {
        scratch_bytes_ += extent_of(tensor.view()).bytes;
      }
    }
  }

  /// The part that begins at expert `first`. Work on the stream may still read the last one.
  WeightPack from(int64_t first) {
    if (staging_.empty() && !converted_ && !singly_) return source_;
    WeightPack part = slice(first);
    const std::vector<TensorView*> views = formats::views_of(part);
    for (size_t i = 0; i < staging_.size(); ++i) *views[i] = staging_[i].copy(*views[i], stream_);
    if (!converted_) return part;
    error_ = std::max(error_, formats::convert(part, converted_->pack, order_, first, stream_));
    return converted_->pack;
  }

  [[nodiscard]] size_t scratch_bytes() const { return scratch_bytes_; }
  [[nodiscard]] double conversion_error() const { return error_; }

 private:
  [[nodiscard]] WeightPack slice(int64_t expert) const {
    WeightPack one = source_;
    for (TensorView* view : formats::views_of(one)) *view = slice_one(*view, expert);
    return one;
  }

  WeightPack source_;
  W13Order order_;
  bool singly_;
  Stream stream_;
  std::vector<Staging> staging_;
  std::optional<OwnedWeightPack> converted_;
  size_t scratch_bytes_ = 0;
  double error_ = 0;
};

// Why the spec's encoding may not be used for a part that begins at expert `first`.
struct Objection {
  std::string reason;
  const char* remedy;
};

std::optional<Objection> object_to(const kernels::KernelSpec& spec,
                                   const kernels::EncodingError& error, int64_t first) {
  if (!error.first_changed) return std::nullopt;
  if (rounds_products(spec) && error.relative < kMaxRoundingError) return std::nullopt;
  const bool mxfp8 = spec.weight_format == WeightFormat::kMxfp8;
  if (mxfp8 && error.relative < kMaxFoldError) return std::nullopt;
  const auto& row = *error.first_changed;
  if (info_of(spec.encoding).has_pools) {
    return Objection{concat("The weights do not fit in 12 bits: too many are 2^15 times ",
                            "smaller than their neighbours (", row.tensor, ", local expert ",
                            first + row.expert, ", near row ", row.row, ")."),
                     "Build the layer with weight_format=\"bf16\"."};
  }
  const std::string place =
      concat(row.tensor, "_scale, local expert ", first + row.expert, ", row ", row.row);
  if (spec.geometry.activation_format == ActivationFormat::kBf16) {
    return Objection{
        concat("The ", spec.weight_format, " weights do not fit the range of bf16 (", place, ")."),
        "Check the checkpoint's scales."};
  }
  constexpr const char* kRemedy = "Set activation_format=\"bf16\", which keeps them exact.";
  if (mxfp8) {
    return Objection{concat("Folding the mxfp8 scales for FP8 activations would move a matrix by ",
                            figure(error.relative), ", and the limit is ", kMaxFoldError,
                            " (its first change: ", place, ")."),
                     kRemedy};
  }
  return Objection{concat("FP8 activations would change the ", spec.weight_format,
                          " weights: the scales of 128 neighbouring channels span more than 12 "
                          "exponents (",
                          place, ")."),
                   kRemedy};
}

// Writes the source's experts to `slots` of `memory`, unless that is null. Stops at the first part
// to which there is an objection.
std::optional<Objection> pack(const Recipe& recipe, const WeightPack& source,
                              std::span<const int> slots, std::byte* memory, PackedExperts& packed,
                              Stream stream) {
  const kernels::KernelSpec& spec = recipe.spec;
  const size_t expert_bytes = kernels::packed_expert_bytes(spec);
  {
    // `stream` belongs to the layer's GPU. On another GPU, the source's is the default stream.
    const bool local = source.w13.device == spec.device;
    const gpu::DeviceGuard guard(source.w13.device);
    if (!local) gpu::synchronize(source.w13.device, nullptr);
    formats::require_valid_scales(source, recipe.source_format, local ? stream : nullptr);
  }
  const auto has_gap = [](int slot, int next) { return next != slot + 1; };
  Parts parts(recipe, source, std::ranges::adjacent_find(slots, has_gap) != slots.end(), stream);
  for (int64_t first = 0; first < source.w13.shape[0];) {
    const WeightPack part = parts.from(first);
    const kernels::EncodingError error = kernels::measure_encoding(spec, part, stream);
    if (auto objection = object_to(spec, error, first)) return objection;
    packed.packing_error = std::max(packed.packing_error, error.relative);
    if (memory != nullptr) {
      kernels::pack_weights(spec, part, memory + (slots[first] * expert_bytes), stream);
    }
    first += part.w13.shape[0];
  }
  gpu::synchronize(spec.device, stream);
  packed.scratch_bytes = parts.scratch_bytes();
  packed.conversion_error = std::max(packed.conversion_error, parts.conversion_error());
  packed.rounded_float32 |= !recipe.conversion && (source.w13.dtype == DType::kFloat32 ||
                                                   source.w2.dtype == DType::kFloat32);
  return std::nullopt;
}

void allocate_slots(const Recipe& recipe, PackedExperts& packed, Stream stream) {
  packed.bytes = launch_spec(recipe).geometry.slots() * kernels::packed_expert_bytes(recipe.spec);
  packed.memory = world::allocate({.device = recipe.spec.device,
                                   .bytes = packed.bytes,
                                   .zeroed = packed.bytes,  // The padding is saved too.
                                   .stream = stream,
                                   .what = "the packed weights",
                                   .remedy = "Spread the experts over more ranks."});
}

std::optional<Objection> pack_anew(const Recipe& recipe, const WeightPack& source,
                                   PackedExperts& packed, Stream stream) {
  allocate_slots(recipe, packed, stream);
  std::vector<int> slots(source.w13.shape[0]);
  std::iota(slots.begin(), slots.end(), 0);
  return pack(recipe, source, slots, packed.memory.get(), packed, stream);
}

Recipe replacement_recipe(const Recipe& recipe, MegaConfig config, const WeightPack& source) {
  kernels::KernelSpec spec = recipe.spec;
  require_formula(spec, source);
  spec.w13_order = source.w13_order.value_or(spec.w13_order);
  const WeightFormat given =
      formats::validate_pack(source, spec.w13_order,
                             {source.w13.shape[0], spec.own_hidden(), spec.own_intermediate(),
                              spec.activation != ActivationKind::kRelu2,
                              "as the layer's are. Pass experts of its sizes."});
  require_whole(recipe, source, given);
  if ((source.w13_bias || source.w2_bias) && !spec.has_biases) {
    refuse(
        source.w2_bias ? "w2_bias" : "w13_bias",
        " is given, but the layer was built without biases. Leave it out, or build a new layer.");
  }
  if (source.w13.device.type != spec.device.type) {
    refuse("w13 is on ", source.w13.device, ", but the layer is on ", spec.device,
           ". Move it there.");
  }
  config.weight_format = spec.weight_format;
  config.activation_format = spec.geometry.activation_format;
  return make_recipe(spec, source, given, config, /*is_update=*/true);
}

}  // namespace

PackedExperts pack_experts(Recipe& recipe, const WeightPack& source, Stream stream) {
  PackedExperts packed;
  if (recipe.spec.storage != kernels::Storage::kPacked) return packed;
  std::optional<Objection> objection = pack_anew(recipe, source, packed, stream);
  if (objection && recipe.may_expand && recipe.spec.encoding != kernels::Encoding::kBf16) {
    recipe.expand();
    packed = {.why_expanded = objection->reason};
    objection = pack_anew(recipe, source, packed, stream);
  }
  if (objection) refuse(objection->reason, " ", objection->remedy);
  return packed;
}

void replace_experts(const Recipe& recipe, const MegaConfig& config, const WeightPack& source,
                     std::span<const int> slots, PackedExperts& packed, Stream stream) {
  if (config.weights_in_place) {
    refuse(
        "update_weights was called on a layer with weights_in_place, which holds none. Write "
        "to the tensors that you pass it, or pass others.");
  }
  if (slots.empty()) return;
  const Recipe replacement = replacement_recipe(recipe, config, source);
  PackedExperts dry_run;
  if (const auto objection = pack(replacement, source, slots, nullptr, dry_run, stream)) {
    refuse(objection->reason, " ", objection->remedy);
  }
  pack(replacement, source, slots, packed.memory.get(), packed, stream);
}

PackedExperts carry_over(const Recipe& recipe, const PackedExperts& earlier,
                         std::span<const int> sources, Stream stream) {
  if (recipe.spec.storage != kernels::Storage::kPacked) return {};
  const size_t expert_bytes = kernels::packed_expert_bytes(recipe.spec);
  PackedExperts packed = earlier;
  packed.scratch_bytes = 0;
  bool stays = sources.size() * expert_bytes == earlier.bytes;
  for (int slot = 0; slot < std::ssize(sources); ++slot) {
    stays &= sources[slot] == slot || sources[slot] < 0;
  }
  if (stays) return packed;
  allocate_slots(recipe, packed, stream);
  packed.scratch_bytes = earlier.bytes;
  for (size_t slot = 0; slot < sources.size(); ++slot) {
    if (sources[slot] < 0) continue;
    gpu::copy(recipe.spec.device, packed.memory.get() + (slot * expert_bytes),
              earlier.memory.get() + (sources[slot] * expert_bytes), expert_bytes, stream);
  }
  return packed;
}

void move_experts(const kernels::KernelSpec& spec, const TensorView& storage, PackedExperts& packed,
                  Stream stream) {
  if (spec.storage != kernels::Storage::kPacked) {
    refuse("move_weights_into was called on a layer with weights_in_place, which holds none. ",
           "Leave the call out.");
  }
  const auto expert_bytes = static_cast<int64_t>(kernels::packed_expert_bytes(spec));
  const Shape shape{static_cast<int64_t>(packed.bytes) / expert_bytes, expert_bytes};
  if (storage.dtype != DType::kUInt8 || shape_of(storage) != shape ||
      storage.device != spec.device) {
    refuse("storage is ", storage.dtype, " ", shape_of(storage), " on ", storage.device,
           ". Pass uint8 ", shape, " on ", spec.device, ".");
  }
  auto* const to = static_cast<std::byte*>(storage.data);
  const auto address = reinterpret_cast<uintptr_t>(to);
  const auto present = reinterpret_cast<uintptr_t>(packed.memory.get());
  const bool overlaps = address < present + packed.bytes && present < address + packed.bytes;
  if (!is_dense(storage) || address % kStorageAlignment != 0 || overlaps) {
    refuse("storage has gaps, is not aligned to ", kStorageAlignment, " bytes, or overlaps the ",
           "weights' present place. Pass a new tensor.");
  }
  gpu::copy(spec.device, to, packed.memory.get(), packed.bytes, stream);
  packed.memory = world::Buffer(world::Buffer(), to);
}

LayerInfo describe(const Recipe& recipe, const kernels::Kernel& kernel,
                   const PackedExperts& experts) {
  const kernels::WorkspaceSize workspace = kernels::workspace_size(launch_spec(recipe).geometry);
  LayerInfo info{.kernel = kernel.name(),
                 .device = recipe.spec.device,
                 .weight_format = recipe.held_format(),
                 .activation_format = recipe.spec.geometry.activation_format,
                 .activation = recipe.spec.activation,
                 .workers = recipe.spec.workers,
                 .shared_slots = recipe.shared_slots,
                 .packed_weight_bytes = experts.bytes,
                 .workspace_bytes = workspace.shared + workspace.local};
  const WeightFormat format = recipe.spec.weight_format;
  const bool bf16 = recipe.spec.geometry.activation_format == ActivationFormat::kBf16;
  const auto note = [&](const std::string& step, double error) {
    info.notes.push_back(error == 0
                             ? concat(step, ", exactly.")
                             : concat(step, ", with a relative error of ", figure(error), "."));
  };
  info.conversion_error = experts.conversion_error;
  info.packing_error = experts.packing_error;
  if (experts.rounded_float32) info.notes.emplace_back("float32 weights are rounded to bf16.");
  if (recipe.conversion) {
    note(concat(recipe.source_format, " weights are converted to ", format), info.conversion_error);
  }
  if (rounds_products(recipe.spec)) {
    note(concat(format, " values times their scales are rounded to bf16"), info.packing_error);
  } else if (format == WeightFormat::kMxfp8 && !bf16) {
    note("mxfp8 scales are folded into block scales", info.packing_error);
  } else if (format != WeightFormat::kBf16 && recipe.spec.encoding == kernels::Encoding::kBf16) {
    note(concat(format, " weights are held in bf16"), info.packing_error);
  }
  if (!experts.why_expanded.empty()) {
    info.warning =
        concat(experts.why_expanded, " The layer holds its weights in bf16 instead, ",
               format == WeightFormat::kMxfp8 ? "at twice the size, and runs with bf16 activations"
                                              : "in a quarter more memory",
               ". Set ", recipe.plain_option(), " to ask for that.");
  }
  describe_emulation(recipe.spec.emulation, info.notes);
  return info;
}

}  // namespace moe_ep::layer
