#include "transports/launches.h"

#include "transports/steps/move.h"
#include "transports/steps/send.h"

namespace moe_ep::transports {

void launch_mark(const Launcher& launcher, const Round& round, Stream stream) {
  if (round.tokens <= kMarkTokens) return;
  launcher.run(Mark{round}, stream, ceil_div(round.tokens, kMarkTokens));
}

void launch_send(const Launcher& launcher, const Round& round, const Blocks& to,
                 const Columns& columns, bool delivers, Stream stream) {
  const int64_t clearing = delivers ? warps_to_clear_routes(round) : 0;
  const auto launch = [&](const auto& step) {
    launcher.run_wide(step, stream, std::max(int64_t{round.tokens} * step.pieces(), clearing));
  };
  if (round.shape.format == DispatchFormat::kAsGiven) {
    launch(Send<false>{round, to, columns, delivers});
  } else {
    launch(Send<true>{round, to, columns, delivers});
  }
}

void launch_return(const Launcher& launcher, const Round& round, const Results& results,
                   const Blocks& to, size_t offset, bool as_records, Stream stream) {
  launcher.run_wide(Return{round, results, to, offset, as_records}, stream,
                    expected_pieces(round, results.row_bytes));
}

void launch_sum(const Launcher& launcher, const Round& round, const Results& results,
                const Sources& sources, Stream stream) {
  const int64_t pieces = int64_t{round.tokens} * ceil_div(results.row_bytes, kSumBytes);
  with_summable(results.dtype, [&]<DType kDtype>() {
    launcher.run_wide(Sum<kDtype>{round, results, sources}, stream, pieces);
  });
}

int64_t expected_pieces(const Round& round, int row_bytes) {
  const int ranks = round.shape.by_expert() ? 1 : round.shape.world_size;
  return int64_t{round.most_rows_sent()} * ranks * ceil_div(row_bytes, kPieceBytes);
}

}  // namespace moe_ep::transports
