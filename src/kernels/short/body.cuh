// A short call. See "Short calls" in docs/kernel.md.
//
// Shares are drawn by ticket, fc1's first, so one resident block suffices. The code is kept short
// and both phases run the same lines, since fetching code takes longer here than running it.
#pragma once

#include "kernels/short/inputs.cuh"
#include "kernels/short/scheduler_warp.cuh"
#include "kernels/short/weight_loader.cuh"
#include "kernels/sum.h"

namespace moe_ep::kernels::short_call {

using Partial = float4[2 * kWarpThreads];  ///< By strip and lane.

/// A unit's rows are pairs of octets. This is the slab's row of a pair's first.
template <class Steps>
MOE_EP_DEVICE int row_of_pair(int unit, int pair) {
  return unit % kSlabUnits * (Steps::kSpansHalves ? kWarpRows : kUnitRows) +
         pair / 8 * (Steps::kSpansHalves ? kSlabRows / 2 : kWarpRows) + pair % 8;
}

template <class Steps>
MOE_EP_DEVICE const float* row_factor_of(const Params& params, const Share& share, int slab,
                                         int row) {
  if constexpr (kInPlace<Steps>) {
    return in_place(params).weights.of(share.phase).row_factor(share.expert, slab, row);
  } else {
    return params.job.weight_layout.of(share.phase).row_factor(share.weights, slab, row);
  }
}

/// Starts the share's weights, and brings its inputs to shared memory. A lone rank's tokens go
/// before the weights, behind which they would queue; other inputs have to be awaited.
template <class Steps>
MOE_EP_DEVICE void open_share(const Params& params, const Share& share,
                              WeightLoader<Steps>& loader) {
  const protocol::Geometry& geometry = params.job.call.geometry;
  const WeightLayout& layout = params.job.weight_layout;
  const bool fc1 = share.phase == Phase::kFc1;
  const bool is_copied = fc1 && !kHasPeers<Steps>;
  if (is_copied) copy_tokens<Steps>(params, share);
  loader.start(params, share, goes_deep<Steps>(params, share) ? kFc2Depth<Steps> : kDepth<Steps>);
  if (own_thread() < share.units && layout.has_biases) {
    ptx::prefetch_to_l2(share.weights + layout.of(share.phase).biases +
                        sizeof(float) * kUnitRows * (share.first_unit + own_thread()));
  }
  if (kTakesRowFactors<Steps> && layout.has_row_factors && own_thread() < share.units * kUnitRows) {
    const int unit = share.first_unit + own_thread() / kUnitRows;
    const int row = row_of_pair<Steps>(unit, own_lane() / 2) + own_lane() % 2 * 8;
    ptx::prefetch_to_l2(row_factor_of<Steps>(params, share, unit / kSlabUnits, row));
  }
  if (is_copied) {
    ptx::wait_copy_groups<kDepth<Steps>>();
  } else {
    receive_inputs<Steps>(params, share);
  }
  if constexpr (Steps::kFp8) {
    round_inputs<Steps>(params, share, fc1 ? geometry.hidden : geometry.intermediate);
  }
  __syncthreads();
}

/// Leaves the warp's sums for each unit that its team has steps of.
template <class Steps>
MOE_EP_DEVICE void multiply_share(const Params& params, const Share& share,
                                  WeightLoader<Steps>& loader, RingPlace<Steps>& ring) {
  const int steps = params.job.weight_layout.of(share.phase).steps;
  const int lane = own_lane();
  const std::byte* tokens =
      in_shared(params.room.tokens + smaller(lane % 8, share.tokens - 1) * params.room.row_bytes +
                lane / 8 * kChunkBytes);
  const float2* token_scales = in_shared<float2>(params.room.token_scales) + lane % 4;
  Partial* partials =
      in_shared<Partial>(params.room.partials) + (warp_id() / kTeamWarps<Steps> - share.first_unit);
  const bool is_deep = goes_deep<Steps>(params, share);
#pragma unroll 1
  for (auto walk = Walk<Steps>::of(share, steps); walk.left > 0; walk.step = 0, ++walk.unit) {
    const int end = smaller(steps, walk.step + walk.left);
    walk.left -= end - walk.step;
    const int half = walk.position().half;
    float sums[Steps::kStrips][4] = {};
#pragma unroll 1
    for (int step = walk.step; step < end; ++step) {
      ptx::wait_copy_groups<kFc2Depth<Steps> - 1>();
      if (!is_deep) ptx::wait_copy_groups<kDepth<Steps> - 1>();
      __syncwarp();
      loader.load_next();
      multiply<Steps>(sums, static_cast<const std::byte*>(__cvta_shared_to_generic(ring.take())),
                      half, tokens + step * kTokenStepBytes<Steps>,
                      token_scales + step * kGroupTokens / 2, [&] {
                        return params.job.weight_layout.of(share.phase)
                            .pool(share.weights, walk.position().slab);
                      });
    }
#pragma unroll
    for (int i = 0; i < Steps::kStrips; ++i) {
      partials[walk.unit][(walk.first_strip() + i) * kWarpThreads + lane] = {
          sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    }
  }
}

template <class Steps>
MOE_EP_DEVICE float bias_of(const Params& params, const Share& share, int slab, int row) {
  if constexpr (kInPlace<Steps>) {
    const StoredMatrix& matrix = in_place(params).weights.of(share.phase);
    return matrix.has_biases() ? matrix.bias(share.expert, slab, row) : 0;
  } else {
    const WeightLayout& layout = params.job.weight_layout;
    const auto* biases =
        reinterpret_cast<const float*>(share.weights + layout.of(share.phase).biases);
    return layout.has_biases ? __ldg(biases + (slab * kSlabRows + row)) : 0;
  }
}

/// To the route's own rank, and without an atomic, which not every link has. Half a warp calls it.
/// Two lanes hold four neighbouring channels, and trade so that each stores a word.
template <class Steps>
MOE_EP_DEVICE void return_results(const Call& call, int route, int channel,
                                  const float (&sums)[2]) {
  const bool odd = channel % 2 == 1;
  const float other = __shfl_xor_sync(0xffffU << (own_lane() & 16), odd ? sums[0] : sums[1], 1);
  if (channel >= call.geometry.hidden) return;
  const Head::Listed listed = head().list[route];
  uint16_t* to = Set::of<Steps>(call, listed.source, head().set).results +
                 (listed.position * call.geometry.hidden + round_up(channel, 2));
  comm::store_after_fence(*reinterpret_cast<uint32_t*>(to),
                          ~(odd ? ptx::to_bf16x2(other, sums[1]) : ptx::to_bf16x2(sums[0], other)));
}

/// Adds up the teams' sums in order, and hands over fc1's activations or fc2's results.
template <class Steps>
MOE_EP_DEVICE void finish_share(const Params& params, const Share& share) {
  constexpr auto kFormat = Steps::kFp8 ? ActivationFormat::kFp8 : ActivationFormat::kBf16;
  const Job& job = params.job;
  const Call& call = job.call;
  const Activation& activation = job.activation;
  const MatrixLayout& matrix = job.weight_layout.of(share.phase);
  const bool fc1 = share.phase == Phase::kFc1;
  const int width = fc1 ? call.geometry.intermediate : call.geometry.hidden;
  const Set set = Set::own<Steps>(call);
  constexpr uint32_t kPairs = kUnitRows / 2;
  // A thread takes both octets of one row and token.
#pragma unroll 1
  for (uint32_t item = own_thread(); item < share.units * share.tokens * kPairs;
       item += kBlockThreads<Steps>) {
    const auto pair = static_cast<int>(item % kPairs);
    const int unit = quotient(static_cast<int>(item / kPairs), share.tokens);
    const int token = static_cast<int>(item / kPairs) - unit * share.tokens;
    const int route = share.routes[token];
    const int slab = (share.first_unit + unit) / kSlabUnits;
    const int row = row_of_pair<Steps>(share.first_unit + unit, pair);
    const int last_team = quotient((unit + 1) * matrix.steps - 1, share.team_steps);
    float sums[2] = {};
#pragma unroll 1
    for (int team = quotient(unit * matrix.steps, share.team_steps); team <= last_team; ++team) {
      const float* own =
          &in_shared<Partial>(params.room.partials)[unit + team][4 * pair + token / 2].x;
      sums[0] += own[token % 2];
      sums[1] += own[2 + token % 2];
    }
    const auto weight_if = [&](RouteWeighting when) {
      return fc1 && activation.weighting == when ? head().route_weights[route] : 1.0F;
    };
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const float bias = bias_of<Steps>(params, share, slab, row + 8 * octet);
      if (kTakesRowFactors<Steps> && job.weight_layout.has_row_factors) {
        sums[octet] *= __ldg(row_factor_of<Steps>(params, share, slab, row + 8 * octet));
      }
      sums[octet] =
          fmaf(sums[octet] * weight_if(RouteWeighting::kOnInput), share.factors[octet], bias);
    }
    if (fc1) {
      if constexpr (kInPlace<Steps>) {
        if (in_place(params).weights.up_is_first) ptx::swap(sums[0], sums[1]);
      }
      if (activation.clamps) apply_clamp(activation.clamp, sums[0], sums[1]);
      with_activation(activation.kind, [&](auto apply) { apply(sums[0], sums[1]); });
    } else if constexpr (kHasPeers<Steps>) {
      return_results<Steps>(call, route, slab * kSlabRows + SlabRow::of(row).fc2_channel(), sums);
      continue;
    }
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const SlabRow own = SlabRow::of(row + 8 * octet);
      const int channel =
          fc1 ? fc1_channel_set(activation.is_gated(), slab, octet) * kFc1SlabChannels +
                    own.fc1_channel(kFormat)
              : slab * kSlabRows + own.fc2_channel();
      if (channel >= width || (octet == 1 && fc1 && activation.is_gated())) continue;
      hand_over(fc1 ? set.intermediate : set.results, route * width + channel,
                sums[octet] * weight_if(RouteWeighting::kBeforeFc2));
    }
  }
}

/// Sums each token's results in top-k order. The blocks take pieces in turn, a warp a piece.
template <class Steps>
MOE_EP_DEVICE void combine_pieces(const Call& call) {
  constexpr int kValues = 4;
  constexpr int kPieceChannels = kWarpThreads * kValues;
  constexpr int kRoutesAtOnce = 8;
  constexpr uint32_t kNans = 0x7fff7fff;
  using Result = Parcel<kValues / 2>;
  const int hidden = call.geometry.hidden;
  const int top_k = call.geometry.top_k;
  const int token_pieces = ceil_div(hidden, kPieceChannels);
  const uint16_t* results = Set::own<Steps>(call).results;
#pragma unroll 1
  for (int piece = warp_id() * call.workers + static_cast<int>(blockIdx.x);
       piece < call.batch.num_tokens * token_pieces; piece += kBlockWarps<Steps> * call.workers) {
    const int token = quotient(piece, token_pieces);
    const int channel = (piece - token * token_pieces) * kPieceChannels + own_lane() * kValues;
    if (channel >= hidden) continue;
    const auto own_routes = [&](uint32_t routes) {
      return routes >> token * top_k & kAllLanes >> (kWarpThreads - top_k);
    };
    int route = token * top_k - kRoutesAtOnce;  // The first of those that are awaited.
    float sums[kValues] = {};
    sum_routes<kRoutesAtOnce>(
        sums, own_routes(head().routed),
        [&](int choice, bool is_routed) {
          return Result::at(results + ((token * top_k + choice) * hidden + channel), is_routed);
        },
        [&](int choice, bool is_routed) {
          return is_routed && !call.sends_route_weights
                     ? head().route_weights[token * top_k + choice]
                     : 1;
        },
        [&](auto& parcels) {
          route += kRoutesAtOnce;
          receive<Steps>(call, parcels, comm::Awaited::kResults,
                         [&](int k) { return head().owners[route + k]; });
        });
    const uint2 pairs{ptx::to_bf16x2(sums[0], sums[1]), ptx::to_bf16x2(sums[2], sums[3])};
    *reinterpret_cast<uint2*>(static_cast<uint16_t*>(call.batch.y) + (token * hidden + channel)) =
        own_routes(head().spoilt) != 0 ? uint2{kNans, kNans} : pairs;
  }
}

/// While the ranks exchange their routing. Brings the first weights of the local experts that this
/// rank's own routes name to L2.
template <class Steps>
MOE_EP_DEVICE void prefetch_weights(const Job& job) {
  const auto [expert, local] = NamedExperts::read(job.call);
  if (local == 0) return;
  const int part = quotient(static_cast<int>(blockIdx.x), __popc(local));
  const int turn = static_cast<int>(blockIdx.x) - part * __popc(local);
  const bool is_chosen = comm::holds(local, own_lane()) && count_below(local) == turn;
  const size_t byte = (part * kWarps<Steps> + warp_id()) * size_t{kWarpThreads * kLineBytes};
  if (is_chosen && byte + kWarpThreads * kLineBytes <= job.weight_layout.expert_bytes) {
    ptx::prefetch_bulk_to_l2(job.weights + expert * job.weight_layout.expert_bytes + byte,
                             kWarpThreads * kLineBytes);
  }
}

/// What the other warps do while the scheduler warp begins.
template <class Steps>
MOE_EP_DEVICE void prepare_call(const Params& params) {
  const Call& call = params.job.call;
  if (const auto byte = static_cast<int>(own_thread() * gridDim.x + blockIdx.x) * kLineBytes;
      byte < 2 * call.batch.num_tokens * call.geometry.hidden) {
    ptx::prefetch_to_l2(static_cast<const std::byte*>(call.batch.x) + byte);
  }
  if (!kHasPeers<Steps> && blockIdx.x == 0 && own_thread() == kWarps<Steps> * kWarpThreads - 1) {
    protocol::enter_workspace(call);
  }
  __syncwarp();
  constexpr int kOthers = kBlockWarps<Steps> - 1;
  if constexpr (kInPlace<Steps>) prefetch_parameters<kOthers>(in_place(params).weights, call);
  if constexpr (kHasPeers<Steps>) {
    const uint32_t count = comm::load_relaxed(call.counters().short_ticket);
    if constexpr (!kInPlace<Steps>) {
      if (warp_id() < kWarps<Steps>) prefetch_weights<Steps>(params.job);
    }
    prepare_sets<Steps>(call, set_of(count),
                        warp_id() * call.workers + static_cast<int>(blockIdx.x),
                        kOthers * call.workers);
  }
}

/// Returns false, having changed nothing, if the ranks find that their call is not short. With a
/// `router`, that gives the routing: see router.cuh.
template <class Steps, class AnyRouter = std::nullptr_t>
MOE_EP_DEVICE bool run_call(const Params& params, AnyRouter router = nullptr) {
  constexpr bool kRoutes = !std::is_null_pointer_v<AnyRouter>;
  const Call& call = params.job.call;
  const bool is_scheduler = warp_id() == kBlockWarps<Steps> - 1;
  SchedulerWarp<Steps> scheduler;
  if constexpr (kRoutes) {
    if (is_scheduler) scheduler.take_ticket(call);
    router.sort_experts([&] { return scheduler.set(); });
    if (is_scheduler) scheduler.begin_with(params, router.merge());
  } else if (is_scheduler) {
    scheduler.begin(params);
  } else {
    prepare_call<Steps>(params);
  }
  if constexpr (kHasPeers<Steps>) {
    __syncthreads();
    if (!__any_sync(kAllLanes, head().is_short)) {
      if (is_scheduler) scheduler.leave(call);
      __syncthreads();
      return false;
    }
    if (__any_sync(kAllLanes, head().sends)) send_tokens<Steps>(call);
    if (blockIdx.x == 0 && own_thread() == 0) protocol::enter_workspace(call);
    __syncwarp();
  }
  WeightLoader<Steps> loader(params);
  RingPlace<Steps> ring(params);
  bool failed = false;
#pragma unroll 1
  for (uint32_t turn = 0;; ++turn) {
    Share& share = head().shares[turn % 2];
    const Share& before = head().shares[1 - turn % 2];
    if (is_scheduler) {
      scheduler.draw(params, share);
      if (turn > 0) scheduler.do_chores(params, before);
    }
    __syncthreads();
    if (turn > 0 && !failed) finish_share<Steps>(params, before);
    if (__any_sync(kAllLanes, share.phase == Phase::kEnd)) {
      if constexpr (kRoutes) {
        if (turn > 0) break;
        if (is_scheduler)
          router.weigh(scheduler.expert());  // A block without a share combines too.
        __syncthreads();
      }
      break;
    }
    const float factor = is_scheduler ? scheduler.own_factor(params.job, share) : 1;
    open_share<Steps>(params, share, loader);
    // A peer would take what was computed from missing values for a result.
    failed = kHasPeers<Steps> && head().failed;
    if (is_scheduler) {
      // By now every block that has started holds a ticket, so this takes none of theirs.
      scheduler.take_ticket(call);
      if (own_lane() < 2) share.factors[own_lane()] = factor;
      if constexpr (kRoutes) {
        if (__builtin_expect(turn == 0, 0)) router.weigh(scheduler.expert());
      }
    } else {
      multiply_share<Steps>(params, share, loader, ring);
    }
  }
  if (kHasPeers<Steps> && is_scheduler) scheduler.leave(call);
  combine_pieces<Steps>(call);
  return true;
}

}  // namespace moe_ep::kernels::short_call
