#include "comm/atomics.h"
#include "kernels/router/tile.cuh"
#include "layer/block_steps.h"
#include "transports/launcher.cuh"

namespace moe_ep::transports {

template void launch_on_gpu(const layer::ChooseStep&, int, Stream);
template void load_on_gpu<layer::ChooseStep>();
template void launch_on_gpu(const layer::AddShared&, int, Stream);
template void load_on_gpu<layer::AddShared>();

}  // namespace moe_ep::transports

namespace moe_ep::layer {
namespace {

using namespace kernels::router;
using kernels::RouterJob;
using kernels::fused::ptx::prefetch_to_l2;
using Lanes = kernels::WarpLanes;

static_assert(ProductMail::kGroupTokens == kMmaTokens);

__device__ void sync_threads(int barrier, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

constexpr int kWideTile = 32;

__global__ void __launch_bounds__(kThreads, 2)
    multiply_tiles(const __grid_constant__ RouterProduct product, float* products) {
  __shared__ Tile<kWideTile, kWideTile, 2> tile;
  const int first_token = static_cast<int>(blockIdx.x) * kWideTile;
  const int first_row = static_cast<int>(blockIdx.y) * kWideTile;
  tile.multiply(product, first_token, first_row);
  __syncthreads();
  const int row = first_row + Lanes::index();
  for (int token = static_cast<int>(threadIdx.x) / Lanes::kCount; token < kWideTile;
       token += kWarps) {
    if (first_token + token >= product.tokens || row >= product.rows) break;
    products[int64_t{first_token + token} * product.rows + row] = tile.sum(token, Lanes::index());
  }
}

// A launch adds this much to the tickets, so a ticket tells its launch's number, from 1 on.
constexpr int kLaunchTickets = 256;
static_assert(ChooseExperts::kMaxExperts / kMmaRows + 1 <= kLaunchTickets);

struct Ticket {
  uint32_t launch;
  bool is_last;
};

/// The tokens that a block multiplies, and their words.
struct Group {
  int first_token;
  int tokens;
  uint64_t* words;
};

constexpr int kSummed = 1;  // Named barriers.
constexpr int kTicketKnown = 2;

__device__ void send_products(const RouterJob& job, ProductMail mail, Group group, Ticket& ticket) {
  const RouterProduct& product = job.product;
  __shared__ Tile<kMmaTokens, kMmaRows, 8> tile;
  constexpr int kLineChannels = 64;
  const auto thread = static_cast<int>(threadIdx.x);
  const int first_row = static_cast<int>(blockIdx.x) * kMmaRows;
  const uint64_t step = blockIdx.x == 0 ? kLaunchTickets + 1 - gridDim.x : 1;
  uint64_t drawn = 0;
  // Unlike atomicAdd, this does not wait for its result until that is used.
  asm volatile(
      "{ .reg .pred first; setp.eq.s32 first, %3, 0; "
      "@first atom.relaxed.gpu.global.add.u64 %0, [%1], %2; }"
      : "+l"(drawn)
      : "l"(mail.tickets + blockIdx.y), "l"(step), "r"(thread));
  if (product.planes * product.hidden > decltype(tile)::kChannelsInFlight) {
#pragma unroll 1
    for (int plane = 0; plane < product.planes; ++plane) {
      const uint16_t* own =
          product.matrix + int64_t{plane * product.rows + first_row} * product.hidden;
#pragma unroll 1
      for (int i = thread * kLineChannels; i < kMmaRows * product.hidden;
           i += kThreads * kLineChannels) {
        prefetch_to_l2(own + i);
      }
    }
  }
  __syncwarp();
  tile.multiply(product, group.first_token, first_row);
  if (thread == 0) {
    ticket = {static_cast<uint32_t>(drawn / kLaunchTickets + 1),
              (drawn + step) % kLaunchTickets == 0};
  }
  sync_threads(kSummed, kThreads);
  if (const int token = thread / kMmaRows; token < group.tokens) {
    const uint64_t word =
        uint64_t{ticket.launch} << 32 | __float_as_uint(tile.sum(token, thread % kMmaRows));
    uint64_t* to = group.words + (token * product.rows + first_row + thread % kMmaRows);
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
  }
  asm volatile("barrier.arrive %0, %1;" ::"n"(kTicketKnown), "r"(blockDim.x) : "memory");
  if (thread >= Lanes::kCount) return;
  const auto blocks = static_cast<int>(gridDim.x * gridDim.y);
  prefetch_part(job.certain.start, job.certain.bytes,
                static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x), blocks);
}

/// By one warp. Only launches that overlap can miss a word, and its product is then NaN.
__device__ void receive_products(uint64_t* words, int rows, uint32_t launch, bool rehearses,
                                 float* products) {
  constexpr int kRun = 9;
  constexpr int kMostPolls = 1 << 22;
#pragma unroll 1
  for (int first = Lanes::index(); first < rows; first += kRun * Lanes::kCount) {
    uint64_t run[kRun] = {};
    bool is_whole = rehearses;
#pragma unroll 1
    for (int poll = 0; !is_whole && poll < kMostPolls; ++poll) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        run[i] = comm::load_relaxed(words[smaller(first + i * Lanes::kCount, rows - 1)]);
      }
      is_whole = true;
#pragma unroll
      for (const uint64_t word : run) is_whole &= word >> 32 == launch;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int row = first + i * Lanes::kCount;
      if (row >= rows) continue;
      if (rehearses) prefetch_to_l2(words + row);
      products[row] = is_whole ? __uint_as_float(static_cast<uint32_t>(run[i])) : NAN;
    }
  }
  __syncwarp();
}

/// A block multiplies eight rows by a group of tokens, and draws a ticket meanwhile. The one with
/// the group's last ticket knows that all the others have started, so it may wait for their
/// products, and its further warps choose, for a token or two each. Those first rehearse in every
/// block, which fetches their code while the rows load.
template <int kCapacity>
__global__ void __launch_bounds__(2 * kThreads, 1)
    multiply_and_choose(const __grid_constant__ RouterJob job, ProductMail mail, int group_tokens) {
  const RouterProduct& product = job.product;
  __shared__ Ticket ticket;
  __shared__ float products[kWarps][kCapacity + kMmaRows];
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");  // See `MegaLayer::launch_early`.
#endif
  const auto number = static_cast<int>(blockIdx.y);
  const Group group{number * group_tokens,
                    smaller(group_tokens, product.tokens - number * group_tokens),
                    mail.words + int64_t{number} * ProductMail::kGroupTokens * product.rows};
  if (threadIdx.x < kThreads) return send_products(job, mail, group, ticket);
  const int warp = static_cast<int>(threadIdx.x - kThreads) / Lanes::kCount;
  uint32_t launch = 0;
#pragma unroll 1
  for (int turn = warp - kWarps; turn < group.tokens; turn += kWarps) {
    const bool rehearses = turn < 0;
    const int token = rehearses ? smaller(warp, group.tokens - 1) : turn;
    receive_products(group.words + int64_t{token} * product.rows, product.rows, launch, rehearses,
                     products[warp]);
    job.choose.route<Lanes, kCapacity>(group.first_token + token, products[warp], rehearses);
    __syncwarp();
    if (!rehearses) continue;
    sync_threads(kTicketKnown, static_cast<int>(blockDim.x));
    if (!ticket.is_last) return;
    launch = ticket.launch;
  }
}

constexpr int kUsualExperts = ChooseExperts::kUsualExperts;

}  // namespace

void load_block_kernels() {
  cudaFuncAttributes attributes{};
  MOE_EP_CUDA(cudaFuncGetAttributes, &attributes, multiply_tiles);
  MOE_EP_CUDA(cudaFuncGetAttributes, &attributes, multiply_and_choose<kUsualExperts>);
  MOE_EP_CUDA(cudaFuncGetAttributes, &attributes, multiply_and_choose<ChooseExperts::kMaxExperts>);
}

void multiply_on_gpu(const RouterProduct& product, float* products, Stream stream) {
  const cudaLaunchConfig_t launch{
      .gridDim = dim3(ceil_div(product.tokens, kWideTile), ceil_div(product.rows, kWideTile)),
      .blockDim = dim3(kThreads),
      .stream = static_cast<cudaStream_t>(stream)};
  MOE_EP_CUDA(cudaLaunchKernelEx, &launch, multiply_tiles, product, products);
}

void multiply_and_choose_on_gpu(const RouterJob& job, ProductMail mail, Stream stream) {
  constexpr int kSchedulers = 4;  // Of an SM. So many warps choose as fast as one.
  const RouterProduct& product = job.product;
  const int group_tokens =
      larger(smaller(product.tokens, kSchedulers), ceil_div(product.tokens, mail.groups));
  const cudaLaunchConfig_t launch{
      .gridDim = dim3(product.rows / kMmaRows, ceil_div(product.tokens, group_tokens)),
      .blockDim = dim3(kThreads + smaller(group_tokens, kWarps) * Lanes::kCount),
      .stream = static_cast<cudaStream_t>(stream)};
  const auto kernel = job.choose.rule.num_experts <= kUsualExperts
                          ? multiply_and_choose<kUsualExperts>
                          : multiply_and_choose<ChooseExperts::kMaxExperts>;
  MOE_EP_CUDA(cudaLaunchKernelEx, &launch, kernel, job, mail, group_tokens);
}

}  // namespace moe_ep::layer
