// Lets the host see how far a stream has come, even inside a graph's replay.
#pragma once

#include <cstdint>

#include "moe_ep/tensor.h"

namespace moe_ep::transports::nccl {

/// Queues a store of `value` to `word`, which is mapped host memory.
void mark(uint32_t* word, uint32_t value, Stream stream);

}  // namespace moe_ep::transports::nccl
