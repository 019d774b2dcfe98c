#include "kernels/sm90/kernel.h"

#include <array>

#include "kernels/sm90/variant.h"

namespace moe_ep::kernels::sm90 {
namespace {

constexpr int kSharedBytes = 227 * 1024;

Variant variant_for(Encoding encoding) {
  using enum Encoding;
  constexpr std::array kVariants = {&sm90::variant_for<kBf16>,
                                    &sm90::variant_for<kE4m3Blocks>,
                                    &sm90::variant_for<kE5m2Blocks>,
                                    &sm90::variant_for<kMxfp4ToBf16>,
                                    &sm90::variant_for<kNvfp4ToBf16>,
                                    &sm90::variant_for<kInt4By32ToBf16>,
                                    &sm90::variant_for<kInt4By128ToBf16>,
                                    &sm90::variant_for<kMxfp4ToFp8>,
                                    &sm90::variant_for<kInt4By128ToFp8>};
  return kVariants.at(static_cast<size_t>(encoding))();
}

/// The layer has refused every other encoding.
Variant emulating_variant_for(Encoding encoding) {
  using enum Encoding;
  if (encoding == kBf16) return sm90::emulating_variant_for<kBf16>();
  if (encoding == kMxfp4ToBf16) return sm90::emulating_variant_for<kMxfp4ToBf16>();
  if (encoding == kNvfp4ToBf16) return sm90::emulating_variant_for<kNvfp4ToBf16>();
  return sm90::emulating_variant_for<kE4m3Blocks>();
}

}  // namespace

std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec) {
  const Variant variant =
      spec.emulation.any() ? emulating_variant_for(spec.encoding) : variant_for(spec.encoding);
  return fused::make_kernel(spec, variant, "sm90", kSharedBytes);
}

}  // namespace moe_ep::kernels::sm90
