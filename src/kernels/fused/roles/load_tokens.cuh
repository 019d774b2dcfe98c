// Load tokens: warps 10 and 11 bring each tile's routes and tokens to shared memory. In a call that
// pulls, no tile is gathered, and warp 10 does this alone.
//
// Waits for: an announced tile; if that is gathered, the lists and every rank's rows flag, and
//   otherwise its block's counter; an empty stage.
// Publishes: each stage's tokens, on `full`, or on `gathered` for offloaded_fence.cuh.
#pragma once

#include "kernels/fused/in_place.cuh"
#include "kernels/fused/offloaded_fence.cuh"
#include "kernels/fused/trace.cuh"
#include "protocol/progress.h"

namespace moe_ep::kernels::fused {

/// Whether the entry's routes were there when it was announced. If not, they are in the list.
template <class Format>
MOE_EP_DEVICE bool has_routes(const TileEntry<Format>& entry) {
  return entry.is_warm_up() || control_block<Format>().work.kept_groups > 0;
}

/// Gathers an fc1 tile's tokens from where their senders left them. Bulk copies cannot gather, so
/// eight threads copy each line, and swizzle it on the way. The last token pads to a multiple
/// of 16.
template <Reach kReach, class Format>
MOE_EP_DEVICE void gather_tokens(const Params& params, const TileEntry<Format>& entry,
                                 RingCursor<Format>& ring, int steps) {
  constexpr int kLineChunks = kLineBytes / kChunkBytes;
  constexpr int kTokensAtOnce = kTokenThreads / kLineChunks;
  constexpr int kRounds = Format::kMostTokens / kTokensAtOnce;
  constexpr int kRowUnit = 2 * protocol::kWidthMultiple;  // Bytes that divide any row stride.
  constexpr bool kScaled = Format::kActivation == ActivationFormat::kFp8;
  static_assert(!kScaled || Format::kStageSteps == 1, "a stage has one step's scales");
  const auto& call = protocol::within<kReach>(params.job.call);
  const Tile& tile = entry.tile;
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
    const int index = entry.route_index(own_token(i));
    const uint32_t listed = ptx::load_if(call.list() + tile.first_row + index, !has_routes(entry));
    own_rows[i] = protocol::row_of(call, {has_routes(entry) ? entry.routes[index].bits : listed});
  }
  uint32_t rows[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const uint32_t units =
        own_rows[i / kLineChunks] * (static_cast<uint32_t>(call.layout.row_stride) / kRowUnit);
    rows[i] = __shfl_sync(kAllLanes, units, i % kLineChunks, kLineChunks);
  }

#pragma unroll
  for (uint32_t& row : own_rows) row *= call.layout.scale_stride;

  uint32_t place = first_token * kLineBytes + swizzled(first_token, chunk * kChunkBytes);
  const std::byte* column = call.received_rows() + chunk * kChunkBytes;
  const float* scale_column = call.received_row_scales();
  int bytes_left = call.layout.row_bytes - chunk * kChunkBytes;
  asm volatile("" : "+r"(place), "+l"(column), "+r"(bytes_left));
#pragma unroll 1
  for (int left = steps; left > 0; left -= Format::kStageSteps, ring.advance()) {
    // Read again, or the comparisons below would each be kept in a register.
    const int tokens = tile.tokens;
    ring.wait_empty();
#pragma unroll
    for (int first = 0; first < kRounds; first += 4) {
      if (first > 0 && first * kTokensAtOnce >= tokens) break;
      const std::byte* from[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) from[i] = ptx::address_of<kRowUnit>(column, rows[first + i]);
      const bool second_pair = (first + 2) * kTokensAtOnce < tokens;
#pragma unroll
      for (int step = 0; step < Format::kStageSteps; ++step) {
        const uint32_t to = ring.tokens(step) + place;
        const int valid_bytes = bytes_left > step * kLineBytes ? kChunkBytes : 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          ptx::copy_16(to + (first + i) * kTokensAtOnce * kLineBytes, from[i] + step * kLineBytes,
                       valid_bytes, i < 2 || second_pair);
        }
      }
    }
    if constexpr (kScaled) {
      float* scales = control_block<Format>().scratch.token_scales[ring.stage()] +
                      Format::scale_place(own_token(0));
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        ptx::copy_4(ptx::shared_address(scales + i * kTokenThreads),
                    ptx::address_of<sizeof(float)>(scale_column, own_rows[i]),
                    own_token(i) < tokens);
      }
    }
    ptx::Mbarrier* arrival = &ring.full();
    if constexpr (kOffloadsFence<Format>) {
      if (tokens > Format::kMostColumns)
        arrival = &control_block<Format>().scratch.gathered[ring.stage()];
    }
    arrival->arrive_after_copies();
    column += Format::kStageSteps * kLineBytes;
    ++scale_column;
    bytes_left -= Format::kStageSteps * kLineBytes;
  }
}

/// Copies what the epilogue needs, which would otherwise wait for it behind the weights.
template <class Team, class Format>
MOE_EP_DEVICE void fill_entry(const Params& params, TileEntry<Format>& entry, const Route* routes) {
  const Job& job = params.job;
  const Tile& tile = entry.tile;
  const int thread = Team::index();
  const int listed = has_routes(entry) ? 0 : tile.tokens;
#pragma unroll 1
  for (int token = thread; token < listed; token += Team::size()) {
    ptx::copy_4(ptx::shared_address(&entry.routes[token]), routes + token);
  }
  ptx::copy_4(ptx::shared_address(&entry.failed), &job.call.counters().failed,
              thread == 0 && tile.phase == Phase::kFc2);
  if (job.weight_layout.has_factors && thread == 0 && !entry.is_warm_up()) {
    const std::byte* factors = job.weights_of(tile) + job.weight_layout.of(tile.phase).factors;
    ptx::copy_4(ptx::shared_address(&entry.factors[0]), factors);
    ptx::copy_4(ptx::shared_address(&entry.factors[1]), factors + sizeof(float));
  }
  if constexpr (kHasCache<Format>) Format::template copy_row_scales<Team>(job, entry);
  if constexpr (kTakesRowFactors<Format>) {
    if (!job.weight_layout.has_row_factors || entry.is_warm_up()) return;
#pragma unroll 1
    for (int row = thread; row < tile.slabs * kSlabRows; row += Team::size()) {
      ptx::copy_4(ptx::shared_address(&entry.factors[2 + row]),
                  row_factor_of<Format>(params, tile, row));
    }
  }
}

template <class Team, class Format, class Engine>
MOE_EP_DEVICE void await_block(const protocol::AnyCall auto& call, const Tile& tile, bool pulls) {
  if (Team::index() == 0) protocol::await_block(call, control_block<Format>().work, tile, pulls);
  Team::sync();
  if constexpr (Engine::kCopiesInBulk) ptx::fence_async_global();  // Ordinary stores wrote it.
}

/// Returns true, before the first tile, if the call pulls.
template <class Format, class Engine, bool kWarmsUp, Reach kReach>
MOE_EP_DEVICE bool load_tokens(const Params& params, uint32_t epoch) {
  const auto& call = protocol::within<kReach>(params.job.call);
  const protocol::Work& work = control_block<Format>().work;
  RingCursor<Format> ring(params);
  bool has_fc1_inputs = false;
  bool warming_up = kWarmsUp;
  if (kWarmsUp) ring.advance();
  for (TileCursor<Format> tiles;; tiles.advance(), warming_up = false) {
    tiles.wait_announced();
    if (kReach != Reach::kAlone && !warming_up && work.schedule.pulls) {
      TokenTeam::sync();  // Or a late warp could find the entry announced again.
      return true;
    }
    const Tile& tile = tiles.entry().tile;
    if (tile.phase == Phase::kEnd) break;
    ring.shape(!warming_up);
    trace<Format>(params, Role::kTokens, Activity::kAwaitInputs, &tile);
    if (tile.phase == Phase::kFc2) {
      await_block<TokenTeam, Format, Engine>(call, tile, false);
    } else if (!has_fc1_inputs && !warming_up) {
      protocol::await_fc1_inputs(call, epoch, TokenTeam{}, work);
      has_fc1_inputs = true;
    }
    trace<Format>(params, Role::kTokens, Activity::kLoad, &tile);
    __syncwarp();
    fill_entry<TokenTeam>(params, tiles.entry(), call.list() + tile.first_row);
    if (tile.phase == Phase::kFc1) {
      gather_tokens<kReach>(params, tiles.entry(), ring, warming_up ? 0 : call.layout.row_lines);
    } else {
      Engine::template copy_block<TokenTeam>(params, call.layout.intermediate, tile, ring);
    }
    trace<Format>(params, Role::kTokens, Activity::kAwaitTile);
  }
  ptx::wait_copies();
  trace<Format>(params, Role::kTokens, Activity::kDone);
  return false;
}

/// One warp goes on where `load_tokens` has left off.
template <class Format, class Engine, bool kWarmsUp, Reach kReach>
MOE_EP_DEVICE void load_pulled_tokens(const Params& params) {
  const auto& call = protocol::within<kReach>(params.job.call);
  RingCursor<Format> ring(params);
  TileCursor<Format> tiles;
  if constexpr (kWarmsUp) {
    ring.advance();
    tiles.advance();
  }
  ring.shape(true);
  for (;; tiles.advance()) {
    tiles.wait_announced();
    const Tile& tile = tiles.entry().tile;
    if (tile.phase == Phase::kEnd) break;
    trace<Format>(params, Role::kTokens, Activity::kAwaitInputs, &tile);
    await_block<WarpTeam, Format, Engine>(call, tile, true);
    trace<Format>(params, Role::kTokens, Activity::kLoad, &tile);
    __syncwarp();
    fill_entry<WarpTeam>(params, tiles.entry(),
                         tile.phase == Phase::kFc1
                             ? call.list() + tile.first_row
                             : protocol::destinations_of(call, control_block<Format>().work, tile));
    Engine::template copy_block<WarpTeam>(params, protocol::input_of(call, tile), tile, ring);
    trace<Format>(params, Role::kTokens, Activity::kAwaitTile);
  }
  ptx::wait_copies();
  trace<Format>(params, Role::kTokens, Activity::kDone);
}

}  // namespace moe_ep::kernels::fused
