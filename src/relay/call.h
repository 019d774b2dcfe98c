// The order of the steps in a call across hosts.
#pragma once

#include <memory>

#include "kernels/kernel.h"
#include "relay/tables.h"
#include "transports/nixl/proxy.h"
#include "world/launch_gate.h"

namespace moe_ep::relay {

/// Runs calls of `whole` around the fused kernel of `host`, in whose workspace it is launched.
[[nodiscard]] std::unique_ptr<kernels::Kernel> make_kernel(const kernels::KernelSpec& whole,
                                                           const kernels::KernelSpec& host,
                                                           const Tables& tables,
                                                           transports::nixl::Proxy& proxy,
                                                           const world::LaunchGate& gate);

}  // namespace moe_ep::relay
