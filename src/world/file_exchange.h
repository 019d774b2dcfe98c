// Passes file descriptors among the processes of one host.
#pragma once

#include <vector>

#include "world/posix.h"
#include "world/rendezvous.h"

namespace moe_ep::world {

/// Collective. Gives `file` to every peer, and returns theirs by rank; our own entry is not open.
/// Files pass only between processes of one user.
[[nodiscard]] std::vector<File> exchange_files(Rendezvous& rendezvous, const File& file);

}  // namespace moe_ep::world
