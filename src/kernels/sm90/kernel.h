// The fused kernel for Hopper. In CUDA builds only.
#pragma once

#include <memory>

#include "kernels/kernel.h"

namespace moe_ep::kernels::sm90 {

std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec);

}  // namespace moe_ep::kernels::sm90
