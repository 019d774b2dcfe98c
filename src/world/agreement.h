// Makes all ranks build the same thing, or none.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "world/rendezvous.h"

namespace moe_ep::world {

/// Names, and values of one line.
using Fields = std::vector<std::pair<const char*, std::string>>;

/// Collective. Throws ConfigError on every rank, naming the fields whose values differ.
void require_same(Rendezvous& rendezvous, const Fields& fields);

/// Takes this rank's place in the group's next operation, so that the others throw with `reason`.
void abandon(const Bootstrap& bootstrap, std::string_view reason) noexcept;

}  // namespace moe_ep::world
