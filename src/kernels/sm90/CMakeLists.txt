target_sources(moe_ep_core PRIVATE kernel.cu)

foreach(encoding kBf16 kE4m3Blocks kE5m2Blocks kMxfp4ToBf16 kNvfp4ToBf16 kInt4By32ToBf16
                 kInt4By128ToBf16 kMxfp4ToFp8 kInt4By128ToFp8)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${encoding}.cu)
  file(CONFIGURE OUTPUT ${source} CONTENT [[
#include "kernels/sm90/variants.cuh"
namespace moe_ep::kernels::sm90 {
template Variant variant_for<Encoding::@encoding@>();
}
]] @ONLY)
  target_sources(moe_ep_core PRIVATE ${source})
endforeach()
