// Ranks that reach each other by all-to-all exchanges over a wire.
//
// NIXL's wire reads the counts on the device, and sends the records in use alone. NCCL takes sizes
// from the host: the low-latency layouts send boxes of a fixed size, so that the host never waits,
// and for high throughput the headers go first.
#include "transports/transport.h"

#include <algorithm>
#include <cerrno>
#include <vector>

#include "moe_ep/errors.h"
#include "transports/all_to_all/steps.h"
#include "transports/launches.h"
#include "transports/wire.h"

namespace moe_ep::transports {
namespace {

using all_to_all::Awaited;

size_t header_bytes(const FleetShape& shape) {
  return round_up<size_t>((2 + static_cast<size_t>(shape.local_buckets())) * sizeof(int), 256);
}

/// Places the fields of a row side by side, in records after a header and a list of `listed_rows`.
Columns as_records(const FleetShape& shape, Columns columns, int listed_rows = 0) {
  const auto fields = {&columns.values, &columns.ids, &columns.weights, &columns.scales};
  if (listed_rows > 0) columns.tokens = {header_bytes(shape), sizeof(int32_t), sizeof(int32_t)};
  const size_t first = header_bytes(shape) + round_up<size_t>(sizeof(int32_t) * listed_rows, 16);
  int bytes = 0;
  for (Column* column : fields) {
    column->offset = first + bytes;
    bytes += column->bytes;
  }
  for (Column* column : fields) column->stride = round_up(bytes, kChunkBytes);
  return columns;
}

size_t box_bytes(const FleetShape& shape) {
  const int record = as_records(shape, DeliveryLayout(shape).most).values.stride;
  const size_t records =
      static_cast<size_t>(shape.max_tokens) * std::min(protocol::kMaxTopK, shape.local_buckets());
  return header_bytes(shape) + round_up<size_t>(records * std::max(record, shape.row_room), 256);
}

class AllToAllTransport final : public Transport {
 public:
  AllToAllTransport(world::Rendezvous& rendezvous, const TransportSpec& spec)
      : spec_(spec),
        ranks_(spec.shape.world_size),
        header_bytes_(header_bytes(spec.shape)),
        buffer_bytes_(ranks_ * box_bytes(spec.shape)),
        delivery_bytes_(DeliveryLayout(spec.shape).bytes),
        launcher_(spec.device) {
    world::require_free_memory(spec.request(all_to_all_transport_bytes(spec.shape), 0));
    delivery_ = world::allocate(spec.request(delivery_bytes_, 0));
    records_ = world::allocate_mapped_host(spec.device, 2 * ranks_ * sizeof(int));
    const size_t stride = buffer_bytes_ / ranks_;
    if (is_nccl()) {
      outbox_ = world::allocate(spec.request(buffer_bytes_, 0));
      inbox_ = world::allocate(spec.request(buffer_bytes_, 0));
    }
    wire_ = make_wire(rendezvous);
    std::byte* const own = wire_->own_boxes();
    boxes_ = {{stride, {is_nccl() ? outbox_.get() : own}},
              is_nccl() ? inbox_.get() : own + buffer_bytes_,
              stride,
              /*are_proxied=*/!is_nccl()};
    clear_headers(spec.stream);
  }

  [[nodiscard]] world::Buffer delivery() const override { return delivery_; }
  [[nodiscard]] bool is_queued() const override {
    return !is_nccl() || spec_.shape.layout != DispatchLayout::kHighThroughput;
  }

  void dispatch(const Round& round, Half half, Stream stream) override {
    const int row_bytes = round.delivered.values.bytes;
    const uint32_t signature =
        signature_of(Awaited::kRouting, round.top_k, row_bytes, round.dtype) | capture_bit(stream);
    // A box that travels whole carries a token once, however many of the rank's experts it goes to.
    const bool lists = is_nccl() && round.most_rows_sent() > round.shape.max_tokens;
    const Columns records =
        as_records(round.shape, round.delivered, lists ? round.most_rows_sent() : 0);
    const all_to_all::Admit admit{{round, boxes_, signature, received_records()}};
    if (half != Half::kReceive) {
      wire_->await_outbox(Awaited::kRouting, stream);
      launch_mark(launcher_, round, stream);
      launcher_.run(all_to_all::Announce{{round, boxes_, signature, sent_records()}}, stream);
      launch_send(launcher_, round, boxes_.outgoing, records, false, stream);
      if (!is_queued()) {
        begin(round, {header_bytes_}, sent_records(), received_records(), stream);
        wire_->finish(stream);
        launcher_.run(admit, stream);
        wire_->synchronize(stream);
        comm::throw_if_recorded(*round.failure, "dispatch", spec_.options.timeout_s, "fleet");
      }
      begin(round, {records.values.offset, records.values.stride, round.shape.max_tokens},
            sent_records(), received_records(), stream);
    }
    if (half == Half::kSend) return;
    wire_->receive(stream, [&] {
      if (is_queued()) launcher_.run(admit, stream);
      launcher_.run_wide(all_to_all::Unpack{round, boxes_, records}, stream,
                         expected_pieces(round, row_bytes));
    });
  }

  void combine(const Round& round, const Results& results, Half half, Stream stream) override {
    all_to_all::Seal seal{
        round, boxes_,
        signature_of(Awaited::kResults, round.top_k, results.row_bytes, results.dtype) |
            capture_bit(stream),
        results};
    if (half != Half::kReceive) {
      wire_->await_outbox(Awaited::kResults, stream);
      launcher_.run(seal, stream);
      launch_return(launcher_, round, results, boxes_.outgoing, header_bytes_, /*as_records=*/true,
                    stream);
      begin(round, {header_bytes_, results.row_bytes, round.most_rows_sent()}, received_records(),
            sent_records(), stream);
    }
    if (half == Half::kSend) return;
    wire_->receive(stream, [&] {
      const Sources sources{boxes_.to(round.rank) + header_bytes_,
                            {boxes_.stride, {boxes_.inbox + header_bytes_}}};
      launch_sum(launcher_, round, results, sources, stream);
      seal.checks = true;
      launcher_.run(seal, stream);
    });
  }

  void throw_if_failed() override { wire_->throw_if_failed(); }

  /// The proxy passes on what the fleet has recorded, and NCCL cannot.
  void announce_restart(int /*rank*/, Stream /*stream*/) override {}

  void restart(world::Rendezvous& rendezvous, bool captured) override {
    if (!wire_->restart(rendezvous)) replace_failed_wire(rendezvous, captured);
    clear_headers(rendezvous.bootstrap().stream);
  }

  void synchronize(Stream stream) override { wire_->synchronize(stream); }

 private:
  [[nodiscard]] bool is_nccl() const { return spec_.options.transport == TransportKind::kNcclEp; }

  /// Beside a signature. NCCL requires that a call be captured on every rank, or on none.
  [[nodiscard]] uint32_t capture_bit(Stream stream) const {
    return is_nccl() && gpu::is_capturing(spec_.device, stream) ? 1U << 31 : 0;
  }

  [[nodiscard]] std::unique_ptr<Wire> make_wire(world::Rendezvous& rendezvous) const {
    const WireSpec wire{spec_.device,  spec_.options, outbox_.get(),       inbox_.get(),
                        buffer_bytes_, spec_.failure, spec_.tables.failed, spec_.tables.masked};
    return is_nccl() ? make_nccl_wire(rendezvous, wire) : make_nixl_wire(rendezvous, wire);
  }

  void clear_headers(Stream stream) const {
    const uint32_t no_signature = 0;
    for (size_t source = 0; source < ranks_; ++source) {
      gpu::copy(spec_.device, boxes_.inbox + source * boxes_.stride, &no_signature,
                sizeof(no_signature), stream);
    }
  }

  void replace_failed_wire(world::Rendezvous& rendezvous, bool captured) {
    const auto holds_on_any_rank = [&](bool truth) {
      const auto answers = rendezvous.all_gather(truth ? "yes" : "no", "its communicator's state");
      return std::ranges::count(answers, "yes") > 0;
    };
    bool failed = false;
    try {
      wire_->synchronize(rendezvous.bootstrap().stream);
    } catch (const TransportError&) {
      failed = true;
    }
    if (!holds_on_any_rank(failed)) return;
    if (holds_on_any_rank(captured || spec_.options.nccl_comm != nullptr)) {
      throw TransportError("resynchronize", ECANCELED,
                           "an exchange that a rank never made has aborted the communicator. It "
                           "cannot be replaced, as it was borrowed or a graph holds it. Call "
                           "update_topology on every rank, and capture the graphs again.",
                           kPeerFailed);
    }
    wire_ = make_wire(rendezvous);
  }

  [[nodiscard]] int* sent_records() const { return reinterpret_cast<int*>(records_.get()); }
  [[nodiscard]] int* received_records() const { return sent_records() + ranks_; }

  struct Contents {
    size_t first_record = 0;  ///< Its offset in a box.
    int record_bytes = 0;
    int most_records = 0;
  };

  /// Exchanges boxes with `out[p]` records for rank p and `in[p]` from it, or the most there may
  /// be.
  void begin(const Round& round, Contents box, const int* out, const int* in, Stream stream) {
    const auto record_bytes = static_cast<size_t>(box.record_bytes);
    if (!is_nccl()) {
      return wire_->begin({boxes_.stride, {}, {}, box.first_record, record_bytes, out}, stream);
    }
    const auto sizes = [&](const int* counts) {
      std::vector<size_t> bytes(ranks_, box.first_record);
      for (size_t peer = 0; record_bytes > 0 && peer < ranks_; ++peer) {
        bytes[peer] += record_bytes * (is_queued() ? box.most_records : counts[peer]);
      }
      bytes[round.rank] = 0;
      return bytes;
    };
    wire_->begin({boxes_.stride, sizes(out), sizes(in)}, stream);
  }

  TransportSpec spec_;
  size_t ranks_;
  size_t header_bytes_;
  size_t buffer_bytes_;
  size_t delivery_bytes_;
  Launcher launcher_;
  world::Buffer delivery_;
  world::Buffer outbox_;
  world::Buffer inbox_;
  world::Buffer records_;  ///< In host memory: int [2][W], those of the last dispatch.
  all_to_all::Boxes boxes_;
  std::unique_ptr<Wire> wire_;  ///< Last, so that it goes before its outbox and inbox.
};

}  // namespace

size_t all_to_all_transport_bytes(const FleetShape& shape) {
  return DeliveryLayout(shape).bytes + 2 * box_bytes(shape) * shape.world_size;
}

std::unique_ptr<Transport> make_all_to_all_transport(world::Rendezvous& rendezvous,
                                                     const TransportSpec& spec) {
  return std::make_unique<AllToAllTransport>(rendezvous, spec);
}

}  // namespace moe_ep::transports
