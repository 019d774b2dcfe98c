#include "formats/convert.h"

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "formats/operations.h"

namespace moe_ep::formats {
namespace {

void require_valid(const char* name, const std::optional<TensorView>& scale, ScaleRule rule,
                   Stream stream) {
  if (!scale) return;
  constexpr std::array kAllowed{"finite", "finite powers of two, from 2^-127 to 2^127, or 0",
                                "finite and not negative", "from 0 to 15"};
  const Lines scales = lines_of(scale);
  const auto found =
      collect(scale->device, scale->shape[0] * scales.rows, FindBadScale{scales, rule}, stream);
  for (int64_t row = 0; row < std::ssize(found); ++row) {
    if (found[row].column == scales.columns) continue;
    Shape index{row / scales.rows, row % scales.rows, found[row].column};
    index.resize(scale->ndim);
    refuse(name, index, " is ", found[row].value, ", but these ",
           rule == ScaleRule::kZeroPoint ? "zero points" : "scales", " must be ",
           kAllowed.at(static_cast<size_t>(rule)),
           ". Check the checkpoint, or quantise the weights again.");
  }
}

// The conversion of one matrix.
struct Conversion {
  const char* name;
  Matrix from;
  Matrix to;
  const Format* format;  ///< Of `to`.
  Device device;
  Stream stream;

  [[nodiscard]] int64_t all_rows() const { return int64_t{to.experts} * to.rows(); }

  [[nodiscard]] std::vector<float> amax_by_expert(int64_t first_expert) const {
    const std::vector<float> by_row = collect(device, all_rows(), FindAmax{from}, stream);
    std::vector<float> amax(to.experts);
    for (int64_t row = 0; row < all_rows(); ++row) {
      const int64_t expert = row / to.rows();
      if (!std::isfinite(by_row[row])) {
        refuse(name, " holds ", by_row[row], " in row ", row % to.rows(), " of expert ",
               first_expert + expert, ", but ", format->id,
               " needs finite weights. Check where they came from.");
      }
      amax[expert] = std::max(amax[expert], by_row[row]);
    }
    return amax;
  }

  // Dividing by a power of two rounds nothing, so a global scale that is one changes only the
  // blocks whose scales would have left e4m3's normal range without it.
  [[nodiscard]] float factor_for(float amax) const {
    const float scale = amax / range_of(to.number());
    if (scale == 0) return 1;
    return format->is_per_tensor() ? scale : from_e8m0(to_e8m0(scale / kE4m3Max));
  }

  void find_scales(int64_t first_expert) const {
    std::vector<float> factors = amax_by_expert(first_expert);
    if (to.factors.rows > 0) {
      for (float& factor : factors) factor = factor_for(factor);
      gpu::copy(device, to.factors.first.data, factors.data(), factors.size() * sizeof(float),
                stream);
    }
    if (to.scales.rows > 0) {
      for_each(device, int64_t{to.experts} * to.scales.rows * to.scales.columns,
               FindScale{from, to, format->rule}, stream);
    }
  }

  // Returns the worst expert's relative error.
  [[nodiscard]] double encode_values() const {
    const auto by_row = collect(device, all_rows(), Encode{from, to}, stream);
    double worst = 0;
    for (auto row = by_row.begin(); row != by_row.end();) {
      Encode::Result sums{0, 0};
      for (const auto end = row + to.rows(); row != end; ++row) {
        sums.error += row->error;
        sums.norm += row->norm;
      }
      if (sums.error > 0) worst = std::max(worst, std::sqrt(sums.error / sums.norm));
    }
    return worst;
  }

  void copy_biases() const {
    if (from.biases.rows == 0) return;
    const auto as_one_row = [](const Lines& biases) {
      const Line row{biases.first.data, biases.row_stride, biases.first.number};
      return Matrix{.codes = {row, biases.expert_stride, 0, 1, biases.rows}, .section_rows = 1};
    };
    collect(device, to.experts, Encode{as_one_row(from.biases), as_one_row(to.biases)}, stream);
  }
};

}  // namespace

void require_valid_scales(const WeightPack& pack, WeightFormat format, Stream stream) {
  require_valid("w13_scale", pack.w13_scale, format_info(format).rule, stream);
  require_valid("w2_scale", pack.w2_scale, format_info(format).rule, stream);
  require_valid("w13_global_scale", pack.w13_global_scale, ScaleRule::kAnyFloat, stream);
  require_valid("w2_global_scale", pack.w2_global_scale, ScaleRule::kAnyFloat, stream);
  require_valid("w13_zero_point", pack.w13_zero_point, ScaleRule::kZeroPoint, stream);
  require_valid("w2_zero_point", pack.w2_zero_point, ScaleRule::kZeroPoint, stream);
}

double convert(const WeightPack& from, const WeightPack& to, W13Order order, int64_t first_expert,
               Stream stream) {
  const Format& format = format_info(to.format.value());
  const auto sources = matrices_of(from, from.format.value(), order);
  const auto targets = matrices_of(to, format.id, order);
  const Device device = from.w13.device;
  double worst = 0;
  for (const Conversion& matrix :
       {Conversion{"w13", sources[0], targets[0], &format, device, stream},
        Conversion{"w2", sources[1], targets[1], &format, device, stream}}) {
    if (!format.scale_dtypes.empty()) matrix.find_scales(first_expert);
    worst = std::max(worst, matrix.encode_values());
    matrix.copy_biases();
  }
  return worst;
}

}  // namespace moe_ep::formats
