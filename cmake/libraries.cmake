# Reads BUILD_NCCL_EP, BUILD_NIXL_EP and BUILD_NVEP, from CMake's variables or the environment.
#
# The transports load their libraries at run time, and compile without them. So the flags decide
# only whether a transport may load its library, and what a library's absence does to the build.

set(cuda_major 13)
if(MOE_EP_WITH_CUDA)
  set(cuda_major ${CUDAToolkit_VERSION_MAJOR})
endif()

# Sets `state` to "on", "off" or "unset".
function(read_flag flag state)
  set(text "$ENV{${flag}}")
  if(DEFINED ${flag})
    set(text "${${flag}}")
  endif()
  string(STRIP "${text}" value)
  string(TOLOWER "${value}" value)
  if(value STREQUAL "")
    set(${state} unset PARENT_SCOPE)
  elseif(value MATCHES "^(1|true|yes|on)$")
    set(${state} on PARENT_SCOPE)
  elseif(value MATCHES "^(0|false|no|off)$")
    set(${state} off PARENT_SCOPE)
  else()
    message(FATAL_ERROR "${flag} is \"${text}\". Set it to 1, true, yes or on; to 0, false, no or "
                        "off; or unset it.")
  endif()
endfunction()

# Sets `found` to the file, in a wheel of the build's Python or where the system's loader looks.
function(find_run_time_library found soname)
  if(NOT Python_EXECUTABLE)
    find_program(Python_EXECUTABLE python3 NO_CACHE)
  endif()
  # pip's isolated builds drop the environment's packages from sys.path, but not from sysconfig.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import sys, sysconfig; print(*sys.path, sysconfig.get_path('platlib'), sep=';')"
    OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_library(library_file ${soname} NO_CACHE PATH_SUFFIXES ${ARGN}
               HINTS ${python_path} ENV LD_LIBRARY_PATH ${CUDAToolkit_LIBRARY_DIR})
  set(${found} ${library_file} PARENT_SCOPE)
endfunction()

# Sets `<transport>_left_out_by` to the setting that switches the transport off, if one does.
function(decide_transport transport)
  cmake_parse_arguments(PARSE_ARGV 1 "" NEEDS_CUDA "FLAG;SONAME;PACKAGE" WHEEL_FOLDERS)
  read_flag(${_FLAG} state)
  read_flag(BUILD_NVEP fallback)
  set(left_out_by "")
  if(state STREQUAL "off")
    set(left_out_by ${_FLAG}=0)
  elseif(state STREQUAL "unset" AND fallback STREQUAL "off")
    set(left_out_by BUILD_NVEP=0)
  endif()
  set(${transport}_left_out_by "${left_out_by}" PARENT_SCOPE)
  if(left_out_by)
    message(STATUS "moe_ep: ${transport} is off (${left_out_by})")
    return()
  endif()

  if(_NEEDS_CUDA AND NOT MOE_EP_WITH_CUDA)
    set(lack "this build has no CUDA. To use it, rebuild with nvcc on PATH")
  else()
    find_run_time_library(found ${_SONAME} ${_WHEEL_FOLDERS})
    if(found)
      message(STATUS "moe_ep: ${transport} is on (${found})")
      return()
    endif()
    set(lack "${_SONAME} was not found. To use it, run `pip install ${_PACKAGE}`")
  endif()
  if(state STREQUAL "on")
    message(FATAL_ERROR "${_FLAG} asks for ${transport}, but ${lack}. Or unset ${_FLAG}.")
  endif()
  message(WARNING "moe_ep: ${transport} is not available: ${lack}. ${_FLAG}=0 silences this.")
endfunction()

decide_transport(nccl_ep FLAG BUILD_NCCL_EP SONAME libnccl.so.2 NEEDS_CUDA
                 PACKAGE nvidia-nccl-cu${cuda_major} WHEEL_FOLDERS nvidia/nccl/lib)
decide_transport(nixl_ep FLAG BUILD_NIXL_EP SONAME libnixl_capi.so PACKAGE nixl-cu${cuda_major}
                 WHEEL_FOLDERS .nixl_cu13.mesonpy.libs .nixl_cu12.mesonpy.libs)
