// All that a call across hosts does between two launches of the fused kernel, in one launch.
//
// A step is a list of stages, and a stage has tickets. Blocks draw the tickets in order, and start
// one when those of all earlier stages are done. So none waits for work that nobody has taken, and
// one resident block is enough.
#pragma once

#include <cstdint>

#include "relay/exchange.h"
#include "relay/rows.h"
#include "transports/steps/sum.h"

namespace moe_ep::relay {

struct Stage {
  enum class Kind : uint8_t { kExchange, kPack, kGather, kScatter, kSum };

  Kind kind = Kind::kExchange;
  int index = 0;  ///< The chunk to pack or sum, or the round to gather or scatter.
  int tickets = 1;
  Errands errands{};
};

/// A warp as a block of its own. Neighbours have different tickets, so that a few rows spread over
/// many SMs.
template <class Block>
struct WarpOfStage {
  using Lanes = Block::Lanes;

  int place;
  int warps;

  MOE_EP_HD WarpOfStage(const Block& block, int ticket, int tickets)
      : place(block.index() / Lanes::kCount * tickets + ticket),
        warps(block.size() / Lanes::kCount * tickets) {}

  MOE_EP_HD static int index() { return Lanes::index(); }
  MOE_EP_HD static int size() { return Lanes::kCount; }
  [[nodiscard]] MOE_EP_HD int number() const { return place; }
  [[nodiscard]] MOE_EP_HD int count() const { return warps; }
};

struct Step {
  static constexpr int kThreads = 640;  // The most for which its registers suffice.
  static constexpr int kBlocksAnSm = 1;
  static constexpr int kSumBytes = 2048;  // A token has few rows, and they may be far away.
  /// An exchange comes with each of the chunks that can be packed or summed at once.
  static constexpr int kMostStages = 2 * kDepth + 1;

  Tables tables;
  protocol::Call host;   ///< The fused kernel's.
  protocol::Call whole;  ///< The caller's batch, and the geometry of the whole group.
  Schedule schedule;
  transports::Sum<DType::kBFloat16, kSumBytes, 2> sum{};

  int round = 0;  ///< That follows. The step that ends the call has the plan's number of rounds.
  const std::byte* sums = nullptr;  ///< Of the round before.
  int stage_count = 0;
  Stage stages[kMostStages]{};

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    if (is_idle()) return;
    if (round == 0 && block.number() == 0 && block.index() == 0) enter();
    const bool is_last = work(block);
    if (is_last && block.index() == 0) *tables.tickets = {};
    if (round != tables.plan.rounds) return;
    // Any block does this, since calls that overlap mix their tickets, and may have no last one.
    transports::spoil_if_failed(sum.round, sum.results, block);
    if (is_last && block.index() == 0) leave();
  }

 private:
  /// Between two rounds that no mate has rows for. Every block finds the same: the count changes
  /// only in steps before it, and does not fall within a call.
  [[nodiscard]] MOE_EP_HD bool is_idle() const {
    return round > 0 && round < tables.plan.rounds && !host.masks_ranks() &&
           static_cast<uint32_t>(round) > comm::load_relaxed(*tables.host_rounds);
  }

  MOE_EP_HD void enter() const {
    if (comm::fetch_add_relaxed(tables.counters->running, 1) == 0) return;
    comm::give_up(host, {Awaited::kOwnTurn, host.rank, host.rank}, 0, 0);
  }

  MOE_EP_HD void leave() const {
    ++tables.counters->finished_epoch;
    comm::fetch_add_relaxed(tables.counters->running, ~0U);
    comm::store_after_fence(tables.channel.state->timeout_ns, uint64_t{0});
  }

  /// Every block draws one ticket too many. Returns whether this one was the last to, and so has
  /// acquired all that the others did.
  template <class Block>
  MOE_EP_HD bool work(const Block& block) const {
    int stage = 0;
    int first = 0;  // Of its tickets.
    const auto find = [&](int ticket) {
      while (stage < stage_count && ticket >= first + stages[stage].tickets) {
        first += stages[stage++].tickets;
      }
      return stage < stage_count;
    };
    MOE_EP_NO_UNROLL
    while (true) {
      int ticket = 0;
      if (block.index() == 0) {
        ticket = static_cast<int>(comm::fetch_add_acq_rel(tables.tickets->drawn, 1));
        if (find(ticket) && first > 0) protocol::await_count(host, tables.tickets->done, first);
      }
      ticket = block.share(ticket);
      if (!find(ticket)) return ticket == first + block.count() - 1;
      run(stages[stage], ticket - first, block);
      block.sync();
      if (block.index() == 0) comm::add_release(tables.tickets->done, 1);
    }
  }

  /// After a failure no stage waits for another, and no row moves.
  template <class Block>
  MOE_EP_HD void run(const Stage& stage, int ticket, const Block& block) const {
    using enum Stage::Kind;
    if (stage.kind == kExchange)
      return Exchange{stage.errands, tables, host, whole, schedule}(block);
    if (block.any(comm::has_failed(host))) return;
    const WarpOfStage<Block> warp(block, ticket, stage.tickets);
    const OverRows rows{tables, host, schedule, stage.index};
    if (stage.kind == kPack) {
      Pack{tables, whole, schedule, stage.index}(warp);
    } else if (stage.kind == kGather) {
      Gather{rows, static_cast<const uint16_t*>(whole.batch.x)}(warp);
    } else if (stage.kind == kScatter) {
      Scatter{rows, sums}(warp);
    } else {
      sum.sum_tokens(warp, schedule.chunk(stage.index).begin, schedule.chunk(stage.index).end);
    }
  }
};

}  // namespace moe_ep::relay
