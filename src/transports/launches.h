// The launches that all transports make. Only launches.cpp compiles these steps for the CPU.
#pragma once

#include "transports/launcher.h"
#include "transports/steps/sum.h"

namespace moe_ep::transports {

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
