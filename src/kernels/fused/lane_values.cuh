// A warp's view of a token: eight channels a lane, and the ids of its routes.
#pragma once

#include "kernels/fused/block.cuh"
#include "kernels/fused/epilogue.cuh"
#include "protocol/slots.h"

namespace moe_ep::kernels::fused {

inline constexpr int kLaneChannels = kChunkBytes / 2;
inline constexpr int kWarpChannels = kWarpThreads * kLaneChannels;

struct LaneValues {
  float values[kLaneChannels];

  /// Zeros if `kept` is 0 and not 1, at no cost.
  MOE_EP_DEVICE static LaneValues of(uint4 bf16, uint32_t kept = 1) {
    const uint32_t shift = kept << 16;
    const uint32_t mask = 0 - shift;
    const auto low = [&](uint32_t pair) { return __uint_as_float(pair * shift); };
    const auto high = [&](uint32_t pair) { return __uint_as_float(pair & mask); };
    return {{low(bf16.x), high(bf16.x), low(bf16.y), high(bf16.y), low(bf16.z), high(bf16.z),
             low(bf16.w), high(bf16.w)}};
  }
};

MOE_EP_DEVICE uint4 to_bf16x8(const float* values) {
  return {ptx::to_bf16x2(values[0], values[1]), ptx::to_bf16x2(values[2], values[3]),
          ptx::to_bf16x2(values[4], values[5]), ptx::to_bf16x2(values[6], values[7])};
}

/// In lane k, the id of a token's route k as the caller gave it. Checking it waits for the load, so
/// that is left until other loads are under way.
struct GivenId {
  uint32_t low = 0;
  uint32_t high = 0;

  MOE_EP_DEVICE static GivenId load(const Call& call, int position, bool wanted) {
    const bool wide = call.batch.ids_are_int64;
    const uint32_t* words =
        static_cast<const uint32_t*>(call.batch.topk_ids) + (position << (wide ? 1 : 0));
    return {ptx::load_if(words, wanted, protocol::kNoSlot),
            ptx::load_if(words + 1, wanted && wide)};
  }

  /// Whether it is neither an expert nor -1. Only for an id that was wanted.
  [[nodiscard]] MOE_EP_DEVICE bool is_bad(const Call& call) const {
    const bool unused = low == ~0U && high == (call.batch.ids_are_int64 ? ~0U : 0U);
    return !unused && !(high == 0 && call.is_expert(low));
  }
};

/// The local experts that the rank's first routes name, which are known before any peer's routing.
struct NamedExperts {
  uint32_t own;  ///< In the lanes that have one.
  uint32_t lanes;

  MOE_EP_DEVICE static NamedExperts read(const Call& call) {
    const bool routed = lane_id() < call.batch.num_tokens * call.geometry.top_k;
    const uint32_t own = (routed ? protocol::id_of(call, lane_id()) : protocol::kNoSlot) -
                         call.rank * call.local_experts;
    return {own, __ballot_sync(kAllLanes, own < static_cast<uint32_t>(call.local_experts))};
  }
};

/// In lane k, what serves that route.
MOE_EP_DEVICE uint32_t serving_slot(const Call& call, int token, GivenId given, bool remaps) {
  const uint32_t id = given.high == 0 && call.is_expert(given.low) ? given.low : protocol::kNoSlot;
  if (!remaps) return id;
  const uint32_t slot = protocol::remap(call, id, token * call.geometry.top_k + lane_id());
  __syncwarp();
  return slot;
}

/// The largest magnitude in a block of 128 channels, which half a warp holds.
MOE_EP_DEVICE float largest_in_block(uint4 bf16) {
  float largest = 0;
#pragma unroll
  for (const float value : LaneValues::of(bf16).values) largest = fmaxf(largest, fabsf(value));
#pragma unroll
  for (int distance = 1; distance < kWarpThreads / 2; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  return largest;
}

/// Of both half warps.
MOE_EP_DEVICE float largest_in_warp(float of_block) {
  return fmaxf(of_block, __shfl_xor_sync(kAllLanes, of_block, kWarpThreads / 2));
}

static_assert(protocol::kSpanChannels == 2 * kWarpChannels);

MOE_EP_DEVICE uint2 quantize(uint4 bf16, float scale) {
  const auto [values] = LaneValues::of(bf16);
  const Divisor divisor = Divisor::of(scale);
  return {to_e4m3x4(&values[0], divisor), to_e4m3x4(&values[4], divisor)};
}

}  // namespace moe_ep::kernels::fused
