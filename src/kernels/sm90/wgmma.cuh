// Warpgroup matrix products: sums[64 x N] += a[64 x K] * b[N x K]^T, K being 32 bytes.
//
// With w the warp in the warpgroup and l the lane, sums[i] is row 16w + l/4 + 8 * (i/2 % 2) and
// column 8 * (i/4) + 2 * (l % 4) + i % 2.
#pragma once

#include <cstdint>

#include "kernels/fused/ptx.cuh"

namespace moe_ep::kernels::sm90::wgmma {

inline constexpr int kRows = 64;
inline constexpr int kDepthBytes = 32;

/// Of `a` and `b`. A transposed `a` has a line for each step along K, which holds all 64 rows.
enum class Types : uint8_t { kBf16, kTransposedBf16, kE4m3, kE5m2ByE4m3, kE4m3ByE5m2 };

/// Rows of 128 bytes in shared memory, swizzled, starting on a multiple of 1024.
struct Operand {
  uint32_t descriptor;  ///< Its low half. The high half, stride and swizzle, never changes.

  MOE_EP_DEVICE static Operand at(uint32_t address) { return {address >> 4}; }
  MOE_EP_DEVICE Operand operator+(int bytes) const { return {descriptor + (bytes >> 4)}; }
};

/// Precedes a batch of products whose registers were written by other instructions.
MOE_EP_DEVICE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

MOE_EP_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillPending>
MOE_EP_DEVICE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

/// A loop that never runs, given any `count` that is not negative. ptxas moves work past a `wait`,
/// where no product hides it, but not past this.
MOE_EP_DEVICE void hold(int count) {
  asm volatile(
      "{\n"
      ".reg .pred never;\n"
      "again:\n"
      "setp.eq.s32 never, %0, -1;\n"
      "@never nanosleep.u32 0;\n"
      "@never bra.uni again;\n"
      "}" ::"r"(count));
}

/// Keeps the compiler from moving uses of the first `kCount` sums across this point.
template <int kCount, int kSize>
MOE_EP_DEVICE void pin(float (&sums)[kSize]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i]));
}

/// The compiler serialises a loop of products whose sums start out undefined.
template <int kCount, int kSize>
MOE_EP_DEVICE void clear(float (&sums)[kSize]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = 0;
  pin<kCount>(sums);
}

/// Keeps a register operand's computation above `begin`.
template <int kCount>
MOE_EP_DEVICE void pin(uint32_t (&operands)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(operands[i / 4][i % 4]));
}

/// Marks sums as holding anything, at no cost, before a product that overwrites them.
template <int kSize>
MOE_EP_DEVICE void leave_undefined(float (&sums)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) asm volatile("" : "=f"(sums[i]));
}

// The inputs are listed first, as in-out operands, so that the sums start at %6 for every width.
// clang-format off
#define MOE_EP_SUMS_8 "%6, %7, %8, %9"
#define MOE_EP_SUMS_16 MOE_EP_SUMS_8 ", %10, %11, %12, %13"
#define MOE_EP_SUMS_32 MOE_EP_SUMS_16 ", %14, %15, %16, %17, %18, %19, %20, %21"
#define MOE_EP_SUMS_48 MOE_EP_SUMS_32 ", %22, %23, %24, %25, %26, %27, %28, %29"
#define MOE_EP_SUMS_64 MOE_EP_SUMS_48 ", %30, %31, %32, %33, %34, %35, %36, %37"
#define MOE_EP_SUMS_80 MOE_EP_SUMS_64 ", %38, %39, %40, %41, %42, %43, %44, %45"
#define MOE_EP_SUMS_96 MOE_EP_SUMS_80 ", %46, %47, %48, %49, %50, %51, %52, %53"
#define MOE_EP_SUMS_112 MOE_EP_SUMS_96 ", %54, %55, %56, %57, %58, %59, %60, %61"
#define MOE_EP_SUMS_128 MOE_EP_SUMS_112 ", %62, %63, %64, %65, %66, %67, %68, %69"
#define MOE_EP_SUMS_144 MOE_EP_SUMS_128 ", %70, %71, %72, %73, %74, %75, %76, %77"
#define MOE_EP_SUMS_160 MOE_EP_SUMS_144 ", %78, %79, %80, %81, %82, %83, %84, %85"
#define MOE_EP_SUMS_176 MOE_EP_SUMS_160 ", %86, %87, %88, %89, %90, %91, %92, %93"
#define MOE_EP_SUMS_192 MOE_EP_SUMS_176 ", %94, %95, %96, %97, %98, %99, %100, %101"
#define MOE_EP_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define MOE_EP_OPERANDS_8 MOE_EP_4(0)
#define MOE_EP_OPERANDS_16 MOE_EP_OPERANDS_8, MOE_EP_4(4)
#define MOE_EP_OPERANDS_32 MOE_EP_OPERANDS_16, MOE_EP_4(8), MOE_EP_4(12)
#define MOE_EP_OPERANDS_48 MOE_EP_OPERANDS_32, MOE_EP_4(16), MOE_EP_4(20)
#define MOE_EP_OPERANDS_64 MOE_EP_OPERANDS_48, MOE_EP_4(24), MOE_EP_4(28)
#define MOE_EP_OPERANDS_80 MOE_EP_OPERANDS_64, MOE_EP_4(32), MOE_EP_4(36)
#define MOE_EP_OPERANDS_96 MOE_EP_OPERANDS_80, MOE_EP_4(40), MOE_EP_4(44)
#define MOE_EP_OPERANDS_112 MOE_EP_OPERANDS_96, MOE_EP_4(48), MOE_EP_4(52)
#define MOE_EP_OPERANDS_128 MOE_EP_OPERANDS_112, MOE_EP_4(56), MOE_EP_4(60)
#define MOE_EP_OPERANDS_144 MOE_EP_OPERANDS_128, MOE_EP_4(64), MOE_EP_4(68)
#define MOE_EP_OPERANDS_160 MOE_EP_OPERANDS_144, MOE_EP_4(72), MOE_EP_4(76)
#define MOE_EP_OPERANDS_176 MOE_EP_OPERANDS_160, MOE_EP_4(80), MOE_EP_4(84)
#define MOE_EP_OPERANDS_192 MOE_EP_OPERANDS_176, MOE_EP_4(88), MOE_EP_4(92)

#define MOE_EP_WGMMA(N, SHAPE, A, FLAGS)                                                      \
  asm volatile("{\n"                                                                          \
               ".reg .pred add;\n"                                                            \
               ".reg .b64 a, b;\n"                                                            \
               "setp.ne.b32 add, %5, 0;\n"                                                    \
               "mov.b64 a, {%0, 0x40000040};\n"                                               \
               "mov.b64 b, {%4, 0x40000040};\n"                                               \
               "wgmma.mma_async.sync.aligned.m64n" #N SHAPE " {" MOE_EP_SUMS_##N "}, "        \
               A ", b, add, 1, 1" FLAGS ";\n"                                                 \
               "}"                                                                            \
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+r"(b.descriptor), "+r"(add), \
                 MOE_EP_OPERANDS_##N)

#define MOE_EP_FORMS(N, TYPES, SHAPE, SHARED_FLAGS, REGISTER_FLAGS)                            \
  if constexpr (kColumns == (N) && kTypes == Types::TYPES) {                                   \
    if constexpr (kFromShared) MOE_EP_WGMMA(N, SHAPE, "a", SHARED_FLAGS);                      \
    else MOE_EP_WGMMA(N, SHAPE, "{%0, %1, %2, %3}", REGISTER_FLAGS);                           \
  }

#define MOE_EP_WIDTH(N)                                                                        \
  MOE_EP_FORMS(N, kBf16, "k16.f32.bf16.bf16", ", 0, 0", ", 0")                                 \
  MOE_EP_FORMS(N, kTransposedBf16, "k16.f32.bf16.bf16", ", 1, 0", ", 0")                       \
  MOE_EP_FORMS(N, kE4m3, "k32.f32.e4m3.e4m3", "", "")                                          \
  MOE_EP_FORMS(N, kE5m2ByE4m3, "k32.f32.e5m2.e4m3", "", "")                                    \
  MOE_EP_FORMS(N, kE4m3ByE5m2, "k32.f32.e4m3.e5m2", "", "")

template <Types kTypes, int kColumns, bool kFromShared, int kSize>
MOE_EP_DEVICE void issue(float (&sums)[kSize], uint32_t (&a)[4], Operand b, uint32_t add) {
  static_assert(kColumns <= 2 * kSize && kColumns <= 192 && (kColumns == 8 || kColumns % 16 == 0));
  MOE_EP_WIDTH(8) MOE_EP_WIDTH(16) MOE_EP_WIDTH(32) MOE_EP_WIDTH(48) MOE_EP_WIDTH(64)
  MOE_EP_WIDTH(80) MOE_EP_WIDTH(96) MOE_EP_WIDTH(112) MOE_EP_WIDTH(128)
  MOE_EP_WIDTH(144) MOE_EP_WIDTH(160) MOE_EP_WIDTH(176) MOE_EP_WIDTH(192)
}
// clang-format on

/// Adds to the first `kColumns / 2` sums, or overwrites them. Widths: 8 and multiples of 16.
template <Types kTypes, int kColumns, int kSize>
MOE_EP_DEVICE void multiply(float (&sums)[kSize], Operand a, Operand b, bool accumulate) {
  uint32_t descriptor[4] = {a.descriptor, 0, 0, 0};
  issue<kTypes, kColumns, true>(sums, descriptor, b, accumulate ? 1 : 0);
}

/// With `a` in registers, which must not change until the product has been waited for.
template <Types kTypes, int kColumns, int kSize>
MOE_EP_DEVICE void multiply(float (&sums)[kSize], uint32_t (&a)[4], Operand b, bool accumulate) {
  issue<kTypes, kColumns, false>(sums, a, b, accumulate ? 1 : 0);
}

}  // namespace moe_ep::kernels::sm90::wgmma
