#include "kernels/sm90/kernel.h"

#include "kernels/encodings/all.h"
#include "kernels/sm90/variant.h"

namespace moe_ep::kernels::sm90 {

std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec) {
  constexpr int kSharedBytes = 227 * 1024;
  Variant variant{};
  with_encoding(spec.encoding, [&]<class Chosen>(Chosen) { variant = variant_for<Chosen>(spec); });
  return fused::make_kernel(spec, variant, "sm90", kSharedBytes);
}

}  // namespace moe_ep::kernels::sm90
