// Named wrappers of the PTX that sm_80 brought: tensor cores, and asynchronous copies.
//
// A file that uses them is wrapped in `#if OCTAVO_PTX`, its kernels start with
// `if constexpr (kHasMma)`, and its launcher asks `stream.gpu.has_mma()`. Each wrapper has a twin
// in tests/emulator/gpu/device/ptx.h, whose layouts are checked against CuTe's.
//
// In the layouts below, g = lane / 4 and c = 2 * (lane % 4).
#pragma once

#include "gpu/device/numeric.h"

namespace octavo::gpu {

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
constexpr bool kHasMma = true;
#else
constexpr bool kHasMma = false;
#endif

// An address in shared memory: one register, where a pointer takes two.
OCTAVO_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Makes the compiler forget how a pointer was computed. It then keeps the pointer and adds
// constants to it, instead of redoing the 64-bit sum for every access.
template <class T>
OCTAVO_DEVICE T* settled(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

OCTAVO_DEVICE void* shared_pointer(uint32_t address) { return __cvta_shared_to_generic(address); }

// The lane's index, read anew. What is computed from it stays in its loop, where it costs a few
// instructions; hoisted, it would hold a register throughout.
OCTAVO_DEVICE int fresh_lane() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < 32);
  return lane;
}

// Starts a copy of 16 bytes. If not `wanted`, it reads nothing and writes zeros.
OCTAVO_DEVICE void copy_async(uint32_t target, const void* source, bool wanted = true) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.s32 skip, %2, 0;"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(target),
      "l"(source), "r"(static_cast<int>(wanted))
      : "memory");
}

// The same for 8 bytes, which only the form that goes through L1 can copy.
OCTAVO_DEVICE void copy_8_async(uint32_t target, const void* source, bool wanted) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.s32 skip, %2, 0;"
      "cp.async.ca.shared.global.L2::128B [%0], [%1], 8, skip; }" ::"r"(target),
      "l"(source), "r"(static_cast<int>(wanted))
      : "memory");
}

// Closes a group of this thread's copies. A group may be empty.
OCTAVO_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest `pending` groups. Other threads' copies need a barrier.
template <int pending>
OCTAVO_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8, and gets
// elements (g, c) and (g, c + 1) of each matrix.
OCTAVO_DEVICE void load_matrices(uint32_t (&m)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}

// The same, but a lane gets elements (c, g) and (c + 1, g).
OCTAVO_DEVICE void load_matrices_transposed(uint32_t (&m)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}

// Rounds two floats into one register of an operand.
template <class T>
OCTAVO_DEVICE uint32_t narrow_pair(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

// D[16 x 8] += A[16 x 16] B[16 x 8]. A register holds two neighbours along k.
//   a: (g, c), (g + 8, c), (g, c + 8), (g + 8, c + 8)
//   b: (c, g), (c + 8, g)
//   d: (g, c), (g, c + 1), (g + 8, c), (g + 8, c + 1)
template <class T>
OCTAVO_DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define OCTAVO_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    OCTAVO_MMA("f16");
  } else {
    OCTAVO_MMA("bf16");
  }
#undef OCTAVO_MMA
}

// From CUDA 12.5 on, mma.sp can be told that places ascend, and without that it is slow on some
// GPUs.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205
#define OCTAVO_SPARSE "mma.sp::ordered_metadata"
#else
#define OCTAVO_SPARSE "mma.sp"
#endif

// D[16 x 8] += A[16 x 32] B[32 x 8], where `a` is the two values kept of each four, laid out as in
// mma. Of each four lanes, lane 2 * selector + q has in `places` where they lie in columns 16q to
// 16q + 15: two bits each, ascending, for row g and then for row g + 8.
//   b: (c, g), (c + 8, g), (c + 16, g), (c + 24, g)
template <class T, int selector>
OCTAVO_DEVICE void sparse_mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[4],
                              uint32_t places) {
#define OCTAVO_MMA(type)                                                                         \
  asm(OCTAVO_SPARSE                                                                              \
      ".sync.aligned.m16n8k32.row.col.f32." type "." type                                        \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),  \
        "r"(places), "n"(selector))
  if constexpr (std::is_same_v<T, Half>) {
    OCTAVO_MMA("f16");
  } else {
    OCTAVO_MMA("bf16");
  }
#undef OCTAVO_MMA
}

// a * b + c, on both halves of the registers.
template <class T>
OCTAVO_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  if constexpr (std::is_same_v<T, Half>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  }
  return d;
}

// (a & b) ^ c in one instruction. Given two constants, the compiler would take two.
OCTAVO_DEVICE uint32_t and_xor(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  asm("lop3.b32 %0, %1, %2, %3, (0xF0 & 0xCC) ^ 0xAA;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// Each hexadecimal digit of `choice` picks a byte: 0 to 3 from `low`, and 4 to 7 from `high`.
OCTAVO_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  return __byte_perm(low, high, choice);
}

}  // namespace octavo::gpu
