target_sources(moe_ep_core PRIVATE api.cpp communicator.cpp gather.cpp wire.cpp)
if(MOE_EP_WITH_CUDA)
  target_sources(moe_ep_core PRIVATE mark.cu watchdog.cpp)
endif()
