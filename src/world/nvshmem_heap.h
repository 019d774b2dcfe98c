// The table of peer pointers, filled from NVSHMEM's symmetric heap by host calls alone.
#pragma once

#include <vector>

#include "world/buffer.h"
#include "world/rendezvous.h"

namespace moe_ep::world {

/// Collective over ranks that are processes with GPUs. Every rank's block, as this rank addresses
/// it, zeroed on all of them as `request` asks.
///
/// Starts NVSHMEM unless the program has. A process has one NVSHMEM job, so every group must have
/// the same members. Freeing is collective too: it happens in the first call after all ranks have
/// dropped a block.
[[nodiscard]] std::vector<Buffer> allocate_on_nvshmem(Rendezvous& rendezvous,
                                                      const Allocation& request);

}  // namespace moe_ep::world
