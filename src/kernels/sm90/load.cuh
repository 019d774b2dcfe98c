// The roles of the third warpgroup: planning, loading weights and tokens, publishing tiles.
#pragma once

#include "kernels/sm90/block.cuh"
#include "kernels/sm90/trace.cuh"
#include "protocol/progress.h"

namespace moe_ep::kernels::sm90 {

/// Waits for every rank's routing. Publishes the plan and the ring's shape to the whole block.
template <class Format>
MOE_EP_DEVICE void plan_call(const Params& params, uint32_t epoch) {
  const Call& call = params.job.call;
  Control<Format>& control = control_block<Format>();
  const auto tables = protocol::PlanTables::at(reinterpret_cast<int*>(&control + 1), call);
  protocol::count_routes(call, epoch, PlanTeam{&control.plan_slot}, tables);
  if (PlanTeam::index() < kWarpThreads) {
    protocol::make_plan(call, params.job.tiling, WarpTeam{}, tables, control.plan);
  }
  if (PlanTeam::index() == 0) {
    // Small blocks leave room for more stages. A format's limit keeps about 100 KB of weights in
    // flight: more gained nothing, and delayed the first tokens by up to 5 us.
    control.stage_bytes = Format::stage_bytes(control.plan.schedule.most_tokens);
    control.stages = smaller(Format::kMostStages, params.ring_bytes / control.stage_bytes);
  }
  PlanTeam::sync();
  ptx::barrier_arrive<kPlanReadyBarrier, kThreads>();
}

/// Loads a tile's weights, and returns the next ticket. The whole warp runs the loop, which lets
/// the compiler keep it in uniform registers: at 4 bits it has only 600 cycles a step.
template <class Format>
MOE_EP_DEVICE int load_tile_weights(const Job& job, const Tile& tile, RingCursor<Format>& ring) {
  const auto agreed = [](auto value) { return __shfl_sync(kAllLanes, value, 0); };
  const MatrixLayout& matrix = job.weight_layout.of(tile.phase);
  const auto expert = reinterpret_cast<uint64_t>(job.weights_of(tile));
  uint64_t codes = agreed(expert + matrix.codes_at(tile.first_slab, 0));
  uint64_t scales = agreed(expert + matrix.scales_at(tile.first_slab, 0));
  const int steps = agreed(matrix.steps);
  const int slabs = agreed(tile.slabs);
  const int scale_stride = agreed(matrix.slabs) * Format::kSlabScaleBytes;
  const uint64_t policy =
      agreed(tile.shares_weights ? ptx::evict_normal_policy() : ptx::evict_first_policy());
  int ticket = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    // Early enough to hide the round trip, and no earlier, which would unbalance the SMs.
    if (step == steps - 1 && lane_id() == 0) {
      ticket = protocol::take_ticket(job.call.counters().tile_ticket);
    }
    __syncwarp();
    ring.wait_empty();
    if (ptx::elect_one()) {
      ring.full().arrive_expecting_bytes(slabs *
                                         (Format::kSlabStepBytes + Format::kSlabScaleBytes));
      ptx::copy_bulk(ring.weights(), codes, Format::kSlabStepBytes, ring.full(), policy);
      if (slabs == 2) {
        ptx::copy_bulk(ring.weights() + Format::kSlabStepBytes,
                       codes + steps * Format::kSlabStepBytes, Format::kSlabStepBytes, ring.full(),
                       policy);
      }
      if constexpr (Format::kSlabScaleBytes > 0) {
        const auto* to = control_block<Format>().scratch.weight_scales[ring.stage()];
        ptx::copy_bulk(ptx::shared_address(to), scales, slabs * Format::kSlabScaleBytes,
                       ring.full(), ptx::evict_normal_policy());
      }
    }
    codes += Format::kSlabStepBytes;
    scales += scale_stride;
  }
  return ticket;
}

/// One warp. Takes tiles, announces them to the other roles and loads their weights. It waits for
/// room, never for a tile's inputs, so weights stream while fc2 still waits for fc1.
/// Lane 0 holds the first `ticket`.
template <class Format>
MOE_EP_DEVICE void load_weights(const Params& params, int ticket) {
  const Job& job = params.job;
  Control<Format>& control = control_block<Format>();
  RingCursor<Format> ring(params);
  TileCursor<Format> tiles;
  // An SM serves its requests in order, and every SM waits for the lists that this one may build.
  ptx::barrier_sync<kListedBarrier, kComputeThreads + kWarpThreads>();
  for (int taken = 0;; ++taken) {
    ticket = __shfl_sync(kAllLanes, ticket, 0);
    const Tile tile = protocol::tile_at(control.plan.schedule, job.tiling, ticket);
    const bool ends = __any_sync(kAllLanes, tile.phase == Phase::kEnd);
    if (!ends && __any_sync(kAllLanes, tile.slabs == 0)) {
      if (lane_id() == 0) ticket = protocol::take_ticket(job.call.counters().tile_ticket);
      continue;
    }
    tiles.wait_vacant();
    __syncwarp();  // Once the tile is announced, the barrier may move on past a late lane.
    if (lane_id() == 0) {
      tiles.slot().tile = tile;
      if (ends) {
        control.tickets_taken = taken;
        control.last_ticket = ticket;
      }
      tiles.slot().announced.arrive();
    }
    tiles.advance();
    if (ends) break;
    trace<Format>(params, Role::kWeights, Activity::kLoad, &tile);
    ticket = load_tile_weights(job, tile, ring);
  }
  trace<Format>(params, Role::kWeights, Activity::kDone);
}

/// Gathers an fc1 tile's tokens from where their senders left them. Bulk copies cannot gather, so
/// eight threads copy each line, and swizzle it on the way. The last token pads to a multiple
/// of 16.
template <class Format>
MOE_EP_DEVICE void gather_tokens(const Params& params, const Tile& tile, RingCursor<Format>& ring) {
  constexpr int kLineChunks = kLineBytes / kChunkBytes;
  constexpr int kTokensAtOnce = kTokenThreads / kLineChunks;
  constexpr int kRounds = Format::kMostTokens / kTokensAtOnce;
  constexpr int kRowUnit = 2 * protocol::kWidthMultiple;  // Bytes that divide any row stride.
  constexpr bool kScaled = Format::kActivation == ActivationFormat::kFp8;
  const Call& call = params.job.call;
  constexpr int kOwnTokens = ceil_div(kRounds, kLineChunks);
  const auto thread = static_cast<uint32_t>(TokenTeam::index());
  const auto first_token = static_cast<int>(thread / kLineChunks);
  const auto chunk = static_cast<int>(thread % kLineChunks);

  // The eight threads of a line look up the rows of eight rounds, and then pass them around.
  const auto own_token = [&](int i) {
    return first_token + (i * kLineChunks + chunk) * kTokensAtOnce;
  };
  uint32_t own_rows[kOwnTokens];
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) {
    const Route route = call.list()[tile.first_row + smaller(own_token(i), tile.tokens - 1)];
    own_rows[i] = call.row_of(route);
  }
  uint32_t rows[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const uint32_t units =
        own_rows[i / kLineChunks] * (static_cast<uint32_t>(call.layout.row_stride) / kRowUnit);
    rows[i] = __shfl_sync(kAllLanes, units, i % kLineChunks, kLineChunks);
  }

#pragma unroll
  for (uint32_t& row : own_rows) row *= call.layout.row_lines;

  uint32_t place = first_token * kLineBytes + swizzled(first_token, chunk * kChunkBytes);
  const std::byte* column = call.received_rows() + chunk * kChunkBytes;
  const float* scale_column = call.received_row_scales();
  int bytes_left = call.layout.row_bytes - chunk * kChunkBytes;
  asm volatile("" : "+r"(place), "+l"(column), "+r"(bytes_left));
#pragma unroll 1
  for (int step = call.layout.row_lines; step > 0; --step, ring.advance()) {
    const uint32_t to = ring.tokens() + place;
    const int valid_bytes = bytes_left > 0 ? kChunkBytes : 0;
    // Read again, or the comparisons below would each be kept in a register.
    const int tokens = tile.tokens;
    ring.wait_empty();
#pragma unroll
    for (int first = 0; first < kRounds; first += 4) {
      if (first > 0 && first * kTokensAtOnce >= tokens) break;
      // Four addresses at once: a copy is slow to give its register back.
      const void* from[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) from[i] = ptx::address_of<kRowUnit>(column, rows[first + i]);
      const bool second_pair = (first + 2) * kTokensAtOnce < tokens;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::copy_16(to + (first + i) * kTokensAtOnce * kLineBytes, from[i], valid_bytes,
                     i < 2 || second_pair);
      }
    }
    if constexpr (kScaled) {
      float* scales = control_block<Format>().scratch.token_scales[ring.stage()];
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        ptx::copy_4(ptx::shared_address(scales + own_token(i)),
                    ptx::address_of<sizeof(float)>(scale_column, own_rows[i]),
                    own_token(i) < tokens);
      }
    }
    ring.full().arrive_after_copies();
    column += kLineBytes;
    ++scale_column;
    bytes_left -= kLineBytes;
  }
}

/// Loads an fc2 tile's tokens, which fc1 left in order and swizzled.
template <class Format>
MOE_EP_DEVICE void copy_middle(const Params& params, const Tile& tile, RingCursor<Format>& ring) {
  const Call& call = params.job.call;
  const int tokens = tile.tokens;
  const bool first_warp = warp_id() == kFirstTokenThread / kWarpThreads;
  size_t line = protocol::middle_line(tile, call.layout.middle_lines, 0);
#pragma unroll 1
  for (int step = 0; step < call.layout.middle_lines; ++step, ring.advance(), line += tokens) {
    ring.wait_empty();
    if (first_warp && ptx::elect_one()) {
      ring.full().expect_bytes(tokens * kLineBytes);
      ptx::copy_bulk(
          ring.tokens(),
          reinterpret_cast<uint64_t>(call.local + call.layout.middle + line * kLineBytes),
          tokens * kLineBytes, ring.full(), ptx::evict_normal_policy());
    }
    if constexpr (Format::kActivation == ActivationFormat::kFp8) {
      float* scales = control_block<Format>().scratch.token_scales[ring.stage()];
#pragma unroll 1
      for (int token = TokenTeam::index(); token < tokens; token += kTokenThreads) {
        ptx::copy_4(ptx::shared_address(scales + token),
                    call.local_at<float>(call.layout.middle_scales) + line + token);
      }
    }
    ring.full().arrive_after_copies();
  }
}

/// Copies what the epilogue needs, which would otherwise wait for it behind the weights.
template <class Format>
MOE_EP_DEVICE void fill_slot(const Job& job, TileSlot<Format>& slot) {
  const Tile& tile = slot.tile;
  const int thread = TokenTeam::index();
#pragma unroll 1
  for (int token = thread; token < tile.tokens; token += kTokenThreads) {
    ptx::copy_4(ptx::shared_address(&slot.routes[token]), job.call.list() + tile.first_row + token);
  }
  ptx::copy_4(ptx::shared_address(&slot.failed), &job.call.counters().failed,
              thread == 0 && tile.phase == Phase::kFc2);
  if (job.weight_layout.has_factors && thread < 2) {
    const std::byte* factors = job.weights_of(tile) + job.weight_layout.of(tile.phase).factors;
    ptx::copy_4(ptx::shared_address(&slot.factors[thread]), factors + thread * sizeof(float));
  }
}

/// Two warps. For each announced tile, waits for its inputs and loads its routes and tokens.
template <class Format>
MOE_EP_DEVICE void load_tokens(const Params& params, uint32_t epoch) {
  const Call& call = params.job.call;
  const protocol::Plan& plan = control_block<Format>().plan;
  RingCursor<Format> ring(params);
  bool has_fc1_inputs = false;
  for (TileCursor<Format> tiles;; tiles.advance()) {
    tiles.wait_announced();
    const Tile& tile = tiles.slot().tile;
    if (tile.phase == Phase::kEnd) break;
    trace<Format>(params, Role::kTokens, Activity::kAwaitInputs, &tile);
    if (tile.phase == Phase::kFc2) {
      if (TokenTeam::index() == 0) protocol::await_fc2_inputs(call, plan, tile.block);
      TokenTeam::sync();
      ptx::fence_async_global();  // fc1 wrote with ordinary stores.
    } else if (!has_fc1_inputs) {
      protocol::await_fc1_inputs(call, epoch, TokenTeam{}, plan);
      has_fc1_inputs = true;
    }
    trace<Format>(params, Role::kTokens, Activity::kLoad, &tile);
    __syncwarp();
    fill_slot(params.job, tiles.slot());
    if (tile.phase == Phase::kFc1) {
      gather_tokens(params, tile, ring);
    } else {
      copy_middle(params, tile, ring);
    }
    trace<Format>(params, Role::kTokens, Activity::kAwaitTile);
  }
  ptx::wait_copies();
  trace<Format>(params, Role::kTokens, Activity::kDone);
}

/// One warp. Releases what the compute warps stored, which spares them the fence: each fc1 tile to
/// its fc2 tiles, and at the end all tiles to the combine of every rank.
template <class Format>
MOE_EP_DEVICE void publish_tiles(const Params& params, uint32_t epoch) {
  const Call& call = params.job.call;
  const Control<Format>& control = control_block<Format>();
  if (lane_id() == 0) {
    for (TileCursor<Format> tiles;; tiles.advance()) {
      tiles.wait_announced();
      const Phase phase = tiles.slot().tile.phase;
      const int block = tiles.slot().tile.block;
      if (phase == Phase::kEnd) break;
      tiles.slot().finished.arrive();
      tiles.wait_finished();
      if (phase == Phase::kFc1) protocol::publish_fc1(call, block);
    }
  }
  __syncwarp();
  trace<Format>(params, Role::kPublish, Activity::kPublish);
  protocol::publish_tiles(call, epoch, WarpTeam{}, control.plan, control.tickets_taken,
                          control.last_ticket);
  trace<Format>(params, Role::kPublish, Activity::kDone);
}

}  // namespace moe_ep::kernels::sm90
