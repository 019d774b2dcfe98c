#include "kernels/cpu/kernel.h"

#include <atomic>
#include <chrono>
#include <future>
#include <string>
#include <system_error>
#include <vector>

#include "kernels/cpu/steps.h"
#include "kernels/cpu/trace.h"
#include "protocol/pull.h"
#include "world/interruption.h"

namespace moe_ep::kernels::cpu {
namespace {

using protocol::Activity;

/// A team of one thread.
struct Solo {
  static int index() { return 0; }
  static int size() { return 1; }
  static void sync() {}
  static int share(int value) { return value; }
  static void increment(int& count) { ++count; }
  template <class Number>
  static Number exclusive_sum(Number /*value*/) {
    return 0;
  }
  static int maximum(int value) { return value; }
};

/// Makes a call drain at once. A lone rank has no peer to fall out of step with, and records
/// nothing.
void cancel(const protocol::Call& call) {
  if (call.world_size() == 1) {
    comm::fetch_add_relaxed(call.failed(), 1);
    return;
  }
  comm::give_up_interrupted(call);
  for (int peer = 0; call.masks_ranks() && peer < call.world_size(); ++peer) {
    comm::set_once_relaxed(call.counters().verdicts[peer].overdue, 1);
  }
}

void run_tiles(const Job& job, uint32_t epoch, const protocol::Work& work, Tracer& tracer) {
  const protocol::Call& call = job.call;
  for (int finished = 0;; ++finished) {
    tracer.begin(Activity::kAwaitTile);
    const int ticket = protocol::take_ticket(call.counters().tile_ticket);
    protocol::Group group;
    const protocol::Tile tile = protocol::tile_at(work.schedule, job.tiling, ticket, false, group);
    if (tile.phase == Phase::kEnd) {
      tracer.begin(Activity::kPublish);
      protocol::publish_tiles(call, epoch, Solo{}, work, finished, ticket);
      return;
    }
    tracer.begin(Activity::kAwaitInputs, tile);
    if (tile.is_gathered) {
      protocol::await_fc1_inputs(call, epoch, Solo{}, work);
    } else {
      protocol::await_block(call, work, tile, work.schedule.pulls);
    }
    if (tile.slabs > 0) tracer.begin(Activity::kMultiply, tile);
    world::Interruption::poll();
    // After a failure the inputs may still be changing.
    if (tile.slabs > 0 && !comm::has_failed(call)) run_tile(job, work, tile);
    if (protocol::holds_results(call, work)) {
      protocol::publish_held_tile(call, job.tiling, Solo{}, work, tile);
    } else if (protocol::is_counted(tile.phase, work.schedule.ring_blocks > 0)) {
      protocol::publish_tile(call, tile.phase, tile.block, tile.slabs);
    }
  }
}

void run_pulls(const Job& job, uint32_t epoch, const protocol::Work& work, int worker) {
  const protocol::Call& call = job.call;
  Tracer tracer(call.batch.trace, worker, protocol::Role::kPull);
  tracer.begin(Activity::kAwaitInputs);
  protocol::await_fc1_inputs(call, epoch, Solo{}, work);
  protocol::pull_blocks(
      call, epoch, job.tiling, Solo{}, work, [](int /*index*/) {},
      [&](const protocol::Tile& block, protocol::Range tokens) {
        tracer.begin(Activity::kLoad, block);
        if (!comm::has_failed(call)) pull_rows(job, work, block, tokens);
        tracer.begin(Activity::kAwaitTile);
      });
  tracer.begin(Activity::kDone);
}

void run_fetches(const protocol::Call& call, uint32_t epoch, int worker,
                 const std::atomic<bool>& all_posted) {
  for (protocol::Claim claim{worker, 0}; claim.index < call.layout.held.claims; ++claim.index) {
    claim.renew(call);
  }
  for (uint32_t polls = 1;; ++polls) {
    const bool ends = all_posted;
    while (fetch_rows(call, epoch, worker)) polls = 1;
    if (ends) return;
    comm::pause_polling(polls);
  }
}

/// A worker has a thread to pull and one to fetch, as a thread block has warps.
template <class Run>
std::future<void> start_thread(const protocol::Call& call, bool is_needed, Run run) {
  if (!is_needed) return {};
  try {
    return std::async(std::launch::async, run);
  } catch (const std::system_error&) {
    cancel(call);  // Out of threads.
    return {};
  }
}

/// Lets Ctrl-C through meanwhile.
void join(std::future<void>& thread) {
  if (!thread.valid()) return;
  while (thread.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout) {
    world::Interruption::poll();
  }
  thread.get();
}

void run_worker(const Job& job, int worker) {
  const protocol::Call& call = job.call;
  const Solo team;
  Tracer tracer(call.batch.trace, worker);
  tracer.begin(Activity::kSend);
  const uint32_t epoch = protocol::read_epoch(call);
  const bool remaps = protocol::has_remaps(call);
  protocol::send_inputs(call, epoch, remaps, team,
                        protocol::take_ticket(call.counters().input_ticket), comm::has_failed(call),
                        [&](protocol::Range pieces) { send_rows(job, pieces); });

  tracer.begin(Activity::kSchedule);
  std::vector<int> storage(
      protocol::WorkTables::size(call.geometry.world_size, call.local_experts));
  const auto tables = protocol::WorkTables::at(storage.data(), call);
  protocol::Work work;
  protocol::count_routes(call, epoch, remaps, team, tables);
  protocol::divide_work(call, job.tiling, team, tables, work);
  tracer.begin(Activity::kList);
  protocol::build_lists(call, epoch, remaps, team, work,
                        protocol::take_ticket(call.counters().list_ticket));

  std::atomic<bool> all_posted = false;
  auto pulls =
      start_thread(call, work.schedule.pulls, [&] { run_pulls(job, epoch, work, worker); });
  auto fetches = start_thread(call, protocol::fetches_results(call, work),
                              [&] { run_fetches(call, epoch, worker, all_posted); });
  try {
    run_tiles(job, epoch, work, tracer);
  } catch (...) {
    all_posted = true;  // Out of memory. The thread's destructor waits for it.
    throw;
  }
  join(pulls);  // Or they could draw a ticket once the counters are cleared.
  tracer.begin(Activity::kCombine);
  if (fetches.valid()) protocol::await_results(call, epoch, team, work);
  all_posted = true;
  join(fetches);
  const protocol::Leaving leaving = protocol::combine_results(
      call, epoch, team, work,
      [&](protocol::Range pieces, const auto& wait) { combine(job, pieces, wait()); });
  tracer.begin(Activity::kLeave);
  if (leaving.is_last) protocol::leave_call(call, epoch, team, work, leaving);
  tracer.begin(Activity::kDone);
}

class CpuKernel final : public Kernel {
 public:
  explicit CpuKernel(const KernelSpec& spec)
      : job_(make_job(spec)), name_(kernel_name("cpu", spec)) {
    // Small numbers, so that small problems meet every turn of the schedule.
    const bool whole_lines = spec.geometry.activation_format == ActivationFormat::kFp8;
    job_.tiling.block_capacity = protocol::kLeastBlockCapacity;
    job_.tiling.block_step = 16;
    job_.tiling.narrow_fc1_below = whole_lines ? 0 : spec.workers;
    job_.tiling.narrow_tail = spec.workers;
    job_.tiling.patch_blocks = 2;
    job_.tiling.fc2_lag_tiles = 2 * spec.workers;
    job_.tiling.mix_tickets = spec.workers;
  }

  [[nodiscard]] std::string name() const override { return name_; }

  [[nodiscard]] protocol::Tiling& tiling() override { return job_.tiling; }

  void launch(const WorkspaceView& workspace, Weights weights, const Batch& batch,
              Stream /*stream*/) const override {
    Job job = job_;
    bind_call(job, workspace, weights, batch);
    if (protocol::is_skipped(job.call)) return;
    world::Interruption interruption([&] { cancel(job.call); });
    std::vector<std::future<void>> others;
    others.reserve(job.call.workers);
    for (int worker = 1; worker < job.call.workers; ++worker) {
      try {
        others.push_back(std::async(std::launch::async, run_worker, std::cref(job), worker));
      } catch (const std::system_error&) {
        // Out of threads. The call ends only once every worker has left it.
        run_worker(job, worker);
      }
    }
    run_worker(job, 0);
    for (std::future<void>& other : others) join(other);
    if (interruption.has_come() && job.call.world_size() == 1) job.call.failed() = 0;
    interruption.rethrow();
  }

 private:
  Job job_;
  std::string name_;
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec) {
  return std::make_unique<CpuKernel>(spec);
}

}  // namespace moe_ep::kernels::cpu
