// The launches of a block beside its layers. block_steps.cu has their kernels.
#pragma once

#include <cstdint>

#include "kernels/router/job.h"
#include "transports/steps/block.h"

namespace moe_ep::layer {

using kernels::ChooseExperts;
using kernels::RouterProduct;

/// A launch that only chooses.
struct ChooseStep : ChooseExperts {
  static constexpr int kThreads = transports::kWideThreads;

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    transports::for_each_token_piece(block, tokens, 1, [&](int token, int /*piece*/) {
      const float* own = products.first + token * products.stride;
      if (rule.num_experts <= kUsualExperts)
        return route<typename Block::Lanes, kUsualExperts>(token, own);
      route<typename Block::Lanes, kMaxExperts>(token, own);
    });
  }
};

/// How the blocks of one launch hand their products to the one that chooses. It starts as zeros.
struct ProductMail {
  static constexpr int kGroupTokens = 16;  ///< At most.
  static constexpr int kMostGroups = 4;

  uint64_t* tickets = nullptr;  ///< A counter for each group of tokens.
  uint64_t* words = nullptr;  ///< [groups, kGroupTokens, rows]: the group's launch, and a product.
  int groups = 1;             ///< That a launch may have.
};

void load_block_kernels();

/// Writes float32 [tokens, rows].
void multiply_on_gpu(const RouterProduct& product, float* products, Stream stream);

/// For few tokens. Gives the bits of `multiply_on_gpu` and then `choose`.
void multiply_and_choose_on_gpu(const kernels::RouterJob& job, ProductMail mail, Stream stream);

/// Adds the result of a shared expert that has a layer of its own.
struct AddShared {
  static constexpr int kThreads = transports::kWideThreads;

  kernels::Bf16Chunk* sums = nullptr;
  const kernels::Bf16Chunk* shared = nullptr;
  int64_t chunks = 0;

  template <class Block>
  MOE_EP_HD void operator()(const Block& block) const {
    for (int64_t index = transports::thread_in_grid(block); index < chunks;
         index += transports::threads_in_grid(block)) {
      kernels::Bf16Chunk sum = sums[index];
      const kernels::Bf16Chunk term = shared[index];
      MOE_EP_UNROLL
      for (int i = 0; i < kernels::Bf16Chunk::kChannels; ++i) {
        sum.at[i] =
            formats::to_bf16(formats::from_bf16(sum.at[i]) + formats::from_bf16(term.at[i]));
      }
      sums[index] = sum;
    }
  }
};

}  // namespace moe_ep::layer
