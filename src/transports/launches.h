// The launches that all transports make.
#pragma once

#include "transports/launcher.h"
#include "transports/steps/sum.h"

namespace moe_ep::transports {

/// Calls `body.operator()<dtype>()`, for a dtype that `Sum` takes.
template <class Body>
void with_summable(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body.template operator()<DType::kBFloat16>();
  if (dtype == DType::kFloat16) return body.template operator()<DType::kFloat16>();
  body.template operator()<DType::kFloat32>();
}

/// Marks a batch that is too large for the block that counts it.
void launch_mark(const Launcher& launcher, const Round& round, Stream stream);

/// See `Send`.
void launch_send(const Launcher& launcher, const Round& round, const Blocks& to,
                 const Columns& columns, bool delivers, Stream stream);

/// See `Return`.
void launch_return(const Launcher& launcher, const Round& round, const Results& results,
                   const Blocks& to, size_t offset, bool as_records, Stream stream);

void launch_sum(const Launcher& launcher, const Round& round, const Results& results,
                const Sources& sources, Stream stream);

/// Pieces of received rows to size a grid for. Steps loop, so more are only slower.
[[nodiscard]] int64_t expected_pieces(const Round& round, int row_bytes);

}  // namespace moe_ep::transports
