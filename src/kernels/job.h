// The arguments of one launch, on any back end.
#pragma once

#include <cstddef>

#include "kernels/activation.h"
#include "kernels/kernel.h"
#include "kernels/weight_layout.h"
#include "protocol/call.h"
#include "protocol/schedule.h"

namespace moe_ep::kernels {

struct Job {
  protocol::Tiling tiling;
  Activation activation;
  bool adjusts_sums = false;  ///< By a factor, a bias or an order of rows, before any activation.
  WeightLayout weight_layout;
  const std::byte* weights = nullptr;
  protocol::Call call;
  emulation::Rules emulation;
  const StoredWeights* in_place = nullptr;  ///< For the CPU. GPU kernels are given a copy.

  [[nodiscard]] MOE_EP_HD const std::byte* weights_of(const protocol::Tile& tile) const {
    return weights + tile.expert * weight_layout.expert_bytes;
  }
};

/// The part of a job that a layer's calls share. The back end completes the tiling.
Job make_job(const KernelSpec& spec);

void bind_call(Job& job, const WorkspaceView& workspace, Weights weights, const Batch& batch);

}  // namespace moe_ep::kernels
