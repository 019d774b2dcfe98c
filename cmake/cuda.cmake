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
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

set(known_architectures 80 89)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND known_architectures 100 120)
endif()
if(DEFINED ENV{MOE_EP_CUDA_ARCHITECTURES})
  set(known_architectures "$ENV{MOE_EP_CUDA_ARCHITECTURES}")
endif()
set(MOE_EP_CUDA_ARCHITECTURES "${known_architectures}" CACHE STRING
    "GPUs besides Hopper that get machine code. The driver compiles PTX for any other")

# Every GPU but Hopper gets code that is assembled from one compute_80 PTX.
function(set_cuda_architectures)
  get_target_property(sources moe_ep_core SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  set(hopper -gencode=arch=compute_90a,code=sm_90a)
  list(TRANSFORM MOE_EP_CUDA_ARCHITECTURES PREPEND -gencode=arch=compute_80,code=sm_
       OUTPUT_VARIABLE portable)
  list(APPEND portable -gencode=arch=compute_80,code=compute_80)
  # Machine code for sm_80 runs on its whole family.
  list(TRANSFORM portable REPLACE "sm_8.$" sm_80 OUTPUT_VARIABLE families)
  list(REMOVE_DUPLICATES families)
  foreach(source IN LISTS sources)
    if(source MATCHES "/kernels/sm90/[^/]*$")
      set(flags ${hopper})
    elseif(source MATCHES "/kernels/cuda/[^/]*$")
      set(flags ${portable}) # None for Hopper, which thus tests the PTX.
    elseif(source MATCHES "/kernels/pack\\.cu$")
      # A second PTX would take 20 s to compile, and gain nothing.
      set(flags ${families} -gencode=arch=compute_80,code=sm_90)
    else()
      set(flags ${families} ${hopper})
    endif()
    set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS ${flags})
  endforeach()
endfunction()
cmake_language(DEFER CALL set_cuda_architectures)
