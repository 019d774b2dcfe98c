target_sources(moe_ep_core PRIVATE convert.cpp format.cpp pack.cpp quantize.cpp)
if(MOE_EP_WITH_CUDA)
  target_sources(moe_ep_core PRIVATE for_each.cu)
endif()
