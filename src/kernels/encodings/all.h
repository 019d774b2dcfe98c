// The list of encodings, from which the packer, the layer's choice, every back end's kernels and
// the build follow. See "Adding an encoding" in docs/kernel.md.
//
// An encoding has `kInfo`, an EncodingInfo, and a `Codec` as codecs/step.h describes it.
#pragma once

#include <type_traits>

#include "kernels/encodings/bf16.h"
#include "kernels/encodings/bf16_in_12_bits.h"
#include "kernels/encodings/bytes_to_bf16.h"
#include "kernels/encodings/fp8_blocks.h"
#include "kernels/encodings/int4_to_bf16.h"
#include "kernels/encodings/int4_to_fp8.h"
#include "kernels/encodings/mxfp4_to_bf16.h"
#include "kernels/encodings/mxfp4_to_fp8.h"
#include "kernels/encodings/nvfp4_to_bf16.h"
#include "kernels/encodings/uint4_to_bf16.h"

namespace moe_ep::kernels {

template <class... All>
struct EncodingList {};

/// A layer takes the first that holds its weights.
using Encodings = EncodingList<  //
    encodings::Bf16,             //
    encodings::E4m3Blocks,       //
    encodings::E5m2Blocks,       //
    encodings::Mxfp4ToBf16,      //
    encodings::Nvfp4ToBf16,      //
    encodings::Int4By128ToBf16,  //
    encodings::Int4By32ToBf16,   //
    encodings::Mxfp4ToFp8,       //
    encodings::Int4By128ToFp8,   //
    encodings::Uint4By64ToBf16,  //
    encodings::Uint4By32ToBf16,  //
    encodings::BytesToBf16,      //
    encodings::Bf16In12Bits>;

template <class Wanted>
inline constexpr Encoding kEncodingOf = []<class... All>(EncodingList<All...>) {
  uint8_t place = 0;
  (void)((std::is_same_v<All, Wanted> || (++place, false)) || ...);
  return Encoding{place};
}(Encodings{});

static_assert(kEncodingOf<encodings::Bf16> == Encoding::kBf16);

template <class Chosen>
inline constexpr bool kTakesFp8 = Chosen::kInfo.activations == ActivationFormat::kFp8;

template <class Chosen>
inline constexpr bool kIsExpanded = Chosen::kInfo.is_expanded;

template <class Chosen>
inline constexpr bool kHasPools = Chosen::kInfo.has_pools;

template <class Chosen>
inline constexpr bool kIsE5m2 = Chosen::kInfo.codes == DType::kFloat8E5M2;

/// Calls `body` with a value of the encoding's type.
template <class Body>
void with_encoding(Encoding encoding, Body body) {
  [&]<class... All>(EncodingList<All...>) {
    ((encoding == kEncodingOf<All> ? body(All{}) : void()), ...);
  }(Encodings{});
}

}  // namespace moe_ep::kernels
