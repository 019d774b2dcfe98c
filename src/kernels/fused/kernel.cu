// Launches a variant of the fused kernel.
#include <array>
#include <bit>
#include <cmath>
#include <string>

#include "core/cuda_check.h"
#include "core/cuda_device.h"
#include "core/cuda_driver.h"
#include "kernels/fused/in_place.cuh"
#include "kernels/fused/variant.h"
#include "kernels/router/job.h"
#include "protocol/pull.h"

namespace moe_ep::kernels::fused {

namespace {

/// With fewer steps than this in the ring, or fewer stages, loads no longer cover their latency.
constexpr int kWantedSteps = 4;
constexpr int kLeastStages = 3;

Params make_params(const KernelSpec& spec, const Variant& variant, int shared_bytes) {
  const protocol::Geometry& geometry = spec.geometry;
  const int table_ints = protocol::WorkTables::size(geometry.world_size, geometry.slots());
  Params params;
  params.job = make_job(spec);
  const bool may_pull = params.job.call.layout.pull_rows > 0;
  params.ring_offset = round_up<int>(
      variant.control_bytes + table_ints * 4 + (may_pull ? int{sizeof(PullControl)} : 0),
      kOperandAlignment);
  params.ring_bytes = shared_bytes - params.ring_offset;
  const int room = params.ring_bytes - (may_pull ? variant.pull_bytes : 0) -
                   (protocol::may_hold_results(params.job.call) ? variant.fetch_bytes : 0);

  protocol::Tiling& tiling = params.job.tiling;
  tiling.block_step = variant.block_step;
  tiling.block_capacity = variant.most_tokens;
  const int stages = std::max(kLeastStages, kWantedSteps / variant.stage_steps);
  while (tiling.block_capacity > variant.least_capacity &&
         stages * variant.stage_bytes(tiling.block_capacity) > room) {
    tiling.block_capacity -= variant.block_step;
  }
  tiling.narrow_fc1_below = spec.workers * variant.narrow_fc1_percent / 100;
  tiling.narrow_to_fill = variant.has_slow_halves ? spec.workers : 0;
  // Each of these three is on a plateau on Hopper: see docs/kernel.md.
  tiling.narrow_tail = variant.has_slow_halves ? 0 : spec.workers / 2;
  // A call that pulls runs both phases at once, so each has about half of the workers.
  tiling.patch_blocks = static_cast<int>(std::sqrt((may_pull ? 1 : 2) * spec.workers));
  tiling.fc2_lag_tiles = 2 * spec.workers;
  // Tiles that share operands through L2 must start together, and a turn's results fit the
  // outboxes.
  tiling.mix_tickets = spec.workers;
  return params;
}

/// Whether experts get `load` routes or more. The host knows only its own tokens, and a wrong guess
/// costs a little time.
bool expects_load(const Call& call, int load) {
  return call.batch.guessed_tokens() * call.geometry.top_k >= load * call.local_experts;
}

/// Whether blocks should work in pairs.
bool gains_by_pairs(const Job& job) {
  // Ranks that share a GPU leave each other this many SMs, of which some two form a cluster.
  constexpr int kLeastWorkers = 16;
  constexpr int kLeastLoad = 192;  // Below that, an expert's blocks wait for HBM anyway.
  const Call& call = job.call;
  const protocol::Tiling& tiling = job.tiling;
  return !call.geometry.rows.are_received && call.workers >= kLeastWorkers &&
         call.workers % 2 == 0 && tiling.fc1_slabs % 4 == 0 && tiling.fc2_slabs % 4 == 0 &&
         tiling.patch_blocks >= 2 && expects_load(call, kLeastLoad);
}

bool gains_by_cache(const Job& job, int least_load) {
  return job.call.layout.caches[0].slots > 0 && expects_load(job.call, least_load) &&
         job.tiling.block_capacity == protocol::kMostFp8BlockTokens;
}

TensorMap encode(const TensorShape& shape, bool fetches_pairs) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  constexpr std::array<uint32_t, kBoxDimensions> kEveryElement{1, 1, 1, 1, 1};
  CUtensorMap map;
  MOE_EP_DRIVER(
      cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, kBoxDimensions,
      const_cast<std::byte*>(shape.start), shape.sizes.data(), shape.strides.data(),
      shape.box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B,
      fetches_pairs ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return std::bit_cast<TensorMap>(map);
}

/// While tiles wait for HBM, a line of a row brings the next to L2 too, which saves 3%. With more
/// tokens that costs time, unless rows are bf16 and start on such pairs. Otherwise the window is
/// doubled, since every step misses. Transposed boxes are neighbours, and need neither.
void make_tensor_maps(InPlaceParams& params, Storage storage) {
  constexpr int kHeavyLoad = 64;
  const Call& call = params.job.call;
  const bool is_light = !expects_load(call, kHeavyLoad);
  const bool is_bf16 = call.geometry.activation_format == ActivationFormat::kBf16;
  const bool by_rows = storage == Storage::kRows;
  for (int phase = 0; phase < 2; ++phase) {
    const StoredMatrix& matrix = params.weights.matrices[phase];
    const bool fetches_pairs = by_rows && (is_light || (is_bf16 && matrix.has_whole_pairs));
    params.windows[phase] = by_rows && !(fetches_pairs && matrix.has_whole_pairs) ? 2 : 1;
    params.boxes[phase] = BoxRules::of(matrix, storage);
    for (int half = 0; half < 2; ++half) {
      params.maps[phase][half] = encode(tensor_shape(matrix, storage, half), fetches_pairs);
    }
  }
}

class FusedKernel final : public Kernel {
 public:
  FusedKernel(const KernelSpec& spec, const Variant& variant, std::string_view family,
              int shared_bytes)
      : variant_(variant),
        shared_bytes_(shared_bytes),
        params_(make_params(spec, variant, shared_bytes)),
        storage_(spec.storage),
        least_cached_load_(spec.least_cached_load()),
        name_(kernel_name(family, spec)) {
    const gpu::DeviceGuard guard(spec.device);
    // This also loads the kernel, which at its first launch could stall behind a peer's.
    for (const void* entry : {variant.entry, variant.paired_entry, variant.large_entry,
                              variant.cached_entry, variant.short_entry, variant.routing_entry}) {
      if (entry == nullptr) continue;
      MOE_EP_CUDA(cudaFuncSetAttribute, entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                  shared_bytes_);
    }
  }

  [[nodiscard]] std::string name() const override { return name_; }

  [[nodiscard]] protocol::Tiling& tiling() override { return params_.job.tiling; }

  [[nodiscard]] bool can_route(const RouterJob& router, const Batch& batch) const override {
    if (variant_.routing_entry == nullptr || variant_.fit_short == nullptr) return false;
    Job job = params_.job;
    job.call.batch = batch;
    return batch.num_tokens <= protocol::kMostRoutedTokens &&
           router.choose.rule.num_experts <= protocol::kMostShortExperts &&
           router.choose.ranks_each_alone() &&
           variant_.fit_short(job, shared_bytes_ - short_call::kRouterBytes).shares > 0;
  }

  void launch(const WorkspaceView& workspace, Weights weights, const Batch& batch,
              Stream stream) const override {
    InPlaceParams params{params_};  // A kernel for packed weights takes its first part.
    bind_call(params.job, workspace, weights, batch);
    if (weights.in_place != nullptr) params.weights = *weights.in_place;
    RouterJob router = weights.router != nullptr ? *weights.router : RouterJob{};
    router.scratch = shared_bytes_ - (weights.router != nullptr ? short_call::kRouterBytes : 0);
    if (variant_.fit_short != nullptr) params.room = variant_.fit_short(params.job, router.scratch);
    const bool is_short = params.room.shares > 0 && variant_.short_entry != nullptr;
    if (variant_.takes_tensor_maps && !is_short) make_tensor_maps(params, storage_);
    const bool paired = variant_.paired_entry != nullptr && gains_by_pairs(params.job);
    const void* entry = paired ? variant_.paired_entry : variant_.entry;
    protocol::Tiling& tiling = params.job.tiling;
    if (paired) tiling.patch_blocks &= ~1;
    constexpr int kLargeLoad = 96;  // Below that, few experts fill a usual block.
    if (variant_.large_entry != nullptr && expects_load(params.job.call, kLargeLoad)) {
      entry = variant_.large_entry;
    } else if (variant_.large_entry != nullptr) {
      tiling.block_capacity = std::min(tiling.block_capacity, variant_.least_capacity);
    }
    if (variant_.cached_entry != nullptr && gains_by_cache(params.job, least_cached_load_)) {
      entry = variant_.cached_entry;
      tiling.block_step = tiling.block_capacity;
      tiling.patch_blocks = std::max(tiling.patch_blocks, protocol::kCachedPatchBlocks);
      if (params.job.call.layout.pull_rows > 0)
        protocol::fit_to_ring(params.job.call.layout, tiling);
    }
    cudaLaunchAttribute pairs{.id = cudaLaunchAttributeClusterDimension};
    pairs.val.clusterDim = {2, 1, 1};
    cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const bool are_received = params.job.call.geometry.rows.are_received;  // So it has no pairs.
    const bool is_early =
        batch.launches_early && (is_short || (are_received && variant_.may_launch_early));
    const cudaLaunchConfig_t config{.gridDim = dim3(params.job.call.workers),
                                    .blockDim = dim3(is_short ? variant_.short_threads : kThreads),
                                    .dynamicSmemBytes = static_cast<size_t>(shared_bytes_),
                                    .stream = static_cast<cudaStream_t>(stream),
                                    .attrs = is_early ? &early : &pairs,
                                    .numAttrs = is_early || paired ? 1U : 0U};
    void* arguments[] = {&params, &router};
    if (is_short) entry = weights.router != nullptr ? variant_.routing_entry : variant_.short_entry;
    MOE_EP_CUDA(cudaLaunchKernelExC, &config, entry, arguments);
  }

 private:
  Variant variant_;
  int shared_bytes_;
  Params params_;
  Storage storage_;
  int least_cached_load_;
  std::string name_;
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec, const Variant& variant,
                                    std::string_view family, int shared_bytes) {
  return std::make_unique<FusedKernel>(spec, variant, family, shared_bytes);
}

}  // namespace moe_ep::kernels::fused
