// File descriptors, system-call errors, and the process's surroundings.
#pragma once

#include <unistd.h>

#include <string>
#include <utility>

namespace moe_ep::world {

/// Throws TransportError for `error`, an errno value. `context` follows the system's message.
[[noreturn]] void throw_system_error(const char* function, int error,
                                     const std::string& context = "");

/// Returns `result`, unless it is negative: then throws for errno.
int check_posix(int result, const char* function);

/// The value of an environment variable; empty if it is not set.
[[nodiscard]] std::string environment(const char* name);

[[nodiscard]] std::string host_name();

/// An owned file descriptor.
class File {
 public:
  File() = default;
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File() {
    if (is_open()) close(descriptor_);
  }

  [[nodiscard]] bool is_open() const { return descriptor_ >= 0; }
  [[nodiscard]] int descriptor() const { return descriptor_; }

 private:
  int descriptor_ = -1;
};

}  // namespace moe_ep::world
