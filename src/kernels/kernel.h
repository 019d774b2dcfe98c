// The seam between a layer and the back end that runs its calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "comm/report.h"
#include "kernels/emulation/rules.h"
#include "kernels/encoding.h"
#include "moe_ep/config.h"
#include "moe_ep/tensor.h"
#include "moe_ep/weights.h"
#include "protocol/call.h"
#include "protocol/geometry.h"
#include "protocol/schedule.h"

namespace moe_ep::kernels {

/// Everything here has been validated by the layer.
struct KernelSpec {
  protocol::Geometry geometry;
  int rank = 0;
  Device device;
  WeightFormat weight_format = WeightFormat::kBf16;
  Encoding encoding = Encoding::kBf16;  ///< Decides the geometry's activation format.
  Storage storage = Storage::kPacked;
  ActivationKind activation = ActivationKind::kSwiglu;
  bool has_biases = false;
  W13Order w13_order = W13Order::kGateUp;
  RouteWeighting route_weighting = RouteWeighting::kInCombine;
  std::optional<float> clamp;
  int workers = 1;  ///< SMs on the GPU, threads on the CPU.
  int sharers = 1;  ///< The ranks that run on its device at once.
  emulation::Rules emulation;
  bool batch_invariant = false;
  bool has_placement = false;  ///< One has been set.
  int hidden_padding = 0;      ///< The geometry's widths are the weights' own, plus these.
  int intermediate_padding = 0;

  [[nodiscard]] int own_hidden() const { return geometry.hidden - hidden_padding; }
  [[nodiscard]] int own_intermediate() const {
    return geometry.intermediate - intermediate_padding;
  }

  /// Whether `kSpanChannels` of a token share a scale, so that fc1 scales its sums less often.
  /// Short rows gain nothing by that. The split path's tokens have the scales of its dispatch, and
  /// batch invariance promises its bits.
  [[nodiscard]] bool has_spans() const {
    constexpr int kLeastHidden = 4096;
    return info_of(encoding).has_spans && geometry.hidden >= kLeastHidden &&
           !geometry.rows.are_received && !batch_invariant;
  }

  /// From so many routes an expert, protocol/cache.h saves time. Spans leave it less to save.
  [[nodiscard]] int least_cached_load() const {
    constexpr int kLoad = protocol::kLeastCachedBlocks * protocol::kMostFp8BlockTokens;
    return has_spans() ? kLoad + kLoad / 2 : kLoad;
  }

  /// Whether calls may be large enough for protocol/cache.h. Its kernel neither holds nor narrows
  /// results.
  [[nodiscard]] bool may_cache_weights() const {
    return info_of(encoding).has_spans && !geometry.masks_ranks && !emulation.any() &&
           geometry.return_format == CombineRounding::kNone &&
           geometry.max_tokens * geometry.top_k >= least_cached_load() * geometry.slots();
  }

  /// Whether a route may go elsewhere than to the slot of its id (protocol/slots.h), a token's
  /// row lie elsewhere than at its number, or a result go to an outbox first.
  [[nodiscard]] bool may_remap() const {
    return has_placement || geometry.spare_slots > 0 || geometry.masks_ranks ||
           geometry.rows.are_mapped || geometry.return_format != CombineRounding::kNone;
  }
};

/// Bytes of one rank's workspace. Both parts are aligned to 256 bytes. Before any rank's first
/// call, the first `*_zeroed` bytes of each must be zero on every rank.
struct WorkspaceSize {
  size_t shared = 0;  ///< Mapped by every peer.
  size_t shared_zeroed = 0;
  size_t local = 0;
  size_t local_zeroed = 0;
};

/// One rank's workspace. Calls that use it must not overlap in time.
struct WorkspaceView {
  std::span<std::byte* const> shared;  ///< Every rank's shared part, as this rank addresses it.
  std::byte* local = nullptr;
  comm::Failure* failure = nullptr;
};

using protocol::Batch;

struct RouterJob;
struct StoredWeights;

/// A call's weights: one or the other, as the spec's storage says.
struct Weights {
  const std::byte* packed = nullptr;
  const StoredWeights* in_place = nullptr;
  const RouterJob* router = nullptr;  ///< Besides, if the kernel `can_route`.
};

class Kernel {
 public:
  Kernel() = default;
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  virtual ~Kernel() = default;

  /// The back end and the weights: "sm90_fp8_block", "portable_bf16" or "cpu_bf16_in_place".
  [[nodiscard]] virtual std::string name() const = 0;

  /// How later launches cut their work. Results do not depend on it.
  [[nodiscard]] virtual protocol::Tiling& tiling() = 0;

  /// Whether the launch of this batch can run the router, and write the batch's routes.
  [[nodiscard]] virtual bool can_route(const RouterJob& /*router*/, const Batch& /*batch*/) const {
    return false;
  }

  /// Runs one call: queued on `stream` on the GPU, to its end on the CPU. Allocates nothing on the
  /// GPU. The spec's device must be current.
  virtual void launch(const WorkspaceView& workspace, Weights weights, const Batch& batch,
                      Stream stream) const = 0;
};

[[nodiscard]] WorkspaceSize workspace_size(const protocol::Geometry& geometry);

/// That of a kernel of `family`: see `Kernel::name`.
[[nodiscard]] std::string kernel_name(std::string_view family, const KernelSpec& spec);

/// Bytes of one expert in the kernels' layout, a multiple of 256. Experts lie back to back.
[[nodiscard]] size_t packed_expert_bytes(const KernelSpec& spec);

/// What the spec's encoding does to the values of a pack.
struct EncodingError {
  struct Row {
    std::string_view tensor;  ///< "w13" or "w2"
    int expert = 0;           ///< In the pack.
    int row = 0;
  };

  double relative = 0;               ///< The largest relative L2 error of any expert's w13 or w2.
  std::optional<Row> first_changed;  ///< In that matrix. Empty if every value is held exactly.
};

/// Compares `source` with what kernels would read after `pack_weights`, whose conditions apply. It
/// stores no weights, and waits for `stream`, unless the encoding holds the format exactly.
[[nodiscard]] EncodingError measure_encoding(const KernelSpec& spec, const WeightPack& source,
                                             Stream stream);

/// Writes the experts of `source` (any number of them) to `packed`. Both are on the spec's device,
/// which must be current. `source` is in the spec's weight format. A missing bias is zeros.
void pack_weights(const KernelSpec& spec, const WeightPack& source, std::byte* packed,
                  Stream stream);

enum class GpuKernel : uint8_t { kHopper, kPortable };

/// `request` is the value of MOE_EP_KERNEL. Throws ArchError for a GPU that has no kernel.
[[nodiscard]] GpuKernel choose_gpu_kernel(Device device, int compute_capability,
                                          std::string_view request);

/// Picks and loads the kernel. Throws ArchError for a GPU that has none, NotBuiltError without
/// CUDA.
[[nodiscard]] std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec);

}  // namespace moe_ep::kernels
