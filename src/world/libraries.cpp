#include "world/libraries.h"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <mutex>

#include "core/text.h"
#include "library_flags.h"

namespace moe_ep {
namespace {

#ifdef MOE_EP_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

struct Description {
  const char* name;
  const char* soname;
  const char* package;      ///< Less the major version of CUDA.
  const char* left_out_by;  ///< The build flag that switched it off, or empty.
  bool needs_cuda;
};

constexpr std::array<Description, 3> kDescriptions{{
    {"NCCL", "libnccl.so.2", "nvidia-nccl-cu", build::kNcclLeftOutBy, true},
    {"NIXL", "libnixl_capi.so", "nixl-cu", build::kNixlLeftOutBy, false},
    {"NVSHMEM", "libnvshmem_host.so.3", "nvidia-nvshmem-cu", "", true},
}};

const Description& description_of(Library library) {
  return kDescriptions.at(static_cast<size_t>(library));
}

template <class... Parts>
[[noreturn]] void unusable(Library library, const Parts&... cause) {
  const Description& description = description_of(library);
  throw NotBuiltError(concat(description.name, " ", cause..., ". Run `pip install --upgrade ",
                             world::package_of(library), "`; from C++, put the folder of ",
                             description.soname, " on LD_LIBRARY_PATH."));
}

std::string file_of(void* handle) {
  const link_map* map = nullptr;
  return dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "its file";
}

void* find(Library library, void* handle, const char* name) {
  void* address = dlsym(handle, name);
  if (address == nullptr) unusable(library, "in ", file_of(handle), " lacks the function ", name);
  return address;
}

/// With a leading space; empty for NIXL, whose C interface does not tell. Throws for an old one.
std::string checked_version(Library library, void* handle) {
  using Version = std::array<int, 3>;
  Version found{};
  Version oldest{};
  if (library == Library::kNccl) {
    int code = 0;
    reinterpret_cast<int (*)(int*)>(find(library, handle, "ncclGetVersion"))(&code);
    found = {code / 10000, code / 100 % 100, code % 100};
    oldest = {2, 28, 0};
  } else if (library == Library::kNvshmem) {
    auto& [major, minor, patch] = found;
    reinterpret_cast<void (*)(int*, int*, int*)>(
        find(library, handle, "nvshmemx_vendor_get_version_info"))(&major, &minor, &patch);
    oldest = {3, 4, 0};
  } else {
    std::ignore = find(library, handle, "nixl_capi_create_agent");
    return "";
  }
  if (found < oldest) {
    unusable(library, "in ", file_of(handle), " has version ", join(found, "."),
             ", but moe_ep needs ", join(oldest, "."), " or later");
  }
  return " " + join(found, ".");
}

void* load(Library library, const std::filesystem::path& file) {
  const Description& description = description_of(library);
  if (*description.left_out_by != '\0') {
    throw NotBuiltError(concat(description.name, " is left out: moe_ep was built with ",
                               description.left_out_by, ". Rebuild it without that, and run ",
                               "`pip install ", world::package_of(library), "`."));
  }
  if (description.needs_cuda && !kWithCuda) {
    throw NotBuiltError(concat(description.name, " needs CUDA, but moe_ep was built without it. ",
                               "Rebuild it with nvcc on PATH, and run `pip install ",
                               world::package_of(library), "`."));
  }
  // A borrowed communicator means something only to the copy of the library that made it.
  void* handle = dlopen(description.soname, RTLD_NOW | RTLD_NOLOAD);
  if (handle == nullptr) {
    handle = dlopen(file.empty() ? description.soname : file.c_str(), RTLD_NOW | RTLD_LOCAL);
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
  if (handle == nullptr) unusable(library, "cannot be loaded: ", dlerror());
  try {
    std::ignore = checked_version(library, handle);
  } catch (const NotBuiltError&) {
    dlclose(handle);
    throw;
  }
  return handle;
}

struct Loaded {
  std::mutex mutex;
  std::filesystem::path file;
  void* handle = nullptr;
};

Loaded& state_of(Library library) {
  static std::array<Loaded, kDescriptions.size()> states;
  return states.at(static_cast<size_t>(library));
}

/// A failure is not remembered: the caller may yet name a file.
void* handle_of(Library library) {
  auto& [mutex, file, handle] = state_of(library);
  const std::scoped_lock lock(mutex);
  if (handle == nullptr) handle = load(library, file);
  return handle;
}

}  // namespace

namespace world {

void* symbol(Library library, const char* name) { return find(library, handle_of(library), name); }

std::string package_of(Library library) {
  return concat(description_of(library).package, build::kCudaMajor);
}

}  // namespace world

LibraryStatus probe(Library library) {
  try {
    void* handle = handle_of(library);
    return {true, concat(description_of(library).name, checked_version(library, handle), " in ",
                         file_of(handle))};
  } catch (const NotBuiltError& error) {
    return {false, error.what()};
  }
}

void set_library_file(Library library, const std::filesystem::path& file) {
  const std::scoped_lock lock(state_of(library).mutex);
  state_of(library).file = file;
}

}  // namespace moe_ep
