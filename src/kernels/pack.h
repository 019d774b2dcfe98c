// Checkpoint layout to kernel layout, on the CPU or the GPU.
//
// The work is done in passes. A pass has `items()`, each of which a team of kSlabThreads threads
// runs with a `Shared` to work in. `team.each(body)` calls `body(thread)` for every thread, and
// waits.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "formats/matrix.h"
#include "kernels/encodings/all.h"
#include "kernels/weight_layout.h"

namespace moe_ep::kernels {

/// What an encoding changes in some rows.
struct Changes {
  static constexpr int kNoRow = INT32_MAX;

  double squared_error = 0;
  double squared_norm = 0;
  int first_changed = kNoRow;

  MOE_EP_HD void add(const Changes& other) {
    squared_error += other.squared_error;
    squared_norm += other.squared_norm;
    first_changed = smaller(first_changed, other.first_changed);
  }
};

/// One matrix of some experts, and where each pass puts its results.
struct PackJob {
  formats::Matrix source;
  WeightLayout layout;
  Phase phase = Phase::kFc1;
  ActivationFormat activation_format = ActivationFormat::kBf16;
  W13Order order = W13Order::kGateUp;
  bool has_gate = false;  ///< Never in fc2.
  float row_gain = 1;

  float* factors = nullptr;  ///< The first expert's pair, if the layout has factors.
  size_t factor_stride = 0;  ///< To the next expert's, in floats.
  std::byte* packed = nullptr;
  Changes* changes = nullptr;  ///< [experts][slabs]

  [[nodiscard]] MOE_EP_HD const MatrixLayout& matrix() const { return layout.of(phase); }

  /// The source's row behind a slab's row, or -1 for padding.
  [[nodiscard]] MOE_EP_HD int source_row(int slab, int row) const {
    const SlabRow place = SlabRow::of(row);
    const int channels = has_gate ? source.rows() / 2 : source.rows();
    const int channel = phase == Phase::kFc2
                            ? slab * kSlabRows + place.fc2_channel()
                            : fc1_channel_set(has_gate, slab, place.octet) * kFc1SlabChannels +
                                  place.fc1_channel(activation_format);
    if (channel >= channels) return -1;
    if (!has_gate) return channel;
    if (order == W13Order::kInterleaved) return 2 * channel + place.octet;
    return place.is_up() == (order == W13Order::kGateUp) ? channels + channel : channel;
  }

  /// Has no channels if the row is padding.
  [[nodiscard]] MOE_EP_HD SourceRow part(int expert, int slab, int row, int first,
                                         int channels) const {
    const int stored = source_row(slab, row);
    if (stored < 0) return {};
    SourceRow result{
        source.row(expert, stored), first, smaller(channels, source.columns() - first),
        layout.has_factors ? factors[expert * factor_stride + SlabRow::of(row).octet] : 1,
        source.columns()};
    if (layout.has_row_factors) result.factor = result.largest_scale() * row_gain;
    return result;
  }

  /// What a row's sum is multiplied by, and its bias.
  MOE_EP_HD void write_row_terms(int expert, int slab, int row, float factor) const {
    const auto term = [&](size_t offset) -> float& {
      return reinterpret_cast<float*>(packed + expert * layout.expert_bytes +
                                      offset)[slab * kSlabRows + row];
    };
    if (layout.has_row_factors) term(matrix().row_factors) = factor;
    const int stored = source_row(slab, row);
    if (layout.has_biases) term(matrix().biases) = stored < 0 ? 0 : source.bias(expert, stored);
  }
};

template <class Codec>
MOE_EP_HD void read_row(const SourceRow& source, typename Codec::Row& row) {
  row = {};
  if (source.channels > 0) Codec::read(source, row);
}

template <class Codec>
concept Rescales = requires(const SourceRow& source) { Codec::rescale(source); };

/// Comes first, if the layout has factors. An item is an expert.
template <class Codec>
struct FindFactors {
  PackJob job;

  struct Shared {
    float rescales[kSlabThreads];
  };

  [[nodiscard]] int items() const { return job.source.experts; }

  template <class Team>
  MOE_EP_HD void run(int expert, Team team, Shared& shared) const {
    team.each([&](int thread) {
      float rescale = 1;
      if constexpr (Rescales<Codec>) {
        for (int row = thread; row < job.source.rows(); row += kSlabThreads) {
          const SourceRow whole{job.source.row(expert, row), 0, job.source.columns(), 1,
                                job.source.columns()};
          rescale = larger(rescale, Codec::rescale(whole));
        }
      }
      shared.rescales[thread] = rescale;
    });
    team.each([&](int octet) {
      if (octet >= 2) return;
      float rescale = 1;
      for (const float each : shared.rescales) rescale = larger(rescale, each);
      const int row = job.has_gate ? job.source_row(0, 8 * octet) : 0;
      job.factors[expert * job.factor_stride + octet] = job.source.factor(expert, row) * rescale;
    });
  }
};

/// An item is one step of one slab.
template <class Codec>
struct PackSteps {
  PackJob job;

  struct Shared {
    typename Codec::Row rows[kSlabRows];
  };

  [[nodiscard]] int items() const {
    return job.source.experts * job.matrix().slabs * job.matrix().steps;
  }

  template <class Team>
  MOE_EP_HD void run(int item, Team team, Shared& shared) const {
    const MatrixLayout& matrix = job.matrix();
    const int step = item % matrix.steps;
    const int slab = item / matrix.steps % matrix.slabs;
    const int expert = item / matrix.steps / matrix.slabs;
    std::byte* packed = job.packed + expert * job.layout.expert_bytes;
    team.each([&](int row) {
      const SourceRow source =
          job.part(expert, slab, row, step * Codec::kChannels, Codec::kChannels);
      read_row<Codec>(source, shared.rows[row]);
      if (step == 0) job.write_row_terms(expert, slab, row, source.factor);
    });
    const auto target = StepTarget::at(job.layout, packed, job.phase, slab, step);
    team.each([&](int thread) { Codec::write(shared.rows, thread, target); });
  }
};

/// Packs each step into `Shared`, expands it as a kernel would, and compares. An item is a slab.
template <class Codec>
struct MeasureSlabs {
  PackJob job;

  struct Shared {
    alignas(kChunkBytes) std::byte codes[kOperandStepBytes];
    float scales[kScalesPerStep];
    typename Codec::Row rows[kSlabRows];
    SourceRow sources[kSlabRows];
    Changes changes[kSlabThreads];
  };

  [[nodiscard]] int items() const { return job.source.experts * job.matrix().slabs; }

  template <class Team>
  MOE_EP_HD void run(int item, Team team, Shared& shared) const {
    const int slab = item % job.matrix().slabs;
    const int expert = item / job.matrix().slabs;
    team.each([&](int thread) { shared.changes[thread] = {}; });
    for (int step = 0; step < job.matrix().steps; ++step) {
      team.each([&](int row) {
        shared.sources[row] =
            job.part(expert, slab, row, step * Codec::kChannels, Codec::kChannels);
        read_row<Codec>(shared.sources[row], shared.rows[row]);
      });
      team.each(
          [&](int thread) { Codec::write(shared.rows, thread, {shared.codes, shared.scales}); });
      team.each([&](int thread) { shared.changes[thread].add(compare(shared, slab, thread)); });
    }
    team.each([&](int thread) {
      if (thread != 0) return;
      Changes total;
      for (const Changes& found : shared.changes) total.add(found);
      job.changes[item] = total;
    });
  }

  /// Every product here is exact in double, and its square in range.
  [[nodiscard]] MOE_EP_HD Changes compare(const Shared& shared, int slab, int thread) const {
    const PackedStep step{shared.codes, shared.scales};
    Changes found;
    Codec::expand(step, thread, [&](int row, int channel, float value) {
      const SourceRow& source = shared.sources[row];
      if (channel >= source.channels) return;
      const float unscaled = source.unscaled(channel);
      if (!(fabsf(unscaled) <= FLT_MAX)) return;  // FP8's NaN and infinities stay what they are.
      const double given = double{unscaled} * source.scale(channel) * source.row.factor;
      const double held = double{value} * Codec::row_scale(step, row) * source.factor;
      found.squared_norm += given * given;
      if (held == given || std::isnan(held)) return;  // A NaN may take its group along.
      found.squared_error += (held - given) * (held - given);
      found.first_changed = smaller(found.first_changed, job.source_row(slab, row));
    });
    return found;
  }
};

/// Both of those, for a codec with pools, whose records are numbered through a slab. An item is a
/// slab. Without `job.packed` it only measures: a slab whose pool is too small counts as changed.
template <class Codec>
struct PackWithPools {
  PackJob job;

  struct Shared {
    typename Codec::Row rows[kSlabRows];
    bool needs_record[2 * kSlabThreads];
    uint32_t numbers[2 * kSlabThreads];
    uint32_t pooled;
  };

  [[nodiscard]] int items() const { return job.source.experts * job.matrix().slabs; }

  template <class Team>
  MOE_EP_HD void run(int item, Team team, Shared& shared) const {
    const int slab = item % job.matrix().slabs;
    const int expert = item / job.matrix().slabs;
    const bool writes = job.packed != nullptr;
    const auto target = [&](int step) {
      return StepTarget::at(job.layout, job.packed + expert * job.layout.expert_bytes, job.phase,
                            slab, step);
    };
    team.each([&](int thread) {
      if (thread == 0) shared.pooled = 0;
      if (!writes) return;
      job.write_row_terms(expert, slab, thread, 1);
      clear(target(0).pool.records, job.matrix().pool_size, thread);
    });
    for (int step = 0; step < job.matrix().steps; ++step) {
      team.each([&](int row) {
        read_row<Codec>(job.part(expert, slab, row, step * Codec::kChannels, Codec::kChannels),
                        shared.rows[row]);
        if (writes) {
          clear(target(step).codes + offsetof(typename Codec::Step, records), kInStep, row);
        }
      });
      team.each([&](int thread) {
        for (int half = 0; half < 2; ++half) {
          shared.needs_record[2 * thread + half] =
              Codec::Packed::of(shared.rows, half, thread).needs_record;
        }
      });
      team.each([&](int thread) {
        if (thread == 0) number_records(shared);
      });
      team.each([&](int thread) {
        for (int half = 0; writes && half < 2; ++half) {
          Codec::Packed::of(shared.rows, half, thread)
              .store(shared.rows, half, thread, shared.numbers[2 * thread + half], target(step));
        }
      });
    }
    team.each([&](int thread) {
      if (thread != 0 || writes) return;
      const bool fits = shared.pooled <= job.matrix().pool_size;
      job.changes[item] = fits ? Changes{} : Changes{1, 1, job.source_row(slab, 0)};
    });
  }

 private:
  static constexpr uint32_t kInStep = Codec::Step::kRecords;

  MOE_EP_HD static void clear(std::byte* records, uint32_t count, int thread) {
    for (uint32_t i = thread; i < count; i += kSlabThreads) {
      reinterpret_cast<typename Codec::Bytes*>(records)[i] = {};
    }
  }

  MOE_EP_HD static void number_records(Shared& shared) {
    uint32_t own = 0;
    for (int i = 0; i < 2 * kSlabThreads; ++i) {
      if (shared.needs_record[i]) shared.numbers[i] = own < kInStep ? own++ : own + shared.pooled++;
    }
  }
};

enum class PackPass : uint8_t { kFindFactors, kPackSteps, kMeasureSlabs };

/// Calls `body` with that pass of the job's codec.
template <class Body>
void with_pass(PackPass pass, const PackJob& job, Body body) {
  with_encoding(job.layout.encoding, [&]<class Chosen>(Chosen) {
    using Codec = typename Chosen::Codec;
    if constexpr (kHasPools<Chosen>) {
      body(PackWithPools<Codec>{job});
    } else if (pass == PackPass::kFindFactors) {
      body(FindFactors<Codec>{job});
    } else if (pass == PackPass::kPackSteps) {
      body(PackSteps<Codec>{job});
    } else {
      body(MeasureSlabs<Codec>{job});
    }
  });
}

/// Queues a pass on the current GPU. In CUDA builds only.
void run_on_gpu(PackPass pass, const PackJob& job, Stream stream);

}  // namespace moe_ep::kernels
