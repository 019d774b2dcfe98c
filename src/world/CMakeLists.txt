target_sources(moe_ep_core PRIVATE
  buffer.cpp file_exchange.cpp gate.cpp host_provider.cpp posix.cpp rendezvous.cpp stores.cpp
  symmetric_memory.cpp thread_group.cpp ../core/cuda_device.cpp)
if(MOE_EP_WITH_CUDA)
  target_sources(moe_ep_core PRIVATE cuda_provider.cpp ../core/cuda_driver.cpp)
endif()
