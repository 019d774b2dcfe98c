// Each encoding's kernels. The build instantiates each encoding in a file of its own.
#pragma once

#include "kernels/encodings/all.h"
#include "kernels/fused/emulator.cuh"
#include "kernels/short/kernels.cuh"
#include "kernels/sm90/bf16.cuh"
#include "kernels/sm90/four_bit_bf16.cuh"
#include "kernels/sm90/four_bit_cached.cuh"
#include "kernels/sm90/four_bit_spans.cuh"
#include "kernels/sm90/fp8_blocks.cuh"
#include "kernels/sm90/twelve_bit_bf16.cuh"
#include "kernels/sm90/variant.h"

namespace moe_ep::kernels::sm90 {

// A lone rank with 128 experts just has room for four stages of bf16's largest blocks.
static_assert(sizeof(Control<Paired<Bf16>>) + sizeof(int) * protocol::WorkTables::size(1, 128) <=
              3 * kOperandAlignment);

// Any layer has room for the stages of a span.
using Spans = FourBitSpans<encodings::Mxfp4ToFp8>;
static_assert(sizeof(Control<Spans>) + sizeof(PullControl) + 2 * kOperandAlignment +
                  sizeof(int) *
                      protocol::WorkTables::size(protocol::kMaxRanks, protocol::kMaxExperts) +
                  BulkPuller<Spans>::kLeastBytes + BulkCopier<Spans>::kLeastBytes +
                  Spans::kSpanSteps *
                      (weight_bytes(sizeof(Fp8Step)) + Spans::kMostTokens * kLineBytes) <=
              227 * 1024);

/// The format that multiplies an encoding.
template <class Chosen, Storage kStorage, bool kPaired>
auto choose_format() {
  if constexpr (kHasPools<Chosen>) {
    return std::conditional_t<kPaired, Paired<TwelveBitBf16>, TwelveBitBf16>{};
  } else if constexpr (kIsExpanded<Chosen> && kTakesFp8<Chosen>) {
    return FourBitFp8<Chosen>{};
  } else if constexpr (kIsExpanded<Chosen>) {
    return FourBitBf16<Chosen>{};
  } else if constexpr (kTakesFp8<Chosen>) {
    return Fp8Block<kIsE5m2<Chosen>, kPaired, kStorage>{};
  } else {
    return std::conditional_t<kPaired, Paired<StoredIn<Bf16, kStorage>>,
                              StoredIn<Bf16, kStorage>>{};
  }
}

template <class Chosen, Storage kStorage = Storage::kPacked, bool kPaired = false>
using FormatFor = decltype(choose_format<Chosen, kStorage, kPaired>());

template <class Chosen, Storage kStorage>
Variant tuned(const KernelSpec& spec) {
  using Format = FormatFor<Chosen, kStorage>;
  if (spec.may_remap()) return variant_of<Format, Engine<Format>, NoEmulator, Reach::kRemaps>();
  if constexpr (kStorage == Storage::kColumns) {
    // In a short call, a warp's 16 rows of these would be runs of only 32 bytes.
    return spec.geometry.world_size > 1
               ? variant_of<Format, Engine<Format>, NoEmulator, Reach::kPeers>()
               : variant_of<Format, Engine<Format>, NoEmulator, Reach::kAlone>();
  } else {
    return short_call::variant_for<short_call::StepsFor<Chosen, kStorage>, Format, Engine<Format>>(
        spec);
  }
}

template <class Large>
void add_large(Variant& variant) {
  const Variant large = variant_of<Large, Engine<Large>, NoEmulator>();
  variant.large_entry = large.entry;
  variant.control_bytes = large.control_bytes;
  variant.most_tokens = large.most_tokens;
}

template <class Chosen, Storage kStorage>
Variant for_all_calls(const KernelSpec& spec) {
  Variant variant = tuned<Chosen, kStorage>(spec);
  // One kernel serves all large calls. Its control block is the larger.
  if constexpr (Chosen::kInfo.runs_in_pairs) {
    using InPairs = FormatFor<Chosen, kStorage, true>;
    const Variant paired = variant_of<InPairs, Engine<InPairs>, NoEmulator>();
    variant.paired_entry = paired.entry;
    variant.control_bytes = paired.control_bytes;
  } else if constexpr (kIsExpanded<Chosen> && !kTakesFp8<Chosen>) {
    add_large<LargeBlocks<FormatFor<Chosen>>>(variant);
  } else if constexpr (Chosen::kInfo.has_spans) {
    if (spec.has_spans()) add_large<FourBitSpans<Chosen>>(variant);
    // The caches of more ranks would push each other out of L2.
    if (spec.geometry.caches_weights && spec.sharers <= 2) {
      using Cached = FourBitCached<Chosen>;
      const Variant cached = variant_of<Cached, Engine<Cached>, NoEmulator>();
      variant.cached_entry = cached.entry;
      variant.control_bytes = cached.control_bytes;
    }
  }
  return variant;
}

/// The layer has refused what the encoding has no kernel for.
template <class Chosen>
Variant variant_for(const KernelSpec& spec) {
  if constexpr (Chosen::kInfo.has_emulation) {
    using Format =
        std::conditional_t<kTakesFp8<Chosen>, FormatFor<Chosen>, SmallBlocks<FormatFor<Chosen>>>;
    if (spec.emulation.any()) return variant_of<Format, Engine<Format>, Emulating<Format>>();
  }
  if constexpr (Chosen::kInfo.is_read_in_place) {
    if (spec.storage == Storage::kRows) return for_all_calls<Chosen, Storage::kRows>(spec);
    if constexpr (!kTakesFp8<Chosen>) {  // wgmma transposes only 16-bit operands.
      if (spec.storage == Storage::kColumns) return for_all_calls<Chosen, Storage::kColumns>(spec);
    }
  }
  return for_all_calls<Chosen, Storage::kPacked>(spec);
}

}  // namespace moe_ep::kernels::sm90
