// Collectives over a Store.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "moe_ep/world.h"
#include "world/roster.h"

namespace moe_ep::world {

class DetachedCall;

/// Throws ConfigError for a bad rank, size, device or timeout, or for several ranks and no store.
void validate(const Bootstrap& bootstrap);

/// For a rank that only throws, in place of whichever operation its peers make.
inline constexpr const char* kAnyOperation = "";

/// One collective operation of a group, such as building a layer. Every rank must run the same
/// operations in the same order, and within one, the same collectives. What an earlier start of the
/// ranks left in the store is ignored.
class Rendezvous {
 public:
  /// Calls `body`, then waits for all ranks. Ranks in different operations throw TransportError
  /// (kMismatch). If `body` throws on any rank, the others throw
  /// TransportError (kPeerFailed) with its message, and the group stays usable. So put validation
  /// inside `body`. `operation` is the `function()` of the errors.
  static void run(const Bootstrap& bootstrap, const std::string& operation,
                  const std::function<void(Rendezvous&)>& body);

  /// For collectives among `members` alone, this rank included, which it numbers from 0. Every rank
  /// calls it at the same point, each for its own part of the group. It must not outlive this.
  [[nodiscard]] Rendezvous among(std::vector<int> members);

  /// Every rank's `bytes`, in rank order. Past the deadline, throws TransportError (kTimeout) that
  /// names the silent ranks and `awaited`, a noun such as "its layer geometry".
  [[nodiscard]] std::vector<std::string> all_gather(const std::string& bytes,
                                                    const std::string& awaited);

  void barrier(const std::string& awaited);

  /// Calls `missing`, which lists the ranks still awaited, until it lists none. Ends early as
  /// `all_gather` does.
  void wait_for(const std::string& awaited, const std::function<std::vector<int>()>& missing);

  /// Likewise for another library's collective among several ranks. It does not tell which it
  /// awaits, so an error names all.
  void wait_for(const std::string& awaited, const DetachedCall& collective);

  /// Names this rank of this group: equal for all its operations, through whichever Bootstrap or
  /// Store object, and different for any other rank or group. A key for per-rank caches; ranks must
  /// still agree, by `all_gather`, that all of them hold an entry before they use it.
  [[nodiscard]] const std::string& member_id() const { return member_id_; }

  [[nodiscard]] const Bootstrap& bootstrap() const { return bootstrap_; }
  [[nodiscard]] int rank() const { return bootstrap_.rank; }
  [[nodiscard]] int world_size() const { return bootstrap_.world_size; }

 private:
  Rendezvous(Bootstrap bootstrap, std::string operation);
  Rendezvous(Rendezvous& whole, std::vector<int> members);
  [[nodiscard]] int in_whole(int rank) const { return whole_ == nullptr ? rank : members_[rank]; }
  void require_operation(int peer, const std::string& operation) const;
  void announce_failure(const std::string& message) noexcept;
  [[nodiscard]] std::optional<std::string> peer_failure(bool of_any_operation = false);
  [[noreturn]] void throw_timeout(const std::vector<int>& silent, const std::string& awaited) const;

  Bootstrap bootstrap_;
  std::string operation_;
  std::string member_id_;
  std::shared_ptr<Roster> roster_;  ///< Set if there is a store.
  std::string prefix_;
  int step_ = 0;
  Rendezvous* whole_ = nullptr;  ///< See `among`.
  std::vector<int> members_;
};

/// 128 random bits, in hexadecimal.
[[nodiscard]] std::string random_token();

/// A random token that names this process. A forked child has its own.
[[nodiscard]] const std::string& process_token();

/// The time `timeout_s` from now. Safe for any positive value, infinity included.
[[nodiscard]] std::chrono::steady_clock::time_point deadline_after(double timeout_s);

}  // namespace moe_ep::world
