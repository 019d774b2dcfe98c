target_sources(moe_ep_core PRIVATE call.cpp plan.cpp relay.cpp survey.cpp)
if(MOE_EP_WITH_CUDA)
  target_sources(moe_ep_core PRIVATE steps.cu)
endif()
