#include "layer/workspace.h"

#include <algorithm>
#include <vector>

#include "core/cuda_device.h"
#include "world/waiting.h"

namespace moe_ep::layer {
namespace {

world::Allocation request(Device device, Stream stream, size_t bytes, size_t zeroed) {
  return {.device = device,
          .bytes = bytes,
          .zeroed = zeroed,
          .stream = stream,
          .what = "the workspace",
          .remedy = "Lower max_tokens_per_rank."};
}

// Checks both parts at once, so that a refusal gives the whole figure.
kernels::WorkspaceSize affordable_size(const kernels::KernelSpec& spec) {
  const kernels::WorkspaceSize size = kernels::workspace_size(spec.geometry);
  world::require_free_memory(request(spec.device, nullptr, size.shared + size.local, 0));
  return size;
}

}  // namespace

Workspace::Acquired Workspace::acquire(world::Rendezvous& rendezvous,
                                       const kernels::KernelSpec& spec) {
  world::LaunchGate::reset(rendezvous.bootstrap());
  static Pool pool;
  return pool.acquire(rendezvous, {spec.device, spec.geometry},
                      [&] { return std::make_shared<Workspace>(rendezvous, spec); });
}

Workspace::Workspace(world::Rendezvous& rendezvous, const kernels::KernelSpec& spec)
    : device_(spec.device),
      geometry_(spec.geometry),
      gate_(rendezvous.bootstrap(), spec.device, spec.geometry.masks_ranks),
      size_(affordable_size(spec)),
      local_(world::allocate(
          request(spec.device, rendezvous.bootstrap().stream, size_.local, size_.local_zeroed))),
      failure_(spec.device, "layer"),
      shared_(rendezvous, request(spec.device, rendezvous.bootstrap().stream, size_.shared,
                                  size_.shared_zeroed)),
      order_(spec.device),
      layers_(rendezvous) {
  if (spec.geometry.masks_ranks) masks_.emplace(rendezvous, device_, lock_, mask_access());
}

world::MaskBook::Access Workspace::mask_access() {
  return {.read =
              [this](Stream stream) {
                wait(stream);
                return failure_.get().masked;
              },
          .write =
              [this](uint64_t masked, Stream stream) {
                gpu::copy(device_, &counters()->masked, &masked, sizeof(masked), stream);
                gpu::copy(device_, &counters()->silent, &masked, sizeof(masked), stream);
                failure_.get().masked = masked;
              },
          .restart = [this](world::Rendezvous& rendezvous) { restart(rendezvous); }};
}

void Workspace::count(uint64_t comm::History::* events, Stream stream) {
  if (geometry_.world_size == 1 || gpu::is_capturing(device_, stream)) return;
  const auto turn = lock_.take("forward");
  ++(history_.*events);
  order_.before_call(stream);
  history_.store(device_, &counters()->history, stream);
}

void Workspace::forget_history(Stream stream) {
  const auto turn = lock_.take("set_placement");
  history_ = {};
  history_.store(device_, &counters()->history, stream);
}

void Workspace::resynchronize(const Bootstrap& bootstrap, double timeout_s) {
  const auto turn = lock_.take("resynchronize");
  const auto settle = [&] {
    gpu::refuse_capture("resynchronize", device_, bootstrap.stream);
    wait(bootstrap.stream);
    if (!failure_.is_recorded()) announce_restart(bootstrap.rank, bootstrap.stream);
  };
  layers_.resynchronize(bootstrap, timeout_s, settle, [&](world::Rendezvous& rendezvous) {
    masks_ ? masks_->restart(rendezvous) : restart(rendezvous);
  });
}

// Raises all the flags of the next call, without tokens, so that a peer that makes it fails at
// once. The rank fails too: its own next call would follow flags that have been raised already.
void Workspace::announce_restart(int rank, Stream stream) {
  if (geometry_.world_size == 1) return;
  const uint32_t failed = 1;
  gpu::copy(device_, &counters()->failed, &failed, sizeof(failed), stream);
  failure_.record_restart(rank);
  comm::announce_restart(device_, shared_.peers(), rank, failure_.get().masked,
                         &counters()->finished_epoch, comm::Mailbox::kFlags, stream);
}

// A failed call may leave any counter behind. The mask and the placements stay.
void Workspace::restart(world::Rendezvous& rendezvous) {
  const Stream stream = rendezvous.bootstrap().stream;
  // A lone rank's hand-over lies past the list. With peers the list may be huge.
  const size_t counter_bytes =
      geometry_.world_size == 1 ? size_.local_zeroed : protocol::make_layout(geometry_).list;
  const std::vector<std::byte> zeros(std::max(size_.shared_zeroed, counter_bytes));
  protocol::Counters fresh{};
  fresh.masked = fresh.silent = failure_.get().masked;
  gpu::copy(device_, &fresh.has_placements, &counters()->has_placements, sizeof(uint32_t), stream);
  gpu::copy(device_, shared_.peers()[rendezvous.rank()], zeros.data(), size_.shared_zeroed, stream);
  gpu::copy(device_, local_.get(), zeros.data(), counter_bytes, stream);
  gpu::copy(device_, counters(), &fresh, sizeof(fresh), stream);
  history_ = {};
  failure_.clear();
  world::LaunchGate::reset(rendezvous.bootstrap());
}

bool Workspace::launch(const kernels::Kernel& kernel, kernels::Weights weights,
                       kernels::Batch batch, double timeout_s, Stream stream) {
  const kernels::WorkspaceView view{shared_.peers(), local_.get(), &failure_.get()};
  const bool capturing = gpu::is_capturing(device_, stream);
  const auto turn = lock_.take("forward");
  failure_.set_timeout(timeout_s);
  try {
    gate_.around(stream, timeout_s, [&](uint64_t timeout_ns) {
      batch.timeout_ns = timeout_ns;
      if (!capturing) order_.before_call(stream);
      kernel.launch(view, weights, batch, stream);
    });
  } catch (...) {
    if (device_.type == DeviceType::kCpu) failure_.count_as_raised();  // Such as by Ctrl-C.
    throw;
  }
  if (!capturing) order_.after_call(stream);
  return capturing;
}

void Workspace::wait(Stream stream) const {
  const auto turn = lock_.take("check");  // Or another thread's calls might never let it end.
  for (world::Pauses pauses; !order_.has_ended();) pauses.next();
  world::await_stream(device_, stream);
}

void Workspace::expect_placements(Stream stream) {
  const auto turn = lock_.take("set_placement");
  const uint32_t yes = 1;
  wait();
  gpu::copy(device_, &counters()->has_placements, &yes, sizeof(yes), stream);
}

bool Workspace::is_reusable() const {
  const auto turn = lock_.take("Building a layer");
  wait();  // A queued call may yet fail.
  return !failure_.is_recorded() && failure_.get().masked == 0;
}

}  // namespace moe_ep::layer
