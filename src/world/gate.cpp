#include "world/gate.h"

#include <algorithm>

#include "world/rendezvous.h"

namespace moe_ep::world {

void Gate::enter(int rank) {
  const std::scoped_lock lock(mutex_);
  ranks_.at(rank).thread = std::this_thread::get_id();
  ranks_[rank].left = false;
}

void Gate::leave(int rank, bool failed) {
  const std::scoped_lock lock(mutex_);
  ranks_.at(rank).thread = {};  // A later thread may get the same id.
  ranks_[rank].left = true;
  if (failed && !failed_rank_) failed_rank_ = rank;
  changed_.notify_all();
}

std::optional<int> Gate::failed_rank() const {
  const std::scoped_lock lock(mutex_);
  return failed_rank_;
}

bool Gate::pass(int rank, double timeout_s, bool excuses) {
  std::unique_lock lock(mutex_);
  Rank& self = ranks_.at(rank);
  if (self.thread != std::this_thread::get_id() || (excuses && self.excused)) return true;

  const uint64_t passes = ++self.passes;
  const auto has_come = [&](const Rank& peer) {
    return peer.passes >= passes || (excuses && (peer.excused || peer.left));
  };
  const auto has_quit = [&](const Rank& peer) { return peer.left && !has_come(peer); };
  const auto all_came = [&] { return std::ranges::all_of(ranks_, has_come); };
  if (all_came()) changed_.notify_all();  // Only the last to come can free anyone.
  changed_.wait_until(lock, deadline_after(timeout_s), [&] {
    return all_came() || (!excuses && failed_rank_) || std::ranges::any_of(ranks_, has_quit);
  });
  if (!excuses || all_came()) return all_came();
  for (Rank& peer : ranks_) peer.excused = peer.excused || !has_come(peer);
  changed_.notify_all();
  return true;
}

void Gate::reset(int rank) {
  const std::scoped_lock lock(mutex_);
  ranks_.at(rank).passes = 0;
  ranks_[rank].excused = false;
}

}  // namespace moe_ep::world
