#include "world/agreement.h"

#include <algorithm>
#include <optional>
#include <sstream>

#include "core/text.h"

namespace moe_ep::world {
namespace {

// "16 on ranks 0, 2; 32 on rank 1", or nothing if all ranks have one value.
std::optional<std::string> describe_difference(const std::vector<std::string>& values) {
  std::vector<std::string> groups;
  for (auto value = values.begin(); value != values.end(); ++value) {
    if (std::ranges::find(values, *value) != value) continue;
    std::vector<size_t> ranks;
    for (size_t rank = 0; rank < values.size(); ++rank) {
      if (values[rank] == *value) ranks.push_back(rank);
    }
    groups.push_back(concat(*value, ranks.size() == 1 ? " on rank " : " on ranks ", join(ranks)));
  }
  if (groups.size() == 1) return std::nullopt;
  return join(groups, "; ");
}

}  // namespace

void require_same(Rendezvous& rendezvous, const Fields& fields) {
  std::string mine;
  for (const auto& field : fields) mine += field.second + '\n';

  std::vector<std::vector<std::string>> values(fields.size());
  for (const std::string& theirs : rendezvous.all_gather(mine, "its layer's geometry")) {
    std::istringstream lines(theirs);
    for (auto& by_rank : values) std::getline(lines, by_rank.emplace_back());
  }
  std::vector<std::string> differences;
  for (size_t field = 0; field < fields.size(); ++field) {
    if (const auto difference = describe_difference(values[field])) {
      differences.push_back(concat(fields[field].first, " is ", *difference, "."));
    }
  }
  if (!differences.empty()) {
    refuse("The ranks disagree: ", join(differences, " "),
           " Build the same layers, in the same order, on every rank.");
  }
}

void abandon(const Bootstrap& bootstrap, std::string_view reason) noexcept {
  try {
    Rendezvous::run(bootstrap, kAnyOperation,
                    [&](Rendezvous&) { throw ConfigError(std::string(reason)); });
  } catch (...) {  // NOLINT(bugprone-empty-catch): the caller already holds the error that matters.
  }
}

}  // namespace moe_ep::world
