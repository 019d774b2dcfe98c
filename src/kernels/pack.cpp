#include "kernels/pack.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "core/cuda_device.h"

namespace moe_ep::kernels {
namespace {

/// One thread that plays a whole team.
struct Loop {
  template <class Body>
  static void each(Body body) {
    for (int thread = 0; thread < kSlabThreads; ++thread) body(thread);
  }
};

void run(PackPass pass, const PackJob& job, [[maybe_unused]] Device device,
         [[maybe_unused]] Stream stream) {
#ifdef MOE_EP_WITH_CUDA
  if (device.type == DeviceType::kCuda) {
    run_on_gpu(pass, job, stream);
    return;
  }
#endif
  with_pass(pass, job, []<class Pass>(const Pass& chosen) {
    const auto shared = std::make_unique<typename Pass::Shared>();
    for (int item = 0; item < chosen.items(); ++item) chosen.run(item, Loop{}, *shared);
  });
}

PackJob make_pack_job(const KernelSpec& spec, const WeightPack& source, Phase phase) {
  const auto matrices = formats::matrices_of(source, spec.weight_format, spec.w13_order);
  return {.source = matrices.at(static_cast<size_t>(phase)),
          .layout = make_weight_layout(spec),
          .phase = phase,
          .activation_format = spec.geometry.activation_format,
          .order = spec.w13_order,
          .has_gate = phase == Phase::kFc1 && spec.activation != ActivationKind::kRelu2,
          .row_gain = info_of(spec.encoding).row_gain};
}

/// Room for a pass's results on the device.
template <class T>
class Results {
 public:
  Results(Device device, size_t count)
      : count_(count), memory_(DType::kUInt8, device, {static_cast<int64_t>(count * sizeof(T))}) {}

  [[nodiscard]] T* data() const { return static_cast<T*>(memory_.view().data); }

  [[nodiscard]] std::vector<T> fetch(Stream stream) const {
    std::vector<T> values(count_);
    gpu::copy(memory_.view().device, values.data(), data(), count_ * sizeof(T), stream);
    return values;
  }

 private:
  size_t count_;
  Tensor memory_;
};

/// By expert.
std::vector<Changes> measure_matrix(PackJob job, Device device, Stream stream) {
  const size_t experts = job.source.experts;
  const size_t slabs = job.matrix().slabs;
  const Results<float> factors(device, 2 * experts);
  const Results<Changes> changes(device, experts * slabs);
  job.factors = factors.data();
  job.factor_stride = 2;
  job.changes = changes.data();
  std::vector<Changes> by_expert(experts);
  if (job.layout.has_factors) {
    run(PackPass::kFindFactors, job, device, stream);
    // MXFP4's scales are held as they are while the factor is 1.
    const bool mxfp4 = job.source.number() == formats::Number::kE2m1;
    if (mxfp4 && std::ranges::max(factors.fetch(stream)) == 1) return by_expert;
  }
  run(PackPass::kMeasureSlabs, job, device, stream);
  const std::vector<Changes> by_slab = changes.fetch(stream);
  for (size_t i = 0; i < by_slab.size(); ++i) by_expert[i / slabs].add(by_slab[i]);
  return by_expert;
}

}  // namespace

size_t packed_expert_bytes(const KernelSpec& spec) { return make_weight_layout(spec).expert_bytes; }

EncodingError measure_encoding(const KernelSpec& spec, const WeightPack& source, Stream stream) {
  EncodingError error;
  if (!info_of(spec.encoding).rounded.has(spec.weight_format)) return error;
  for (const Phase phase : {Phase::kFc1, Phase::kFc2}) {
    const auto changes = measure_matrix(make_pack_job(spec, source, phase), spec.device, stream);
    for (int expert = 0; expert < std::ssize(changes); ++expert) {
      const Changes& found = changes[expert];
      if (found.first_changed == Changes::kNoRow) continue;
      double relative = std::sqrt(found.squared_error / found.squared_norm);
      if (std::isnan(relative)) relative = INFINITY;
      if (error.first_changed && relative <= error.relative) continue;
      error.relative = relative;
      error.first_changed = {phase == Phase::kFc1 ? "w13" : "w2", expert, found.first_changed};
    }
  }
  return error;
}

void pack_weights(const KernelSpec& spec, const WeightPack& source, std::byte* packed,
                  Stream stream) {
  for (const Phase phase : {Phase::kFc1, Phase::kFc2}) {
    PackJob job = make_pack_job(spec, source, phase);
    job.packed = packed;
    if (job.layout.has_factors) {
      job.factors = reinterpret_cast<float*>(packed + job.matrix().factors);
      job.factor_stride = job.layout.expert_bytes / sizeof(float);
      run(PackPass::kFindFactors, job, spec.device, stream);
    }
    run(PackPass::kPackSteps, job, spec.device, stream);
  }
}

}  // namespace moe_ep::kernels
