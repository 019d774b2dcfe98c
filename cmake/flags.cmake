# Warnings and sanitizers, for every target of this project.

# Designated initialisers that leave fields at their defaults are how options are passed here.
set(warnings -Wall -Wextra -Wno-missing-field-initializers)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings};-Wshadow>")
list(JOIN warnings "," host_warnings)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${host_warnings}>")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 warns falsely about `"literal" + std::string` (GCC bug 105329).
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>")
endif()
set(CMAKE_COMPILE_WARNING_AS_ERROR ${MOE_EP_WERROR})

if(MOE_EP_SANITIZE)
  set(sanitizer -fsanitize=${MOE_EP_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizer}>")
  add_link_options(-fsanitize=${MOE_EP_SANITIZE})
endif()
