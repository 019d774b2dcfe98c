// Checks that all ranks build the same thing.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "world/rendezvous.h"

namespace moe_ep::world {

/// Names, and values without spaces.
using Fields = std::vector<std::pair<const char*, std::string>>;

/// Collective. Throws ConfigError on every rank, naming the fields whose values differ.
void require_same(Rendezvous& rendezvous, const Fields& fields);

}  // namespace moe_ep::world
