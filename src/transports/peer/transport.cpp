// Ranks that address each other's memory. Tokens are written straight to their places, or with
// masks fetched by their receivers. Results are read where they lie.
#include "transports/transport.h"

#include <vector>

#include "comm/recovery.h"
#include "core/arena.h"
#include "transports/launches.h"
#include "transports/peer/masked_steps.h"
#include "world/interruption.h"
#include "world/launch_gate.h"
#include "world/symmetric_memory.h"

namespace moe_ep::transports {
namespace {

using peer::Awaited;

// One rank has nobody to mask.
bool is_masking(const FleetShape& shape, const FleetOptions& options) {
  return options.masks_ranks && shape.world_size > 1;
}

peer::StagingLayout lay_out_staging(const FleetShape& shape, const Columns& most, Arena& arena) {
  const auto tokens = static_cast<size_t>(shape.max_tokens);
  const auto buckets = static_cast<size_t>(shape.buckets());
  const size_t words = ceil_div<size_t>(tokens, kWordTokens) * buckets;
  peer::StagingLayout layout;
  layout.starts = arena.take((shape.world_size + 1) * sizeof(int));
  layout.first_rows = arena.take(buckets * sizeof(int));
  Arena set;
  layout.offers = set.take(sizeof(int) * shape.world_size * peer::offer_ints(shape));
  layout.marks = set.take(words * sizeof(uint32_t));
  layout.earlier = set.take(words * sizeof(int));
  layout.ids = set.take(tokens * protocol::kMaxTopK * sizeof(int32_t));
  layout.weights = set.take(tokens * protocol::kMaxTopK * sizeof(float));
  layout.values = set.take(tokens * most.values.bytes);
  layout.scales = set.take(tokens * most.scales.bytes);
  layout.set_bytes = set.size();
  layout.sets = arena.take(2 * set.size());
  return layout;
}

/// Byte offsets in a rank's shared block.
struct SharedLayout {
  size_t epoch;
  size_t result_offsets;        ///< What comes before says how far the ranks have got.
  size_t sent = 0;              ///< Without masks.
  peer::StagingLayout staging;  ///< With them.
  size_t delivery;
  size_t zeroed;
  size_t bytes;

  SharedLayout(const FleetShape& shape, bool masks) {
    const auto ranks = static_cast<size_t>(shape.world_size);
    const DeliveryLayout rows(shape);
    Arena arena;
    arena.take(ranks * sizeof(comm::Mailbox));
    epoch = arena.take(sizeof(uint32_t));
    result_offsets = arena.take(ranks * sizeof(size_t));
    if (masks) {
      staging = lay_out_staging(shape, rows.most, arena);
    } else {
      sent = arena.take(ranks * shape.buckets() * sizeof(int));
    }
    delivery = arena.take(rows.bytes);
    // A late rank may count a row that it does not write, whose ids must still be in range.
    zeroed = delivery + (masks && !shape.by_expert() ? rows.most.weights.offset : 0);
    bytes = arena.size();
  }
};

class PeerTransport final : public Transport {
 public:
  PeerTransport(world::Rendezvous& rendezvous, const TransportSpec& spec)
      : spec_(spec),
        masks_(is_masking(spec.shape, spec.options)),
        layout_(spec.shape, masks_),
        delivery_layout_(spec.shape),
        memory_(std::make_shared<world::SymmetricMemory>(
            rendezvous, spec.request(layout_.bytes, layout_.zeroed))),
        own_(memory_->peers()[rendezvous.rank()]),
        launcher_(spec.device),
        gate_(rendezvous.bootstrap(), spec.device, masks_) {
    for (int rank = 0; rank < spec.shape.world_size; ++rank) {
      channel_.blocks[rank] = memory_->peers()[rank];
      deliveries_.table[rank] = channel_.window(rank, layout_.delivery);
    }
  }

  [[nodiscard]] world::Buffer delivery() const override {
    return {memory_, own_ + layout_.delivery};
  }
  [[nodiscard]] bool is_queued() const override { return true; }

  void dispatch(const Round& round, Half half, Stream stream) override {
    const auto barrier = [&](Awaited step, Half halves) {
      return barrier_of(step, round, round.delivered.values.bytes, round.dtype, halves);
    };
    if (masks_) return pull_rows(round, barrier(Awaited::kRouting, half), stream);
    if (half != Half::kReceive) {
      launch_mark(launcher_, round, stream);
      const peer::Barrier counted = barrier(Awaited::kRouting, Half::kBoth);
      launch(peer::Count{with_channel(round), counted, layout_.sent}, stream);
      launch_send(launcher_, round, deliveries_, round.delivered, /*delivers=*/true, stream);
    }
    sync(round, {}, barrier(Awaited::kRows, half), stream);
  }

  void combine(const Round& round, const Results& results, Half half, Stream stream) override {
    const auto barrier = [&](Awaited step, Half halves) {
      return barrier_of(step, round, results.row_bytes, results.dtype, halves);
    };
    std::byte* room = round.delivery + delivery_layout_.results;
    const bool in_rows = results.rows == round.delivered.values.at(round.delivery, 0);
    if (half != Half::kReceive && !is_alone() && !in_rows && results.rows != room) {
      Blocks own;
      std::ranges::fill(own.table, room);
      launch_return(launcher_, round, results, own, 0, /*as_records=*/false, stream);
    }
    peer::Barrier ready = barrier(Awaited::kResults, half);
    if (in_rows) ready.signature |= peer::kResultsInRows;
    sync(round, results, ready, stream);
    if (half == Half::kSend) return;
    const Sources sources{results.rows, deliveries_, result_offsets().by_rank,
                          masks_ ? layout_.staging.first_rows_in(own_) : nullptr};
    launch_sum(launcher_, round, results, sources, stream);
    // Only then may the caller overwrite its results.
    const peer::Barrier reading = barrier(Awaited::kReading, Half::kBoth);
    if (!masks_) return sync(round, results, reading, stream);
    with_summable(results.dtype, [&]<DType kDtype>() {
      launch(peer::Close<kDtype>{{round, results, sources}, with_channel(round), reading}, stream);
    });
  }

  // The next barrier's flag, without a signature.
  void announce_restart(int rank, Stream stream) override {
    comm::announce_restart(spec_.device, memory_->peers(), rank, spec_.failure->masked,
                           finished_epoch_, peer::kBarrierFlag + 1, stream);
  }

  void restart(world::Rendezvous& rendezvous, bool /*captured*/) override {
    const std::vector<std::byte> zeros(layout_.result_offsets);
    gpu::copy(spec_.device, own_, zeros.data(), zeros.size(), rendezvous.bootstrap().stream);
    world::LaunchGate::reset(rendezvous.bootstrap());
  }

  void synchronize(Stream stream) override { gpu::synchronize(spec_.device, stream); }

 private:
  [[nodiscard]] bool is_alone() const { return spec_.shape.world_size == 1; }
  [[nodiscard]] peer::ResultOffsets result_offsets() const {
    return {reinterpret_cast<size_t*>(own_ + layout_.result_offsets),
            delivery_layout_.most.values.offset, delivery_layout_.results};
  }

  static peer::Barrier barrier_of(Awaited step, const Round& round, int row_bytes, DType dtype,
                                  Half half) {
    return {step, signature_of(step, round.top_k, row_bytes, dtype), half != Half::kReceive,
            half != Half::kSend};
  }

  [[nodiscard]] peer::PeerRound with_channel(const Round& round) const {
    return {round, channel_, finished_epoch_};
  }

  /// Through the gate and with its deadline, if the step waits. On the CPU, Ctrl-C ends that wait.
  template <class Step>
  void launch(Step step, Stream stream) {
    if (!step.barrier.awaits) return launcher_.run(step, stream);
    const world::Interruption interruption([&] { comm::give_up_interrupted(step.round); });
    gate_.around(stream, spec_.options.timeout_s, [&](uint64_t timeout_ns) {
      step.round.timeout_ns = timeout_ns;
      launcher_.run(step, stream);
    });
    interruption.rethrow();
  }

  void sync(const Round& round, const Results& results, const peer::Barrier& barrier,
            Stream stream) {
    if (is_alone()) return;
    const auto linked = with_channel(round);
    if (masks_) return launch(peer::Sync<true>{linked, barrier, results, result_offsets()}, stream);
    launch(peer::Sync<false>{linked, barrier, results, result_offsets()}, stream);
  }

  template <bool kQuantises>
  void stage_and_offer(const peer::Offer& offer, Stream stream) {
    using Both = peer::StageAndOffer<kQuantises>;
    if (Both::fits(offer.round)) return launch(Both{offer}, stream);
    const peer::Stage<kQuantises> stage{offer.round, offer.layout};
    launcher_.run_wide(stage, stream, stage.warps());
    launch(offer, stream);
  }

  /// A dispatch with masks, or the half of it that `barrier` makes.
  void pull_rows(const Round& round, const peer::Barrier& barrier, Stream stream) {
    const peer::Offer offer{with_channel(round), layout_.staging, barrier};
    if (!barrier.raises) {
      launch(offer, stream);
    } else if (round.shape.format == DispatchFormat::kAsGiven) {
      stage_and_offer<false>(offer, stream);
    } else {
      stage_and_offer<true>(offer, stream);
    }
    if (!barrier.awaits) return;
    // The host does not know its peers' batches. They are likely as large as its own, and a block
    // on each SM keeps up if they are not.
    const peer::Pull pull{offer.round, layout_.staging};
    const int64_t pieces = int64_t{round.shape.world_size} * pull.pieces();
    const int64_t likely = std::max(pieces * round.tokens, launcher_.pieces_to_fill());
    launcher_.run_wide(
        pull, stream,
        std::max(std::min(likely, pieces * round.shape.max_tokens), warps_to_clear_routes(round)));
  }

  TransportSpec spec_;
  bool masks_;
  SharedLayout layout_;
  DeliveryLayout delivery_layout_;
  std::shared_ptr<world::SymmetricMemory> memory_;
  std::byte* own_;
  uint32_t* finished_epoch_ = reinterpret_cast<uint32_t*>(own_ + layout_.epoch);
  comm::MappedChannel channel_;
  Blocks deliveries_;
  Launcher launcher_;
  world::LaunchGate gate_;
};

}  // namespace

size_t peer_transport_bytes(const FleetShape& shape, const FleetOptions& options) {
  return SharedLayout(shape, is_masking(shape, options)).bytes;
}

std::unique_ptr<Transport> make_peer_transport(world::Rendezvous& rendezvous,
                                               const TransportSpec& spec) {
  return std::make_unique<PeerTransport>(rendezvous, spec);
}

}  // namespace moe_ep::transports
