// Calls into the libraries of moe_ep/libraries.h, whose headers the build does not need.
#pragma once

#include <string>

#include "moe_ep/libraries.h"

namespace moe_ep::world {

/// The address of a function of `library`, which is loaded on first use and never unloaded. Throws
/// NotBuiltError, naming the package to install, if either is missing.
[[nodiscard]] void* symbol(Library library, const char* name);

/// `symbol`, as a pointer to `Signature`.
template <class Signature>
[[nodiscard]] Signature* function(Library library, const char* name) {
  return reinterpret_cast<Signature*>(symbol(library, name));
}

/// The PyPI package that holds `library`, for this build's CUDA.
[[nodiscard]] std::string package_of(Library library);

}  // namespace moe_ep::world
