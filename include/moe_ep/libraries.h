// The communication libraries that are loaded at run time, when first asked for.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace moe_ep {

enum class Library : uint8_t { kNccl, kNixl, kNvshmem };

struct LibraryStatus {
  bool available = false;
  std::string detail;  ///< Its version and file, or else the cause and the remedy.
};

/// Loads the library if it can. Never throws.
[[nodiscard]] LibraryStatus probe(Library library);

/// Names the file to load, unless the process has the library already. Without one, the system's
/// loader looks for it. The Python package names the files of installed wheels.
void set_library_file(Library library, const std::filesystem::path& file);

}  // namespace moe_ep
