#include "relay/call.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "kernels/job.h"
#include "relay/step.h"
#include "transports/launcher.h"
#include "world/interruption.h"

namespace moe_ep::relay {
namespace {

struct Parts {
  kernels::Job whole;
  kernels::Job host;
  std::unique_ptr<kernels::Kernel> fused;
  Tables tables;
  transports::Launcher launcher;
};

protocol::Call bound(kernels::Job job, const kernels::WorkspaceView& workspace,
                     const kernels::Batch& batch) {
  job.tiling.block_capacity = protocol::kLeastBlockCapacity;  // No step reads the tiling.
  kernels::bind_call(job, workspace, {}, batch);
  return job.call;
}

/// The launches of one call: a step before each round's fused kernel, and one after the last.
class Launches {
 public:
  Launches(const Parts& parts, const kernels::WorkspaceView& workspace, kernels::Weights weights,
           const kernels::Batch& batch, Stream stream)
      : parts_(parts),
        tables_(parts.tables),
        workspace_(workspace),
        weights_(weights),
        batch_(batch),
        stream_(stream),
        schedule_(tables_.plan.schedule(batch.num_tokens)),
        step_{.tables = tables_,
              .host = bound(parts.host, workspace, host_batch(0)),
              .whole = bound(parts.whole, {.local = reinterpret_cast<std::byte*>(tables_.counters)},
                             batch),
              .schedule = schedule_} {
    transports::Round& round = step_.sum.round;
    round.rank = tables_.own();
    round.tables.failed = &step_.host.failed();
    round.tables.masked = tables_.masked_relays;
    round.tables.places = tables_.places;
    round.tokens = batch.num_tokens;
    round.top_k = tables_.plan.token_places;
    round.weights = batch.topk_weights;
    step_.sum.results = {.output = static_cast<std::byte*>(batch.y),
                         .row_bytes = tables_.plan.result_bytes,
                         .weighted = tables_.plan.by_route && !step_.whole.sends_route_weights};
    step_.sum.sources = {
        tables_.own_results,
        {tables_.records_offset(1, 0), {tables_.channel.block + tables_.results_offset(0, 0)}}};
  }

  void run() {
    for (int round = 0; round < tables_.plan.rounds; ++round) {
      begin_step(round);
      for (int chunk = schedule_.sent_by(round - 1); chunk < schedule_.sent_by(round); ++chunk) {
        if (chunk >= kDepth) sum(chunk - kDepth);
        add(Stage::Kind::kPack, chunk, tokens_in(chunk));
        errands_.sends = chunk;
      }
      errands_.receives = round;
      add(Stage::Kind::kGather, round);
      launch_step();
      parts_.fused->launch(workspace_, weights_, host_batch(round), stream_);
    }
    begin_step(tables_.plan.rounds);
    for (int chunk = std::max(schedule_.chunks - kDepth, 0); chunk < schedule_.chunks; ++chunk) {
      sum(chunk);
    }
    launch_step();
  }

  /// After Ctrl-C. The fused kernel of a rank that has no mates has not recorded that.
  void abandon() {
    comm::give_up_interrupted(step_.host);
    if (step_.round == tables_.plan.rounds) return;
    step_.round = tables_.plan.rounds;
    step_.stage_count = 0;
    launch_step();
  }

 private:
  [[nodiscard]] kernels::Batch host_batch(int round) const {
    const protocol::Geometry& host = parts_.host.call.geometry;
    kernels::Batch batch = batch_;
    batch.num_tokens = host.max_tokens;
    batch.likely_tokens =
        schedule_.load(round, 1.0 * host.world_size / parts_.whole.call.geometry.world_size);
    batch.x = tables_.x;
    batch.topk_ids = tables_.ids;
    batch.ids_are_int64 = false;
    batch.topk_weights = tables_.weights;
    batch.y = tables_.output_of(schedule_, round);
    batch.row_map = tables_.row_map;
    batch.placement = nullptr;
    if (round > 0) batch.trace = {};
    return batch;
  }

  /// The blocks of a step wait, so they keep to the fused kernel's share of the GPU.
  [[nodiscard]] int workers() const { return parts_.host.call.workers; }

  [[nodiscard]] int tokens_in(int chunk) const {
    return schedule_.chunk(chunk).end - schedule_.chunk(chunk).begin;
  }

  void begin_step(int round) {
    step_.round = round;
    step_.stage_count = 0;
    if (round == 0) return;
    step_.sums = tables_.output_of(schedule_, round - 1);
    if (!tables_.plan.sums_into_box(schedule_, round - 1, tables_.sources)) {
      add(Stage::Kind::kScatter, round - 1);
    }
    if (round > schedule_.lead) errands_.answers = round - 1 - schedule_.lead;
  }

  void sum(int chunk) {
    errands_.collects = chunk;
    add(Stage::Kind::kSum, chunk,
        tokens_in(chunk) * ceil_div(tables_.plan.result_bytes, Step::kSumBytes));
  }

  /// Adds the signals and waits that have been put off, and then a stage that moves rows. Only the
  /// device knows how many pieces the fused kernel's rows have.
  void add(Stage::Kind kind, int index, int pieces = INT_MAX) {
    if (errands_ != Errands{}) {
      step_.stages[step_.stage_count++] = {.errands = std::exchange(errands_, {})};
    }
    step_.stages[step_.stage_count++] = {kind, index, std::min(pieces, workers())};
  }

  void launch_step() const {
    const world::Interruption interruption([&] { comm::give_up_interrupted(step_.host); });
    parts_.launcher.run(step_, stream_, workers());
    interruption.rethrow();
  }

  const Parts& parts_;
  const Tables& tables_;
  const kernels::WorkspaceView& workspace_;
  kernels::Weights weights_;
  const kernels::Batch& batch_;
  Stream stream_;
  Schedule schedule_;
  Step step_;
  Errands errands_;
};

class RelayingKernel final : public kernels::Kernel {
 public:
  RelayingKernel(const kernels::KernelSpec& whole, const kernels::KernelSpec& host,
                 const Tables& tables, transports::nixl::Proxy& proxy,
                 const world::LaunchGate& gate)
      : parts_{kernels::make_job(whole), kernels::make_job(host), kernels::make_kernel(host),
               tables, transports::Launcher(whole.device)},
        is_on_cpu_(whole.device.type == DeviceType::kCpu),
        proxy_(proxy),
        gate_(gate) {
    parts_.launcher.load<Step>();
  }

  [[nodiscard]] std::string name() const override { return parts_.fused->name(); }

  [[nodiscard]] protocol::Tiling& tiling() override { return parts_.fused->tiling(); }

  void launch(const kernels::WorkspaceView& workspace, kernels::Weights weights,
              const kernels::Batch& batch, Stream stream) const override {
    gate_.around(stream, static_cast<double>(batch.timeout_ns) / 1e9, [&](uint64_t timeout_ns) {
      kernels::Batch timed = batch;
      timed.timeout_ns = std::max<uint64_t>(timeout_ns, 1);
      proxy_.wake();
      Launches launches(parts_, workspace, weights, timed, stream);
      try {
        launches.run();
      } catch (...) {
        if (is_on_cpu_) launches.abandon();
        throw;
      }
    });
  }

 private:
  Parts parts_;
  bool is_on_cpu_;
  transports::nixl::Proxy& proxy_;
  const world::LaunchGate& gate_;
};

}  // namespace

std::unique_ptr<kernels::Kernel> make_kernel(const kernels::KernelSpec& whole,
                                             const kernels::KernelSpec& host, const Tables& tables,
                                             transports::nixl::Proxy& proxy,
                                             const world::LaunchGate& gate) {
  return std::make_unique<RelayingKernel>(whole, host, tables, proxy, gate);
}

}  // namespace moe_ep::relay
