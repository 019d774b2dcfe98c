// From the kernels' layout back to values, on the host.
#include <cstring>

#include "core/cuda_device.h"
#include "core/text.h"
#include "formats/pack.h"
#include "kernels/pack.h"
#include "layer/saved_weights.h"

namespace moe_ep::layer {
namespace {

float float_at(const std::byte* floats, int index) {
  float value = 0;
  std::memcpy(&value, floats + (index * sizeof(float)), sizeof(value));
  return value;
}

/// Expands each step as a kernel would. `job` only tells which row of `values` a slab's row is.
template <class Codec>
void expand_matrix(const kernels::PackJob& job, const std::byte* expert, float* values,
                   float* biases) {
  const kernels::MatrixLayout& matrix = job.matrix();
  const int columns = job.source.columns();
  for (int slab = 0; slab < matrix.slabs; ++slab) {
    std::array<int64_t, kernels::kSlabRows> rows{};
    std::array<double, kernels::kSlabRows> factors{};
    for (int row = 0; row < kernels::kSlabRows; ++row) {
      rows[row] = job.source_row(slab, row);
      const int octet = kernels::SlabRow::of(row).octet;
      factors[row] = job.layout.has_factors ? float_at(expert + matrix.factors, octet) : 1;
      if (job.layout.has_row_factors) factors[row] = *matrix.row_factor(expert, slab, row);
      if (biases == nullptr || rows[row] < 0) continue;
      biases[rows[row]] = float_at(expert + matrix.biases, slab * kernels::kSlabRows + row);
    }
    for (int step = 0; step < matrix.steps; ++step) {
      const auto packed = kernels::PackedStep::at(job.layout, expert, job.phase, slab, step);
      for (int thread = 0; thread < kernels::kSlabThreads; ++thread) {
        Codec::expand(packed, thread, [&](int row, int channel, float value) {
          const int column = step * Codec::kChannels + channel;
          if (rows[row] < 0 || column >= columns) return;
          values[rows[row] * columns + column] =
              static_cast<float>(double{value} * Codec::row_scale(packed, row) * factors[row]);
        });
      }
    }
  }
}

/// Fills entry `index` of `values` and `biases`, which are dense.
void read_matrix(const kernels::KernelSpec& spec, kernels::Phase phase, const std::byte* expert,
                 int64_t index, const TensorView& values, const std::optional<TensorView>& biases) {
  kernels::PackJob job{
      .layout = kernels::make_weight_layout(spec),
      .phase = phase,
      .activation_format = spec.geometry.activation_format,
      .order = W13Order::kGateUp,
      .has_gate = phase == kernels::Phase::kFc1 && spec.activation != ActivationKind::kRelu2};
  job.source.codes.rows = static_cast<int>(values.shape[1]);
  job.source.codes.columns = static_cast<int>(values.shape[2]);
  const auto entry = [&](const TensorView& view) {
    return static_cast<float*>(view.data) + (index * view.strides[0]);
  };
  kernels::with_encoding(spec.encoding, [&]<class Chosen>(Chosen) {
    expand_matrix<typename Chosen::Codec>(job, expert, entry(values),
                                          biases ? entry(*biases) : nullptr);
  });
}

OwnedWeightPack allocate_values(const kernels::KernelSpec& spec, int64_t experts) {
  const auto floats = [](const Shape& shape) {
    return dense_view(nullptr, DType::kFloat32, {}, shape);
  };
  const int64_t hidden = spec.geometry.hidden;
  const int64_t width = spec.geometry.intermediate;
  const int64_t rows = spec.activation == ActivationKind::kRelu2 ? width : 2 * width;
  WeightPack layout{.w13 = floats({experts, rows, hidden}), .w2 = floats({experts, hidden, width})};
  if (spec.has_biases) {
    layout.w13_bias = floats({experts, rows});
    layout.w2_bias = floats({experts, hidden});
  }
  OwnedWeightPack values = formats::allocate(layout);
  values.pack.w13_order = W13Order::kGateUp;
  values.pack.formula = {spec.activation, spec.clamp,
                         spec.route_weighting == RouteWeighting::kOnInput};
  return values;
}

}  // namespace

OwnedWeightPack read_experts(const kernels::KernelSpec& spec, const PackedExperts& packed,
                             const Slots& slots, std::span<const int> chosen, Stream stream) {
  require_own_weights(spec);
  slots.require_weights();
  const std::vector<int32_t> own = slots.own_experts();
  std::vector<int> wanted(chosen.begin(), chosen.end());
  for (int slot = 0; chosen.empty() && slot < std::ssize(own); ++slot) {
    if (own[slot] >= 0) wanted.push_back(slot);
  }
  for (const int slot : wanted) {
    if (slot >= 0 && slot < std::ssize(own) && own[slot] >= 0) continue;
    refuse("slots holds ", slot, ". Name slots from 0 to ", own.size() - 1, " that are not empty.");
  }
  OwnedWeightPack values = allocate_values(spec, std::ssize(wanted));
  WeightPack& pack = values.pack;
  const size_t bytes = kernels::packed_expert_bytes(spec);
  const world::Buffer expert = world::allocate({.device = {}, .bytes = bytes});
  for (int64_t index = 0; const int slot : wanted) {
    gpu::copy(spec.device, expert.get(), packed.memory.get() + (slot * bytes), bytes, stream);
    read_matrix(spec, kernels::Phase::kFc1, expert.get(), index, pack.w13, pack.w13_bias);
    read_matrix(spec, kernels::Phase::kFc2, expert.get(), index++, pack.w2, pack.w2_bias);
    pack.expert_ids.push_back(own[slot]);
  }
  return values;
}

}  // namespace moe_ep::layer
