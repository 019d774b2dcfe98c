#include "layer/workspace.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "core/cuda_device.h"

namespace moe_ep::layer {
namespace {

// The deadline once the launch gate has found a rank missing: the waiting is over, and the kernel
// only has to record who is silent. It is long enough for the ranks that did come to launch.
constexpr double kGateFailedTimeoutSeconds = 0.1;

struct PoolKey {
  std::string member_id;
  Device device;
  protocol::Geometry geometry;

  bool operator==(const PoolKey&) const = default;
};

// Holds no workspace alive: each goes with its last layer.
class Pool {
 public:
  std::shared_ptr<Workspace> find(const PoolKey& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::key);
    return found == entries_.end() ? nullptr : found->workspace.lock();
  }

  void put(const PoolKey& key, const std::shared_ptr<Workspace>& workspace) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [&](const Entry& entry) {
      return entry.key == key || entry.workspace.expired();
    });
    entries_.push_back({key, workspace});
  }

 private:
  struct Entry {
    PoolKey key;
    std::weak_ptr<Workspace> workspace;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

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
  // Building a new layer is how ranks recover from a missed call.
  if (const auto& threads = rendezvous.bootstrap().threads) threads->reset_launch_gate(spec.rank);

  static Pool pool;
  const PoolKey key{rendezvous.member_id(), spec.device, spec.geometry};
  std::shared_ptr<Workspace> held = pool.find(key);
  if (held) held->wait();  // A queued call may yet fail.

  // A rank with nothing to reuse offers a fresh id, which matches no other.
  const bool usable = held && held->failure() == nullptr;
  const std::vector<std::string> ids =
      rendezvous.all_gather(usable ? held->id_ : world::random_token(), "its choice of workspace");
  if (usable && std::ranges::count(ids, held->id_) == std::ssize(ids)) return {held, true};

  held.reset();
  std::string id = rendezvous.all_gather(world::random_token(), "a workspace id").front();
  auto workspace = std::make_shared<Workspace>(rendezvous, spec, std::move(id));
  pool.put(key, workspace);
  return {workspace, false};
}

Workspace::Workspace(world::Rendezvous& rendezvous, const kernels::KernelSpec& spec, std::string id)
    : id_(std::move(id)),
      device_(spec.device),
      rank_(spec.rank),
      gate_(spec.device.type == DeviceType::kCuda && spec.geometry.world_size > 1
                ? rendezvous.bootstrap().threads
                : nullptr),
      size_(affordable_size(spec)),
      local_(world::allocate(
          request(spec.device, rendezvous.bootstrap().stream, size_.local, size_.local_zeroed))),
      failure_(world::allocate_mapped_host(spec.device, sizeof(protocol::Failure))),
      shared_(rendezvous, request(spec.device, rendezvous.bootstrap().stream, size_.shared,
                                  size_.shared_zeroed)),
      order_(spec.device) {}

void Workspace::launch(const kernels::Kernel& kernel, const std::byte* packed_weights,
                       kernels::Batch batch, double timeout_s, Stream stream) {
  const kernels::WorkspaceView view{shared_.peers(), local_.get(),
                                    reinterpret_cast<protocol::Failure*>(failure_.get())};
  const bool capturing = gpu::is_capturing(device_, stream);
  const std::scoped_lock lock(launching_);
  if (gate_ && !gate_->pass_launch_gate(rank_, stream, timeout_s)) {
    timeout_s = kGateFailedTimeoutSeconds;
  }
  batch.timeout_ns = static_cast<uint64_t>(timeout_s * 1e9);
  if (!capturing) order_.before_call(stream);
  kernel.launch(view, packed_weights, batch, stream);
  // If a rank is missing here, the kernel's own deadline reports it.
  if (gate_) gate_->pass_launch_gate(rank_, stream, timeout_s);
  // Only now: in a hardware queue that two ranks' streams share, an event that waits for this
  // kernel would hold back the peer's kernel, for which this one waits.
  if (!capturing) order_.after_call(stream);
}

const protocol::Failure* Workspace::failure() const {
  auto* failure = reinterpret_cast<protocol::Failure*>(failure_.get());
  // Acquire: pairs with the kernel's release, which follows its stores to the other fields.
  return std::atomic_ref(failure->recorded).load(std::memory_order_acquire) != 0 ? failure
                                                                                 : nullptr;
}

}  // namespace moe_ep::layer
