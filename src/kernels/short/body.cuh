// The kernel for a short call on a lone rank. See "Short calls" in docs/kernel.md.
//
// Shares are drawn by ticket, fc1's first, so one resident block suffices. The code is kept short
// and both phases run the same lines, since fetching code takes longer here than running it.
#pragma once

#include "kernels/short/share.cuh"

namespace moe_ep::kernels::short_call {

/// The first thread of one more warp, the clerk. It loads no weights, which its fences would await.
inline constexpr int kClerk = kWarps * kWarpThreads;
inline constexpr int kBlockThreads = kClerk + kWarpThreads;

/// Steps that a warp keeps in flight: 64 KB an SM. Its ring has one more.
template <class Steps>
inline constexpr int kDepth = 4096 / Steps::kCodeBytes;
template <class Steps>
inline constexpr int kRingBytes = (kDepth<Steps> + 1) * Steps::kBytes;

using Partial = float4[2 * kWarpThreads];  ///< By strip and lane.

/// The start of shared memory. The warps' rings follow it.
struct alignas(kLineBytes) Head {
  Share shares[2];  ///< The one at work, and the next.
  float route_weights[kWarpThreads];
  uint32_t routed;  ///< Bit k: route k has an expert.
  bool is_last;
};

template <class T = std::byte>
MOE_EP_DEVICE T* in_shared(int offset) {
  extern __shared__ __align__(kOperandAlignment) std::byte shared_memory[];
  return reinterpret_cast<T*>(shared_memory + offset);
}

/// Runs ahead of the products, and fills the warp's ring.
template <class Steps>
class Feeder {
 public:
  MOE_EP_DEVICE void start(const Job& job, const Share& share) {
    matrix_ = job.weight_layout.of(share.phase);
    expert_ = share.weights;
    walk_ = Walk<Steps>::of(share, matrix_.steps);
    seek();
#pragma unroll 1
    for (int place = 0; place < kDepth<Steps>; ++place) feed(ring() + place * Steps::kBytes);
  }

  MOE_EP_DEVICE void feed(uint32_t place) {
    if (walk_.left > 0) {
      Steps::copy(place, codes_, scales_);
      advance();
    }
    ptx::commit_copies();
  }

  /// Brings as many steps again as far as L2.
  MOE_EP_DEVICE void look_ahead() const {
    Feeder ahead = *this;
#pragma unroll 1
    for (int i = 0; i < kDepth<Steps> && ahead.walk_.left > 0; ++i, ahead.advance()) {
      Steps::prefetch(ahead.codes_);
    }
  }

  MOE_EP_DEVICE static uint32_t ring() {
    return ptx::shared_address(in_shared(sizeof(Head))) +
           own_thread() / kWarpThreads * kRingBytes<Steps>;
  }

 private:
  MOE_EP_DEVICE void seek() {
    const Source source = Steps::source(matrix_, walk_.position());
    codes_ = expert_ + source.codes;
    scales_ = expert_ + source.scales;
  }
  MOE_EP_DEVICE void advance() {
    --walk_.left;
    codes_ += Steps::kStepBytes;
    scales_ += Steps::scale_stride(matrix_);
    if (++walk_.step == matrix_.steps) {
      walk_.step = 0;
      ++walk_.unit;
      seek();
    }
  }

  MatrixLayout matrix_;
  const std::byte* expert_ = nullptr;
  const std::byte* codes_ = nullptr;
  const std::byte* scales_ = nullptr;
  Walk<Steps> walk_;
};

/// fc1's output: bf16 [route][I].
MOE_EP_DEVICE uint16_t* middle_of(const Call& call) {
  return call.local_at<uint16_t>(call.layout.middle);
}

/// Calls `body(token, channel, place)` on this thread's chunks of the group's inputs, which are
/// padded with zeros to whole steps.
template <class Body>
MOE_EP_DEVICE void for_each_chunk(const Launch& launch, const Share& share, int width, Body body) {
#pragma unroll 1
  for (int token = 0; token < share.tokens; ++token) {
#pragma unroll 1
    for (int first = warp_id() * kWarpChannels; first < width;
         first += (kWarps + 1) * kWarpChannels) {
      const int channel = first + own_lane() * kLaneChannels;
      body(token, channel, in_shared(launch.tokens + token * launch.row_bytes + 2 * channel));
    }
  }
}

/// An input has `width` channels, and `routes` routes.
MOE_EP_DEVICE void copy_inputs(const Launch& launch, const Share& share, const void* inputs,
                               int width, int routes) {
  for_each_chunk(launch, share, width, [&](int token, int channel, std::byte* place) {
    const int row = quotient(share.routes[token], routes);
    ptx::copy_16(ptx::shared_address(place),
                 static_cast<const uint16_t*>(inputs) + (row * width + channel),
                 channel < width ? kChunkBytes : 0, true);
  });
  ptx::commit_copies();
}

/// Starts the share's weights, and brings its inputs to shared memory. fc1's inputs go before the
/// weights, behind which they would queue; fc2's have to be awaited.
template <class Steps>
MOE_EP_DEVICE void open_share(const Launch& launch, const Share& share, Feeder<Steps>& feeder) {
  const Call& call = launch.job.call;
  const WeightLayout& layout = launch.job.weight_layout;
  const bool fc1 = share.phase == Phase::kFc1;
  const int width = fc1 ? call.geometry.hidden : call.geometry.intermediate;
  if (fc1) copy_inputs(launch, share, call.batch.x, width, call.geometry.top_k);
  feeder.start(launch.job, share);
  if (own_thread() < share.units && (layout.has_factors || layout.has_biases)) {
    const MatrixLayout& matrix = layout.of(share.phase);
    const size_t biases =
        matrix.biases + sizeof(float) * kUnitRows * (share.first_unit + own_thread());
    ptx::prefetch_to_l2(share.weights + (layout.has_biases ? biases : matrix.factors));
  }
  if (fc1) {
    ptx::wait_copy_groups<kDepth<Steps>>();
  } else {
    if (own_thread() == kClerk) {
      protocol::await_count(call, call.block_progress(share.group), share.parts);
    }
    __syncthreads();
    copy_inputs(launch, share, middle_of(call), width, 1);
    feeder.look_ahead();
    ptx::wait_copies();
  }
  if constexpr (Steps::kFp8) {
    for_each_chunk(launch, share, width, [&](int token, int channel, std::byte* place) {
      const float scale = round_tokens(place);
      if (channel % formats::kScaleBlock != 0) return;
      in_shared<float>(launch.token_scales)[channel / formats::kScaleBlock * kGroupTokens + token] =
          scale;
    });
  }
  __syncthreads();
}

/// Leaves the warp's sums for each unit that its team has steps of.
template <class Steps>
MOE_EP_DEVICE void multiply_share(const Launch& launch, const Share& share, Feeder<Steps>& feeder) {
  const int steps = launch.job.weight_layout.of(share.phase).steps;
  const int lane = own_lane();
  const std::byte* tokens =
      in_shared(launch.tokens + smaller(lane % 8, share.tokens - 1) * launch.row_bytes +
                lane / 8 * kChunkBytes);
  const float2* token_scales = in_shared<float2>(launch.token_scales) + lane % 4;
  Partial* partials =
      in_shared<Partial>(launch.partials) + (warp_id() / kTeamWarps<Steps> - share.first_unit);
  const uint32_t first = Feeder<Steps>::ring();
  const uint32_t last = first + kDepth<Steps> * Steps::kBytes;
  uint32_t place = first;
  uint32_t freed = last;
#pragma unroll 1
  for (auto walk = Walk<Steps>::of(share, steps); walk.left > 0; walk.step = 0, ++walk.unit) {
    const int end = smaller(steps, walk.step + walk.left);
    walk.left -= end - walk.step;
    const int half = walk.position().half;
    float sums[Steps::kStrips][4] = {};
#pragma unroll 1
    for (int step = walk.step; step < end; ++step) {
      ptx::wait_copy_groups<kDepth<Steps> - 1>();
      __syncwarp();
      feeder.feed(freed);
      multiply<Steps>(sums, static_cast<const std::byte*>(__cvta_shared_to_generic(place)), half,
                      tokens + step * kTokenStepBytes<Steps>,
                      token_scales + step * kGroupTokens / 2);
      freed = place;
      place = place == last ? first : place + Steps::kBytes;
    }
#pragma unroll
    for (int i = 0; i < Steps::kStrips; ++i) {
      partials[walk.unit][(walk.first_strip() + i) * kWarpThreads + lane] = {
          sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    }
  }
}

/// Adds up the teams' sums in order, and stores fc1's activations or fc2's results.
template <class Steps>
MOE_EP_DEVICE void finish_share(const Launch& launch, const Share& share) {
  constexpr auto kFormat = Steps::kFp8 ? ActivationFormat::kFp8 : ActivationFormat::kBf16;
  const Job& job = launch.job;
  const Call& call = job.call;
  const Activation& activation = job.activation;
  const MatrixLayout& matrix = job.weight_layout.of(share.phase);
  const Head& head = *in_shared<Head>(0);
  const bool fc1 = share.phase == Phase::kFc1;
  const int width = fc1 ? call.geometry.intermediate : call.geometry.hidden;
  uint16_t* outputs = fc1 ? middle_of(call) : call.returned_row(0, 0);
  const auto* factors = reinterpret_cast<const float*>(share.weights + matrix.factors);
  const auto* biases = reinterpret_cast<const float*>(share.weights + matrix.biases);
  constexpr uint32_t kPairs = kUnitRows / 2;
  // A thread takes both octets of one row and token.
#pragma unroll 1
  for (uint32_t item = own_thread(); item < share.units * share.tokens * kPairs;
       item += kBlockThreads) {
    const auto pair = static_cast<int>(item % kPairs);
    const int unit = quotient(static_cast<int>(item / kPairs), share.tokens);
    const int token = static_cast<int>(item / kPairs) - unit * share.tokens;
    const int route = share.routes[token];
    const int slab = (share.first_unit + unit) / kSlabUnits;
    const int row =
        (share.first_unit + unit) % kSlabUnits * kUnitRows + pair / 8 * kWarpRows + pair % 8;
    const int last_team = quotient((unit + 1) * matrix.steps - 1, share.team_steps);
    float sums[2] = {};
#pragma unroll 1
    for (int team = quotient(unit * matrix.steps, share.team_steps); team <= last_team; ++team) {
      const float* own = &in_shared<Partial>(launch.partials)[unit + team][4 * pair + token / 2].x;
      sums[0] += own[token % 2];
      sums[1] += own[2 + token % 2];
    }
    const auto weight_if = [&](RouteWeighting when) {
      return fc1 && activation.weighting == when ? head.route_weights[route] : 1.0F;
    };
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const float factor = job.weight_layout.has_factors ? __ldg(factors + octet) : 1;
      const float bias =
          job.weight_layout.has_biases ? __ldg(biases + (slab * kSlabRows + row + 8 * octet)) : 0;
      sums[octet] = fmaf(sums[octet] * weight_if(RouteWeighting::kOnInput), factor, bias);
    }
    if (fc1) {
      if (activation.clamps) apply_clamp(activation.clamp, sums[0], sums[1]);
      with_activation(activation.kind, [&](auto apply) { apply(sums[0], sums[1]); });
    }
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const SlabRow own = SlabRow::of(row + 8 * octet);
      const int channel =
          fc1 ? fc1_channel_set(activation.is_gated(), slab, octet) * kFc1SlabChannels +
                    own.fc1_channel(kFormat)
              : slab * kSlabRows + own.fc2_channel();
      if (channel >= width || (octet == 1 && fc1 && activation.is_gated())) continue;
      outputs[route * width + channel] = static_cast<uint16_t>(
          ptx::to_bf16x2(sums[octet] * weight_if(RouteWeighting::kBeforeFc2), 0));
    }
  }
}

/// By the clerk warp. The last block to leave clears the counters.
MOE_EP_DEVICE void leave(const Call& call, const Routing& routing) {
  protocol::Counters& counters = call.counters();
  const bool is_last = __any_sync(
      kAllLanes,
      own_lane() == 0 && protocol::fetch_add_acq_rel(counters.combine_ticket, 1) + 1 == gridDim.x);
  if (own_lane() == 0) in_shared<Head>(0)->is_last = is_last;
  if (!is_last) return;
  __syncwarp();
  if (own_lane() < __popc(routing.leaders)) call.block_progress(own_lane()) = 0;
  if (own_lane() == 0) counters.tile_ticket = counters.combine_ticket = 0;
  if (protocol::holds(routing.leaders, own_lane()) && call.batch.served != nullptr) {
    protocol::add_relaxed(call.batch.served[routing.expert], __popc(routing.members));
  }
}

/// The last block sums the results. The others go through one piece for nobody, which fetches the
/// code for it.
MOE_EP_DEVICE void combine_alone(const Call& call) {
  const Head& head = *in_shared<Head>(0);
  const bool is_last = __any_sync(kAllLanes, head.is_last);
  const uint32_t failed = protocol::load_relaxed(call.failed());
  const int hidden = call.geometry.hidden;
  const int top_k = call.geometry.top_k;
  const int per_token = ceil_div(hidden, protocol::kCombineChannels);
#pragma unroll 1
  for (int piece = warp_id(); piece < (is_last ? call.batch.num_tokens * per_token : 1);
       piece += kWarps + 1) {
    const int token = quotient(piece, per_token);
    const int first = (piece - token * per_token) * protocol::kCombineChannels;
    const int route = (token * top_k + own_lane()) % kWarpThreads;
    LaneValues sums[kPieceLoads] = {};
    add_rows(sums, call.returned_row(0, 0) + first, hidden,
             head.routed >> token * top_k & kAllLanes >> (kWarpThreads - top_k), route,
             call.sends_route_weights ? 1 : head.route_weights[route]);
    if (is_last) store_piece(call, token, first, sums, failed == 0);
  }
}

template <class Steps>
__global__ void __launch_bounds__(kBlockThreads, 1)
    short_moe(const __grid_constant__ Launch launch) {
  const Call& call = launch.job.call;
  Head& head = *in_shared<Head>(0);
  const bool is_clerk = warp_id() == kWarps;
  const auto take_ticket = [&] {
    return own_lane() == 0 ? protocol::take_ticket(call.counters().tile_ticket) : 0;
  };
  int ticket = 0;
  Routing routing;
  if (is_clerk) {
    ticket = take_ticket();
    routing = Routing::read(launch);
    head.route_weights[own_lane()] = routing.weight;
    const uint32_t routed = __ballot_sync(kAllLanes, routing.expert != protocol::kNoSlot);
    if (own_lane() == 0) head.routed = routed;
  } else if (const auto byte = static_cast<int>(own_thread() * gridDim.x + blockIdx.x) * kLineBytes;
             byte < 2 * call.batch.num_tokens * call.geometry.hidden) {
    ptx::prefetch_to_l2(static_cast<const std::byte*>(call.batch.x) + byte);
  }
  Feeder<Steps> feeder;
#pragma unroll 1
  for (uint32_t turn = 0;; ++turn) {
    Share& share = head.shares[turn % 2];
    if (is_clerk) share.draw<Steps>(launch, routing, __shfl_sync(kAllLanes, ticket, 0));
    __syncthreads();
    if (turn > 0) {
      const Share& done = head.shares[1 - turn % 2];
      finish_share<Steps>(launch, done);
      __syncthreads();
      if (own_thread() == kClerk && done.phase == Phase::kFc1)
        protocol::publish_fc1(call, done.group);
    }
    if (__any_sync(kAllLanes, share.phase == Phase::kEnd)) break;
    open_share<Steps>(launch, share, feeder);
    if (is_clerk) {
      // By now every block that has started holds a ticket, so this takes none of theirs.
      ticket = take_ticket();
    } else {
      multiply_share<Steps>(launch, share, feeder);
    }
  }
  if (is_clerk) leave(call, routing);
  __syncthreads();
  combine_alone(call);
}

}  // namespace moe_ep::kernels::short_call
