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

// Starts a copy of 16 bytes. If not `wanted`, it reads nothing and writes zeros.
OCTAVO_DEVICE void copy_async(uint32_t target, const void* source, bool wanted = true) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.s32 skip, %2, 0;"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(target),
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

}  // namespace octavo::gpu
