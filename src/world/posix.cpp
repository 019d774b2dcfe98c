#include "world/posix.h"

#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <system_error>

#include "core/text.h"

namespace moe_ep::world {

void throw_system_error(const char* function, int error, const std::string& context) {
  const std::string message = std::generic_category().message(error);
  throw TransportError(function, error, context.empty() ? message : concat(message, ". ", context),
                       concat("errno ", error));
}

int check_posix(int result, const char* function) {
  if (result < 0) throw_system_error(function, errno);
  return result;
}

std::string environment(const char* name) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): as safe as any library that reads the environment.
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

}  // namespace moe_ep::world
