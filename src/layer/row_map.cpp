#include "layer/row_map.h"

#include <algorithm>

#include "transports/launcher.h"

namespace moe_ep::layer {
namespace {

/// The map lies in the workspace, so it is made within the workspace's turn.
class MappingKernel final : public kernels::Kernel {
 public:
  MappingKernel(std::unique_ptr<Kernel> experts, const kernels::KernelSpec& spec,
                transports::RowsInUse rows)
      : experts_(std::move(experts)),
        launcher_(spec.device),
        layout_(protocol::make_layout(spec.geometry)),
        rows_(rows),
        geometry_(spec.geometry),
        takes_all_sms_(spec.workers == gpu::processor_count(spec.device)) {
    launcher_.load<MapRows>();
  }

  [[nodiscard]] std::string name() const override { return experts_->name(); }

  [[nodiscard]] protocol::Tiling& tiling() override { return experts_->tiling(); }

  void launch(const kernels::WorkspaceView& workspace, kernels::Weights weights,
              const kernels::Batch& batch, Stream stream) const override {
    const int64_t routes =
        int64_t{geometry_.rows.launches} * layout_.id_groups * protocol::kGroupRoutes;
    MapRows step{rows_,          batch.num_tokens,    geometry_.max_tokens, geometry_.top_k,
                 batch.topk_ids, batch.ids_are_int64, batch.topk_weights};
    step.rows.counts = batch.row_counts;
    step.mapped_ids = reinterpret_cast<int64_t*>(workspace.local + layout_.row_map);
    step.mapped_weights = reinterpret_cast<float*>(step.mapped_ids + routes);
    step.map = reinterpret_cast<int32_t*>(step.mapped_weights + routes);
    launcher_.run_wide(step, stream, 4 * launcher_.pieces_to_fill());

    kernels::Batch mapped = batch;
    mapped.ids_are_int64 = true;
    // All but the first launch usually find no rows. An early one would wait on any SMs that
    // `max_sms` has left to other kernels.
    mapped.launches_early = takes_all_sms_;
    for (int first = 0; first < step.most; first += step.launch_rows) {
      mapped.num_tokens = std::min(step.most - first, step.launch_rows);
      mapped.topk_ids = step.mapped_ids + int64_t{first} * step.top_k;
      mapped.topk_weights = step.mapped_weights + int64_t{first} * step.top_k;
      mapped.row_map = step.map_of(first / step.launch_rows);
      experts_->launch(workspace, weights, mapped, stream);
    }
  }

 private:
  std::unique_ptr<Kernel> experts_;
  transports::Launcher launcher_;
  protocol::Layout layout_;
  transports::RowsInUse rows_;
  protocol::Geometry geometry_;
  bool takes_all_sms_;
};

}  // namespace

std::unique_ptr<kernels::Kernel> with_row_map(std::unique_ptr<kernels::Kernel> experts,
                                              const kernels::KernelSpec& spec,
                                              transports::RowsInUse rows) {
  return std::make_unique<MappingKernel>(std::move(experts), spec, rows);
}

}  // namespace moe_ep::layer
