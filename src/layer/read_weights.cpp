// From the kernels' layout back to a checkpoint's, on the host.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <unordered_set>

#include "core/cuda_device.h"
#include "core/text.h"
#include "core/views.h"
#include "formats/operations.h"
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

/// A weight as a kernel expands it, and what the kernel then multiplies it by.
struct Held {
  float value;
  kernels::Group group;
  double factor;
};

/// One expert's matrix in a dense pack that starts as zeros.
class Target {
 public:
  Target(const formats::Matrix& matrix, int expert) : to_(matrix), expert_(expert) {}

  /// False if codes and scales could not hold the weights.
  [[nodiscard]] bool is_exact() const { return is_exact_; }

  void put(int row, int column, Held held) {
    const formats::Line codes = to_.codes.line(expert_, row);
    if (codes.number == formats::Number::kFloat32) {
      codes.element<float>(column) = static_cast<float>(held.value * held.factor);
      return;
    }
    // Rounding the product with its scale has moved the value by less than half a code.
    const double number = held.group.scale == 0 ? 0 : held.value / held.group.scale;
    const int shift = static_cast<int>(held.group.zero_point - formats::kUsualZeroPoint);
    const uint32_t code =
        formats::encode(codes.number, static_cast<float>(number) + static_cast<float>(shift));
    is_exact_ &= std::abs(formats::decode(codes.number, code) - static_cast<float>(shift) -
                          number) <= std::abs(number) / 128;
    if (formats::bits_of(codes.number) == 8) {
      codes.element<uint8_t>(column) = static_cast<uint8_t>(code);
    } else {
      codes.data[column / 2] |= static_cast<std::byte>(code << (column % 2 * 4));
    }
    if (column % kLeastGroup == 0) put_scales(row, column, held);
  }

 private:
  static constexpr int kLeastGroup = 16;

  void put_scales(int row, int column, Held held) {
    const int group = column >> to_.group_shift;
    if (to_.zero_points.rows > 0) {
      to_.zero_points.line(expert_, row).element<uint8_t>(group) = held.group.zero_point;
    }
    double scale = held.group.scale * held.factor;
    if (to_.number() == formats::Number::kE2m1) {
      constexpr double kRescale = kernels::encodings::Nvfp4ToBf16::kRescale;
      to_.scales.line(expert_, row).element<uint8_t>(group) =
          formats::to_e4m3(static_cast<float>(held.group.scale * kRescale));
      scale = held.factor / kRescale;
    }
    float& place =
        to_.factors.rows > 0
            ? to_.factors.line(expert_, row * to_.factors.rows / to_.rows()).element<float>(0)
            : to_.scales.line(expert_, to_.scale_row(row)).element<float>(group);
    // If w13 was blocked in another way, one of these blocks gets two scales.
    const auto own = static_cast<float>(scale);
    if (to_.block_rows > 1) is_exact_ &= written_.insert(&place).second || place == own;
    place = own;
  }

  formats::Matrix to_;
  int expert_;
  std::unordered_set<const float*> written_;
  bool is_exact_ = true;
};

/// Expands each step as a kernel would, into expert `index` of the job's source.
template <class Codec>
bool expand_matrix(const kernels::PackJob& job, const std::byte* expert, int index) {
  const kernels::MatrixLayout& matrix = job.matrix();
  Target target(job.source, index);
  for (int slab = 0; slab < matrix.slabs; ++slab) {
    std::array<int, kernels::kSlabRows> rows{};
    std::array<double, kernels::kSlabRows> factors{};
    for (int row = 0; row < kernels::kSlabRows; ++row) {
      rows[row] = job.source_row(slab, row);
      const int octet = kernels::SlabRow::of(row).octet;
      factors[row] = job.layout.has_factors ? float_at(expert + matrix.factors, octet) : 1;
      if (job.layout.has_row_factors) factors[row] = *matrix.row_factor(expert, slab, row);
      if (!job.layout.has_biases || rows[row] < 0) continue;
      job.source.biases.line(index, rows[row]).element<float>(0) =
          float_at(expert + matrix.biases, slab * kernels::kSlabRows + row);
    }
    for (int step = 0; step < matrix.steps; ++step) {
      const auto packed = kernels::PackedStep::at(job.layout, expert, job.phase, slab, step);
      for (int thread = 0; thread < kernels::kSlabThreads; ++thread) {
        Codec::expand(packed, thread, [&](int row, int channel, float value) {
          const int column = step * Codec::kChannels + channel;
          if (rows[row] < 0 || column >= job.source.columns()) return;
          Held held{value, {}, Codec::row_scale(packed, row) * factors[row]};
          if constexpr (requires { Codec::group(packed, row, channel); }) {
            held.group = Codec::group(packed, row, channel);
          }
          target.put(rows[row], column, held);
        });
      }
    }
  }
  return target.is_exact();
}

bool read_expert(const kernels::KernelSpec& spec, const std::byte* expert, const WeightPack& pack,
                 int index) {
  const W13Order order = pack.w13_order.value_or(W13Order::kGateUp);
  const auto matrices =
      formats::matrices_of(pack, pack.format.value_or(WeightFormat::kBf16), order);
  bool is_exact = true;
  for (const kernels::Phase phase : {kernels::Phase::kFc1, kernels::Phase::kFc2}) {
    const kernels::PackJob job{
        .source = matrices.at(static_cast<size_t>(phase)),
        .layout = kernels::make_weight_layout(spec),
        .phase = phase,
        .activation_format = spec.geometry.activation_format,
        .order = order,
        .has_gate = phase == kernels::Phase::kFc1 && spec.activation != ActivationKind::kRelu2};
    kernels::with_encoding(spec.encoding, [&]<class Chosen>(Chosen) {
      is_exact &= expand_matrix<typename Chosen::Codec>(job, expert, index);
    });
  }
  return is_exact;
}

/// A layout of a pack.
struct Form {
  Quantization target;
  std::optional<W13Order> spanned;  ///< The order of w13, if its blocks span gate and up.
};

/// The forms to try, of which the last holds any weights.
std::vector<Form> forms_for(const kernels::KernelSpec& spec) {
  const formats::Format& format = formats::format_info(spec.weight_format);
  std::vector<Form> forms;
  // Values whose scales are powers of two lose nothing when they are quantised again.
  if (!format.scale_dtypes.empty() && format.rule != formats::ScaleRule::kPowerOfTwo) {
    for (const DType dtype : format.data_dtypes) {
      const bool is_fp8 = dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2;
      if (is_fp8 && info_of(spec.encoding).codes.value_or(dtype) != dtype) continue;
      Quantization target(format.id);
      target.dtype = dtype;
      forms.push_back({target, {}});
      for (const auto order : {W13Order::kGateUp, W13Order::kUpGate, W13Order::kInterleaved}) {
        if (format.block_rows > 1) forms.push_back({target, order});
      }
    }
  }
  forms.push_back({formats::float32(), {}});
  return forms;
}

/// Scales are float32 where the format allows it.
OwnedWeightPack allocate_zeros(const kernels::KernelSpec& spec, const Form& form, int64_t experts) {
  const Quantization& target = form.target;
  const WeightFormat id = target.format;
  const formats::Format& format = formats::format_info(id);
  const kernels::EncodingInfo& info = info_of(spec.encoding);
  const auto view = [](DType dtype, const Shape& shape) {
    return dense_view(nullptr, dtype, {}, shape);
  };
  const bool gated = spec.activation != ActivationKind::kRelu2;
  const formats::MatrixSize w13{experts, int64_t{gated ? 2 : 1} * spec.own_intermediate(),
                                spec.own_hidden(), gated};
  const formats::MatrixSize w2{experts, spec.own_hidden(), spec.own_intermediate()};
  const auto codes = [&](const formats::MatrixSize& size) {
    return view(target.dtype.value_or(format.data_dtypes.front()),
                {experts, size.rows, size.columns / format.codes_per_element()});
  };
  const auto scales = [&](const formats::MatrixSize& size) {
    const bool has_choice = format.group_sizes.size() > 1;
    const auto group = has_choice ? std::optional(info.least_group) : std::nullopt;
    // Interleaved rows always share blocks.
    const W13Order blocking = form.spanned ? W13Order::kInterleaved : W13Order::kGateUp;
    return view(format.scale_dtypes.back(),
                format.is_per_tensor()
                    ? formats::factor_shapes(size).back()
                    : formats::scale_shapes(format, size, blocking, group).front());
  };
  WeightPack layout{.w13 = codes(w13),
                    .w2 = codes(w2),
                    .format = id,
                    .w13_order = form.spanned.value_or(W13Order::kGateUp),
                    .formula = Formula{spec.activation, spec.clamp,
                                       spec.route_weighting == RouteWeighting::kOnInput}};
  if (!format.scale_dtypes.empty()) {
    layout.w13_scale = scales(w13);
    layout.w2_scale = scales(w2);
  }
  if (format.has_global_scales) {
    layout.w13_global_scale = view(DType::kFloat32, formats::factor_shapes(w13).back());
    layout.w2_global_scale = view(DType::kFloat32, {experts});
  }
  if (id == WeightFormat::kInt4 && info.has_zero_points) {
    layout.w13_zero_point = view(DType::kUInt8, shape_of(scales(w13)));
    layout.w2_zero_point = view(DType::kUInt8, shape_of(scales(w2)));
  }
  if (spec.has_biases) {
    layout.w13_bias = view(DType::kFloat32, {experts, w13.rows});
    layout.w2_bias = view(DType::kFloat32, {experts, w2.rows});
  }
  OwnedWeightPack owned = formats::allocate(layout);
  for (const TensorView* each : formats::views_of(owned.pack)) {
    std::fill_n(static_cast<std::byte*>(each->data), extent_of(*each).bytes, std::byte{});
  }
  return owned;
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
  const size_t bytes = kernels::packed_expert_bytes(spec);
  const world::Buffer expert = world::allocate({.device = {}, .bytes = bytes});
  OwnedWeightPack read;
  for (const Form& form : forms_for(spec)) {
    read = allocate_zeros(spec, form, std::ssize(wanted));
    bool is_exact = true;
    for (int index = 0; is_exact && index < std::ssize(wanted); ++index) {
      gpu::copy(spec.device, expert.get(), packed.memory.get() + (wanted[index] * bytes), bytes,
                stream);
      is_exact = read_expert(spec, expert.get(), read.pack, index);
      read.pack.expert_ids.push_back(own[wanted[index]]);
    }
    if (is_exact) break;
  }
  return read;
}

}  // namespace moe_ep::layer
