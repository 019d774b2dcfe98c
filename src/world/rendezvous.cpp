#include "world/rendezvous.h"

#include <algorithm>
#include <cerrno>
#include <iomanip>
#include <numeric>
#include <random>

#include "core/text.h"
#include "world/waiting.h"

namespace moe_ep {
namespace world {

using Clock = std::chrono::steady_clock;

std::string random_token() {
  std::random_device source;
  std::ostringstream token;
  token << std::hex << std::setfill('0');
  for (int word = 0; word < 4; ++word) token << std::setw(8) << source();
  return token.str();
}

Clock::time_point deadline_after(double timeout_s) {
  constexpr double kForeverS = 1e9;  // 31 years; the clock overflows at 292.
  const std::chrono::duration<double> timeout(std::min(timeout_s, kForeverS));
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout);
}

void validate(const Bootstrap& bootstrap) {
  if (bootstrap.world_size < 1) {
    refuse("world_size is ", bootstrap.world_size, ". Pass the number of ranks, at least 1.");
  }
  if (bootstrap.rank < 0 || bootstrap.rank >= bootstrap.world_size) {
    refuse("rank is ", bootstrap.rank, ", but world_size is ", bootstrap.world_size,
           ". Pass a rank from 0 to ", bootstrap.world_size - 1, ".");
  }
  if (bootstrap.device && *bootstrap.device < 0) {
    refuse("device is ", *bootstrap.device, ". Pass a GPU's index, or leave it unset.");
  }
  if (!(bootstrap.timeout_s > 0)) {
    refuse("timeout_s is ", bootstrap.timeout_s, ". Pass a positive number of seconds.");
  }
  if (bootstrap.world_size > 1 && !bootstrap.store) {
    refuse("store is null, but world_size is ", bootstrap.world_size,
           ". Give every rank the same store, or start the ranks with run_ranks.");
  }
}

// A rank's record in the store holds its member id and how many operations it has begun. Only that
// rank writes it. The count gives each operation its own keys, with no state in this process.
Rendezvous::Rendezvous(Bootstrap bootstrap, std::string operation)
    : bootstrap_(std::move(bootstrap)), operation_(std::move(operation)) {
  validate(bootstrap_);
  if (!bootstrap_.store) {
    member_id_ = concat("alone/", bootstrap_.group);
    return;
  }
  const std::string group_key = concat("moe_ep/", bootstrap_.group, "/", world_size());
  const std::string record_key = concat(group_key, "/member/", rank());
  uint64_t begun = 0;
  if (const auto record = bootstrap_.store->get(record_key)) {
    std::istringstream(*record) >> member_id_ >> begun;
  } else {
    member_id_ = random_token();
  }
  bootstrap_.store->set(record_key, concat(member_id_, " ", begun + 1));
  prefix_ = concat(group_key, "/", begun, "/");
}

void Rendezvous::run(const Bootstrap& bootstrap, const std::string& operation,
                     const std::function<void(Rendezvous&)>& body) {
  Rendezvous rendezvous(bootstrap, operation);
  try {
    body(rendezvous);
    rendezvous.barrier("the end of this call");
  } catch (const std::exception& error) {
    rendezvous.announce_failure(error.what());
    throw;
  }
}

std::vector<std::string> Rendezvous::all_gather(const std::string& bytes,
                                                const std::string& awaited) {
  std::vector<std::string> values(world_size());
  values[rank()] = bytes;
  if (world_size() == 1) return values;

  const std::string step_key = concat(prefix_, step_++, "/");
  bootstrap_.store->set(concat(step_key, rank()), bytes);
  std::vector<int> missing;
  for (int peer = 0; peer < world_size(); ++peer) {
    if (peer != rank()) missing.push_back(peer);
  }
  wait_for(awaited, [&] {
    std::erase_if(missing, [&](int peer) {
      auto value = bootstrap_.store->get(concat(step_key, peer));
      if (value) values[peer] = *value;
      return value.has_value();
    });
    return missing;
  });
  return values;
}

void Rendezvous::barrier(const std::string& awaited) { std::ignore = all_gather("", awaited); }

void Rendezvous::wait_for(const std::string& awaited,
                          const std::function<std::vector<int>()>& missing) {
  const auto deadline = deadline_after(bootstrap_.timeout_s);
  std::optional<std::string> failure;
  for (Pauses pauses;;) {
    // A peer's failure counts only if a poll made after we saw it still comes up short. So ranks
    // that gather values and then all reject them each raise their own error, not an echo.
    const std::vector<int> silent = missing();
    if (silent.empty()) return;
    if (failure) throw TransportError(operation_, ECANCELED, *failure, kPeerFailed);
    failure = peer_failure();
    if (failure) continue;
    if (Clock::now() >= deadline) {
      throw TransportError(
          operation_, ETIMEDOUT,
          concat("rank ", rank(), " waited ", bootstrap_.timeout_s, " s for rank ",
                 join(silent, ", rank "), " to report ", awaited, ". Check that all ", world_size(),
                 " ranks are alive and make this call, with the same store and world_size, or "
                 "raise timeout_s."),
          kTimeout);
    }
    pauses.next();
  }
}

void Rendezvous::wait_for(const std::string& awaited, const DetachedCall& collective) {
  std::vector<int> peers(world_size());
  std::iota(peers.begin(), peers.end(), 0);
  std::erase(peers, rank());
  wait_for(awaited, [&] { return collective.has_ended() ? std::vector<int>() : peers; });
}

void Rendezvous::announce_failure(const std::string& message) const noexcept {
  if (world_size() == 1) return;
  try {
    if (peer_failure()) return;  // Keep the cause, not our echo of it.
    bootstrap_.store->set(prefix_ + "failed", concat("rank ", rank(), " raised: ", message));
  } catch (...) {  // NOLINT(bugprone-empty-catch): the error on its way out matters more.
  }
}

std::optional<std::string> Rendezvous::peer_failure() const {
  const auto thrower = bootstrap_.threads ? bootstrap_.threads->failed_rank() : std::nullopt;
  auto failure = bootstrap_.store->get(prefix_ + "failed");
  if (!failure && thrower) return concat("rank ", *thrower, " ended with an error.");
  return failure;
}

}  // namespace world

void barrier(const Bootstrap& bootstrap) {
  world::Rendezvous::run(bootstrap, "barrier", [](world::Rendezvous& /*rendezvous*/) {});
}

}  // namespace moe_ep
