// Rows on their way to the experts, and results on their way back.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "kernels/cpu/line.h"
#include "kernels/cpu/steps.h"
#include "protocol/pull.h"

namespace moe_ep::kernels::cpu {

using protocol::Call;

void send_rows(const Job& job, protocol::Range pieces) {
  const Call& call = job.call;
  const bool fp8 = is_fp8(call);
  const int hidden = call.geometry.hidden;
  const int channels = Line::channels(fp8);
  for (int index = pieces.begin; index < pieces.end; ++index) {
    if (job.emulation.rewrites_rows()) {
      (fp8 ? emulation::send_fp8_blocks<OneLane> : emulation::send_rounded<OneLane>)(job, index);
      continue;
    }
    const protocol::Piece piece = protocol::piece_at<protocol::kSendChannels>(call, index);
    const int token = piece.token;
    const uint16_t* row = static_cast<const uint16_t*>(call.batch.x) + int64_t{token} * hidden;
    const int end = std::min(hidden, piece.first_channel + protocol::kSendChannels);
    float largest = 0;
    for (int first = piece.first_channel; first < end; first += channels) {
      if (call.has_spans && first % protocol::kSpanChannels == 0) {
        largest = 0;
        for (int i = first; i < std::min(end, first + protocol::kSpanChannels); ++i) {
          largest = std::fmax(largest, std::fabs(formats::from_bf16(row[i])));
        }
      }
      std::array<float, kLineBytes> values{};
      std::transform(row + first, row + std::min(end, first + channels), values.begin(),
                     formats::from_bf16);
      const Line line = Line::encode(fp8, std::span(values).first(channels), largest);
      const ptrdiff_t step = first / channels;
      emulation::for_each_owner(call, token, [&](int owner) {
        std::ranges::copy(line.bytes, call.sent_row(owner, token) + step * kLineBytes);
        if (fp8) call.sent_row_scales(owner, token)[step] = line.scale;
      });
    }
  }
}

void pull_rows(const Job& job, const protocol::Work& work, const protocol::Tile& block,
               protocol::Range tokens) {
  const Call& call = job.call;
  for (int token = tokens.begin; token < tokens.end; ++token) {
    const auto [codes, scales] = protocol::PulledRow::of(call, work, block, token);
    for (int line = 0; line < call.layout.row_lines; ++line) {
      Line::of_row(call, codes, scales, line).store(call, call.layout.pulled, block, token, line);
    }
  }
}

bool fetch_rows(const Call& call, uint32_t epoch, int worker) {
  bool found = false;
  for (protocol::Claim claim{worker, 0}; claim.index < call.layout.held.claims; ++claim.index) {
    const protocol::Post post = claim.look(call);
    if (post.bits == 0) continue;
    if (claim.is_wanted(call)) {
      const auto [from, to] = protocol::Fetch::of(call, claim.holder(call), post);
      std::copy_n(from, call.layout.return_bytes, to);
    }
    claim.settle(call, epoch, post);
    claim.release(call, 1);
    found = true;
  }
  return found;
}

void combine(const Job& job, protocol::Range pieces, protocol::Arrived arrived) {
  for (int index = pieces.begin; index < pieces.end; ++index) {
    combine_piece<OneLane>(job, index, arrived);
  }
}

}  // namespace moe_ep::kernels::cpu
