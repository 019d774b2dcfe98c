// What the steps of a dispatch and its combine know, on either device. Letters are as in fleet.h,
// and C is the capacity.
//
// A token goes, once, to each of its buckets: its experts in the expert-major layout, and their
// ranks in the others. A choice is one of a token's top-k positions.
#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/report.h"
#include "comm/stamp.h"
#include "core/host_device.h"
#include "formats/numbers.h"
#include "kernels/codes.h"
#include "moe_ep/fleet.h"
#include "protocol/geometry.h"

namespace moe_ep::transports {

/// Rows are whole chunks, and aligned to one.
struct alignas(16) Chunk {
  uint32_t words[4];
};
inline constexpr int kChunkBytes = sizeof(Chunk);

/// Rows of one bucket from one source, or of any other run.
struct Segment {
  int first_row;
  int rows;
};

/// In place of the bucket of an id that is neither an expert nor -1. Its token's output is NaN.
inline constexpr int kBadBucket = -2;

/// The sizes that a fleet's ranks agree on.
struct FleetShape {
  int world_size = 1;
  int capacity = 1;
  int num_experts = 0;
  int max_tokens = 0;
  int hidden = 0;
  int row_room = 0;  ///< Bytes.
  DispatchLayout layout = DispatchLayout::kExpertMajor;
  DispatchFormat format = DispatchFormat::kAsGiven;

  bool operator==(const FleetShape&) const = default;

  [[nodiscard]] MOE_EP_HD bool by_expert() const { return layout == DispatchLayout::kExpertMajor; }
  [[nodiscard]] MOE_EP_HD int local_experts() const { return num_experts / capacity; }
  [[nodiscard]] MOE_EP_HD int local_buckets() const { return by_expert() ? local_experts() : 1; }
  [[nodiscard]] MOE_EP_HD int buckets() const { return world_size * local_buckets(); }
  [[nodiscard]] MOE_EP_HD int bucket_rows() const { return capacity * max_tokens; }
  [[nodiscard]] MOE_EP_HD int rows() const { return local_buckets() * bucket_rows(); }
  [[nodiscard]] MOE_EP_HD int counts() const { return by_expert() ? local_experts() : capacity; }

  /// -1 for an unused choice, and for an expert that no rank holds.
  [[nodiscard]] MOE_EP_HD int bucket_of(int64_t id) const {
    const int held = world_size * local_experts();
    if (id < -1 || id >= num_experts) return kBadBucket;
    if (id < 0 || id >= held) return -1;
    return static_cast<int>(id) / (by_expert() ? 1 : local_experts());
  }

  /// Where a source's rows begin, after the `earlier` ones of lower ranks.
  [[nodiscard]] MOE_EP_HD int first_row(int local_bucket, int source, int earlier) const {
    return layout == DispatchLayout::kRankMajor ? source * max_tokens
                                                : local_bucket * bucket_rows() + earlier;
  }
};

using kernels::Codes;
using kernels::Run;
using kernels::scale_bytes;
using kernels::scale_channels;

/// One field of all rows in a block of memory. It is absent if it has no bytes.
struct Column {
  size_t offset = 0;
  int bytes = 0;
  int stride = 0;

  template <class Byte>
  [[nodiscard]] MOE_EP_HD Byte* at(Byte* block, int row) const {
    return block + offset + static_cast<size_t>(row) * stride;
  }
};

struct Columns {
  Column values;
  Column scales;
  Column ids;
  Column weights;
  Column tokens;  ///< int32: a row's token. With it, the other fields lie at the token's number.
};

/// A block of memory for each rank: from a table, or evenly spaced.
struct Blocks {
  size_t stride = 0;
  std::byte* table[protocol::kMaxRanks] = {};

  [[nodiscard]] MOE_EP_HD std::byte* of(int rank) const {
    return stride == 0 ? table[rank] : table[0] + rank * stride;
  }
};

/// Where the row of one choice of one token went.
struct alignas(8) Place {
  int16_t owner = -1;  ///< -1: nowhere.
  int16_t bucket = 0;  ///< As `FleetShape::bucket_of` gave it.
  int row = 0;
};
static_assert(protocol::kMaxExperts <= INT16_MAX);

/// A rank's own tables, on its device. B is the number of buckets, and a word is 32 tokens.
struct Tables {
  uint32_t* failed = nullptr;
  uint64_t* masked = nullptr;   ///< Bit r: rank r is left out. See comm/failure.h.
  uint32_t* history = nullptr;  ///< See comm/stamp.h.
  uint32_t* total = nullptr;
  int* counts = nullptr;        ///< `Received::counts`
  uint32_t* marks = nullptr;    ///< [words][B]: a bit for each token that goes there.
  int* earlier = nullptr;       ///< [words][B]: the bits of earlier words.
  int* first_rows = nullptr;    ///< [B]: where this rank's rows begin, as `Place::row`. Null: at 0.
  Place* places = nullptr;      ///< [T][K]
  Segment* received = nullptr;  ///< [W][local buckets]
};

inline constexpr int kWordTokens = 32;

struct Round {
  FleetShape shape;
  int rank = 0;
  uint32_t layer = comm::kFirstLayer;  ///< See comm/stamp.h.
  Tables tables;
  comm::Failure* failure = nullptr;
  comm::BadId* bad_id = nullptr;

  int tokens = 0;
  int top_k = 0;
  const void* ids = nullptr;
  bool ids_are_int64 = false;
  const float* weights = nullptr;  ///< Null: all are 1.
  void* total_copy = nullptr;
  bool total_is_int64 = false;

  const std::byte* x = nullptr;
  DType dtype = DType::kBFloat16;
  std::byte* delivery = nullptr;  ///< Holds the rows that this rank receives,
  Columns delivered;              ///< like this.

  [[nodiscard]] MOE_EP_HD uint32_t& failed() const { return *tables.failed; }
  [[nodiscard]] MOE_EP_HD uint32_t stamp() const { return layer | *tables.history; }
  [[nodiscard]] MOE_EP_HD bool is_masked(int peer) const {
    return peer < comm::kMaxRanks && comm::holds(*tables.masked, peer);
  }
  [[nodiscard]] MOE_EP_HD int64_t id_at(int position) const {
    return ids_are_int64 ? static_cast<const int64_t*>(ids)[position]
                         : static_cast<const int32_t*>(ids)[position];
  }
  [[nodiscard]] MOE_EP_HD float weight_at(int position) const {
    return weights == nullptr ? 1.0F : weights[position];
  }
  /// No rank receives more rows than this from one other.
  [[nodiscard]] int most_rows_sent() const {
    return (shape.world_size == 1 ? tokens : shape.max_tokens) *
           smaller(top_k, shape.local_buckets());
  }
};

/// The arguments of a combine. Both tensors are dense.
struct Results {
  const std::byte* rows = nullptr;
  std::byte* output = nullptr;
  int row_bytes = 0;
  DType dtype = DType::kBFloat16;
  bool weighted = false;
};

/// Sums up a step in 28 bits, never all zero. Ranks compare these before they trust each other's
/// rows.
inline uint32_t signature_of(comm::Awaited step, int top_k, int row_bytes, DType dtype) {
  return static_cast<uint32_t>(step) << 25 | static_cast<uint32_t>(dtype) << 21 |
         static_cast<uint32_t>(row_bytes / kChunkBytes << 6 | top_k);
}

}  // namespace moe_ep::transports
