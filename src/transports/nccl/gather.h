// Lets ranks that share nothing but an NCCL communicator find a place to meet.
#pragma once

#include <string>
#include <vector>

#include "moe_ep/world.h"

namespace moe_ep::transports {

/// Every rank's `text`, of under 512 bytes and with no NUL, in rank order. Collective over `comm`,
/// an `ncclComm_t` with the rank and size of `place`, whose store is not used.
[[nodiscard]] std::vector<std::string> gather_over_nccl(void* comm, const Bootstrap& place,
                                                        const std::string& text);

}  // namespace moe_ep::transports
