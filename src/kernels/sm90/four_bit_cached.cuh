// MXFP4 with FP8 activations, in calls of very many tokens: weights expand once for all the blocks
// of a patch, through the cache of protocol/cache.h. Tiles that find them there run FP8's wide
// loop, with the bits of the usual one.
//
// The scheduler warp plans a tile's share while the tile runs, and releases it with the tile.
#pragma once

#include "kernels/sm90/expand_share.cuh"
#include "kernels/sm90/four_bit_fp8.cuh"
#include "kernels/sm90/wide_loop.cuh"

namespace moe_ep::kernels::sm90 {

template <class Codec>
struct FourBitCached : FourBitFp8<Codec> {
  using Usual = FourBitFp8<Codec>;
  using Entry = TileEntry<FourBitCached>;
  using CacheSlot = protocol::CacheSlot;

  static constexpr auto kTokensByWeights = wgmma::Types::kE4m3;
  static constexpr int kSlabStepBytes = kOperandStepBytes;
  static constexpr int kMostNarrowTokens = 96;  ///< Up to these, the usual loop is as fast.

  struct Scratch : Usual::Scratch {
    ptx::Mbarrier planned;
    Share share;
    int tickets[2];                         ///< By tile entry.
    uint32_t row_scales[2][2 * kSlabRows];  ///< Likewise.
  };

  MOE_EP_HD static int stage_bytes(int tokens) {
    const int padded = tokens > kMostNarrowTokens ? Usual::kMostTokens : round_up(tokens, 16);
    return 2 * kSlabStepBytes + padded * kLineBytes;
  }

  MOE_EP_DEVICE static float2 weight_scales(int /*stage*/, int /*slab*/, Seat /*seat*/) {
    return {1, 1};
  }

  /// For the weight warp. Returns the tile's `cache_slot`.
  MOE_EP_DEVICE static uint8_t look_up(const Call& call, const Tile& tile,
                                       const protocol::Group& group) {
    const auto slot = CacheSlot::of(group, cache_of(call, tile.phase).slots);
    const bool hits = lane_id() == 0 && slot.index >= 0 && tile.tokens > kMostNarrowTokens &&
                      slot.begin_read(word_of(call, tile, slot.index));
    if (__any_sync(kAllLanes, hits) == 0) return 0;
    __syncwarp();
    ptx::fence_async_global();  // Ordinary stores wrote it.
    return static_cast<uint8_t>(slot.index + 1);
  }

  /// For one thread of the weight warp, before it announces the tile.
  MOE_EP_DEVICE static void note_ticket(const Entry& entry, int ticket) {
    scratch().tickets[number_of(entry)] = ticket;
  }

  /// The first of a tile's slabs in the cache.
  MOE_EP_DEVICE static std::byte* cached_weights(const Job& job, const Tile& tile, int slot) {
    const int slab = 2 * slot + tile.first_slab % 2;
    const int steps = job.weight_layout.of(tile.phase).steps;
    return job.call.local + cache_of(job.call, tile.phase).codes +
           static_cast<size_t>(slab * steps) * kSlabStepBytes;
  }

  /// For the token threads. The cache holds only rows that have one scale throughout.
  template <class Team>
  MOE_EP_DEVICE static void copy_row_scales(const Job& job, const Entry& entry) {
    const Tile& tile = entry.tile;
    const MatrixLayout& matrix = job.weight_layout.of(tile.phase);
#pragma unroll 1
    for (int row = Team::index(); tile.cache_slot != 0 && row < tile.slabs * kSlabRows;
         row += Team::size()) {
      const auto* first = reinterpret_cast<const Fp8Step*>(
          job.weights_of(tile) + matrix.codes_at(tile.first_slab + row / kSlabRows, 0));
      const SlabRow place = SlabRow::of(row % kSlabRows);
      ptx::copy_4(ptx::shared_address(&scratch().row_scales[number_of(entry)][row]),
                  &first->scales[8 * place.warp + row % 8].at[2 * place.half + place.octet]);
    }
  }

  /// The words of the slots that a tile reads and writes, or null.
  struct Uses {
    uint32_t* read = nullptr;
    uint32_t* written = nullptr;

    MOE_EP_DEVICE void end() const {
      if (read != nullptr) CacheSlot::end_read(*read);
      if (written != nullptr) CacheSlot::end_write(*written);
    }
  };

  /// For one thread of the scheduler warp, once a tile is announced and the last one has finished.
  MOE_EP_DEVICE static Uses plan_share(const Job& job, const Entry& entry) {
    const Tile& tile = entry.tile;
    if (tile.phase == Phase::kEnd || entry.is_warm_up()) return {};
    const Share share = find_share(job, scratch().tickets[number_of(entry)]);
    scratch().share = share;
    scratch().planned.arrive();
#pragma unroll 1
    for (int step = 0; step < share.steps; ++step) {
      ptx::prefetch_bulk_to_l2(share.from + step, sizeof(Fp8Step));
    }
    return {tile.cache_slot != 0 ? &word_of(job.call, tile, tile.cache_slot - 1) : nullptr,
            share.word};
  }

  /// All eight warps.
  template <class Emulator>
  MOE_EP_DEVICE static void run_tile(const Params& params, const Entry& entry,
                                     RingCursor<FourBitCached>& ring) {
    if (__any_sync(kAllLanes, entry.tile.cache_slot == 0) != 0) {
      run_column_tile<Emulator>(params, entry, ring);
    } else {
      run_wide_tile(params, entry, ring, [&](WideFragments fragments) {
        fragments.scale_rows(reinterpret_cast<const float*>(scratch().row_scales[number_of(entry)]),
                             [](float word) { return Codec::row_scale(__float_as_uint(word)); });
      });
    }
    if (__any_sync(kAllLanes, entry.is_warm_up()) != 0) return;
    scratch().planned.wait(number_of(entry) ^ 1);  // The warm-up took the first entry.
    expand_share<Codec>(scratch().share);
  }

  /// For the last worker to leave a call.
  MOE_EP_DEVICE static void clear_cache(const Call& call) {
    for (const protocol::WeightCache& cache : call.layout.caches) {
      if (thread_id() < cache.slots) call.local_at<uint32_t>(cache.words)[thread_id()] = 0;
    }
  }

 private:
  MOE_EP_DEVICE static Scratch& scratch() { return control_block<FourBitCached>().scratch; }
  MOE_EP_DEVICE static int number_of(const Entry& entry) {
    return &entry == control_block<FourBitCached>().entries ? 0 : 1;
  }
  MOE_EP_DEVICE static const protocol::WeightCache& cache_of(const Call& call, Phase phase) {
    return call.layout.caches[phase == Phase::kFc1 ? 0 : 1];
  }
  MOE_EP_DEVICE static uint32_t& word_of(const Call& call, const Tile& tile, int slot) {
    return call.local_at<uint32_t>(cache_of(call, tile.phase).words)[slot];
  }

  MOE_EP_DEVICE static Share find_share(const Job& job, int ticket) {
    const protocol::Schedule& schedule = control_block<FourBitCached>().work.schedule;
    if (ticket >= schedule.whole_tickets) return {};
    protocol::Place place = protocol::place_of(schedule, job.tiling, ticket, schedule.pulls);
    const MatrixLayout& matrix = job.weight_layout.of(place.phase);
    const protocol::WeightCache& cache = cache_of(job.call, place.phase);
    place.index += protocol::kCachedPatchBlocks + job.call.workers * cache.lead_percent / 100;
    if (!protocol::has_tile(schedule, place)) return {};
    protocol::Group group;
    const Tile tile = protocol::tile_in(schedule, job.tiling, place, -1, false, group);
    const auto slot = CacheSlot::of(group, cache.slots);
    if (slot.index < 0) return {};
    uint32_t& word = word_of(job.call, tile, slot.index);
    if (!slot.begin_write(word)) return {};
    const int steps = tile.slabs * matrix.steps;
    const int own = place.index - group.first;
    const int first = protocol::quotient_of(steps * own, group.tiles);
    return {reinterpret_cast<const Fp8Step*>(job.weights_of(tile) +
                                             matrix.codes_at(tile.first_slab, 0)) +
                first,
            cached_weights(job, tile, slot.index) + first * kSlabStepBytes, &word,
            protocol::quotient_of(steps * (own + 1), group.tiles) - first};
  }
};

}  // namespace moe_ep::kernels::sm90
