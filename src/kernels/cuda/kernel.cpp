#include "kernels/cuda/kernel.h"

#include "kernels/cuda/variant.h"

namespace moe_ep::kernels::cuda {

std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec) {
  using enum Instance;
  auto variant = spec.emulation.any() ? &variant_for<kEmulatingBf16> : &variant_for<kBf16>;
  if (spec.geometry.activation_format == ActivationFormat::kFp8) variant = &variant_for<kFp8>;
  return fused::make_kernel(spec, variant(), "portable", kSharedBytes);
}

}  // namespace moe_ep::kernels::cuda
