#include "world/rendezvous.h"

#include <pthread.h>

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

namespace {

// How long a rank that throws before it has met its peers stays to show that it is of this start.
constexpr double kFarewellS = 5;

constexpr std::string_view kUnproven = " Before this rank came, or in an earlier start, ";

/// What a rank that threw leaves in the store.
struct Failure {
  int rank = -1;
  std::string nonce;
  std::string operation;
  std::string message;
};

std::optional<Failure> read_failure(const Bootstrap& bootstrap, const Roster& roster) {
  const std::optional<std::string> text = bootstrap.store->get(roster.prefix() + "failed");
  if (!text) return std::nullopt;
  Failure failure;
  std::istringstream words(*text);
  words >> failure.rank >> failure.nonce >> std::quoted(failure.operation) >> std::ws;
  if (!words || failure.rank < 0 || failure.rank >= bootstrap.world_size) return std::nullopt;
  std::getline(words, failure.message, '\0');
  return failure;
}

}  // namespace

std::string random_token() {
  std::random_device source;
  std::ostringstream token;
  token << std::hex << std::setfill('0');
  for (int word = 0; word < 4; ++word) token << std::setw(8) << source();
  return token.str();
}

const std::string& process_token() {
  // Never destroyed: a static object's destructor may yet call this.
  static std::string* const kToken = [] {
    pthread_atfork(nullptr, nullptr, [] { *kToken = random_token(); });
    return new std::string(random_token());
  }();
  return *kToken;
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

Rendezvous::Rendezvous(Bootstrap bootstrap, std::string operation)
    : bootstrap_(std::move(bootstrap)), operation_(std::move(operation)) {
  validate(bootstrap_);
  if (!bootstrap_.store) {
    member_id_ = concat("alone/", bootstrap_.group);
    return;
  }
  roster_ = std::make_shared<Roster>(bootstrap_);
  member_id_ = roster_->own_nonce();
  prefix_ = roster_->prefix();
}

Rendezvous::Rendezvous(Rendezvous& whole, std::vector<int> members)
    : bootstrap_(whole.bootstrap_),
      operation_(whole.operation_),
      member_id_(concat(whole.member_id_, "/", join(members, ","))),
      roster_(whole.roster_),
      prefix_(concat(whole.prefix_, whole.step_++, "/")),
      whole_(&whole),
      members_(std::move(members)) {
  bootstrap_.rank = static_cast<int>(std::ranges::find(members_, whole.rank()) - members_.begin());
  bootstrap_.world_size = static_cast<int>(members_.size());
  bootstrap_.threads = nullptr;  // Their launch gate is the whole group's.
}

Rendezvous Rendezvous::among(std::vector<int> members) { return {*this, std::move(members)}; }

void Rendezvous::require_operation(int peer, const std::string& operation) const {
  if (operation == operation_ || operation == kAnyOperation) return;
  throw TransportError(
      operation_, EPROTO,
      concat("rank ", peer, " called ", operation, " where rank ", rank(), " called ", operation_,
             ". Make the same collective calls, in the same order, on every rank."),
      kMismatch);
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
  bootstrap_.store->set(step_key + roster_->own_nonce(), concat(operation_, "\n", bytes));
  std::vector<int> missing;
  for (int peer = 0; peer < world_size(); ++peer) {
    if (peer != rank()) missing.push_back(peer);
  }
  wait_for(awaited, [&] {
    std::erase_if(missing, [&](int peer) {
      const auto nonce = roster_->nonce_of(in_whole(peer));
      const auto value = nonce ? bootstrap_.store->get(step_key + *nonce) : std::nullopt;
      if (!value) return false;
      const size_t end = value->find('\n');
      if (value->compare(0, end, operation_) != 0) roster_->publish();
      require_operation(peer, value->substr(0, end));
      values[peer] = value->substr(end + 1);
      return true;
    });
    roster_->publish();
    return missing;
  });
  return values;
}

void Rendezvous::barrier(const std::string& awaited) { std::ignore = all_gather("", awaited); }

void Rendezvous::wait_for(const std::string& awaited,
                          const std::function<std::vector<int>()>& missing) {
  if (whole_ != nullptr) {
    return whole_->wait_for(awaited, [&] {
      std::vector<int> ranks = missing();
      for (int& rank : ranks) rank = in_whole(rank);
      return ranks;
    });
  }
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
    if (Clock::now() >= deadline) throw_timeout(silent, awaited);
    pauses.next();
  }
}

void Rendezvous::throw_timeout(const std::vector<int>& silent, const std::string& awaited) const {
  const auto unproven = read_failure(bootstrap_, *roster_);
  throw TransportError(
      operation_, ETIMEDOUT,
      concat("rank ", rank(), " waited ", bootstrap_.timeout_s, " s for rank ",
             join(silent, ", rank "), " to report ", awaited, ". Check that all ", world_size(),
             " ranks are alive and make this call, with the same store and world_size, or "
             "raise timeout_s.",
             unproven ? concat(kUnproven, unproven->message) : ""),
      kTimeout);
}

void Rendezvous::wait_for(const std::string& awaited, const DetachedCall& collective) {
  std::vector<int> peers(world_size());
  std::iota(peers.begin(), peers.end(), 0);
  std::erase(peers, rank());
  wait_for(awaited, [&] { return collective.has_ended() ? std::vector<int>() : peers; });
}

void Rendezvous::announce_failure(const std::string& message) noexcept {
  if (world_size() == 1) return;
  try {
    if (!peer_failure(/*of_any_operation=*/true)) {  // Keep the cause, not our echo of it.
      // Without any quotation, which would otherwise grow with every failed start.
      bootstrap_.store->set(
          roster_->prefix() + "failed",
          concat(rank(), " ", roster_->own_nonce(), " ", std::quoted(operation_), " rank ", rank(),
                 " raised: ", message.substr(0, message.find(kUnproven))));
    }
    if (step_ > 0 || bootstrap_.threads) return;
    const auto deadline = deadline_after(std::min(kFarewellS, bootstrap_.timeout_s));
    for (Pauses pauses;; pauses.next()) {
      int met = 0;
      for (int peer = 0; peer < world_size(); ++peer) met += roster_->nonce_of(peer) ? 1 : 0;
      roster_->publish();
      if (met == world_size() || Clock::now() >= deadline) return;
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): the error on its way out matters more.
  }
}

std::optional<std::string> Rendezvous::peer_failure(bool of_any_operation) {
  const auto thrower = bootstrap_.threads ? bootstrap_.threads->failed_rank() : std::nullopt;
  if (const auto failure = read_failure(bootstrap_, *roster_)) {
    const bool is_of_this_start = roster_->nonce_of(failure->rank) == failure->nonce;
    roster_->publish();
    if (is_of_this_start && !of_any_operation) require_operation(failure->rank, failure->operation);
    if (is_of_this_start) return failure->message;
  }
  if (thrower) return concat("rank ", *thrower, " ended with an error.");
  return std::nullopt;
}

}  // namespace world

void barrier(const Bootstrap& bootstrap) {
  world::Rendezvous::run(bootstrap, "barrier", [](world::Rendezvous& /*rendezvous*/) {});
}

}  // namespace moe_ep
