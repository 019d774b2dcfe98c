// What becomes of a tile's sums.
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "kernels/cpu/line.h"
#include "kernels/cpu/multiply.h"
#include "kernels/cpu/steps.h"
#include "kernels/in_place.h"
#include "protocol/row_source.h"

namespace moe_ep::kernels::cpu {
namespace {

using protocol::Call;
using protocol::Route;
using protocol::Tile;

/// Each token's sums with their factors and biases.
std::vector<SlabValues> slab_results(const Job& job, const Tile& tile, int slab) {
  const WeightLayout& layout = job.weight_layout;
  const MatrixLayout& matrix = layout.of(tile.phase);
  std::array<float, 2> factors{1, 1};
  SlabValues biases{};
  if (layout.has_factors) {
    std::memcpy(factors.data(), job.weights_of(tile) + matrix.factors, sizeof(factors));
  }
  if (layout.has_biases) {
    std::memcpy(biases.data(), job.weights_of(tile) + matrix.biases + slab * sizeof(biases),
                sizeof(biases));
  }
  if (job.in_place != nullptr && job.in_place->of(tile.phase).has_biases()) {
    for (int row = 0; row < kSlabRows; ++row) {
      biases[row] = job.in_place->of(tile.phase).bias(tile.expert, slab, row);
    }
  }
  SlabValues row_factors;
  row_factors.fill(1);
  for (int row = 0; layout.has_row_factors && row < kSlabRows; ++row) {
    row_factors[row] = job.in_place != nullptr
                           ? *job.in_place->of(tile.phase).row_factor(tile.expert, slab, row)
                           : *matrix.row_factor(job.weights_of(tile), slab, row);
  }
  const bool weighted =
      tile.phase == Phase::kFc1 && job.activation.weighting == RouteWeighting::kOnInput;
  std::vector<SlabValues> results = multiply_slab(job, tile, slab);
  for (int token = 0; token < tile.tokens; ++token) {
    const float weight =
        weighted ? protocol::weight_of(job.call, job.call.list()[tile.first_row + token]) : 1;
    for (int row = 0; row < kSlabRows; ++row) {
      float& result = results[token][row];
      result = result * row_factors[row] * factors[SlabRow::of(row).octet] * weight + biases[row];
      if (job.emulation.rounds_activations()) emulation::GemmResult::of(job, tile).finish(result);
    }
  }
  return results;
}

/// An fc1 tile's part of a token's row of `intermediate`: up to four channel sets.
using TileChannels = std::array<float, size_t{4} * kFc1SlabChannels>;

/// Writes the activations of one token and slab. `first_set` is the one that `to` begins with.
void activate(const Job& job, Route route, const SlabValues& results, int slab, int first_set,
              TileChannels& to) {
  const Activation& activation = job.activation;
  float by_octet[2][kFc1SlabChannels];
  for (int row = 0; row < kSlabRows; ++row) {
    const SlabRow place = SlabRow::of(row);
    by_octet[place.octet][place.fc1_channel(job.call.geometry.activation_format)] = results[row];
  }
  if (job.in_place != nullptr && job.in_place->up_is_first) std::swap(by_octet[0], by_octet[1]);
  with_activation(activation.kind, [&](auto apply) {
    for (int i = 0; i < kFc1SlabChannels; ++i) {
      if (activation.clamps) apply_clamp(activation.clamp, by_octet[0][i], by_octet[1][i]);
      apply(by_octet[0][i], by_octet[1][i]);
    }
  });
  for (int octet = 0; octet < (activation.is_gated() ? 1 : 2); ++octet) {
    const ptrdiff_t set = fc1_channel_set(activation.is_gated(), slab, octet) - first_set;
    std::ranges::transform(by_octet[octet], to.begin() + set * kFc1SlabChannels, [&](float value) {
      if (!activation.rounds_twice()) return value * protocol::weight_of(job.call, route);
      return job.emulation.rounds_activations() ? value
                                                : formats::from_bf16(formats::to_bf16(value));
    });
  }
}

/// With a gate, which an emulation requires, a tile's channels are one run.
void round_intermediate(const Job& job, const Tile& tile, TileChannels& channels) {
  Run<OneLane> run{};
  std::copy_n(channels.begin(), OneLane::kChannels, std::begin(run.at));
  emulation::round_intermediate(job, tile, run);
  std::ranges::copy(run.at, channels.begin());
}

void run_fc1(const Job& job, const Tile& tile) {
  const Call& call = job.call;
  const bool fp8 = is_fp8(call);
  const bool gated = job.activation.is_gated();
  const int end_slab = tile.first_slab + tile.slabs;
  const int first_set = fc1_channel_set(gated, tile.first_slab, 0);
  std::vector<TileChannels> outputs(tile.tokens);
  for (int slab = tile.first_slab; slab < end_slab; ++slab) {
    const std::vector<SlabValues> results = slab_results(job, tile, slab);
    for (int token = 0; token < tile.tokens; ++token) {
      activate(job, call.list()[tile.first_row + token], results[token], slab, first_set,
               outputs[token]);
    }
  }
  if (job.emulation.rounds_activations()) {
    for (TileChannels& channels : outputs) round_intermediate(job, tile, channels);
  }

  // A line of FP8 is two sets: the first slab's, then the second's, or zeros if there is none.
  const int line_sets = fp8 ? 2 : 1;
  for (int slab = tile.first_slab; slab < end_slab; slab += line_sets) {
    for (int octet = 0; octet < (gated ? 1 : 2); ++octet) {
      const int set = fc1_channel_set(gated, slab, octet);
      if (set / line_sets >= call.layout.intermediate.lines) continue;
      const int offset = (set - first_set) * kFc1SlabChannels;
      for (int token = 0; token < tile.tokens; ++token) {
        Line::encode(fp8, std::span(outputs[token]).subspan(offset, Line::channels(fp8)))
            .store(call, call.layout.intermediate, tile, token, set / line_sets);
      }
    }
  }
}

void run_fc2(const Job& job, const Tile& tile, const Route* destinations) {
  const Call& call = job.call;
  for (int slab = tile.first_slab; slab < tile.first_slab + tile.slabs; ++slab) {
    const std::vector<SlabValues> results = slab_results(job, tile, slab);
    for (int token = 0; token < tile.tokens; ++token) {
      Run<OneLane> run{};
      for (int row = 0; row < kSlabRows; ++row) {
        const int channel = SlabRow::of(row).fc2_channel();
        if (slab * kSlabRows + channel >= call.geometry.hidden) continue;
        run.at[channel] = formats::from_bf16(formats::to_bf16(results[token][row]));
      }
      const Route route = destinations[token];
      if (call.narrows_returns()) {
        ReturnedRow::of(call, call.geometry.return_format, route)
            .store(run, slab * kSlabRows, call.geometry.hidden);
      } else {
        store_run(run, protocol::result_of(call, route), slab * kSlabRows, call.geometry.hidden);
      }
    }
  }
}

}  // namespace

void run_tile(const Job& job, const protocol::Work& work, const Tile& tile) {
  if (tile.phase == Phase::kFc1) {
    run_fc1(job, tile);
  } else {
    run_fc2(job, tile, protocol::destinations_of(job.call, work, tile));
  }
}

}  // namespace moe_ep::kernels::cpu
