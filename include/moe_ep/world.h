// Who the ranks are and how they meet.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "moe_ep/tensor.h"

namespace moe_ep {

/// Byte strings that all ranks can read and write. Ranks use it to meet, never during a forward.
/// Neither call waits for another rank: the library polls, and keeps the deadline itself. What a
/// call throws reaches the caller of the collective.
class Store {
 public:
  Store() = default;
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  virtual ~Store() = default;

  /// Replaces any earlier value.
  virtual void set(const std::string& key, const std::string& value) = 0;

  /// Empty while the key is not set.
  [[nodiscard]] virtual std::optional<std::string> get(const std::string& key) = 0;
};

/// For ranks that are threads of this process.
[[nodiscard]] std::shared_ptr<Store> make_memory_store();

/// For processes that all see `directory`. It is created if missing, and never removed. A later
/// start of the ranks may use it again.
[[nodiscard]] std::shared_ptr<Store> make_file_store(const std::filesystem::path& directory);

/// `TransportError::code_name()` when a rank stayed silent past the deadline.
inline constexpr const char* kTimeout = "TIMEOUT";
/// `TransportError::code_name()` when this rank only echoes another rank's error.
inline constexpr const char* kPeerFailed = "PEER_FAILED";
/// `TransportError::code_name()` when the ranks of a fleet made different calls.
inline constexpr const char* kMismatch = "MISMATCH";
/// `TransportError::code_name()` once Ctrl-C has ended a call of this rank or of a peer.
inline constexpr const char* kInterrupted = "INTERRUPTED";

class ThreadGroup;

/// One rank's place in its group. A plain value: everything that outlives a collective call is in
/// the store, so equal bootstraps are interchangeable.
struct Bootstrap {
  int world_size = 1;
  int rank = 0;
  std::shared_ptr<Store> store{};  ///< One rank needs none.
  std::string group{};             ///< Tells apart groups of one size that share a store.
  std::optional<int> device{};     ///< The index of this rank's GPU.
  Stream stream = nullptr;
  double timeout_s = 300;                  ///< Of each wait on the store.
  std::shared_ptr<ThreadGroup> threads{};  ///< Set by `ThreadGroup::create`.
  /// Ranks map each other's memory only if this is equal. Empty: MOE_EP_HOST, or else the machine.
  std::string host{};
};

/// Returns once every rank has called it. Throws TransportError, naming a rank that did not.
void barrier(const Bootstrap& bootstrap);

/// Calls `fn` on one new thread per rank. On a GPU each rank has a stream of its own, which is idle
/// on return. If ranks throw, rethrows the first error that is not an echo of another.
void run_ranks(const std::function<void(const Bootstrap&)>& fn, int world_size, Device device = {});

/// Ranks that are threads of this process: the parts of `run_ranks`, for callers with their own
/// threads. Each rank's thread calls `enter`, does its work, and calls `leave`.
class ThreadGroup {
 public:
  /// One bootstrap for each entry of `devices`. Waits for the work queued on those GPUs.
  [[nodiscard]] static std::vector<Bootstrap> create(std::span<const Device> devices);

  ThreadGroup(const ThreadGroup&) = delete;
  ThreadGroup& operator=(const ThreadGroup&) = delete;
  ~ThreadGroup();

  /// Binds `rank` to the calling thread and makes its GPU current.
  void enter(int rank);

  /// Ends the other ranks' host waits for `rank`, then waits for its stream. Pass `failed` if its
  /// work threw; `leave` then throws nothing.
  void leave(int rank, bool failed);

  /// From any thread: ends the ranks' waits on the host, with a TransportError.
  void interrupt();

  /// The first rank that left as failed.
  [[nodiscard]] std::optional<int> failed_rank() const;

  /// A host barrier that a layer passes before and after each launch on `stream`. Between the two,
  /// no rank frees memory or loads a kernel, which would stall behind a peer's waiting kernel.
  /// Returns false if a rank failed, left, or did not come within `timeout_s`. Returns true at once
  /// on the CPU, under graph capture, and on any thread but the rank's own. With
  /// `masks_ranks`, the ranks that came go on passing it without those that did not.
  bool pass_launch_gate(int rank, Stream stream, double timeout_s, bool masks_ranks = false);

  /// Forgets the gates that `rank` has passed, so that a group in which some rank missed a call is
  /// in step again. Every rank calls it between two collectives.
  void reset_launch_gate(int rank);

 private:
  struct State;
  explicit ThreadGroup(std::span<const Device> devices);

  std::unique_ptr<State> state_;
};

}  // namespace moe_ep
