// Host memory. Fresh pages are zero, and cost nothing until they are touched.
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <limits>

#include "core/text.h"
#include "world/provider.h"

namespace moe_ep::world {
namespace {

Buffer map_pages(size_t bytes, int flags, int descriptor) {
  void* address =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, descriptor, 0);
  if (address == MAP_FAILED) {
    const int error = errno;
    throw_system_error("mmap", error, concat("The request was for ", bytes, " bytes."));
  }
  return {static_cast<std::byte*>(address), [bytes](std::byte* pages) { munmap(pages, bytes); }};
}

class HostProvider final : public Provider {
 public:
  [[nodiscard]] size_t free_bytes() const override {
    size_t free = std::numeric_limits<size_t>::max();
    std::ifstream meminfo("/proc/meminfo");
    for (std::string word; meminfo >> word;) {
      if (size_t kib = 0; word == "MemAvailable:" && meminfo >> kib) {
        free = kib * 1024;
        break;
      }
    }
    // A container sees the whole host in meminfo. Its own limit is a number, or "max".
    if (size_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
      free = std::min(free, limit);
    }
    return free;
  }

  [[nodiscard]] Buffer allocate(const Allocation& request) const override {
    return allocate_mapped_host(request.bytes);
  }

  [[nodiscard]] Buffer allocate_mapped_host(size_t bytes) const override {
    return map_pages(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  }

  void zero(const Buffer& memory, const Allocation& request) const override {
    std::fill_n(memory.get(), request.zeroed, std::byte{0});
  }

  void reach_thread(const std::string& /*peer_id*/) const override {}

  // A memfd has no name in any file system, so even a killed rank leaves nothing behind.
  [[nodiscard]] SharedBlock allocate_shared(const Allocation& request) const override {
    File file(check_posix(memfd_create("moe_ep", MFD_CLOEXEC), "memfd_create"));
    check_posix(ftruncate(file.descriptor(), static_cast<off_t>(request.bytes)), "ftruncate");
    Buffer memory = map_pages(request.bytes, MAP_SHARED, file.descriptor());
    return {std::move(memory), std::move(file)};
  }

  [[nodiscard]] Buffer map_shared(const File& file, size_t bytes,
                                  const std::string& /*peer_id*/) const override {
    return map_pages(bytes, MAP_SHARED, file.descriptor());
  }
};

}  // namespace

std::unique_ptr<Provider> make_host_provider() { return std::make_unique<HostProvider>(); }

}  // namespace moe_ep::world
