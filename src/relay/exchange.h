// The stage of a call across hosts that signals and waits. It takes one block. See step.h.
//
// A source signals each of its chunks to all its relays, and each relay answers. The source reuses
// a box only after that answer, and the relay only after the next signal for it.
#pragma once

#include <cstdint>

#include "protocol/signals.h"
#include "relay/tables.h"
#include "transports/steps/block.h"

namespace moe_ep::relay {

using comm::Awaited;
using comm::RankSet;

/// The rank's end of its host's channel and of the proxy's. It fails together with the fused
/// kernel.
struct Link {
  const protocol::Call& host;
  int rank;
  comm::Failure* failure;
  comm::ProxiedChannel channel;

  MOE_EP_HD static Link of(const protocol::Call& host, comm::ProxiedChannel channel) {
    channel.mates = &host.channel;
    return {host, host.rank, host.failure, channel};
  }
  [[nodiscard]] MOE_EP_HD int world_size() const { return host.world_size(); }
  [[nodiscard]] MOE_EP_HD uint32_t& failed() const { return host.failed(); }
  [[nodiscard]] MOE_EP_HD RankSet masked() const { return host.masked(); }
};

/// Up to four things, which an `Exchange` does in this order. All name a chunk but `receives`.
struct Errands {
  static constexpr int kNone = -1;

  int answers = kNone;   ///< Signals the results to the sources.
  int sends = kNone;     ///< Signals the records to the relays.
  int receives = kNone;  ///< Waits for the sources and the mates, and lays out this round's batch.
  int collects = kNone;  ///< Waits for the relays' results.

  bool operator==(const Errands&) const = default;
};

struct Exchange : Errands {
  const Tables& tables;
  const protocol::Call& host;   ///< The fused kernel's.
  const protocol::Call& whole;  ///< The caller's batch, and the geometry of the whole group.
  const Schedule& schedule;

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    const Link link = Link::of(host, tables.channel);
    const auto for_each = [&](int count, auto body) {
      for (int index = block.index(); index < count; index += block.size()) body(index);
    };
    if (sends == 0 && block.index() == 0) begin(link);
    if (answers == 0) for_each(tables.sources, [&](int source) { check_stamp(link, source); });
    block.sync();
    if (answers != kNone) for_each(tables.sources, [&](int source) { answer(link, source); });
    if (sends != kNone) for_each(tables.relays, [&](int relay) { send(link, relay); });
    block.sync();  // No signal may be held up behind a wait.
    if (receives != kNone) for_each(tables.sources, [&](int source) { receive(link, source); });
    if (collects != kNone) for_each(tables.relays, [&](int relay) { collect(link, relay); });
    block.sync();
    if (receives != kNone && !host.masks_ranks() && !is_idle_round()) {
      for_each(host.world_size(), [&](int mate) { tell_ready(link, mate); });
      block.sync();
      for_each(host.world_size(), [&](int mate) { await_ready(link, mate); });
      block.sync();
    }
    if (block.index() != 0) return;
    if (receives != kNone) lay_out_batch(link);
    if (host.masks_ranks()) settle_masks();
  }

 private:
  enum class Kind : uint8_t { kRecords, kResults };

  [[nodiscard]] MOE_EP_HD int rank() const { return tables.mates[host.rank]; }

  [[nodiscard]] MOE_EP_HD uint64_t timeout_ns() const { return host.batch.timeout_ns; }

  /// Of a chunk, or between mates of a round.
  [[nodiscard]] MOE_EP_HD uint32_t epoch_of(int index, Kind kind) const {
    const uint32_t before = tables.counters->finished_epoch * tables.plan.rounds + index;
    return 2 * (before + 1) + static_cast<uint32_t>(kind);
  }

  [[nodiscard]] MOE_EP_HD bool is_masked(int other) const {
    return host.masks_ranks() && comm::holds(comm::load_relaxed(tables.counters->masked), other);
  }

  MOE_EP_HD void begin(const Link& link) const {
    comm::store_after_fence(tables.channel.state->timeout_ns, timeout_ns());
    if (whole.batch.placement->stale_slot == 0) return;
    comm::give_up(link, {Awaited::kFullSlots, host.rank, host.rank}, 0, 0);
  }

  /// Against every rank of this host, since two stamps that agree with a third may yet conflict.
  MOE_EP_HD void check_stamp(const Link& link, int source) const {
    const Arrival arrival = tables.arrivals[source];
    if (arrival.results < 0 || comm::has_failed(link)) return;
    MOE_EP_NO_UNROLL
    for (int mate = 0; mate < host.world_size(); ++mate) {
      if (comm::holds(host.masked(), mate)) continue;
      uint64_t& flag =
          protocol::flag_from(host, mate, Awaited::kResults, host.counters().finished_epoch);
      const auto stamp =
          mate == host.rank ? host.stamp() : static_cast<uint32_t>(comm::load_acquire(flag));
      if (comm::stamps_agree(stamp, arrival.stamp)) continue;
      comm::give_up(link,
                    {comm::among_all(comm::mismatch_of(stamp, arrival.stamp)),
                     tables.partners[tables.relays + source].rank, tables.mates[mate]},
                    0, 0);
    }
  }

  /// The mates that the fused kernel has left out, numbered among all ranks.
  [[nodiscard]] MOE_EP_HD RankSet masked_mates() const {
    RankSet masked = 0;
    MOE_EP_NO_UNROLL
    for (int mate = 0; host.masked() != 0 && mate < host.world_size(); ++mate) {
      if (comm::holds(host.masked(), mate)) masked |= RankSet{1} << tables.mates[mate];
    }
    return masked;
  }

  MOE_EP_HD void answer(const Link& link, int source) const {
    const int results = tables.arrivals[source].results;
    if (results < 0 || comm::has_failed(link)) return;
    const Partner partner = tables.partners[tables.relays + source];
    comm::put_and_signal(
        link, partner.port,
        {tables.results_offset(tables.relays + source, answers),
         tables.results_offset(partner.boxes_there, answers),
         static_cast<uint64_t>(results) * tables.plan.result_bytes, masked_mates()},
        answers % kDepth, epoch_of(answers, Kind::kResults), 0);
  }

  /// Reads a count of `Pack`, and clears it for its next use.
  [[nodiscard]] MOE_EP_HD Counts take(Counts& counts, int room) const {
    const Counts taken = counts;
    counts = {};
    const auto records = smaller<uint32_t>(taken.records, room);
    return {records, tables.plan.by_route ? taken.results : records};
  }

  MOE_EP_HD void send(const Link& link, int relay) const {
    const Counts counts = take(tables.counts_of(relay, sends), tables.plan.most_tokens);
    const Partner partner = tables.partners[relay];
    if (is_masked(partner.rank) || comm::has_failed(link)) return;
    comm::put_and_signal(
        link, partner.port,
        {tables.records_offset(relay, sends), tables.records_offset(partner.boxes_there, sends),
         uint64_t{counts.records} * tables.plan.record.bytes,
         uint64_t{counts.results} << 32 | host.stamp()},
        sends % kDepth, epoch_of(sends, Kind::kRecords), schedule.chunks << 16 | counts.records);
  }

  /// The error gives the numbers of this call, and of the last that raised `flag`.
  MOE_EP_HD void give_up(const Link& link, comm::FailureNotice notice, uint64_t flag) const {
    comm::give_up(link, notice, tables.counters->finished_epoch + 1,
                  ceil_div<uint32_t>(comm::progress_of(flag) / 2, tables.plan.rounds));
  }

  /// Returns whether the flag came. If not, the rank has failed, or the partner is masked.
  MOE_EP_HD bool hear(const Link& link, Partner partner, int chunk, Kind kind,
                      comm::Heard& heard) const {
    if (is_masked(partner.rank) || comm::has_failed(link)) return false;
    const uint32_t epoch = epoch_of(chunk, kind);
    heard = comm::await_port(link, partner.port, chunk % kDepth, epoch, timeout_ns());
    if (comm::has_reached(heard.flag, epoch)) return true;
    if (comm::has_failed(link)) return false;
    if (host.masks_ranks() && heard.may_be_masked()) {
      comm::mask(tables.counters->masked, partner.rank);
      return false;
    }
    Awaited what = chunk == 0 ? Awaited::kRouting : Awaited::kRows;
    if (kind == Kind::kResults) what = Awaited::kResults;
    const comm::FailureNotice notice = heard.blame({comm::among_all(what), partner.rank, rank()},
                                                   {Awaited::kProxy, host.rank, host.rank});
    give_up(link, notice, heard.flag);
    return false;
  }

  MOE_EP_HD void receive(const Link& link, int source) const {
    Arrival& arrival = tables.arrivals[source];
    const int chunk = receives - schedule.lead;
    if (receives == 0) arrival.chunks = 1;
    arrival.results = -1;
    tables.segments[source].rows = 0;
    comm::Heard heard;
    if (chunk < 0 || chunk >= arrival.chunks ||
        !hear(link, tables.partners[tables.relays + source], chunk, Kind::kRecords, heard)) {
      return;
    }
    const auto payload = static_cast<uint32_t>(heard.flag);
    arrival = {static_cast<int>(payload >> 16),
               static_cast<int>(smaller<uint64_t>(heard.word >> 32, tables.plan.most_results())),
               static_cast<uint32_t>(heard.word)};
    tables.segments[source].rows =
        smaller(static_cast<int>(payload & 0xffffU), tables.plan.most_tokens);
  }

  MOE_EP_HD void collect(const Link& link, int relay) const {
    comm::Heard heard;
    if (hear(link, tables.partners[relay], collects, Kind::kResults, heard) && heard.word != 0) {
      comm::or_relaxed(tables.counters->masked, heard.word);
    }
  }

  [[nodiscard]] MOE_EP_HD int host_rounds() const {
    return static_cast<int>(comm::load_relaxed(*tables.host_rounds));
  }

  /// Whether no mate has rows for this round. With masks, mates may differ in whom they have heard.
  [[nodiscard]] MOE_EP_HD bool is_idle_round() const {
    return receives > 0 && !host.masks_ranks() && receives >= host_rounds();
  }

  /// Tells a mate that this rank's rows are here, and how many rounds it knows to have any for. One
  /// flag will do, as the next follows a fused kernel that the mate has joined.
  MOE_EP_HD void tell_ready(const Link& link, int mate) const {
    if (comm::has_failed(link)) return;
    int rounds = schedule.rounds;
    MOE_EP_NO_UNROLL
    for (int source = 0; source < tables.sources; ++source) {
      rounds = larger(rounds, schedule.lead + tables.arrivals[source].chunks);
    }
    comm::store_after_fence(tables.ready_flags[mate][host.rank],
                            comm::flag_word(epoch_of(receives, Kind::kRecords), rounds));
  }

  /// A mate may be waiting out a silent rank of another host, and must not be blamed for that. This
  /// wait heeds its heartbeats, which the fused kernel's do only with masks.
  MOE_EP_HD void await_ready(const Link& link, int mate) const {
    const uint32_t epoch = epoch_of(receives, Kind::kRecords);
    const uint32_t kernel_epoch = protocol::read_epoch(host);
    uint64_t& routing = protocol::flag_from(host, mate, Awaited::kRouting, kernel_epoch);
    // A mate that resynchronises raises the kernel's flags instead, and the kernel reports that.
    const auto has_begun = [&] {
      return comm::has_reached(comm::load_acquire(routing), kernel_epoch);
    };
    if (comm::has_failed(link)) return;
    const uint64_t flag = comm::await_unless_silent(
        link, tables.ready_flags[host.rank][mate], epoch, mate, timeout_ns(), [&] {
          return comm::has_failed(link) || comm::notice_from(link, mate) != 0 || has_begun();
        });
    if (comm::has_reached(flag, epoch) || has_begun()) return;
    const uint64_t notice = comm::notice_from(link, mate);
    give_up(link,
            notice != 0 ? comm::FailureNotice::decode(notice)
                        : comm::FailureNotice{Awaited::kRouting, mate, host.rank},
            flag);
  }

  /// It can grow after the first round, in which a rank with a lead has not heard its sources.
  MOE_EP_HD void count_host_rounds() const {
    auto rounds = static_cast<uint32_t>(receives == 0 ? 1 : host_rounds());
    for (int mate = 0; mate < host.world_size(); ++mate) {
      rounds = larger(
          rounds, static_cast<uint32_t>(comm::load_acquire(tables.ready_flags[host.rank][mate])));
    }
    comm::store_after_fence(*tables.host_rounds, rounds);
  }

  MOE_EP_HD void lay_out_batch(const Link& link) const {
    const bool failed = comm::has_failed(link);
    const protocol::Range tokens = schedule.own(receives);
    const Counts counts = take(tables.own_counts[receives], tokens.end - tokens.begin);
    const int own = failed ? 0 : static_cast<int>(counts.records);
    tables.segments[tables.sources] = {0, own};
    const int rows =
        own + transports::scan(
                  tables.sources,
                  [&](int source) { return failed ? 0 : tables.segments[source].rows; },
                  [&](int source, int earlier, int count) {
                    tables.segments[source] = {own + earlier, count};
                  });
    if (!host.masks_ranks() && !is_idle_round()) count_host_rounds();
    tables.row_map[0] = is_idle_round() ? protocol::kSkipped : rows;
    for (int end = rows * host.geometry.top_k; end % protocol::kGroupRoutes != 0; ++end) {
      tables.ids[end] = -1;
    }
  }

  /// Makes one mask of the fused kernel's and the group's. A host whose relays are all masked
  /// cannot be reached, so its other ranks are masked too.
  MOE_EP_HD void settle_masks() const {
    RankSet masked = comm::load_relaxed(tables.counters->masked) | masked_mates();
    RankSet relays = 0;
    RankSet mates = 0;
    MOE_EP_NO_UNROLL
    for (int relay = 0; masked != 0 && relay < tables.relays; ++relay) {
      if (comm::holds(masked, tables.partners[relay].rank)) relays |= RankSet{1} << relay;
    }
    MOE_EP_NO_UNROLL
    for (int other = 0; masked != 0 && other < whole.world_size(); ++other) {
      const Address address = tables.addresses[other];
      const RankSet ways = ((RankSet{1} << address.relays) - 1) << address.first_relay;
      if (ways != 0 && (ways & ~relays) == 0) masked |= RankSet{1} << other;
      if (ways == 0 && comm::holds(masked, other)) mates |= RankSet{1} << address.local_rank;
    }
    tables.counters->masked = masked;
    *tables.masked_relays = relays;
    host.counters().masked = host.counters().silent = mates;
    comm::store_after_fence(*tables.reported_mask, masked);
  }
};

}  // namespace moe_ep::relay
