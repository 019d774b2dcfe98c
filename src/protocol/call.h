// Everything that the workers of one rank know about one call, and its buffers by type.
//
// A worker is a thread block on the GPU and a thread on the CPU. Steps that its threads share take
// a `Team`, which has:
//   index(), size()   this thread, of how many
//   sync()            a barrier that orders the team's memory accesses
//   share(value)      thread 0's value, in every thread
//   increment(count)  adds one to an int of the worker's own memory
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "comm/wait.h"
#include "core/host_device.h"
#include "protocol/geometry.h"
#include "protocol/layout.h"
#include "protocol/trace.h"

namespace moe_ep::protocol {

using namespace comm;

struct Range {
  int begin;
  int end;
};

/// Deals items to at most one ticket a worker. There is always a ticket, even for no items,
/// because finishing the last one is what raises a flag.
struct Split {
  int items = 0;
  int per_ticket = 1;
  int tickets = 0;

  MOE_EP_HD static Split of(int items, int multiple, int workers) {
    const int per_ticket = round_up(larger(ceil_div(items, workers), 1), multiple);
    return {items, per_ticket, larger(ceil_div(items, per_ticket), 1)};
  }
  [[nodiscard]] MOE_EP_HD Range range(int ticket) const {
    return {ticket * per_ticket, smaller(items, (ticket + 1) * per_ticket)};
  }
};

/// Groups of ids that one ticket sends, counts or lists, at least: one a thread on the GPU.
inline constexpr int kGroupsPerSend = 256;
inline constexpr int kGroupsPerCount = 96;
inline constexpr int kGroupsPerList = 32;

/// Tokens are sent in pieces of this many channels, a warp's work on the GPU.
inline constexpr int kSendChannels = 2048;
inline constexpr int kPiecesPerTicket = 8;

inline constexpr uint64_t kLocalWorkAllowanceNs = 600'000'000'000;

/// Row-major and dense; `x` and `y` are aligned to 16 bytes.
struct Batch {
  int num_tokens = 0;
  const void* x = nullptr;         ///< bf16 [T, H]
  const void* topk_ids = nullptr;  ///< int32 or int64 [T, K]
  bool ids_are_int64 = false;
  bool launches_early = false;          ///< See `MegaLayer::launch_early`.
  uint32_t layer = kFirstLayer;         ///< See comm/stamp.h.
  const float* topk_weights = nullptr;  ///< [T, K]
  void* y = nullptr;                    ///< bf16 [T, H]
  BadId* bad_id = nullptr;
  uint64_t timeout_ns = 0;
  Trace trace;
  const PlacementTable* placement = nullptr;
  uint64_t* served = nullptr;  ///< For each slot, the routes that it has computed. May be null.

  const void* x_scales = nullptr;  ///< If `x` holds codes: a row of scales for each of its rows.

  // For rows that have been received; see `RowSource`.
  int row_stride = 0;  ///< Of `x`, in bytes: a multiple of 64.
  const int32_t* row_counts =
      nullptr;  ///< `Received::counts`. With sorted rows, `num_tokens` is 0.
  /// With mapped rows: how many of `num_tokens` are in use, and then each one's row in `x` and `y`.
  /// With peers, that row must be the token's own number.
  const int32_t* row_map = nullptr;
  int likely_tokens = -1;  ///< With mapped rows, for the host's guesses. -1: `num_tokens`.

  [[nodiscard]] int guessed_tokens() const {
    return likely_tokens < 0 ? num_tokens : likely_tokens;
  }

  // Only an emulation reads these.
  int64_t x_scale_bytes = 0;
  const float* fc1_alpha = nullptr;  ///< [L], or null; the next two likewise.
  const float* fc2_alpha = nullptr;
  const float* fc1_norm_const = nullptr;
};

struct Call {
  Geometry geometry;
  int rank = 0;
  int local_experts = 0;
  uint32_t inverse_experts = 0;  ///< 2^31 / local_experts, rounded up.
  int workers = 0;
  bool sends_route_weights = false;
  bool stages_rows = false;  ///< Its tokens stay in its own memory, for its peers to pull.
  bool has_spans = false;    ///< See `kSpanChannels`.
  int first_sent_row = 0;
  Batch batch;
  uint64_t local_timeout_ns = 0;
  Split routing_sends;  ///< Of id groups.
  Split row_sends;      ///< Of pieces of tokens. No tickets when the rows are read in place.
  Split combines;       ///< Of pieces of tokens.
  Layout layout;
  Failure* failure = nullptr;
  std::byte* local = nullptr;
  MappedChannel channel;

  template <class T>
  [[nodiscard]] MOE_EP_HD T* local_at(size_t offset) const {
    return reinterpret_cast<T*>(local + offset);
  }

  [[nodiscard]] MOE_EP_HD Counters& counters() const { return *local_at<Counters>(0); }
  [[nodiscard]] MOE_EP_HD uint32_t& failed() const { return counters().failed; }
  [[nodiscard]] MOE_EP_HD uint32_t stamp() const { return batch.layer | counters().history; }
  [[nodiscard]] MOE_EP_HD int world_size() const { return geometry.world_size; }
  [[nodiscard]] MOE_EP_HD bool has_peers() const { return geometry.world_size > 1; }
  [[nodiscard]] MOE_EP_HD bool masks_ranks() const { return geometry.masks_ranks; }
  [[nodiscard]] MOE_EP_HD uint64_t masked() const { return masks_ranks() ? counters().masked : 0; }
  [[nodiscard]] MOE_EP_HD const int32_t* row_map() const { return batch.row_map; }
  [[nodiscard]] MOE_EP_HD bool narrows_returns() const {
    return geometry.return_format != CombineRounding::kNone;
  }
  [[nodiscard]] MOE_EP_HD int owner_of(uint32_t slot) const {
    return static_cast<int>(uint64_t{slot} * inverse_experts >> 31);
  }
  [[nodiscard]] MOE_EP_HD Tally& tally(int local_expert) const {
    const int index = local_expert * layout.tally_stride;
    return local_at<Tally>(layout.tallies)[index];
  }
  [[nodiscard]] MOE_EP_HD uint32_t& block_progress(int block) const {
    return local_at<uint32_t>(layout.block_progress)[block];
  }
  [[nodiscard]] MOE_EP_HD Route* list() const { return local_at<Route>(layout.list); }

  [[nodiscard]] MOE_EP_HD IdGroup* ids(int owner, int source, uint32_t epoch) const {
    const size_t set = (epoch & 1U) * geometry.world_size + source;
    return channel.window<IdGroup>(owner, layout.ids) + set * layout.id_groups;
  }
  [[nodiscard]] MOE_EP_HD float* route_weights(int owner, int source) const {
    return channel.window<float>(owner, layout.route_weights) +
           static_cast<size_t>(source) * geometry.max_tokens * geometry.top_k;
  }

  /// A route's place in its own rank's `topk_ids`.
  [[nodiscard]] MOE_EP_HD int position(Route route) const {
    return route.token() * geometry.top_k + route.choice();
  }
  /// The expert of one of this rank's own routes as the caller gave it, valid or not.
  [[nodiscard]] MOE_EP_HD int64_t given_id(int position) const {
    return batch.ids_are_int64 ? static_cast<const int64_t*>(batch.topk_ids)[position]
                               : static_cast<const int32_t*>(batch.topk_ids)[position];
  }
  [[nodiscard]] MOE_EP_HD bool is_expert(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(geometry.num_experts);
  }

  /// A pushed token's row, in the `rows` of every rank that it is sent to.
  [[nodiscard]] MOE_EP_HD int pushed_row(int source, int token) const {
    return source * layout.push_tokens + token;
  }
  /// A staged token's row, in those of its own rank.
  [[nodiscard]] MOE_EP_HD int staged_row(int token) const {
    return pushed_row(world_size(), token);
  }

  [[nodiscard]] MOE_EP_HD std::byte* row_at(int owner, int row) const {
    return channel.window<std::byte>(owner, layout.rows) +
           size_t{static_cast<uint32_t>(row)} * layout.row_stride;
  }
  [[nodiscard]] MOE_EP_HD float* row_scales_at(int owner, int row) const {
    return channel.window<float>(owner, layout.row_scales) +
           size_t{static_cast<uint32_t>(row)} * layout.scale_stride;
  }
  [[nodiscard]] MOE_EP_HD std::byte* sent_row(int owner, int token) const {
    return row_at(owner, first_sent_row + token);
  }
  [[nodiscard]] MOE_EP_HD float* sent_row_scales(int owner, int token) const {
    return row_scales_at(owner, first_sent_row + token);
  }
  [[nodiscard]] MOE_EP_HD const std::byte* received_rows() const {
    return layout.rows_in_place ? static_cast<const std::byte*>(batch.x)
                                : channel.window<std::byte>(rank, layout.rows);
  }
  [[nodiscard]] MOE_EP_HD const float* received_row_scales() const {
    return layout.rows_in_place ? static_cast<const float*>(batch.x_scales)
                                : channel.window<float>(rank, layout.row_scales);
  }
  /// Where `source` returns the result of a route, among the rows of the route's own rank.
  [[nodiscard]] MOE_EP_HD uint32_t return_index(int source, int position) const {
    return static_cast<uint32_t>(layout.returns_by_source ? position * world_size() + source
                                                          : position);
  }
  /// In any format: see kernels/returns.h.
  [[nodiscard]] MOE_EP_HD std::byte* returned_bytes(int owner, uint32_t index) const {
    return channel.window(owner, layout.returns) +
           size_t{index} * static_cast<uint32_t>(layout.return_bytes);
  }
  /// In bf16.
  [[nodiscard]] MOE_EP_HD uint16_t* returned_row(int owner, uint32_t index) const {
    return channel.window<uint16_t>(owner, layout.returns) +
           size_t{index} * static_cast<uint32_t>(geometry.hidden);
  }
};

/// The calls that a kernel has code for. Merely jumping over the code for masks and placements
/// costs a call of several ranks 2 µs, and 4-bit decode up to 3%.
enum class Reach : uint8_t {
  kAlone,   ///< Those of a lone rank,
  kPeers,   ///< of any ranks,
  kRemaps,  ///< and those with masks, placements, mapped rows or narrow returns too.
};

/// A call that answers at compile time what its kernel has no code for.
template <Reach kReach>
struct CallWithin : Call {
  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method)
  [[nodiscard]] MOE_EP_HD bool has_peers() const {
    return kReach != Reach::kAlone && Call::has_peers();
  }
  [[nodiscard]] MOE_EP_HD int world_size() const {
    return kReach == Reach::kAlone ? 1 : Call::world_size();
  }
  [[nodiscard]] MOE_EP_HD bool masks_ranks() const {
    return kReach == Reach::kRemaps && Call::masks_ranks();
  }
  [[nodiscard]] MOE_EP_HD uint64_t masked() const {
    return kReach == Reach::kRemaps ? Call::masked() : 0;
  }
  [[nodiscard]] MOE_EP_HD const int32_t* row_map() const {
    return kReach == Reach::kRemaps ? batch.row_map : nullptr;
  }
  [[nodiscard]] MOE_EP_HD bool narrows_returns() const {
    return kReach == Reach::kRemaps && Call::narrows_returns();
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)
};

template <Reach kReach>
MOE_EP_HD const CallWithin<kReach>& within(const Call& call) {
  return static_cast<const CallWithin<kReach>&>(call);  // NOLINT(*-static-cast-downcast)
}

/// The steps that involve peers take either.
template <class Type>
concept AnyCall = std::derived_from<Type, Call>;

MOE_EP_HD int tokens_in_use(const AnyCall auto& call) {
  return call.row_map() == nullptr ? call.batch.num_tokens : call.row_map()[0];
}

MOE_EP_HD bool may_hold_results(const AnyCall auto& call) {
  return call.masks_ranks() && call.layout.held.claims > 0;
}

/// Whether the rank fetches its results in this call. See hold.h.
MOE_EP_HD bool will_fetch(const AnyCall auto& call) {
  if (!may_hold_results(call)) return false;
  const int tokens = tokens_in_use(call);
  // With mapped rows, the host may stage what turn out to be few tokens.
  return tokens > call.layout.held.pushed_tokens || call.masked() != 0 ||
         (call.stages_rows && tokens > call.layout.light_tokens);
}

/// What the combine adds to each `return_index`.
MOE_EP_HD uint32_t fetch_offset(const AnyCall auto& call) {
  return will_fetch(call) ? call.layout.held.first_fetched * call.geometry.top_k : 0;
}

/// A count of mapped rows by which all ranks leave a call out, as if it had not been launched.
inline constexpr int32_t kSkipped = -1;

MOE_EP_HD bool is_skipped(const AnyCall auto& call) {
  return call.row_map() != nullptr && call.row_map()[0] == kSkipped;
}

/// One of the rank's own tokens, in `x` and `y`.
MOE_EP_HD int row_of_token(const AnyCall auto& call, int token) {
  return call.row_map() == nullptr ? token : call.row_map()[token + 1];
}

MOE_EP_HD Split split_combine(const Call& call, int tokens) {
  return Split::of(tokens * ceil_div(call.geometry.hidden, kCombineChannels), kPiecesPerTicket,
                   call.workers);
}

inline bool is_staged(const Layout& layout, int64_t tokens, int workers) {
  return tokens > layout.push_tokens ||
         (tokens > layout.light_tokens &&
          tokens * layout.row_bytes > int64_t{kPushBytesAWorker} * workers);
}

/// Fills in what follows from the geometry, the batch and the number of workers.
inline void derive_work(Call& call) {
  const Geometry& geometry = call.geometry;
  const int tokens = call.batch.num_tokens;
  call.local_experts = geometry.slots();
  static_assert(uint64_t{kMaxSlots} * kMaxSlots < uint64_t{1} << 31, "owner_of would be inexact");
  call.inverse_experts = ceil_div<uint32_t>(1U << 31, call.local_experts);
  if (geometry.rows.are_received) call.layout.row_stride = call.batch.row_stride;
  call.stages_rows = is_staged(call.layout, tokens, call.workers);
  call.first_sent_row = call.stages_rows ? call.staged_row(0) : call.pushed_row(call.rank, 0);
  // Local work stalls only behind a wait on a peer, whose earlier deadline names the cause. This
  // one is a last resort, and must outlast honest work however short the user's deadline is.
  call.local_timeout_ns = 3 * kMostTimeouts * call.batch.timeout_ns + kLocalWorkAllowanceNs;
  call.routing_sends =
      Split::of(ceil_div(tokens * geometry.top_k, kGroupRoutes), kGroupsPerSend, call.workers);
  call.row_sends = call.layout.rows_in_place
                       ? Split{}
                       : Split::of(tokens * ceil_div(geometry.hidden, kSendChannels),
                                   kPiecesPerTicket, call.workers);
  call.combines = split_combine(call, tokens);
}

/// A piece of a token: the channels from `first_channel` up to a piece's width or the row's end.
struct Piece {
  int token;
  int first_channel;
};

template <int kChannels>
MOE_EP_HD Piece piece_at(const Call& call, int index) {
  const int per_token = ceil_div(call.geometry.hidden, kChannels);
  return {index / per_token, index % per_token * kChannels};
}

}  // namespace moe_ep::protocol
