// How the rows of a large call reach their tiles: the rank pulls them, while earlier tiles run.
//
// A rank pulls if any rank has staged its tokens, if it gets very many routes, or if it holds
// results (hold.h). It then copies every route's row to `Layout::pulled`, a block at a time, and a
// tile waits for its own block alone.
//
// If the buffers do not hold all the rows, blocks pass through them as through a ring. A pull then
// waits for the fc2 tiles of the block that had its place. Their tickets come before that of any
// tile that needs this pull or a later one, so one resident worker still suffices.
#pragma once

#include "protocol/progress.h"

namespace moe_ep::protocol {

/// Keeps a patch and a run of tickets within their parts of the ring.
inline void fit_to_ring(const Layout& layout, Tiling& tiling) {
  const int most = ring_quarter(ring_blocks_of(layout, tiling)) / 2 * 2;
  tiling.patch_blocks = smaller(tiling.patch_blocks, most);
  // Each block by which a patch falls short of its part lets a turn grow by a block's tiles.
  const int columns = ceil_div(smaller(tiling.fc1_slabs, tiling.fc2_slabs), 2);
  const int longest = tiling.patch_blocks + (most - tiling.patch_blocks) * columns;
  tiling.mix_tickets = smaller(tiling.mix_tickets, longest / 2 * 2);
}

/// The blocks in the order in which tiles need them. Where two series take turns, a patch of heavy
/// blocks comes first, and the light ones are spread evenly among the rest.
template <class Search = Bisection>
MOE_EP_HD Tile pulled_block_at(const Schedule& schedule, const Tiling& tiling, int index) {
  Experts experts = Experts::kAll;
  if (schedule.side.blocks > 0) {
    const int light = schedule.first_block[schedule.experts].of(Experts::kLight);
    const int first = smaller(tiling.patch_blocks, schedule.blocks - light);
    const int rest = schedule.blocks - first;
    const auto light_before = [&](int end) {
      return quotient_of(larger(end - first, 0) * light + rest - 1, rest);
    };
    const int before = light_before(index);
    const bool is_light = light_before(index + 1) > before;
    experts = is_light ? Experts::kLight : Experts::kHeavy;
    index = is_light ? before : index - before;
  }
  Tile tile = whole_expert(schedule, Phase::kFc1, Search::expert_of(schedule, experts, 1, index));
  const int blocks = schedule.first_block[tile.expert + 1].of(Experts::kAll) - tile.block;
  BlockCut::of(tile.tokens, blocks, tiling.block_step)
      .narrow(tile, index - schedule.first_block[tile.expert].of(experts));
  tile.buffer_row = buffer_row_of(schedule, tiling, tile);
  return tile;
}

/// Where a route's row lies: with its own rank if that staged it, and otherwise here.
struct PulledRow {
  const std::byte* codes;
  const float* scales;

  MOE_EP_HD static PulledRow of(const Call& call, const Work& work, const Tile& block, int token) {
    const Route route = call.list()[block.first_row + token];
    const bool staged = has_mode(call, work, route.rank(), kStages);
    const int owner = staged ? route.rank() : call.rank;
    const int row =
        staged ? call.staged_row(route.token()) : call.pushed_row(route.rank(), route.token());
    return {call.row_at(owner, row), call.row_scales_at(owner, row)};
  }
};

/// Works through the pull tickets, after `await_fc1_inputs`. Each is first told to `drew`, as the
/// index of its block. `copy(block, tokens)` copies some of a block's rows; their place is vacant.
template <class Search = Bisection, class Team, class Drew, class Copy>
MOE_EP_HD void pull_blocks(const AnyCall auto& call, uint32_t epoch, const Tiling& tiling,
                           const Team& team, const Work& work, Drew drew, Copy copy) {
  const Schedule& schedule = work.schedule;
  MOE_EP_NO_UNROLL
  for (;;) {
    const int ticket = take_ticket(team, call.counters().pull_ticket);
    const int rows = call.layout.pull_rows;
    const int shares = quotient_of(larger(schedule.most_tokens - 1, 0), rows) + 1;
    const int index = quotient_of(ticket, shares);
    drew(index);
    if (index >= schedule.blocks) return;
    const Tile block = pulled_block_at<Search>(schedule, tiling, index);
    const int first = (ticket - index * shares) * rows;
    if (first >= block.tokens) continue;
    if (schedule.ring_blocks > 0 && block.block >= schedule.ring_blocks) {
      if (team.index() == 0) {
        await_count(call, call.block_progress(block.block - schedule.ring_blocks),
                    finished_count(schedule, tiling));
      }
      team.sync();
    }
    const Range tokens{first, smaller(first + rows, block.tokens)};
    copy(block, tokens);
    if (holds_results(call, work)) assign_rows(call, epoch, team, work, block, tokens);
    team.sync();
    if (team.index() == 0) {
      add_release(call.block_progress(block.block),
                  first + rows < block.tokens ? rows : kPulled - first);
    }
  }
}

}  // namespace moe_ep::protocol
