// The seam between a layer and the back end that runs its calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kernels/encoding.h"
#include "moe_ep/config.h"
#include "moe_ep/tensor.h"
#include "moe_ep/weights.h"
#include "protocol/call.h"
#include "protocol/geometry.h"
#include "protocol/report.h"

namespace moe_ep::kernels {

/// Everything here has been validated by the layer.
struct KernelSpec {
  protocol::Geometry geometry;
  int rank = 0;
  Device device;
  WeightFormat weight_format = WeightFormat::kBf16;
  Encoding encoding = Encoding::kBf16;  ///< Decides the geometry's activation format.
  ActivationKind activation = ActivationKind::kSwiglu;
  bool has_biases = false;
  W13Order w13_order = W13Order::kGateUp;
  RouteWeighting route_weighting = RouteWeighting::kInCombine;
  std::optional<float> clamp;
  int workers = 1;  ///< SMs on the GPU, threads on the CPU.
};

/// Bytes of one rank's workspace. Both parts are aligned to 256 bytes. Before any rank's first call,
/// the first `*_zeroed` bytes of each must be zero on every rank.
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
  protocol::Failure* failure = nullptr;
};

using protocol::Batch;

class Kernel {
 public:
  Kernel() = default;
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  virtual ~Kernel() = default;

  /// Such as "sm90_fp8_block" or "cpu_bf16".
  [[nodiscard]] virtual std::string name() const = 0;

  /// Runs one call: queued on `stream` on the GPU, to its end on the CPU. Allocates nothing on the
  /// GPU. The spec's device must be current.
  virtual void launch(const WorkspaceView& workspace, const std::byte* packed_weights,
                      const Batch& batch, Stream stream) const = 0;
};

[[nodiscard]] WorkspaceSize workspace_size(const protocol::Geometry& geometry);

/// Bytes of one expert in the kernels' layout, a multiple of 256. Experts lie back to back.
[[nodiscard]] size_t packed_expert_bytes(const KernelSpec& spec);

/// Writes the experts of `source` (any number of them) to `packed`. Both are on the spec's device,
/// which must be current. Block FP8 needs both scales, in either accepted shape; its matrices are
/// e4m3 codes, or bf16 or fp32 values that are quantised with those scales on the way.
void pack_weights(const KernelSpec& spec, const WeightPack& source, std::byte* packed,
                  Stream stream);

/// Picks and loads the kernel. Throws ArchError for a GPU that has none, NotBuiltError without CUDA.
[[nodiscard]] std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec);

}  // namespace moe_ep::kernels
