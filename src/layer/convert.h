// Rewrites received rows in the form that an expert kernel reads. A step of
// transports/steps/block.h.
#pragma once

#include "kernels/emulation/rules.h"
#include "transports/steps/block.h"

namespace moe_ep::layer {

/// Each row in use goes to the row of its number in `to`, which are 2 * H bytes apart.
struct Convert {
  static constexpr int kThreads = transports::kWideThreads;

  enum class Target : uint8_t {
    kBf16,   ///< After any rounding that `rules` has for a layer's input.
    kFp8,    ///< With `to_scales`, as `DispatchFormat::kFp8`.
    kCodes,  ///< The e4m3 codes as they are.
  };

  transports::RowsInUse in_use;
  int hidden = 0;
  DispatchFormat format = DispatchFormat::kAsGiven;
  const std::byte* rows = nullptr;
  const std::byte* scales = nullptr;

  Target target = Target::kBf16;
  kernels::emulation::Rules rules;
  std::byte* to = nullptr;
  std::byte* to_scales = nullptr;

  [[nodiscard]] MOE_EP_HD int pieces() const {
    return ceil_div(2 * hidden, transports::kPieceBytes);
  }

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    int earlier = 0;
    transports::for_each_piece(
        block, in_use.groups, pieces(), [&](int group) { return in_use.next(group, earlier); },
        [&](transports::Segment segment, int /*group*/, int row, int piece) {
          convert<typename Block::Lanes>(segment.first_row + row, piece);
        });
  }

 private:
  [[nodiscard]] MOE_EP_HD size_t scale_row_bytes(DispatchFormat of) const {
    return static_cast<size_t>(ceil_div(hidden, transports::scale_channels(of))) *
           transports::scale_bytes(of);
  }

  template <class Lanes>
  MOE_EP_HD void convert(size_t row, int piece) const {
    constexpr int kChannels = transports::kPieceBytes / 2;
    std::byte* out = to + row * hidden * 2;
    if (target == Target::kCodes) {
      transports::Piece<Lanes, kChannels>::load(rows + row * hidden, piece, hidden)
          .store(out, piece, hidden);
      return;
    }
    const int end = smaller(hidden, (piece + 1) * kChannels);
    for (int start = piece * kChannels; start < end; start += Lanes::kCount * Lanes::kChannels) {
      const int first = start + Lanes::index() * Lanes::kChannels;
      kernels::Run<Lanes> run =
          format == DispatchFormat::kAsGiven
              ? kernels::load_run<Lanes>(reinterpret_cast<const uint16_t*>(rows) + row * hidden,
                                         first, hidden)
              : transports::Codes<Lanes>::decode(format, rows + row * hidden,
                                                 scales + row * scale_row_bytes(format), first,
                                                 hidden);
      if (target == Target::kFp8) {
        constexpr DispatchFormat kFp8 = DispatchFormat::kFp8;
        transports::Codes<Lanes>::of(kFp8, run).store(
            kFp8, out, to_scales + row * scale_row_bytes(kFp8), first, hidden);
        continue;
      }
      if (rules.rounds_activations()) {
        round_activations(rules, rules.fc1_input_scale, rules.input_norm_const, run);
      }
      kernels::store_run(run, out, first, hidden);
    }
  }
};

}  // namespace moe_ep::layer
