// How Hopper moves and multiplies a tile: bulk copies and wgmma. See `Engine` in
// fused/concepts.cuh.
//
// Its formats also have:
//   kSlabScaleBytes        what is loaded with one step of one slab
//   multiply_columns<N>    the main loop
//   multiply_tile          if it chooses among several
//   kUnsetColumns          if its registers hold no more idle sums than those of so many tokens
//   begin_tile             before that, if it needs to know the tile
//   run_wide               for blocks past kMostColumns, if there are any
#pragma once

#include "kernels/fused/fused_moe.cuh"
#include "kernels/sm90/copier.cuh"
#include "kernels/sm90/pair.cuh"
#include "kernels/sm90/puller.cuh"
#include "kernels/sm90/weight_sources.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace moe_ep::kernels::sm90 {

using namespace fused;

// A thread starts with 168 registers. Fewer than 56 would slow the token gather.
inline constexpr int kComputeRegisters = 224;
inline constexpr int kLoadRegisters = 56;

/// Runs a main loop at the least width, in sixteens, that holds the tile's tokens. `loop` is given
/// its columns as a constant.
template <class Format, int kLeast = 0, int kMost = Format::kMostColumns / 16, class Loop>
MOE_EP_DEVICE void multiply_at_width(int tokens, ColumnSums<Format>& sums, Loop loop) {
  constexpr auto kWidthOf = [](int sixteens) { return sixteens == 0 ? 8 : 16 * sixteens; };
  if constexpr (kLeast == kMost) {
    constexpr int kColumns = kWidthOf(kLeast);
    wgmma::clear<kColumns / 2>(sums[0]);
    wgmma::clear<kColumns / 2>(sums[1]);
    loop(std::integral_constant<int, kColumns>{});
    if constexpr (requires { Format::kUnsetColumns; }) {
      // Sums that are never set hold registers through the loop, which it needs.
#pragma unroll
      for (int i = larger(kColumns, Format::kUnsetColumns) / 2; i < Format::kMostColumns / 2; ++i) {
        sums[0][i] = sums[1][i] = 0;
      }
    }
  } else {
    constexpr int kMiddle = (kLeast + kMost) / 2;
    if (tokens <= kWidthOf(kMiddle)) {
      multiply_at_width<Format, kLeast, kMiddle>(tokens, sums, loop);
    } else {
      multiply_at_width<Format, kMiddle + 1, kMost>(tokens, sums, loop);
    }
  }
}

/// All eight warps: multiplies one tile as its steps arrive, and stores the result.
template <class Emulator, class Format>
MOE_EP_DEVICE void run_column_tile(const Params& params, const TileEntry<Format>& entry,
                                   RingCursor<Format>& ring) {
  constexpr bool kFp8 = Format::kActivation == ActivationFormat::kFp8;
  const Job& job = params.job;
  const int steps =
      entry.is_warm_up() ? Format::kStageSteps : job.weight_layout.of(entry.tile.phase).steps;
  const bool has_slab = Seat::here().group < entry.tile.slabs;
  if constexpr (requires { Format::begin_tile(job, entry); }) Format::begin_tile(job, entry);
  ColumnSums<Format> sums;
  wgmma::leave_undefined(sums[0]);
  wgmma::leave_undefined(sums[1]);
  if (has_slab) {
    if constexpr (requires { &Format::multiply_tile; }) {
      Format::multiply_tile(entry.tile, sums, ring, steps);
    } else {
      multiply_at_width<Format>(entry.tile.tokens, sums,
                                [&, gathered = entry.tile.is_gathered](auto columns) {
                                  Format::template multiply_columns<decltype(columns)::value>(
                                      sums, ring, steps, gathered);
                                });
    }
  } else {
#pragma unroll 1
    for (int step = 0; step < steps; step += Format::kStageSteps, ring.advance()) {
      ring.wait_full();
      ring.release(ring.stage());
    }
    if constexpr (kFp8) {
      wgmma::clear<Format::kMostColumns / 2>(sums[0]);
      wgmma::clear<Format::kMostColumns / 2>(sums[1]);
    }
  }
  store_column_tile<Emulator>(params, entry, sums, has_slab);
}

template <class Format>
struct Engine {
  using Cursor = RingCursor<Format>;
  using WeightCursor = std::conditional_t<kPairs<Format>, PairedCursor<Format>, Cursor>;
  using Puller = BulkPuller<Format>;
  using Copier = BulkCopier<Format>;

  using Source = WeightSource<Format>;

  static constexpr bool kCopiesInBulk = true;
  static constexpr bool kWarmsUp = true;
  static constexpr int kSteps = Format::kStageSteps;
  static_assert(kSteps == 1 || Format::kSlabScaleBytes == 0, "a stage has one step's scales");

  MOE_EP_DEVICE static void init_barriers() {
    ptx::fence_async_shared();
    if constexpr (kPairs<Format>) control_block<Format>().scratch.pair.init();
    if constexpr (kHasCache<Format>) {
      if (thread_id() == 0) control_block<Format>().scratch.planned.init(1);
    }
  }
  MOE_EP_DEVICE static void begin_loading() { ptx::lower_registers<kLoadRegisters>(); }
  MOE_EP_DEVICE static void begin_tiles() { ptx::raise_registers<kComputeRegisters>(); }

  /// Small blocks leave room for more stages.
  MOE_EP_DEVICE static void shape_ring(const Params& /*params*/, int room) {
    Control<Format>& control = control_block<Format>();
    const int stage_bytes = Format::stage_bytes(control.work.schedule.most_tokens);
    control.stage_bytes = stage_bytes;
    control.stages = Format::kMostStages;
    if (Format::kMostStages * stage_bytes > room) control.stages = room / stage_bytes;
  }

  /// Keeps HBM busy until the call is scheduled, with the first weights of the local experts that
  /// this rank's first routes name. The pace stays below HBM's, so that nothing queues.
  MOE_EP_DEVICE static void prefetch_weights(const Params& params) {
    if constexpr (kHasCache<Format>) return;  // Such calls are far too long to gain.
    constexpr uint32_t kRoundCycles = 1700;
    constexpr int kMostRounds = 8;
    const Call& call = params.job.call;
    const MatrixLayout& matrix = params.job.weight_layout.of(Phase::kFc1);
    if constexpr (kInPlace<Format>) {
      if (lane_id() < 4)
        ptx::prefetch_tensor_map(&in_place(params).maps[lane_id() / 2][lane_id() % 2]);
    }
    const auto [expert, local] = NamedExperts::read(call);
    if (local == 0) return;
    const uint32_t experts = __popc(local);
    const uint32_t own_turn =
        comm::holds(local, lane_id()) ? __popc(local << (31 - lane_id())) - 1 : experts;
    const int slab_bytes = matrix.steps * Format::kSlabStepBytes;
#pragma unroll 1
    for (uint32_t item = blockIdx.x; item < kMostRounds * gridDim.x; item += gridDim.x) {
      const uint32_t start = ptx::cycles();
      const auto part = static_cast<int>(item / experts);
      const int piece = part / matrix.slabs;
      if (item % experts == own_turn && piece * kPrefetchBytes < slab_bytes) {
        Source::prefetch(params, expert, part % matrix.slabs, piece);
      }
      __syncwarp();
      bool scheduled = false;
      do {
        scheduled = __any_sync(kAllLanes, control_block<Format>().scheduled.has_ended(0));
      } while (!scheduled && __any_sync(kAllLanes, ptx::cycles() - start < kRoundCycles));
      if (scheduled) break;
    }
  }

  /// Of a stage, if the tile has `left` from it on.
  MOE_EP_DEVICE static int stage_steps(int left) { return kSteps == 1 ? 1 : smaller(left, kSteps); }

  /// Loads a tile's weights but for the `later` steps, and returns the next ticket.
  MOE_EP_DEVICE static int load_tile_weights(const Params& params, const Tile& tile,
                                             WeightCursor& ring, int later) {
    const int steps = agreed(params.job.weight_layout.of(tile.phase).steps);
    const RingCursor<Format> first = ring;
    const bool fits = steps <= ring.stages() * kSteps;
    int ticket = 0;
    const auto draw = [&] {
      if (lane_id() == 0) ticket = draw_tile_ticket<Format>(params.job);
    };
    // Otherwise early enough to hide the round trip, and no earlier, which would unbalance the SMs.
    if (later > 0) draw();
    const int draws_from = fits || later > 0 ? 0 : kSteps;
    load_steps(params, tile, ring, 0, steps - later, [&](int left) {
      if (left <= draws_from) draw();
    });
    if (fits) {
      // Nothing has yet waited for this tile's inputs. Until they come, others need the next tile.
      first.wait_tokens();
      draw();
    }
    return ticket;
  }

  MOE_EP_DEVICE static void load_later_weights(const Params& params, const Tile& tile,
                                               WeightCursor& ring, int later) {
    const int steps = agreed(params.job.weight_layout.of(tile.phase).steps);
    load_steps(params, tile, ring, steps - later, later, [](int /*left*/) {});
  }

  /// Loads `count` steps from step `first` on. The whole warp runs the loop.
  template <class BeforeStage>
  MOE_EP_DEVICE static void load_steps(const Params& params, const Tile& tile, WeightCursor& ring,
                                       int first, int count, BeforeStage before_stage) {
    const int slabs = agreed(tile.slabs);
    const uint64_t policy =
        agreed(tile.shares_weights ? ptx::evict_normal_policy() : ptx::evict_first_policy());
    bool shares = false;
    if constexpr (kPairs<Format>) shares = ring.shares_weights();
    // Where pairs run, weights that several blocks use come mostly from L2, and do not queue.
    const bool is_cached = kPairs<Format> && agreed(tile.shares_weights);
    const int window = Source::window_slabs(params, tile) >> (is_cached ? 0 : slabs - 1);
    const int own_slab = shares && is_second_of_pair() ? 1 : 0;
    Source source(params, tile, own_slab);
    source.advance(first);
#pragma unroll 1
    for (int left = count; left > 0; left -= kSteps, ring.advance()) {
      before_stage(left);
      __syncwarp();
      if constexpr (Format::kWindowSlabs > 0) ring.wait_landed(window);
      ring.wait_empty();
      source.gather_scales(ring);
      if (ptx::elect_one()) {
        const int bytes = stage_steps(left) * source.step_bytes();
        ring.landed().arrive_expecting_bytes(slabs * (bytes + Source::kScaleBytes));
        if (shares) {
          source.copy_to_pair(ring, own_slab, bytes);
        } else {
          source.copy(ring, 0, bytes, policy);
        }
        if (slabs == 2 && !shares) source.copy(ring, 1, bytes, policy);
        source.copy_scales(ring, slabs);
      }
      source.advance(kSteps);
    }
  }

  /// Loads a tile's tokens that lie in order and swizzled.
  template <class Team>
  MOE_EP_DEVICE static void copy_block(const Params& params, const BlockBuffer& buffer,
                                       const Tile& tile, RingCursor<Format>& ring) {
    const Call& call = params.job.call;
    const int tokens = tile.tokens;
    const bool first_warp = warp_id() == kFirstTokenThread / kWarpThreads;
    size_t line = protocol::line_of(tile, buffer.lines, 0);
#pragma unroll 1
    for (int left = buffer.lines; left > 0;
         left -= kSteps, ring.advance(), line += kSteps * tokens) {
      ring.wait_empty();
      if (first_warp && ptx::elect_one()) {
        const int count = stage_steps(left);
        const int bytes = tokens * kLineBytes;
        const std::byte* from = call.local + buffer.codes + line * kLineBytes;
        ring.full().expect_bytes(count * bytes);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          if (step >= count) break;
          ptx::copy_bulk(ring.tokens(step), reinterpret_cast<uint64_t>(from + step * bytes), bytes,
                         ring.full(), ptx::evict_normal_policy());
        }
      }
      if constexpr (Format::kActivation == ActivationFormat::kFp8) {
        float* scales = control_block<Format>().scratch.token_scales[ring.stage()];
#pragma unroll
        for (int first = 0; first < Format::kMostTokens; first += Team::size()) {
          const int token = first + Team::index();
          ptx::copy_4(ptx::shared_address(scales + Format::scale_place(token)),
                      call.local_at<float>(buffer.scales) + line + token, token < tokens);
        }
      }
      ring.template arrive_after_copies<Team>();
    }
  }

  template <class Emulator>
  MOE_EP_DEVICE static void run_tile(const Params& params, const TileEntry<Format>& entry,
                                     Cursor& ring) {
    if constexpr (kHasCache<Format>) {
      Format::template run_tile<Emulator>(params, entry, ring);
    } else if (Format::kMostColumns == Format::kMostTokens ||
               entry.tile.tokens <= Format::kMostColumns) {
      run_column_tile<Emulator>(params, entry, ring);
    } else if constexpr (Format::kMostColumns < Format::kMostTokens) {
      Format::run_wide(params, entry, ring);
    }
  }
};

}  // namespace moe_ep::kernels::sm90
