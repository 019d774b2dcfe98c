// Where everything lies in a rank's workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "protocol/geometry.h"

namespace moe_ep::protocol {

/// Activations move in lines of this size: one row of a tensor-core operand.
inline constexpr int kLineBytes = 128;

/// Routes whose expert ids travel together.
inline constexpr int kGroupRoutes = 8;

/// Results are summed in pieces of this many channels. The GPU reads a whole one at a row's end
/// too.
inline constexpr int kCombineChannels = 512;

inline constexpr int kNvfp4Channels = 16;

/// Channels of an FP8 token that share a scale, in a call that `has_spans`. Each line repeats it.
inline constexpr int kSpanChannels = 512;

/// Bounds on a rank's workers, and on the tokens and channels of an fc2 tile.
inline constexpr int kMostWorkers = 256;
inline constexpr int kMostBlockTokens = 192;
inline constexpr int kMostFp8BlockTokens = 128;
inline constexpr int kTileChannels = 256;

/// Each of so many workers, a whole Hopper's, has outboxes for a few fc2 tiles on their way to a
/// link.
inline constexpr int kForwardingWorkers = 132;
inline constexpr int kOutboxes = 3;

/// No back end caps its token blocks below this, which bounds their number.
inline constexpr int kLeastBlockCapacity = 64;

/// The most rows in the ring that a large call's blocks pass through. See pull.h.
inline constexpr int kRingRows = 15360;

/// No tile starts before a push has ended, but a pull starts later, and its first tiles wait too.
/// At NVLink's published rate, these bytes for each SM should take about as long either way.
inline constexpr int kPushBytesAWorker = 16 * 1024;

/// Expanded weights are worth caching for so many blocks.
inline constexpr int kLeastCachedBlocks = 8;

/// An expert's weights are expanded once for each patch, so such a call takes large ones.
inline constexpr int kCachedPatchBlocks = 24;

/// The most ranks of a short call, and the most routes of each. See kernels/short/exchange.cuh.
inline constexpr int kMostShortRanks = 8;
inline constexpr int kOfferedRoutes = 16;

/// For a router that runs in a short call. With more tokens, its own launch is quicker. See
/// kernels/short/router.cuh.
inline constexpr int kMostShortExperts = 512;
inline constexpr int kMostRoutedTokens = 3;

/// With masks, how a rank's workers agree on whether a peer's flag came. A word counts those that
/// await the flag or have seen it, and only a count of 0 can become `kSilent`. So a worker that
/// sees the flag needs no further round trip.
struct Verdicts {
  static constexpr uint32_t kSilent = 1U << 30;

  uint32_t routing;
  uint32_t results;
  uint32_t overdue;  ///< Not zero: one worker's deadline has passed, so all stop waiting.
};

/// The queues between a rank and one peer. See hold.h.
struct QueueCounts {
  uint32_t posted;   ///< To the peer.
  uint32_t claimed;  ///< Of its posts here,
  uint32_t fetched;  ///< and settled.
};

/// Shared by the workers of one rank. The last worker to leave a call zeroes those from
/// `input_ticket` on.
struct Counters {
  uint32_t finished_epoch;
  uint32_t failed;
  uint64_t masked;          ///< The ranks that are left out from the start of a call,
  uint64_t silent;          ///< and with them those that have fallen silent in it.
  uint32_t has_placements;  ///< If not, no call reads its table, whose page would be a slow miss.
  uint32_t short_ticket;    ///< See kernels/short/scheduler_warp.cuh.
  uint32_t running;         ///< Launches under way. See `enter_workspace`.
  uint32_t history;         ///< See comm/stamp.h.
  uint32_t fetch_offset;    ///< The last call's, for the steps that follow its kernel.
  uint32_t input_ticket;
  uint32_t count_ticket;
  uint32_t list_ticket;
  uint32_t pull_ticket;
  uint32_t tile_ticket;
  uint32_t combine_ticket;
  // These are polled, so they keep off the tickets' cache line.
  alignas(128) uint32_t routing_sent;
  uint32_t rows_sent;
  uint32_t routes_counted;
  uint32_t lists_built;
  uint32_t tiles_done;
  alignas(128) Verdicts verdicts[kMaxRanks];
  QueueCounts queues[kMaxRanks];
  uint64_t deserted;  ///< The ranks whose receipts are no longer awaited.
};

/// One local expert's routes in this call.
struct Tally {
  uint32_t routes;
  uint32_t listed;
};

/// Expert ids as 16-bit halves.
struct alignas(16) IdGroup {
  uint32_t pairs[kGroupRoutes / 2];
};

/// One choice of one token of one rank. With sorted rows, `bits` is the index of a row instead.
struct Route {
  uint32_t bits;

  MOE_EP_HD static Route of(int rank, int token, int choice) {
    return {static_cast<uint32_t>(rank << 24 | token << 5 | choice)};
  }
  [[nodiscard]] MOE_EP_HD int rank() const { return static_cast<int>(bits >> 24); }
  [[nodiscard]] MOE_EP_HD int token() const { return static_cast<int>(bits >> 5 & 0x7ffffU); }
  [[nodiscard]] MOE_EP_HD int choice() const { return static_cast<int>(bits & 31U); }
};
// A route may also name a held or fetched row, past the rank's tokens.
static_assert(kMaxTopK <= 1 << 5 && kMaxTokensPerRank + 2 * kRingRows <= 1 << 19);

/// An expert's slots, repeated in turn.
struct Choices {
  static constexpr int kCount = kMaxRanks;

  uint16_t slots[kCount];
};

/// In a layer's own memory, since a CUDA graph freezes arguments. `Choices` for each expert follow.
struct alignas(sizeof(Choices)) PlacementTable {
  uint32_t in_use;
  uint32_t stale_slot;  ///< 1 + a slot that lacks its expert's weights, or 0.

  [[nodiscard]] MOE_EP_HD const Choices* choices() const {
    return reinterpret_cast<const Choices*>(this + 1);
  }
};

/// Blocks of tokens, swizzled as tensor cores read them. See `line_of`.
struct BlockBuffer {
  size_t codes = 0;
  size_t scales = 0;  ///< float per line, with FP8 activations.
  int lines = 0;      ///< Of a token.
};

/// A phase's part of the cache of expanded weights, in the local part. See cache.h.
struct WeightCache {
  size_t words = 0;  ///< uint32 [slots]
  size_t codes = 0;  ///< [slots] tiles' weights in FP8.
  int slots = 0;
  int lead_percent =
      0;  ///< Of the workers: how many tiles ahead of its own a tile expands weights.
};

/// What a layer has if it may hold results. See hold.h. R = `Layout::ring_rows`.
struct HeldResults {
  // In the shared part.
  size_t queues = 0;    ///< uint64 [W][M * K + 1], by holder.
  size_t receipts = 0;  ///< uint64 [W][R], by fetcher.
  size_t tags = 0;      ///< uint64 [R]

  // In the local part.
  size_t destinations = 0;  ///< Route [R]
  size_t places = 0;        ///< uint32 [kMostWorkers][claims]

  int claims = 0;  ///< Of a worker. 0 if the layer holds nothing.
  // `Layout::returns` has K rows a token: for these, then the ring, and then M from
  // `first_fetched`.
  int pushed_tokens = 0;
  int first_fetched = 0;
};

/// Byte offsets and strides. W ranks, M tokens a rank, K routes a token, P = `push_tokens`.
struct Layout {
  // The shared part opens with Mailbox[W].
  size_t offers = 0;         ///< uint64 [2][W][kOfferedRoutes], for short calls.
  size_t ids = 0;            ///< IdGroup [2][W][id_groups], by epoch parity and source.
  size_t route_weights = 0;  ///< float [W][M * K], by source.
  size_t rows = 0;           ///< Tokens, `row_stride` apart: [W][P] pushed, and then [M] staged.
  size_t row_scales = 0;     ///< float, `scale_stride` for each of those, with FP8 activations.
  size_t returns = 0;        ///< [M * K] rows: fc2's output for this rank's own routes.
                             ///< With masks, see `returns_by_source` and `held`.
  size_t shared_bytes = 0;

  // The local part opens with Counters.
  size_t tallies = 0;         ///< A Tally per local expert, `tally_stride` apart.
  size_t block_progress = 0;  ///< uint32 per token block: see progress.h.
  size_t list = 0;            ///< Route [W * M * K], in expert order.
  size_t outboxes = 0;  ///< bf16 [][outbox_rows][kTileChannels]. With narrow returns, one a worker.
  size_t row_map = 0;   ///< With mapped rows: see layer/row_map.h.
  BlockBuffer intermediate;  ///< fc1's output.
  BlockBuffer pulled;        ///< fc1's input, in a call that pulls.
  size_t local_bytes = 0;

  HeldResults held;
  WeightCache caches[2];  ///< By phase.

  /// Two sets of bf16: [short_routes][I], [short_tokens * K][H], and with peers
  /// [W][short_tokens][H], else a router's products in float. It is in the shared part if there
  /// are peers. See kernels/short/hand_over.cuh.
  size_t hand_over = 0;
  int hand_over_values = 0;  ///< Of a set.

  int id_groups = 0;
  int row_bytes = 0;
  int row_lines = 0;
  int row_stride = 0;
  int scale_stride = 0;
  int return_bytes = 0;  ///< Of a returned row: its codes, and then any scales.
  int return_code_bytes = 0;
  int outbox_rows = 0;
  int tally_stride = 0;
  int light_tokens = 0;        ///< A rank with no more always pushes them,
  int push_tokens = 0;         ///< and one with more than these always stages them.
  int unpulled_routes = 0;     ///< A rank that gets more pulls even pushed rows, for want of room.
  int pull_rows = 0;           ///< In a ticket; 0 if no call can pull.
  int ring_rows = 0;           ///< A call that gets more routes goes round the ring.
  int short_tokens = 0;        ///< The most that a rank may bring to a short call,
  int short_routes = 0;        ///< and the most that it may compute in one.
  bool rows_in_place = false;  ///< Tiles read the caller's tensor, as one rank with bf16 can.
  bool returns_by_source = false;  ///< `returns` is [M * K][W], for a small layer with masks.
};

Layout make_layout(const Geometry& geometry);

}  // namespace moe_ep::protocol
