// Builds the text of error messages.
#pragma once

#include <sstream>
#include <string>
#include <type_traits>

#include "moe_ep/config.h"
#include "moe_ep/errors.h"
#include "moe_ep/tensor.h"

namespace moe_ep {

/// Joins the items with `separator`, each as `concat` writes it.
template <class Range>
std::string join(const Range& items, const char* separator = ", ");

template <class Part>
void write_part(std::ostream& out, const Part& part) {
  if constexpr (std::is_same_v<Part, Shape>) {
    out << '[' << join(part) << ']';
  } else if constexpr (requires { name_of(part); }) {
    out << name_of(part);
  } else {
    out << part;
  }
}

/// Writes the parts one after another; shapes as "[2, 3]", and enums and devices by name.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (write_part(out, parts), ...);
  return out.str();
}

template <class Range>
std::string join(const Range& items, const char* separator) {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : separator, item);
  return text;
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw ConfigError(concat(parts...));
}

}  // namespace moe_ep
