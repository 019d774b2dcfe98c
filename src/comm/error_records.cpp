#include "comm/error_records.h"

#include <cstdio>
#include <exception>
#include <mutex>
#include <set>
#include <utility>

#include "core/call_lock.h"

namespace moe_ep::comm {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<const LastResort*> members;
};

// Never destroyed, as a static layer may outlive it.
Registry& registry() {
  static auto* const kRegistry = new Registry;
  return *kRegistry;
}

}  // namespace

void print_error(const std::function<void()>& raise) noexcept {
  try {
    raise();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "moe_ep: this error was recorded, but never raised: %s\n", error.what());
  }
}

void print_unraised_errors() noexcept {
  const std::scoped_lock lock(registry().mutex);
  for (const LastResort* member : registry().members) {
    if (member->fork_depth_ == fork_depth()) print_error(member->raise_);
  }
}

LastResort::LastResort(std::function<void()> raise)
    : fork_depth_(fork_depth()), raise_(std::move(raise)) {
  const std::scoped_lock lock(registry().mutex);
  registry().members.insert(this);
}

LastResort::~LastResort() {
  if (fork_depth_ == fork_depth()) print_error(raise_);
  const std::scoped_lock lock(registry().mutex);
  registry().members.erase(this);
}

BadIdRecord::BadIdRecord(Device device, int num_experts)
    : device_(device),
      num_experts_(num_experts),
      memory_(world::allocate_mapped_host(device, sizeof(BadId))) {}

void BadIdRecord::raise() { throw_and_clear(*get(), num_experts_); }

void BadIdRecord::before_call() { was_recorded_ = is_recorded(*get()); }

void BadIdRecord::after_call() {
  if (std::exchange(was_recorded_, false) || device_.type == DeviceType::kCpu) raise();
}

FailureRecord::FailureRecord(Device device, const char* owner)
    : owner_(owner), memory_(world::allocate_mapped_host(device, sizeof(Failure))) {}

void FailureRecord::raise(const char* function) {
  if (!is_recorded()) return;
  was_raised_ = true;
  Failure failure = among_all_ranks(get(), mates_);
  throw_if_recorded(failure, function, timeout_s_, owner_);
}

void FailureRecord::raise_if_new(const char* function) {
  if (!was_raised_) raise(function);
}

void FailureRecord::count_as_raised() {
  if (is_recorded()) was_raised_ = true;
}

void FailureRecord::record_restart(int rank) {
  was_raised_ = true;
  get().awaited = Awaited::kNoRestart;
  get().peer = get().reporter = rank;
  std::atomic_ref(get().recorded).store(1, std::memory_order_release);
}

void FailureRecord::clear() {
  print_error([this] { raise_if_new("A call"); });
  std::atomic_ref(get().recorded).store(0, std::memory_order_release);
  was_raised_ = false;
}

}  // namespace moe_ep::comm
