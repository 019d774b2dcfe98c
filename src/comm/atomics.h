// The memory operations that ranks and their workers communicate by, for host and device.
//
// On the GPU, counters are of rank scope (.gpu) and flags of world scope (.sys).
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#include "core/host_device.h"
#include "world/interruption.h"

namespace moe_ep::comm {

#ifdef __CUDA_ARCH__

MOE_EP_HD uint32_t load_relaxed(uint32_t& word) {
  uint32_t value = 0;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
  return value;
}

/// Of rank scope.
MOE_EP_HD uint64_t load_relaxed(uint64_t& word) {
  uint64_t value = 0;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  return value;
}

MOE_EP_HD uint32_t load_acquire(uint32_t& counter) {
  uint32_t value = 0;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(&counter) : "memory");
  return value;
}

MOE_EP_HD uint64_t load_acquire(uint64_t& flag) {
  uint64_t value = 0;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&flag) : "memory");
  return value;
}

MOE_EP_HD void store_relaxed(int64_t& word, int64_t value) {
  asm volatile("st.relaxed.sys.global.s64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
}

/// With any number of `store_after_fence`, a release of world scope for the price of one.
MOE_EP_HD void release_fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

MOE_EP_HD void store_after_fence(uint64_t& flag, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(&flag), "l"(value) : "memory");
}

MOE_EP_HD void store_after_fence(uint32_t& word, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(&word), "r"(value) : "memory");
}

#define MOE_EP_FETCH_ADD(name, instruction)                     \
  MOE_EP_HD uint32_t name(uint32_t& counter, uint32_t amount) { \
    uint32_t old = 0;                                           \
    asm volatile(instruction " %0, [%1], %2;"                   \
                 : "=r"(old)                                    \
                 : "l"(&counter), "r"(amount)                   \
                 : "memory");                                   \
    return old;                                                 \
  }
MOE_EP_FETCH_ADD(fetch_add_relaxed, "atom.relaxed.gpu.global.add.u32")
MOE_EP_FETCH_ADD(fetch_add_acq_rel, "atom.acq_rel.gpu.global.add.u32")

/// Not an add: the compiler pools those across the warp, and so waits for the result at once.
MOE_EP_HD uint32_t fetch_increment_relaxed(uint32_t& counter) {
  uint32_t old = 0;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;"
               : "=r"(old)
               : "l"(&counter)
               : "memory");
  return old;
}

MOE_EP_HD void add_release(uint32_t& counter, uint32_t amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(&counter), "r"(amount) : "memory");
}

/// For a worker that has written nothing that matters since it last released. Its reads have
/// returned by the time that this is issued.
MOE_EP_FETCH_ADD(fetch_add_after_reads, "atom.acquire.gpu.global.add.u32")

MOE_EP_HD void add_relaxed(uint64_t& counter, uint64_t amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(&counter), "l"(amount) : "memory");
}

MOE_EP_HD void or_relaxed(uint64_t& word, uint64_t bits) {
  asm volatile("red.relaxed.gpu.global.or.b64 [%0], %1;" ::"l"(&word), "l"(bits) : "memory");
}

MOE_EP_HD void or_relaxed(uint32_t& word, uint32_t bits) {
  asm volatile("red.relaxed.gpu.global.or.b32 [%0], %1;" ::"l"(&word), "r"(bits) : "memory");
}

/// Stores `value` if the word is as `expected`, and returns what it then holds. Of rank scope.
MOE_EP_HD uint32_t replace_relaxed(uint32_t& word, uint32_t expected, uint32_t value) {
  uint32_t old = 0;
  asm volatile("atom.relaxed.gpu.global.cas.b32 %0, [%1], %2, %3;"
               : "=r"(old)
               : "l"(&word), "r"(expected), "r"(value)
               : "memory");
  return old == expected ? value : old;
}

MOE_EP_HD uint64_t now_ns() {
  uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

/// A poll's round trip to L2 is pause enough.
MOE_EP_HD void pause_polling(uint32_t /*polls*/) {}

#else

/// Tests set this to hold a thread up before each operation below that orders or counts.
inline std::atomic<void (*)()> delay_step = nullptr;

template <class Word>
std::atomic_ref<Word> delayed(Word& word) {
  if (const auto delay = delay_step.load(std::memory_order_relaxed)) delay();
  return std::atomic_ref(word);
}

template <class Word>
Word load_relaxed(Word& word) {
  return std::atomic_ref(word).load(std::memory_order_relaxed);
}

template <class Word>
Word load_acquire(Word& word) {
  return delayed(word).load(std::memory_order_acquire);
}

inline void store_relaxed(int64_t& word, int64_t value) {
  std::atomic_ref(word).store(value, std::memory_order_relaxed);
}

// ThreadSanitizer does not follow fences, so on the CPU each store is its own release.
inline void release_fence() {}

template <class Word>
void store_after_fence(Word& word, Word value) {
  delayed(word).store(value, std::memory_order_release);
}

inline uint32_t fetch_add_relaxed(uint32_t& counter, uint32_t amount) {
  return delayed(counter).fetch_add(amount, std::memory_order_relaxed);
}

inline uint32_t fetch_increment_relaxed(uint32_t& counter) { return fetch_add_relaxed(counter, 1); }

inline void add_release(uint32_t& counter, uint32_t amount) {
  delayed(counter).fetch_add(amount, std::memory_order_release);
}

inline uint32_t fetch_add_acq_rel(uint32_t& counter, uint32_t amount) {
  return delayed(counter).fetch_add(amount, std::memory_order_acq_rel);
}

inline uint32_t fetch_add_after_reads(uint32_t& counter, uint32_t amount) {
  return fetch_add_acq_rel(counter, amount);
}

inline void add_relaxed(uint64_t& counter, uint64_t amount) {
  std::atomic_ref(counter).fetch_add(amount, std::memory_order_relaxed);
}

template <class Word>
void or_relaxed(Word& word, Word bits) {
  delayed(word).fetch_or(bits, std::memory_order_relaxed);
}

inline uint32_t replace_relaxed(uint32_t& word, uint32_t expected, uint32_t value) {
  uint32_t old = expected;
  return delayed(word).compare_exchange_strong(old, value, std::memory_order_relaxed) ? value : old;
}

inline uint64_t now_ns() {
  const auto time = std::chrono::steady_clock::now().time_since_epoch();
  return static_cast<uint64_t>(std::chrono::nanoseconds(time).count());
}

/// Ranks may outnumber cores, so the awaited one needs this core.
inline void pause_polling(uint32_t polls) {
  if (polls < 64) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    world::Interruption::poll();
  }
}

#endif

MOE_EP_HD uint32_t set_once_relaxed(uint32_t& word, uint32_t value) {
  return replace_relaxed(word, 0, value);
}

/// Orders plain accesses against notices on the CPU, where `release_fence` does nothing and no
/// kernel ends between two steps. ThreadSanitizer refuses fences.
MOE_EP_HD void fence_on_cpu() {
#if !defined(__CUDA_ARCH__) && !defined(__SANITIZE_THREAD__)
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

MOE_EP_HD void full_fence() {
  release_fence();
  fence_on_cpu();
}

}  // namespace moe_ep::comm
