# Decides MOE_EP_WITH_CUDA: on where a CUDA toolkit new enough for the kernels is found.
set(minimum_cuda 12.5)

if(NOT DEFINED MOE_EP_WITH_CUDA OR MOE_EP_WITH_CUDA)
  find_package(CUDAToolkit ${minimum_cuda} QUIET)
endif()
if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  set(cuda_usable ON)
else()
  set(cuda_usable OFF)
endif()
option(MOE_EP_WITH_CUDA "Build the GPU back end" ${cuda_usable})

if(NOT MOE_EP_WITH_CUDA)
  message(STATUS "moe_ep: CPU back end only (the GPU back end needs nvcc ${minimum_cuda} or later)")
  return()
endif()
if(NOT cuda_usable)
  message(FATAL_ERROR "MOE_EP_WITH_CUDA is ON, but nvcc ${minimum_cuda} or later was not found. "
                      "Put it on PATH, set CUDAToolkit_ROOT, or pass -DMOE_EP_WITH_CUDA=OFF.")
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
enable_language(CUDA)
message(STATUS "moe_ep: CPU and GPU back ends (CUDA ${CUDAToolkit_VERSION})")

# CMake 3.25.1 knows neither nvcc's C++20 flag nor architectures with a suffix.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_ARCHITECTURES OFF)
string(APPEND CMAKE_CUDA_FLAGS " -gencode arch=compute_90a,code=sm_90a")
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
