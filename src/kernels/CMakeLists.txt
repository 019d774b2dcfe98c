target_sources(moe_ep_core PRIVATE kernel.cpp pack.cpp cpu/kernel.cpp cpu/steps.cpp)
if(MOE_EP_WITH_CUDA)
  target_sources(moe_ep_core PRIVATE pack.cu sm90/kernel.cu sm90/bf16.cu sm90/fp8_block.cu)
endif()
