#include "world/posix.h"

#include <cerrno>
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

}  // namespace moe_ep::world
