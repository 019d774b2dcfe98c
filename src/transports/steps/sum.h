// Fetches each token's results and sums them.
#pragma once

#include <cstdint>

#include "comm/failure.h"
#include "kernels/sum.h"
#include "transports/steps/block.h"

namespace moe_ep::transports {

/// The values in a word of a row.
template <DType kDtype>
struct Word {
  static constexpr int kValues = kDtype == DType::kFloat32 ? 1 : 2;

  MOE_EP_HD static float value(uint32_t word, int index) {
    if constexpr (kDtype == DType::kFloat32) return formats::bits_float(word);
    const auto half = static_cast<uint16_t>(word >> (16 * index));
    return kDtype == DType::kBFloat16 ? formats::from_bf16(half) : formats::from_fp16(half);
  }
  MOE_EP_HD static uint32_t of(const float* values) {
    if constexpr (kDtype == DType::kFloat32) {
      return formats::float_bits(values[0]);
    } else if constexpr (kDtype == DType::kBFloat16) {
#ifdef __CUDA_ARCH__
      uint32_t pair = 0;
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values[1]), "f"(values[0]));
      return pair;
#else
      return formats::to_bf16(values[0]) | uint32_t{formats::to_bf16(values[1])} << 16;
#endif
    } else {
      return formats::to_fp16(values[0]) | uint32_t{formats::to_fp16(values[1])} << 16;
    }
  }
};

/// Where the rows that a rank's `Place`s name are to be found.
struct Sources {
  const std::byte* own = nullptr;
  Blocks others;
  const size_t* offsets = nullptr;  ///< [W]: within those blocks. Null: 0.
  const int* first_rows = nullptr;  ///< [B]: where `Place::row` counts from. Null: 0.
};

inline constexpr int kSumBytes = 1024;

/// A warp loads `kBytes` of `kAtOnce` rows at a time.
template <DType kDtype, int kBytes = kSumBytes, int kAtOnce = 4>
struct Sum {
  static constexpr int kThreads = kWideThreads;
  Round round;
  Results results;
  Sources sources;

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    if (comm::has_failed(round)) return;
    sum_tokens(block, 0, round.tokens);
  }

  template <class Block>
  MOE_EP_HD void sum_tokens(const Block& block, int first, int end) const {
    for_each_token_piece(
        block, end - first, ceil_div(results.row_bytes, kBytes),
        [&](int token, int piece) { sum_piece<typename Block::Lanes>(first + token, piece); });
  }

 private:
  static constexpr uintptr_t kBadRow = 1;

  /// 0 if the choice has none, and kBadRow if its id was bad.
  [[nodiscard]] MOE_EP_HD uintptr_t row_of(int position) const {
    const Place place = round.tables.places[position];
    if (place.bucket == kBadBucket) return kBadRow;
    if (place.owner < 0 || round.is_masked(place.owner)) return 0;
    const int row =
        place.row + (sources.first_rows == nullptr ? 0 : sources.first_rows[place.bucket]);
    const std::byte* rows = sources.own;
    if (place.owner != round.rank) {
      rows = sources.others.of(place.owner) +
             (sources.offsets == nullptr ? 0 : sources.offsets[place.owner]);
    }
    return reinterpret_cast<uintptr_t>(rows + static_cast<size_t>(row) * results.row_bytes);
  }

  static constexpr int kValues = Word<kDtype>::kValues;

  template <class Chunks>
  struct Part {
    Chunks chunks;

    [[nodiscard]] MOE_EP_HD float value(int i) const {
      return Word<kDtype>::value(chunks.at[i / kValues / 4].words[i / kValues % 4], i % kValues);
    }
  };

  template <class Lanes>
  MOE_EP_HD void sum_piece(int token, int piece) const {
    using Chunks = Piece<Lanes, kBytes>;
    constexpr int kWords = Chunks::kChunks * 4;
    const int top_k = round.top_k;
    const auto rows = ByChoice<Lanes, uintptr_t>::of(
        top_k, [&](int choice) { return choice < top_k ? row_of(token * top_k + choice) : 0; });
    const auto weights = ByChoice<Lanes, float>::of(top_k, [&](int choice) {
      return choice < top_k && results.weighted ? round.weight_at(token * top_k + choice) : 1.0F;
    });
    float sums[kWords * kValues] = {};
    uint32_t nans = 0;  // All ones are NaN in every float type.
    kernels::sum_routes<Lanes::kCount == 1 ? 1 : kAtOnce>(
        sums, ~0U >> (protocol::kMaxTopK - top_k),
        [&](int choice, bool /*is_chosen*/) {
          const uintptr_t row = rows[choice];
          if (row == kBadRow) nans = ~0U;
          return Part<Chunks>{Chunks::load(reinterpret_cast<const std::byte*>(row), piece,
                                           row > kBadRow ? results.row_bytes : 0)};
        },
        [&](int choice, bool /*is_chosen*/) {
          return rows[choice] > kBadRow ? weights[choice] : 0;
        });
    Chunks output{};
    MOE_EP_UNROLL
    for (int i = 0; i < kWords; ++i) {
      output.at[i / 4].words[i % 4] = Word<kDtype>::of(&sums[size_t{kValues} * i]) | nans;
    }
    output.store(results.output + static_cast<size_t>(token) * results.row_bytes, piece,
                 results.row_bytes);
  }
};

/// One block, last in a combine. Leaves NaN, of any float type, if a wait has failed.
template <class Block>
MOE_EP_HD void spoil_if_failed(const Round& round, const Results& results, const Block& block) {
  if (!comm::has_failed(round)) return;
  const int64_t chunks = int64_t{round.tokens} * (results.row_bytes / kChunkBytes);
  for (int64_t i = block.index(); i < chunks; i += block.size()) {
    reinterpret_cast<Chunk*>(results.output)[i] = {{~0U, ~0U, ~0U, ~0U}};
  }
}

}  // namespace moe_ep::transports
