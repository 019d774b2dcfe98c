target_sources(moe_ep_core PRIVATE kernel.cpp)

function(instantiate function)
  foreach(encoding IN LISTS ARGN)
    set(source ${CMAKE_CURRENT_BINARY_DIR}/${function}_${encoding}.cu)
    file(CONFIGURE OUTPUT ${source} CONTENT [[
#include "kernels/sm90/variants.cuh"
namespace moe_ep::kernels::sm90 {
template Variant @function@<Encoding::@encoding@>();
}
]] @ONLY)
    target_sources(moe_ep_core PRIVATE ${source})
  endforeach()
endfunction()

instantiate(variant_for kBf16 kE4m3Blocks kE5m2Blocks kMxfp4ToBf16 kNvfp4ToBf16 kInt4By32ToBf16
            kInt4By128ToBf16 kMxfp4ToFp8 kInt4By128ToFp8)
instantiate(emulating_variant_for kBf16 kE4m3Blocks kMxfp4ToBf16 kNvfp4ToBf16)
