// Each encoding's codec.
#pragma once

#include "kernels/codecs/operands.h"
#include "kernels/codecs/to_bf16.h"
#include "kernels/codecs/to_fp8.h"
#include "kernels/encoding.h"

namespace moe_ep::kernels {

/// Calls `body` with a value of the codec's type.
template <class Body>
void with_codec(Encoding encoding, Body body) {
  switch (encoding) {
    case Encoding::kBf16:
      return body(Bf16Codec{});
    case Encoding::kE4m3Blocks:
      return body(Fp8BlockCodec<formats::Number::kE4m3>{});
    case Encoding::kE5m2Blocks:
      return body(Fp8BlockCodec<formats::Number::kE5m2>{});
    case Encoding::kMxfp4ToBf16:
      return body(ToBf16Codec<Mxfp4Groups>{});
    case Encoding::kNvfp4ToBf16:
      return body(ToBf16Codec<Nvfp4Groups>{});
    case Encoding::kInt4By32ToBf16:
      return body(ToBf16Codec<Int4Groups<2>>{});
    case Encoding::kInt4By128ToBf16:
      return body(ToBf16Codec<Int4Groups<1>>{});
    case Encoding::kMxfp4ToFp8:
      return body(ToFp8Codec<Mxfp4Rows>{});
    case Encoding::kInt4By128ToFp8:
      return body(ToFp8Codec<Int4Rows>{});
  }
}

}  // namespace moe_ep::kernels
