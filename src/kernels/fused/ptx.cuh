// One PTX instruction each. Shared memory is addressed by its 32-bit offset. Bulk copies, clusters,
// proxy fences and register limits need sm_90; the rest also runs on sm_80.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/numbers.h"

#define MOE_EP_DEVICE __device__ __forceinline__

namespace moe_ep::kernels::fused::ptx {

inline constexpr int kWarpThreads = 32;
inline constexpr uint32_t kAllLanes = 0xffffffffU;

MOE_EP_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Volatile, or all that derives from it would be worked out once and held in scarce registers.
MOE_EP_DEVICE uint32_t thread_index() {
  uint32_t index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}

MOE_EP_DEVICE uint32_t cycles() {
  uint32_t count = 0;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(count));
  return count;
}

/// A kernel that was launched early may access nothing before this. Hopper only, as is the next.
MOE_EP_DEVICE void await_earlier_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

MOE_EP_DEVICE void let_next_kernel_launch() { asm volatile("griddepcontrol.launch_dependents;"); }

/// True in one lane. The whole warp must call it.
MOE_EP_DEVICE bool elect_one() {
#if __CUDA_ARCH__ >= 900
  uint32_t elected = 0;
  asm volatile(
      "{\n"
      ".reg .pred chosen;\n"
      "elect.sync _|chosen, 0xffffffff;\n"
      "selp.u32 %0, 1, 0, chosen;\n"
      "}"
      : "=r"(elected));
  return elected != 0;
#else
  return thread_index() % kWarpThreads == 0;
#endif
}

template <int kBarrier, int kThreads>
MOE_EP_DEVICE void barrier_sync() {
  asm volatile("barrier.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

template <int kBarrier, int kThreads>
MOE_EP_DEVICE bool barrier_any(bool truth) {
  uint32_t any = truth ? 1 : 0;
  asm volatile(
      "{\n"
      ".reg .pred truth;\n"
      "setp.ne.b32 truth, %0, 0;\n"
      "barrier.red.or.pred truth, %1, %2, truth;\n"
      "selp.u32 %0, 1, 0, truth;\n"
      "}"
      : "+r"(any)
      : "n"(kBarrier), "n"(kThreads)
      : "memory");
  return any != 0;
}

template <int kBarrier, int kThreads>
MOE_EP_DEVICE void barrier_arrive() {
  asm volatile("barrier.arrive %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

template <int kRegisters>
MOE_EP_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MOE_EP_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// A phase ends when its arrivals, and the bytes that they announced, are all in.
struct Mbarrier {
  uint64_t state;

  MOE_EP_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  MOE_EP_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  MOE_EP_DEVICE void arrive(int arrivals) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  MOE_EP_DEVICE void expect_bytes(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  MOE_EP_DEVICE void arrive_expecting_bytes(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  /// Arrives once this thread's `copy_16` and `copy_4` so far have landed.
  MOE_EP_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }
  /// Waits for the end of the phase of this parity. Parity 1 of a new barrier has ended.
  MOE_EP_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "retry:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 0x989680;\n"
#else
        "mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#endif
        "@!done bra retry;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  [[nodiscard]] MOE_EP_DEVICE bool has_ended(uint32_t parity) {
    uint32_t ended = 0;
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "selp.u32 %0, 1, 0, done;\n"
        "}"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }
  [[nodiscard]] MOE_EP_DEVICE uint32_t address() const { return shared_address(this); }
};

/// Orders ordinary accesses that this thread has observed before its later bulk copies and wgmmas.
MOE_EP_DEVICE void fence_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
MOE_EP_DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

MOE_EP_DEVICE uint64_t evict_first_policy() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

MOE_EP_DEVICE uint64_t evict_normal_policy() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

MOE_EP_DEVICE void copy_bulk(uint32_t to, uint64_t from, int bytes, Mbarrier& barrier,
                             uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

MOE_EP_DEVICE void store_bulk(void* to, uint32_t from, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

/// Waits for the thread's `store_bulk`s, or only until they have read their shared memory.
template <bool kOnlyReads>
MOE_EP_DEVICE void wait_bulk_stores() {
  if constexpr (kOnlyReads) {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  } else {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }
}

/// To the same place, and the same barrier, in both blocks of a cluster.
MOE_EP_DEVICE void copy_bulk_to_pair(uint32_t to, uint64_t from, int bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier.address()), "h"(uint16_t{3})
      : "memory");
}

/// The box of a five-dimensional tensor map that starts `at`.
MOE_EP_DEVICE void copy_box(uint32_t to, const void* map, const int (&at)[5], Mbarrier& barrier,
                            uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier.address()),
      "l"(policy)
      : "memory");
}

MOE_EP_DEVICE void copy_box_to_pair(uint32_t to, const void* map, const int (&at)[5],
                                    Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier.address()),
      "h"(uint16_t{3})
      : "memory");
}

MOE_EP_DEVICE void prefetch_box_to_l2(const void* map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

MOE_EP_DEVICE void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/// To the `word` of a block of the cluster, whose `barrier` counts the bytes.
MOE_EP_DEVICE void store_to_block(int block, uint64_t& word, uint64_t value, Mbarrier& barrier) {
  asm volatile(
      "{\n"
      ".reg .b32 word, barrier;\n"
      "mapa.shared::cluster.u32 word, %0, %3;\n"
      "mapa.shared::cluster.u32 barrier, %1, %3;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u64 [word], %2, [barrier];\n"
      "}" ::"r"(shared_address(&word)),
      "r"(barrier.address()), "l"(value), "r"(block)
      : "memory");
}

MOE_EP_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

/// `base + index * kUnit`, worked out where it stands. Hoisted out of a loop, it takes two
/// registers.
template <int kUnit>
MOE_EP_DEVICE const std::byte* address_of(const void* base, uint32_t index) {
  const std::byte* address = nullptr;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "n"(kUnit), "l"(base));
  return address;
}

/// If `wanted`, copies `valid_bytes`, 0 or 16, and fills the rest with zeros.
MOE_EP_DEVICE void copy_16(uint32_t to, const void* from, int valid_bytes, bool wanted) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %3, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;\n"
      "}" ::"r"(to),
      "l"(from), "r"(valid_bytes), "r"(wanted ? 1 : 0)
      : "memory");
}

MOE_EP_DEVICE void copy_16(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

/// What it misses displaces nothing from L2 that is still to be read.
MOE_EP_DEVICE void copy_16_once(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(evict_first_policy())
               : "memory");
}

/// Likewise, and padding is zeros. `with_pair` brings the other line of its 256 bytes to L2 too.
MOE_EP_DEVICE void copy_16_once(uint32_t to, const void* from, bool is_padding, bool with_pair) {
  asm volatile(
      "{\n"
      ".reg .pred pair;\n"
      "setp.ne.b32 pair, %4, 0;\n"
      "@pair cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;\n"
      "@!pair cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;\n"
      "}" ::"r"(to),
      "l"(from), "r"(is_padding ? 0 : 16), "l"(evict_first_policy()), "r"(with_pair ? 1 : 0)
      : "memory");
}

MOE_EP_DEVICE void copy_4(uint32_t to, const void* from, bool wanted = true) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %2, 0;\n"
      "@wanted cp.async.ca.shared.global [%0], [%1], 4;\n"
      "}" ::"r"(to),
      "l"(from), "r"(wanted ? 1 : 0)
      : "memory");
}

MOE_EP_DEVICE void wait_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

MOE_EP_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
MOE_EP_DEVICE void wait_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

/// Never faults.
MOE_EP_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

MOE_EP_DEVICE void prefetch_bulk_to_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

/// Without a branch, which would wait for the load.
MOE_EP_DEVICE uint32_t load_if(const void* from, bool wanted, uint32_t otherwise = 0) {
  uint32_t value = otherwise;
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %2, 0;\n"
      "@wanted ld.global.u32 %0, [%1];\n"
      "}"
      : "+r"(value)
      : "l"(from), "r"(wanted ? 1 : 0)
      : "memory");
  return value;
}

/// Likewise, for words that other blocks or ranks may be writing.
MOE_EP_DEVICE void load_relaxed_if(uint32_t (&words)[2], const void* from, bool wanted) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %3, 0;\n"
      "@wanted ld.relaxed.sys.global.v2.u32 {%0, %1}, [%2];\n"
      "}"
      : "+r"(words[0]), "+r"(words[1])
      : "l"(from), "r"(wanted ? 1 : 0)
      : "memory");
}

MOE_EP_DEVICE void load_relaxed_if(uint32_t (&words)[4], const void* from, bool wanted) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %5, 0;\n"
      "@wanted ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];\n"
      "}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(from), "r"(wanted ? 1 : 0)
      : "memory");
}

MOE_EP_DEVICE void load_relaxed(uint64_t& first, uint64_t& second, const void* from) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(first), "=l"(second)
               : "l"(from)
               : "memory");
}

MOE_EP_DEVICE void store_relaxed(void* to, uint4 words) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

MOE_EP_DEVICE void or_relaxed(void* word, uint32_t bits) {
  asm volatile("red.relaxed.gpu.global.or.b32 [%0], %1;" ::"l"(word), "r"(bits) : "memory");
}

/// For data that is read once.
MOE_EP_DEVICE uint4 load_streaming(const void* from) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from)
               : "memory");
  return value;
}

/// Likewise, and what it misses displaces nothing from L2 that is still to be read.
MOE_EP_DEVICE uint4 load_once(const void* from) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from), "l"(evict_first_policy())
               : "memory");
  return value;
}

MOE_EP_DEVICE void store_8(uint64_t global_address, uint2 value) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(global_address), "r"(value.x),
               "r"(value.y));
}

MOE_EP_DEVICE void store_16(uint64_t global_address, uint4 value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global_address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w));
}

/// Transposes an 8x8 matrix of 16-bit values, of which lane l holds row l / 4, pair l % 4.
MOE_EP_DEVICE uint32_t transpose_8x8(uint32_t pair) {
  uint32_t result = 0;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

/// By arithmetic. Moves would become a renaming, which spills where it joins a path without it.
MOE_EP_DEVICE void swap(float& first, float& second) noexcept {
  asm volatile("xor.b32 %0, %0, %1;\nxor.b32 %1, %0, %1;\nxor.b32 %0, %0, %1;"
               : "+f"(first), "+f"(second));
}

/// Trades a value with the lane `kDistance` away: `first` if `mask` is all ones, and `second` if it
/// is zero. By arithmetic too.
template <int kDistance>
MOE_EP_DEVICE void trade(float& first, float& second, uint32_t mask) {
  asm volatile(
      "{\n"
      ".reg .b32 traded;\n"
      "lop3.b32 traded, %2, %0, %1, 0xca;\n"
      "shfl.sync.bfly.b32 traded, traded, %3, 31, 0xffffffff;\n"
      "lop3.b32 %0, %2, traded, %0, 0xca;\n"
      "lop3.b32 %1, %2, %1, traded, 0xca;\n"
      "}"
      : "+f"(first), "+f"(second)
      : "r"(mask), "n"(kDistance));
}

MOE_EP_DEVICE uint32_t to_bf16x2(float low, float high) {
  uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

MOE_EP_DEVICE float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
MOE_EP_DEVICE float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xffff0000U); }

/// Four codes as two pairs of fp16, which holds them exactly. e4m3 needs sm_89.
template <bool kE5m2>
MOE_EP_DEVICE uint2 fp8_to_fp16(uint32_t codes) {
  uint2 pairs{__byte_perm(codes, 0, 0x1404), __byte_perm(codes, 0, 0x3424)};
  if (kE5m2) return pairs;
  asm("{\n"
      ".reg .b16 low, high;\n"
      "mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\n"
      "cvt.rn.f16x2.e4m3x2 %1, high;\n"
      "}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
}

/// Saturates. `a` lands in the lowest byte.
MOE_EP_DEVICE uint32_t to_e4m3x4(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
  uint32_t codes = 0;
  asm("{\n"
      ".reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};\n"
      "}"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
#else
  const auto code = [](float value) { return uint32_t{formats::to_e4m3(value)}; };
  return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
#endif
}

}  // namespace moe_ep::kernels::fused::ptx
