// Packs codes that expand to bf16.
#pragma once

#include "kernels/codecs/step.h"

namespace moe_ep::kernels {

/// `Format` is the encoding. It has its `Step` and `expand`, and their inverse: `kScaleChannels`,
/// `scale_code`, `kZeroCode` and `place`, which gives a code's bits in a word. Where a group's
/// codes depend on its scale, `read_group` fills them in and returns the scale's code. `group_of`
/// decodes a scale.
template <class Format>
struct ToBf16Codec : Format {
  using Step = typename Format::Step;

  static constexpr int kChannels = kLineBytes / 2;

  /// A word of scales has 16 bits for each octet, so this is also a row's count of those.
  static constexpr int kHalfWords = sizeof(typename Step::Scales) / sizeof(uint32_t) / 2;

  static constexpr int kScaleBits = 16 * kHalfWords * Format::kScaleChannels / kChannels;

  struct Row {
    uint8_t codes[kChannels];  ///< Exclusive-or the code of zero, so that `Row{}` is zeros.
    uint32_t scales[kHalfWords];
  };

  MOE_EP_HD static void read(const SourceRow& source, Row& row) {
    for (int first = 0; first < source.channels; first += Format::kScaleChannels) {
      const int bit = first / Format::kScaleChannels * kScaleBits;
      if constexpr (requires { &Format::read_group; }) {
        row.scales[bit / 16] |= Format::read_group(source, first, row.codes) << (bit % 16);
      } else if (const float scale = source.scale(first); scale != 0) {
        row.scales[bit / 16] |= Format::scale_code(scale, source.factor) << (bit % 16);
        for (int i = first; i < smaller(first + Format::kScaleChannels, source.channels); ++i) {
          row.codes[i] = static_cast<uint8_t>(source.code(i) ^ Format::kZeroCode);
        }
      }
    }
  }

  MOE_EP_HD static void write(const Row* rows, int thread, StepTarget to) {
    Step& step = *reinterpret_cast<Step*>(to.codes);
    const FragmentSeat seat{thread};
    typename Step::Scales scales{};
    MOE_EP_UNROLL
    for (int half = 0; half < 2; ++half) {
      typename Step::Codes words{};
      MOE_EP_UNROLL
      for (int index = 0; index < 4; ++index) {
        const Row& row = rows[seat.row(half, index % 2)];
        MOE_EP_UNROLL
        for (int depth = 0; depth < kStepDepths; ++depth) {
          const uint8_t* pair = row.codes + seat.channel(2, depth, index / 2);
          Step::word_of(words, depth, index) |= Format::place(pair[0] ^ Format::kZeroCode, index) |
                                                Format::place(pair[1] ^ Format::kZeroCode, index)
                                                    << 16;
        }
      }
      step.store(half, thread, words);
      MOE_EP_UNROLL
      for (int i = 0; i < kHalfWords; ++i) {
        scales.at[kHalfWords * half + i] =
            rows[seat.row(half, 0)].scales[i] | rows[seat.row(half, 1)].scales[i] << 16;
      }
    }
    if (thread % 4 == 0) step.scales[thread / 4] = scales;
  }

  template <class Emit>
  MOE_EP_HD static void expand(PackedStep from, int thread, Emit emit) {
    const Step& step = *reinterpret_cast<const Step*>(from.codes);
    const FragmentSeat seat{thread};
    for (int half = 0; half < 2; ++half) {
      const typename Step::Codes codes = step.load(half, thread);
      for (int depth = 0; depth < kStepDepths; ++depth) {
        seat.emit_bf16(Format::expand(codes.at[depth], step.scales[thread / 4], half, depth), half,
                       depth, emit);
      }
    }
  }

  static Group group(PackedStep from, int row, int channel)
    requires requires { &Format::group_of; }
  {
    const SlabRow place = SlabRow::of(row);
    const int bit = channel / Format::kScaleChannels * kScaleBits;
    const auto& scales =
        reinterpret_cast<const Step*>(from.codes)->scales[8 * place.warp + row % 8];
    const uint32_t word = scales.at[kHalfWords * place.half + bit / 16];
    return Format::group_of(word >> (16 * place.octet + bit % 16) & ((1U << kScaleBits) - 1));
  }

  MOE_EP_HD static float row_scale(PackedStep /*from*/, int /*row*/) { return 1; }
};

struct E2m1Codes {
  static constexpr uint32_t kZeroCode = 0;

  /// The bits of register `index`'s lower value.
  MOE_EP_HD static uint32_t place(uint32_t code, int index) {
    const uint32_t sign_bit = 0xdecfU >> (4 * index) & 15U;
    const uint32_t magnitude_bit = 0x9036U >> (4 * index) & 15U;
    return (code >> 3) << sign_bit | (code & 7U) << magnitude_bit;
  }
};

}  // namespace moe_ep::kernels
