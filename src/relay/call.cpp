#include "relay/call.h"

#include <utility>

#include "kernels/job.h"
#include "relay/exchange.h"
#include "relay/rows.h"
#include "transports/launches.h"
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

/// The launches of one call.
class Launches {
 public:
  Launches(const Parts& parts, const kernels::WorkspaceView& workspace, kernels::Weights weights,
           const kernels::Batch& batch, Stream stream)
      : parts_(parts),
        tables_(parts.tables),
        launcher_(parts.launcher),
        geometry_(parts.whole.call.geometry),
        workspace_(workspace),
        weights_(weights),
        batch_(batch),
        stream_(stream),
        own_rounds_(tables_.plan.rounds_for(batch.num_tokens)),
        whole_(
            bound(parts.whole, {.local = reinterpret_cast<std::byte*>(tables_.counters)}, batch)),
        idle_{tables_,         bound(parts.host, workspace, host_batch(0)),
              batch.placement, geometry_.world_size,
              own_rounds_,     batch.timeout_ns},
        next_(idle_) {}

  // A round's records leave one round early, and its results are awaited as late as its boxes
  // allow. So both cross the network while another round's products run.
  void run_rounds() {
    int summed = 0;
    pack(0);
    for (int round = 0; round < tables_.plan.rounds; ++round) {
      if (round + 1 < own_rounds_) {
        if (round + 1 >= kDepth) sum(summed++);
        pack(round + 1);
      }
      multiply(round);
    }
    while (summed < own_rounds_) sum(summed++);
  }

  void finish() const {
    const protocol::Range all{0, batch_.num_tokens};
    launcher_.run(Finish{tables_, round_of(0, all), results_of(all)}, stream_);
  }

 private:
  [[nodiscard]] protocol::Range tokens_of(int round) const {
    const int each = tables_.plan.tokens_a_round(batch_.num_tokens);
    return {std::min(round * each, batch_.num_tokens),
            std::min((round + 1) * each, batch_.num_tokens)};
  }

  [[nodiscard]] kernels::Batch host_batch(int round) const {
    kernels::Batch batch = batch_;
    const protocol::Range own = tokens_of(round);
    batch.num_tokens = parts_.host.call.geometry.max_tokens;
    batch.likely_tokens = own.end - own.begin;  // As many routes reach a rank as leave it.
    batch.x = tables_.x;
    batch.topk_ids = tables_.ids;
    batch.ids_are_int64 = false;
    batch.topk_weights = tables_.weights;
    batch.y = tables_.y;
    batch.row_map = tables_.row_map;
    batch.placement = nullptr;
    if (round > 0) batch.trace = {};
    return batch;
  }

  /// Makes the signals and waits that have been put off, so that they share a launch.
  void exchange() {
    if (next_.is_empty()) return;
    const Exchange step = std::exchange(next_, idle_);
    const world::Interruption interruption([&] { comm::give_up_interrupted(step.host); });
    launcher_.run(step, stream_);
    interruption.rethrow();
  }

  void pack(int round) {
    exchange();
    const protocol::Range tokens = tokens_of(round);
    if (tokens.end > tokens.begin) {
      launcher_.run_wide(Pack{tables_, whole_, &idle_.host.failed(), round, tokens}, stream_,
                         tokens.end - tokens.begin);
    }
    next_.sends = round;
  }

  void multiply(int round) {
    next_.receives = round;
    exchange();
    // Only the device knows the rows, so the grid is sized for what this rank's own suggest.
    const protocol::Range own = tokens_of(round);
    const int64_t pieces = std::max(2 * launcher_.pieces_to_fill(),
                                    int64_t{own.end - own.begin} * (tables_.sources + 1) *
                                        ceil_div(2 * geometry_.hidden, kPieceBytes));
    const OverRows rows{tables_, round, geometry_.hidden, geometry_.top_k};
    launcher_.run_wide(Gather{rows, static_cast<const uint16_t*>(batch_.x),
                              geometry_.activation_format == ActivationFormat::kFp8},
                       stream_, pieces);
    parts_.fused->launch(workspace_, weights_, host_batch(round), stream_);
    launcher_.run_wide(Scatter{rows, idle_.host}, stream_, pieces);
    next_.answers = round;
  }

  [[nodiscard]] transports::Round round_of(int round, protocol::Range tokens) const {
    transports::Round result;
    result.rank = tables_.own();
    result.tables.failed = &idle_.host.failed();
    result.tables.masked = tables_.masked_relays;
    result.tables.places = tables_.places_of(round, geometry_.top_k);
    result.tokens = tokens.end - tokens.begin;
    result.top_k = geometry_.top_k;
    result.weights = batch_.topk_weights + int64_t{tokens.begin} * geometry_.top_k;
    return result;
  }

  [[nodiscard]] transports::Results results_of(protocol::Range tokens) const {
    const int bytes = 2 * geometry_.hidden;
    return {.output = static_cast<std::byte*>(batch_.y) + int64_t{tokens.begin} * bytes,
            .row_bytes = bytes,
            .weighted = tables_.plan.by_route && !whole_.sends_route_weights};
  }

  void sum(int round) {
    next_.collects = round;
    exchange();
    const protocol::Range tokens = tokens_of(round);
    if (tokens.end == tokens.begin) return;
    const transports::Sources sources{tables_.own_results_of(round, geometry_.hidden),
                                      {tables_.box_offset(1, 0), {tables_.results_of(0, round)}}};
    transports::launch_sum(launcher_, round_of(round, tokens), results_of(tokens), sources,
                           stream_);
  }

  const Parts& parts_;
  const Tables& tables_;
  const transports::Launcher& launcher_;
  const protocol::Geometry& geometry_;
  const kernels::WorkspaceView& workspace_;
  kernels::Weights weights_;
  const kernels::Batch& batch_;
  Stream stream_;
  int own_rounds_;
  protocol::Call whole_;
  Exchange idle_;
  Exchange next_;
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
    parts_.launcher.load<Pack>();
    parts_.launcher.load<Gather>();
    parts_.launcher.load<Scatter>();
    parts_.launcher.load<Exchange>();
    parts_.launcher.load<Finish>();
    parts_.launcher.load<transports::FleetSteps>();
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
        launches.run_rounds();
      } catch (...) {
        if (is_on_cpu_) abandon(launches, workspace);
        throw;
      }
      launches.finish();
    });
  }

 private:
  /// After Ctrl-C. The fused kernel of a rank that has no mates has not recorded that.
  void abandon(const Launches& launches, const kernels::WorkspaceView& workspace) const {
    comm::give_up_interrupted(bound(parts_.host, workspace, {}));
    launches.finish();
  }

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
