find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# STABLE_ABI takes effect from Python 3.12 and CMake 3.26; else the module is for one version.
nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE
  bindings/dlpack.cpp
  bindings/faults.cpp
  bindings/fleet.cpp
  bindings/forecast.cpp
  bindings/layer.cpp
  bindings/libraries.cpp
  bindings/module.cpp
  bindings/records.cpp
  bindings/router.cpp
  bindings/split_layer.cpp
  bindings/weights.cpp
  bindings/world.cpp)
get_target_property(nanobind_library _core LINK_LIBRARIES)
target_compile_options(${nanobind_library} PRIVATE -w)  # Its sources are not ours to lint.
set_target_properties(_core PROPERTIES UNITY_BUILD ${MOE_EP_UNITY} UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_core PRIVATE moe_ep_internal)
# Keeps the static CUDA runtime private: torch loads another into the same process.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

install(TARGETS _core LIBRARY DESTINATION moe_ep)
