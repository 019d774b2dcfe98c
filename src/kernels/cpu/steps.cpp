#include "kernels/cpu/steps.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <cmath>
#include <cstring>
#include <experimental/simd>
#include <limits>
#include <span>
#include <vector>

#include "formats/numbers.h"

namespace moe_ep::kernels::cpu {
namespace {

using formats::kScaleBlock;
using protocol::Call;
using protocol::Route;
using protocol::Tile;

bool is_fp8(const Call& call) { return call.geometry.activation_format == ActivationFormat::kFp8; }

/// A line of activations or weights: 64 bf16 values, or 128 FP8 codes and their scale.
struct Line {
  std::array<std::byte, kLineBytes> bytes{};
  float scale = 1;

  static int channels(bool fp8) { return fp8 ? kLineBytes : kLineBytes / 2; }

  static Line encode(bool fp8, std::span<const float> values) {
    Line line;
    if (fp8) {
      float largest = 0;
      for (const float value : values) largest = std::fmax(largest, std::fabs(value));
      line.scale = fp8_scale(largest);
      std::ranges::transform(values, line.bytes.begin(), [&](float value) {
        return std::byte{formats::to_e4m3(value / line.scale)};
      });
    } else {
      std::array<uint16_t, kLineBytes / 2> codes{};
      std::ranges::transform(values, codes.begin(), formats::to_bf16);
      std::memcpy(line.bytes.data(), codes.data(), kLineBytes);
    }
    return line;
  }

  static Line load_swizzled(const std::byte* from, int row) {
    Line line;
    for (int byte = 0; byte < kLineBytes; byte += kChunkBytes) {
      std::memcpy(&line.bytes[byte], from + swizzled(row, byte), kChunkBytes);
    }
    return line;
  }

  void store_swizzled(std::byte* to, int row) const {
    for (int byte = 0; byte < kLineBytes; byte += kChunkBytes) {
      std::memcpy(to + swizzled(row, byte), &bytes[byte], kChunkBytes);
    }
  }

  /// Writes the unscaled values `stride` apart.
  void decode(bool fp8, float* to, size_t stride) const {
    static const auto e4m3_values = [] {
      std::array<float, 256> values{};
      for (size_t code = 0; code < values.size(); ++code) values[code] = formats::from_e4m3(code);
      return values;
    }();
    if (fp8) {
      for (size_t i = 0; i < kLineBytes; ++i) {
        to[i * stride] = e4m3_values[std::to_integer<size_t>(bytes[i])];
      }
    } else {
      std::array<uint16_t, kLineBytes / 2> codes{};
      std::memcpy(codes.data(), bytes.data(), kLineBytes);
      for (size_t i = 0; i < codes.size(); ++i) to[i * stride] = formats::from_bf16(codes[i]);
    }
  }
};

Line load_token_line(const Call& call, const Tile& tile, int token, int step) {
  const protocol::Layout& layout = call.layout;
  if (tile.phase == Phase::kFc2) {
    const size_t index = protocol::middle_line(tile, layout.middle_lines, step) + token;
    Line line = Line::load_swizzled(call.local + layout.middle + index * kLineBytes, token);
    if (is_fp8(call)) line.scale = call.local_at<float>(layout.middle_scales)[index];
    return line;
  }
  const Route route = call.list()[tile.first_row + token];
  const size_t row = call.row_index(route.rank(), route.token());
  const int byte = step * kLineBytes;
  Line line;
  std::memcpy(line.bytes.data(), call.received_rows() + row * layout.row_stride + byte,
              std::min(kLineBytes, layout.row_bytes - byte));
  if (is_fp8(call)) line.scale = call.received_row_scales()[row * layout.row_lines + step];
  return line;
}

/// One token's results, by slab row.
using SlabSums = std::array<float, kSlabRows>;

std::vector<SlabSums> multiply_slab(const Job& job, const Tile& tile, int slab) {
  namespace stdx = std::experimental;
  using Vector = stdx::native_simd<float>;
  constexpr size_t kVectors = 8;  // Independent sums in flight.
  constexpr size_t kRowsAtOnce = std::min<size_t>(kSlabRows, kVectors * Vector::size());

  const bool fp8 = is_fp8(job.call);
  const MatrixLayout& matrix = job.weight_layout.of(tile.phase);
  const size_t channels = Line::channels(fp8);
  std::vector<SlabSums> sums(tile.tokens);
  std::vector<float> weights(channels * kSlabRows);  // [channel][row]
  std::array<float, kLineBytes> inputs{};
  SlabSums weight_scales;
  SlabSums partial;
  weight_scales.fill(1);
  for (int step = 0; step < matrix.steps; ++step) {
    const std::byte* codes = job.weights_of(tile) + matrix.codes_at(slab, step);
    const auto* scales =
        reinterpret_cast<const float*>(job.weights_of(tile) + matrix.scales_at(slab, fp8 ? step : 0));
    for (int row = 0; row < kSlabRows; ++row, codes += kLineBytes) {
      Line::load_swizzled(codes, row).decode(fp8, &weights[row], kSlabRows);
      if (fp8) weight_scales[row] = scales[SlabRow::of(row).scale_index()];
    }
    for (int token = 0; token < tile.tokens; ++token) {
      const Line line = load_token_line(job.call, tile, token, step);
      line.decode(fp8, inputs.data(), 1);
      for (size_t first = 0; first < kSlabRows; first += kRowsAtOnce) {
        std::array<Vector, kRowsAtOnce / Vector::size()> dot{};
        for (size_t channel = 0; channel < channels; ++channel) {
          const float* column = &weights[channel * kSlabRows + first];
          for (size_t i = 0; i < dot.size(); ++i) {
            dot[i] += Vector(column + i * Vector::size(), stdx::element_aligned) * inputs[channel];
          }
        }
        for (size_t i = 0; i < dot.size(); ++i) {
          dot[i].copy_to(&partial[first + i * Vector::size()], stdx::element_aligned);
        }
      }
      for (int row = 0; row < kSlabRows; ++row) {
        sums[token][row] += partial[row] * (line.scale * weight_scales[row]);
      }
    }
  }
  return sums;
}

void run_fc1(const Job& job, const Tile& tile) {
  const Call& call = job.call;
  const bool fp8 = is_fp8(call);
  std::vector<std::array<float, 2 * kFc1SlabChannels>> outputs(tile.tokens);
  for (int slab = 0; slab < tile.slabs; ++slab) {
    const std::vector<SlabSums> sums = multiply_slab(job, tile, tile.first_slab + slab);
    for (int token = 0; token < tile.tokens; ++token) {
      float gate[kFc1SlabChannels] = {};
      float up[kFc1SlabChannels] = {};
      for (int row = 0; row < kSlabRows; ++row) {
        const SlabRow slab_row = SlabRow::of(row);
        const int channel = slab_row.fc1_channel(call.geometry.activation_format);
        (slab_row.is_up() ? up : gate)[channel] = sums[token][row];
      }
      with_activation(job.activation.kind, [&](auto apply) {
        for (int i = 0; i < kFc1SlabChannels; ++i) {
          if (job.activation.clamps) apply_clamp(job.activation.clamp, gate[i], up[i]);
          apply(gate[i], up[i]);
        }
      });
      const Route route = call.list()[tile.first_row + token];
      std::ranges::transform(gate, outputs[token].begin() + ptrdiff_t{slab} * kFc1SlabChannels,
                             [&](float value) {
                               return !job.activation.rounds_twice()
                                          ? value * call.weight_of(route)
                                          : formats::from_bf16(formats::to_bf16(value));
                             });
    }
  }

  const int channels = Line::channels(fp8);
  for (int first = 0; first < tile.slabs * kFc1SlabChannels; first += channels) {
    const int step = (tile.first_slab * kFc1SlabChannels + first) / channels;
    for (int token = 0; token < tile.tokens; ++token) {
      const Line line = Line::encode(fp8, std::span(outputs[token]).subspan(first, channels));
      const size_t index = protocol::middle_line(tile, call.layout.middle_lines, step) + token;
      line.store_swizzled(call.local + call.layout.middle + index * kLineBytes, token);
      if (fp8) call.local_at<float>(call.layout.middle_scales)[index] = line.scale;
    }
  }
}

void run_fc2(const Job& job, const Tile& tile) {
  const Call& call = job.call;
  for (int slab = tile.first_slab; slab < tile.first_slab + tile.slabs; ++slab) {
    const std::vector<SlabSums> sums = multiply_slab(job, tile, slab);
    for (int token = 0; token < tile.tokens; ++token) {
      const Route route = call.list()[tile.first_row + token];
      uint16_t* returned = call.returned_row(route.rank(), call.position(route));
      for (int row = 0; row < kSlabRows; ++row) {
        const int channel = slab * kSlabRows + SlabRow::of(row).fc2_channel();
        if (channel < call.geometry.hidden) returned[channel] = formats::to_bf16(sums[token][row]);
      }
    }
  }
}

}  // namespace

void send_rows(const Call& call, protocol::Range pieces) {
  const bool fp8 = is_fp8(call);
  const int hidden = call.geometry.hidden;
  const int top_k = call.geometry.top_k;
  const int channels = Line::channels(fp8);
  for (int index = pieces.begin; index < pieces.end; ++index) {
    const auto [token, first_channel] = protocol::piece_at<protocol::kSendChannels>(call, index);
    std::bitset<protocol::kMaxRanks> owners;
    for (int slot = 0; slot < top_k; ++slot) {
      const int64_t id = call.given_id(token * top_k + slot);
      if (call.is_expert(id)) owners.set(id / call.local_experts);
    }
    const uint16_t* row = static_cast<const uint16_t*>(call.batch.x) + int64_t{token} * hidden;
    const int end = std::min(hidden, first_channel + protocol::kSendChannels);
    for (int first = first_channel; first < end; first += channels) {
      std::array<float, kScaleBlock> values{};
      std::transform(row + first, row + std::min(end, first + channels), values.begin(),
                     formats::from_bf16);
      const Line line = Line::encode(fp8, std::span(values).first(channels));
      const ptrdiff_t step = first / channels;
      for (int owner = 0; owner < call.geometry.world_size; ++owner) {
        if (!owners[owner]) continue;
        std::ranges::copy(line.bytes, call.sent_row(owner, token) + step * kLineBytes);
        if (fp8) call.sent_row_scales(owner, token)[step] = line.scale;
      }
    }
  }
}

void run_tile(const Job& job, const Tile& tile) {
  if (tile.phase == Phase::kFc1) {
    run_fc1(job, tile);
  } else {
    run_fc2(job, tile);
  }
}

void combine(const Job& job, protocol::Range pieces, bool results_are_valid) {
  const Call& call = job.call;
  const int hidden = call.geometry.hidden;
  const int top_k = call.geometry.top_k;
  for (int index = pieces.begin; index < pieces.end; ++index) {
    const auto [token, first] = protocol::piece_at<protocol::kCombineChannels>(call, index);
    const int channels = std::min(protocol::kCombineChannels, hidden - first);
    std::array<float, protocol::kCombineChannels> sums{};
    if (!results_are_valid) sums.fill(std::numeric_limits<float>::quiet_NaN());
    for (int position = token * top_k; position < (token + 1) * top_k; ++position) {
      if (!results_are_valid || !call.is_expert(call.given_id(position))) continue;
      const float weight = call.sends_route_weights ? 1 : call.batch.topk_weights[position];
      const uint16_t* returned = call.returned_row(call.rank, position) + first;
      for (int i = 0; i < channels; ++i) sums[i] += weight * formats::from_bf16(returned[i]);
    }
    uint16_t* output = static_cast<uint16_t*>(call.batch.y) + int64_t{token} * hidden + first;
    std::transform(sums.begin(), sums.begin() + channels, output, formats::to_bf16);
  }
}

}  // namespace moe_ep::kernels::cpu
