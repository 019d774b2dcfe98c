// bf16 in a little over 12 bits, exactly.
//
// A value keeps its low byte. Its high byte becomes a nibble: the sign, and three bits above a base
// that 64 channels of a row share. That spans 16 exponents, which one trained weight in 10,000
// falls short of. Where those channels hold a zero, the lowest two exponents make room for it.
//
// The 32 values that a thread holds with one that falls short keep their high bytes in a record
// instead. A step has room for a few records, and the rest lie in its slab's pool.
#pragma once

#include "kernels/codecs/step.h"

namespace moe_ep::kernels::encodings {

struct Bf16In12Bits {
  using Codec = Bf16In12Bits;

  /// Bytes of a thread's values in one half of a step. Word `2 * depth + octet` has that octet's
  /// two registers of that product.
  struct Bytes {
    Words<4> runs[2];

    [[nodiscard]] MOE_EP_HD uint32_t& at(int word) { return runs[word / 4].at[word % 4]; }
    [[nodiscard]] MOE_EP_HD uint32_t at(int word) const { return runs[word / 4].at[word % 4]; }
  };
  static_assert(sizeof(Bytes) == kRecordBytes);

  struct Step {
    static constexpr uint32_t kRecords = 4;

    /// By half, and then [run][thread]. Run 0 has a word of nibbles for each product, or else
    /// `kMark` and the number of a record. The others are the low bytes. Value i of an octet has
    /// its offset at bit `16 * octet + 4 * i`, and its sign at bit `8 * i + 7 - 4 * octet`.
    Words<4> codes[2][3 * kSlabThreads];
    Bytes records[kRecords];
    uint32_t bases[kSlabThreads / 4];  ///< [thread / 4], byte `2 * half + octet`
  };

  static constexpr EncodingInfo kInfo{.name = "bf16_12bit",
                                      .activations = ActivationFormat::kBf16,
                                      .formats = {WeightFormat::kBf16In12Bits},
                                      .rounded = {WeightFormat::kBf16In12Bits},
                                      .step_bytes = sizeof(Step),
                                      .is_expanded = true,
                                      .has_pools = true,
                                      .runs_in_pairs = true};

  static constexpr int kChannels = kLineBytes / 2;
  static constexpr uint32_t kMark = 0x90181809;
  static constexpr uint32_t kOffsets = 7;
  static constexpr uint32_t kHasNoZero = 0x80;  ///< In a base.

  struct Half {
    Bytes high;
    Bytes low;

    /// From the thread's three runs, `kApart` words from each other, and the step's `records`.
    ///
    /// `any(is_marked)` may say whether a neighbouring thread has a record too. `pool()` is the
    /// slab's. Whatever the runs hold, nothing beyond the records and the pool is read.
    template <int kApart, class Any, class PoolOf>
    MOE_EP_HD static Half of(const Words<4>* runs, uint32_t bases, int half, const Bytes* records,
                             Any any, PoolOf pool) {
      const Words<4> nibbles = runs[0];
      Half own{.low = {{runs[kApart], runs[ptrdiff_t{2} * kApart]}}};
      MOE_EP_UNROLL
      for (int octet = 0; octet < 2; ++octet) {
        // The high byte for each offset, but for its sign.
        const int row = 2 * half + octet;
        const uint32_t base = bits::permute(bases, 0, 0x1111 * row);
        const uint32_t lower = (base + 0x03020100) & bits::permute(bases, ~0U, 0x4448 + row);
        const uint32_t upper = base + 0x07060504;
        MOE_EP_UNROLL
        for (int depth = 0; depth < kStepDepths; ++depth) {
          const uint32_t word = nibbles.at[depth];
          const uint32_t offsets = word & kSelectorBits;
          own.high.at(2 * depth + octet) = bits::select(
              0x80808080, word << 4 * octet,
              bits::permute(lower, upper, octet == 0 ? offsets : bits::upper_half(offsets)));
        }
      }
      const bool is_marked = nibbles.at[0] == kMark;
      if (!any(is_marked)) return own;
      const uint32_t number = is_marked ? nibbles.at[1] : 0;
      const Pool<const std::byte> slabs = pool();
      const Bytes record =
          *(number < Step::kRecords ? records + number
                                    : reinterpret_cast<const Bytes*>(slabs.records) +
                                          smaller(number - Step::kRecords, slabs.size - 1));
      MOE_EP_UNROLL
      for (int word = 0; word < 2 * kStepDepths; ++word) {
        own.high.at(word) = is_marked ? record.at(word) : own.high.at(word);
      }
      return own;
    }
    template <class Any, class PoolOf>
    MOE_EP_HD static Half load(const Step& step, int half, int thread, Any any, PoolOf pool) {
      return of<kSlabThreads>(step.codes[half] + thread, step.bases[thread / 4], half, step.records,
                              any, pool);
    }
    MOE_EP_HD static Half load(PackedStep from, int half, int thread) {
      return load(
          *reinterpret_cast<const Step*>(from.codes), half, thread, [](bool own) { return own; },
          [&] { return from.pool; });
    }

    [[nodiscard]] MOE_EP_HD Fragment expand(int depth) const {
      Fragment values{};
      MOE_EP_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int word = 2 * depth + i % 2;
        values.at[i] = bits::permute(low.at(word), high.at(word), i < 2 ? 0x5140 : 0x7362);
      }
      return values;
    }
  };

  template <class Emit>
  MOE_EP_HD static void expand(PackedStep from, int thread, Emit emit) {
    for (int half = 0; half < 2; ++half) {
      const Half own = Half::load(from, half, thread);
      for (int depth = 0; depth < kStepDepths; ++depth) {
        FragmentSeat{thread}.emit_bf16(own.expand(depth), half, depth, emit);
      }
    }
  }

  MOE_EP_HD static float row_scale(PackedStep /*from*/, int /*row*/) { return 1; }

  struct Row {
    uint16_t values[kChannels];
    uint32_t base;
    bool has_zero;  ///< Or another value whose high byte is.

    /// Past `kOffsets` if there is none.
    [[nodiscard]] MOE_EP_HD uint32_t offset_of(uint32_t value) const {
      const uint32_t high = value >> 8 & 0x7fU;
      if (has_zero && high == 0) return 0;
      return has_zero && high == base ? kOffsets + 1 : high - base;
    }
  };

  /// Padding channels are zeros.
  MOE_EP_HD static void read(const SourceRow& source, Row& row) {
    uint32_t highest = kOffsets;
    for (int i = 0; i < kChannels; ++i) {
      if (i < source.channels) row.values[i] = formats::to_bf16(source.unscaled(i));
      const uint32_t high = row.values[i] >> 8 & 0x7fU;
      highest = larger(highest, high);
      row.has_zero |= high == 0;
    }
    row.base = highest - kOffsets;
  }

  /// A thread's part of one half, as it is to be stored.
  struct Packed {
    Half bytes{};
    Words<4> nibbles{};
    bool needs_record = false;

    MOE_EP_HD static Packed of(const Row* rows, int half, int thread) {
      const FragmentSeat seat{thread};
      Packed own;
      MOE_EP_UNROLL
      for (int i = 0; i < 8 * kStepDepths; ++i) {
        const int word = i / 4;
        const int shift = i % 4 * 8;
        const Row& row = rows[seat.row(half, word % 2)];
        const uint32_t value = row.values[seat.channel(2, word / 2, i / 2 % 2) + i % 2];
        own.bytes.low.at(word) |= (value & 0xffU) << shift;
        own.bytes.high.at(word) |= value >> 8 << shift;
        const uint32_t offset = row.offset_of(value);
        own.needs_record |= offset > kOffsets;
        own.nibbles.at[word / 2] |= (offset & kOffsets) << (word % 2 * 16 + i % 4 * 4) |
                                    value >> 15 << (shift + 7 - word % 2 * 4);
      }
      own.needs_record |= own.nibbles.at[0] == kMark;
      return own;
    }

    /// A record, if it needs one, is stored as `number`.
    MOE_EP_HD void store(const Row* rows, int half, int thread, uint32_t number,
                         StepTarget to) const {
      Step& step = *reinterpret_cast<Step*>(to.codes);
      step.codes[half][thread] = needs_record ? Words<4>{{kMark, number}} : nibbles;
      step.codes[half][kSlabThreads + thread] = bytes.low.runs[0];
      step.codes[half][2 * kSlabThreads + thread] = bytes.low.runs[1];
      if (needs_record && number < Step::kRecords) step.records[number] = bytes.high;
      if (needs_record && number >= Step::kRecords && number - Step::kRecords < to.pool.size) {
        reinterpret_cast<Bytes*>(to.pool.records)[number - Step::kRecords] = bytes.high;
      }
      if (half != 0 || thread % 4 != 0) return;
      uint32_t bases = 0;
      for (int i = 0; i < kThreadRows; ++i) {
        const Row& row = rows[FragmentSeat{thread}.row(i / 2, i % 2)];
        bases |= (row.base | (row.has_zero ? 0 : kHasNoZero)) << 8 * i;
      }
      step.bases[thread / 4] = bases;
    }
  };
};

}  // namespace moe_ep::kernels::encodings
