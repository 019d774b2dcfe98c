// The CPU back end: the GPU's protocol, schedule and weight layout, with a thread for each SM.
#pragma once

#include <memory>

#include "kernels/kernel.h"

namespace moe_ep::kernels::cpu {

std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec);

}  // namespace moe_ep::kernels::cpu
