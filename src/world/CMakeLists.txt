target_sources(moe_ep_core PRIVATE
  agreement.cpp buffer.cpp file_exchange.cpp gate.cpp gpu_sharing.cpp host_provider.cpp hosts.cpp
  libraries.cpp mask_book.cpp nvshmem_heap.cpp posix.cpp rendezvous.cpp roster.cpp stores.cpp
  symmetric_memory.cpp thread_group.cpp waiting.cpp ../core/cuda_device.cpp)
if(MOE_EP_WITH_CUDA)
  target_sources(moe_ep_core PRIVATE cuda_provider.cpp ../core/cuda_driver.cpp)
endif()

# Only one file sees the build flags, so that changing one recompiles nothing else.
configure_file(library_flags.h.in library_flags.h @ONLY)
set_source_files_properties(libraries.cpp TARGET_DIRECTORY moe_ep_core
                            PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(moe_ep_core PUBLIC ${CMAKE_DL_LIBS})
