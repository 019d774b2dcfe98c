// What the fused kernel asks of its two main parameters.
#pragma once

#include <concepts>
#include <type_traits>

#include "kernels/fused/epilogue.cuh"

namespace moe_ep::kernels::fused {

namespace concepts {

template <class Type, class Value>
concept Constant = std::same_as<std::remove_cvref_t<Type>, Value>;

/// How weights of one kind are multiplied. It may name a `kStorage`: see in_place.cuh.
template <class F>
concept Format = requires(int tokens) {
  { F::kActivation } -> Constant<ActivationFormat>;  // What tokens are sent and multiplied as.
  { F::kMostTokens } -> Constant<int>;               // In a block.
  { F::kMostColumns } -> Constant<int>;              // In a block with tokens as columns.

  // How the host may cut tiles: see protocol::Tiling.
  { F::kLeastCapacity } -> Constant<int>;
  { F::kBlockStep } -> Constant<int>;
  { F::kNarrowFc1Percent } -> Constant<int>;  // 0 for FP8, whose two slabs share scales.
  { F::kHasSlowHalves } -> Constant<bool>;    // One slab takes well over half the time of two.

  // The ring.
  { F::kSlabStepBytes } -> Constant<int>;
  { F::kStageSteps } -> Constant<int>;  // A tile's last stage may hold fewer.
  { F::kMostStages } -> Constant<int>;
  { F::kWindowSlabs } -> Constant<int>;  // Slab steps in flight at most; 0 for the whole ring.
  { F::stage_bytes(tokens) } -> std::same_as<int>;

  // Shared memory of its own. With a member `gathered` the format offloads its fence, and with
  // `pair` it pairs.
  typename F::Scratch;
} && (F::kActivation != ActivationFormat::kFp8 || requires(typename F::Scratch scratch, int token) {
                   scratch.token_scales[0][F::scale_place(token)];
                 });

/// The compute warps set its scratch up before their first tile.
template <class F>
concept FillsScratch = requires(typename F::Scratch scratch) { scratch.fill(); };

/// What depends on the instruction set: sm90/engine.cuh, or sm80/engine.cuh.
template <class E, class F>
concept Engine =
    requires(const Params& params, const Tile& tile, const TileEntry<F>& entry,
             typename E::WeightCursor& weights, RingCursor<F>& tokens, typename E::Cursor& products,
             typename E::Puller& puller, const BlockBuffer& buffer, protocol::Range rows,
             int room) {
      {
        E::kCopiesInBulk
      } -> Constant<bool>;                // Weights come by bulk copies, on the stage's barrier.
      { E::kWarmsUp } -> Constant<bool>;  // See start.cuh.
      { E::Puller::kLeastBytes } -> Constant<int>;  // Of shared memory, which the ring leaves it.
      { E::Copier::kLeastBytes } -> Constant<int>;  // Likewise. See roles/fetch.cuh.

      // Before the first tile, and where the roles part.
      E::init_barriers();
      E::shape_ring(params, room);
      E::begin_loading();
      E::begin_tiles();

      // Each role's work on a tile. The first returns the next ticket.
      { E::load_tile_weights(params, tile, weights, 0) } -> std::same_as<int>;
      E::template copy_block<TokenTeam>(params, buffer, tile, tokens);
      puller.copy(params, tile, rows);
      E::template run_tile<NoEmulator>(params, entry, products);
    } &&
    (!E::kCopiesInBulk ||
     requires(const Params& params, const Tile& tile, typename E::WeightCursor& weights) {
       E::prefetch_weights(params);
       E::load_later_weights(params, tile, weights, 1);
     });

}  // namespace concepts

}  // namespace moe_ep::kernels::fused
