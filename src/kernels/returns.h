// Returned rows in each format, and their sum as any back end can do it. See lanes.h for `Lanes`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/codes.h"
#include "kernels/job.h"
#include "kernels/sum.h"
#include "protocol/progress.h"

namespace moe_ep::kernels {

/// Calls `body(token, first_channel)` for this lane's runs of a piece. Every lane makes each call,
/// even past the row's end.
template <class Lanes, int kPieceChannels, class Body>
MOE_EP_HD void for_each_run(const protocol::Call& call, int index, Body body) {
  const protocol::Piece piece = protocol::piece_at<kPieceChannels>(call, index);
  const int end = smaller(call.geometry.hidden, piece.first_channel + kPieceChannels);
  MOE_EP_NO_UNROLL
  for (int first = piece.first_channel; first < end; first += Lanes::kCount * Lanes::kChannels) {
    body(piece.token, first + Lanes::index() * Lanes::kChannels);
  }
}

/// A row of `Layout::returns`. Runs begin at channel `first`, and stop at `end`.
struct ReturnedRow {
  CombineRounding format;
  std::byte* codes;
  std::byte* scales;

  MOE_EP_HD static ReturnedRow at(const protocol::Call& call, CombineRounding format, int owner,
                                  uint32_t index) {
    std::byte* row = call.returned_bytes(owner, index);
    return {format, row, row + call.layout.return_code_bytes};
  }

  /// That of a route which this rank computes.
  MOE_EP_HD static ReturnedRow of(const protocol::Call& call, CombineRounding format,
                                  protocol::Route route) {
    return at(call, format, route.rank(), call.return_index(call.rank, call.position(route)));
  }

  /// In a narrow format. All lanes make the call.
  template <class Lanes>
  MOE_EP_HD void store(Run<Lanes> run, int first, int end) const {
    if (format != CombineRounding::kNvfp4) {
      return Codes<Lanes>::of(as_dispatched(), run)
          .store(as_dispatched(), codes, scales, first, end);
    }
    int channel = first;
    run.template round_blocks<protocol::kNvfp4Channels>([&](float amax) {
      const float top = larger(amax, 1e-30F);  // Keeps the quotient finite for a block of zeros.
      if (channel < end && channel % protocol::kNvfp4Channels == 0) {
        step_of(channel) = quotient(top, formats::kE2m1Max);
      }
      channel += protocol::kNvfp4Channels;
      return [=](float value) { return quotient(value * formats::kE2m1Max, top); };
    });
    MOE_EP_UNROLL
    for (int i = 0; i < Lanes::kChannels; i += 8) {
      uint32_t word = 0;
      MOE_EP_UNROLL
      for (int j = 0; j < 8; ++j) word |= uint32_t{formats::to_e2m1(run.at[i + j])} << 4 * j;
      if (first + i < end) word_of(first + i) = word;
    }
  }

  template <class Lanes>
  [[nodiscard]] MOE_EP_HD Run<Lanes> load(int first, int end) const {
    if (format == CombineRounding::kNone) {
      return load_run<Lanes>(reinterpret_cast<const uint16_t*>(codes), first, end);
    }
    if (format != CombineRounding::kNvfp4) {
      return Codes<Lanes>::decode(as_dispatched(), codes, scales, first, end);
    }
    Run<Lanes> run{};
    run.map([&](float zero, int i) {
      if (first + i >= end) return zero;
      return formats::from_e2m1(word_of(first + i) >> i % 8 * 4 & 15U) * step_of(first + i);
    });
    return run;
  }

 private:
  [[nodiscard]] MOE_EP_HD DispatchFormat as_dispatched() const {
    return format == CombineRounding::kMxfp8 ? DispatchFormat::kMxfp8 : DispatchFormat::kFp8;
  }
  [[nodiscard]] MOE_EP_HD uint32_t& word_of(int channel) const {
    return reinterpret_cast<uint32_t*>(codes)[channel / 8];
  }
  [[nodiscard]] MOE_EP_HD float& step_of(int channel) const {
    return reinterpret_cast<float*>(scales)[channel / protocol::kNvfp4Channels];
  }
};

/// Sums a piece of the output, or fills it with NaN.
template <class Lanes>
MOE_EP_HD void combine_piece(const Job& job, int piece, protocol::Arrived arrived) {
  const protocol::Call& call = job.call;
  const int hidden = call.geometry.hidden;
  const int top_k = call.geometry.top_k;
  const uint32_t first_row = protocol::fetch_offset(call);
  for_each_run<Lanes, protocol::kCombineChannels>(call, piece, [&](int token, int first) {
    const auto owner_of = [&](int choice) { return protocol::rank_of(call, token, choice); };
    const auto choices_of = [&](auto is_wanted) {
      uint32_t choices = 0;
      MOE_EP_NO_UNROLL
      for (int k = 0; k < top_k; ++k) choices |= (is_wanted(owner_of(k)) ? 1U : 0U) << k;
      return choices;
    };
    const auto load = [&](int choice, bool is_routed) {
      if (!is_routed) return Run<Lanes>{};
      const uint32_t index =
          first_row + call.return_index(owner_of(choice), token * top_k + choice);
      return ReturnedRow::at(call, call.geometry.return_format, call.rank, index)
          .template load<Lanes>(first, hidden);
    };
    const auto weight_of = [&](int choice, bool is_routed) {
      return is_routed && !call.sends_route_weights
                 ? call.batch.topk_weights[token * top_k + choice]
                 : 1.0F;
    };
    const bool is_valid = arrived.valid && !protocol::has_bad_id(call, token);
    uint32_t left = choices_of(
        [&](int owner) { return is_valid && owner >= 0 && !comm::holds(arrived.missing, owner); });
    if (left == 0 && call.geometry.rows.are_received && !protocol::has_bad_id(call, token)) return;
    Run<Lanes> sum{};
    if (job.emulation.combine != CombineRounding::kFp8Grouped) {
      sum_routes<1>(sum.at, left, load, weight_of);
      left = 0;
    }
    MOE_EP_NO_UNROLL
    for (int choice = 0; left != 0; ++choice) {
      if (!comm::holds(left, choice)) continue;
      const uint32_t group = choices_of([&](int owner) { return owner == owner_of(choice); });
      Run<Lanes> message{};
      sum_routes<1>(message.at, group, load, weight_of);
      emulation::round_to_fp8_blocks(message);
      sum.map([&](float value, int i) { return value + message.at[i]; });
      left &= ~group;
    }
    if (!is_valid) sum.map([](float /*zero*/, int /*index*/) { return NAN; });
    store_run(sum,
              static_cast<uint16_t*>(call.batch.y) +
                  int64_t{protocol::row_of_token(call, token)} * hidden,
              first, hidden);
  });
}

}  // namespace moe_ep::kernels
