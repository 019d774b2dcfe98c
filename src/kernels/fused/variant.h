// A compiled instance of the fused kernel.
#pragma once

#include <memory>
#include <string_view>

#include "kernels/job.h"
#include "kernels/short/room.h"

namespace moe_ep::kernels::fused {

/// What the host needs to know of it. See `Format` in concepts.cuh.
struct Variant {
  const void* entry;
  int control_bytes;
  int pull_bytes;
  int fetch_bytes;
  int most_tokens;
  int least_capacity;
  int block_step;
  int stage_steps;
  int narrow_fc1_percent;
  bool has_slow_halves;
  int (*stage_bytes)(int tokens);
  bool takes_tensor_maps;
  bool may_launch_early;
  const void* paired_entry = nullptr;  ///< Its twin for clusters of two, if it has one.
  /// If it has this twin, only that takes blocks past `least_capacity`.
  const void* large_entry = nullptr;
  const void* cached_entry = nullptr;  ///< Its twin that uses protocol/cache.h.
  short_call::Room (*fit_short)(const Job& job, int shared_bytes) = nullptr;
  const void* short_entry = nullptr;    ///< For the calls that fit, unless `entry` takes those too.
  const void* routing_entry = nullptr;  ///< Its twin that runs a router first.
  int short_threads = 0;
};

/// Loads it, under the name `family` and the spec's encoding. It takes all of `shared_bytes`.
std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec, const Variant& variant,
                                    std::string_view family, int shared_bytes);

}  // namespace moe_ep::kernels::fused
