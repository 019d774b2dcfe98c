// The launches of a block beside its layers. block_steps.cu has their kernels.
#pragma once

#include <cstdint>

#include "layer/choose_experts.h"

namespace moe_ep::layer {

/// Tokens times a router's matrix, summed in fp32.
struct RouterProduct {
  static constexpr int kRowMultiple = 8;

  /// bf16 [planes, rows, hidden]. A weight is the sum of its planes, so three hold any float32.
  const uint16_t* matrix = nullptr;
  int planes = 0;
  int rows = 0;
  int hidden = 0;
  const uint16_t* x = nullptr;
  int tokens = 0;
};

/// How the blocks of one launch hand their products to the one that chooses. It starts as zeros.
struct ProductMail {
  uint64_t* tickets = nullptr;  ///< A counter for each group of tokens.
  uint64_t* words = nullptr;    ///< [kFewTokens, rows]: the launch's number, and a product.
  int group_tokens = 0;         ///< At most 8, and the same in every launch.
};

void load_block_kernels();

/// Writes float32 [tokens, rows].
void multiply_on_gpu(const RouterProduct& product, float* products, Stream stream);

/// For few tokens. Gives the bits of `multiply_on_gpu` and then `choose`.
void multiply_and_choose_on_gpu(const RouterProduct& product, const ChooseExperts& choose,
                                ProductMail mail, Stream stream);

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
