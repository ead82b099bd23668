// The few things that CUDA and HIP spell differently. tests/emulator has a third spelling.
#pragma once

#include <cstdint>

#include "gpu/backend.h"

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#define OCTAVO_RUNTIME(name) hip##name
#define OCTAVO_PTX 0
#else
#include <cuda_runtime.h>
#define OCTAVO_RUNTIME(name) cuda##name
#define OCTAVO_PTX 1
#endif

#define OCTAVO_DEVICE __device__ __forceinline__

namespace octavo::gpu {

// Throws std::runtime_error for anything but success.
void check(OCTAVO_RUNTIME(Error_t) status);

template <class... Parameter>
void enqueue(void (*kernel)(Parameter...), dim3 blocks, int threads, int shared_bytes,
             const Stream& stream, Parameter... argument) {
  const auto* function = reinterpret_cast<const void*>(kernel);
#if OCTAVO_PTX
  if (shared_bytes > 32 << 10) {  // With its static share, a block gets 48 KiB without asking.
    check(
        cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
#endif
  void* arguments[] = {&argument...};
  check(OCTAVO_RUNTIME(LaunchKernel)(function, blocks, dim3(threads), arguments, shared_bytes,
                                     static_cast<OCTAVO_RUNTIME(Stream_t)>(stream.handle)));
}

// The shared memory that the launch asked for.
template <class T = char>
OCTAVO_DEVICE T* dynamic_shared() {
  extern __shared__ __attribute__((aligned(128))) char dynamic_bytes[];
  return reinterpret_cast<T*>(dynamic_bytes);
}

// Every lane of a warp must reach a shuffle, a vote or a sync_warp. One binary may hold code for
// both warp widths, so host code never knows the width: block sizes are multiples of 64.
#if defined(__HIP__)

OCTAVO_DEVICE int warp_size() { return warpSize; }
OCTAVO_DEVICE uint32_t shuffle_bits(uint32_t bits, int lane) { return __shfl(bits, lane); }
OCTAVO_DEVICE uint32_t shuffle_xor_bits(uint32_t bits, int mask) { return __shfl_xor(bits, mask); }
OCTAVO_DEVICE bool warp_any(bool condition) { return __any(condition); }
OCTAVO_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

OCTAVO_DEVICE float fast_exp2(float x) { return exp2f(x); }
OCTAVO_DEVICE float half_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
OCTAVO_DEVICE uint16_t float_to_half(float x) {
  return __builtin_bit_cast(uint16_t, static_cast<_Float16>(x));
}

#else

constexpr unsigned kAllLanes = 0xFFFFFFFF;

OCTAVO_DEVICE int warp_size() { return 32; }
OCTAVO_DEVICE uint32_t shuffle_bits(uint32_t bits, int lane) {
  return __shfl_sync(kAllLanes, bits, lane);
}
OCTAVO_DEVICE uint32_t shuffle_xor_bits(uint32_t bits, int mask) {
  return __shfl_xor_sync(kAllLanes, bits, mask);
}
OCTAVO_DEVICE bool warp_any(bool condition) { return __any_sync(kAllLanes, condition); }
OCTAVO_DEVICE void sync_warp() { __syncwarp(); }

OCTAVO_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
OCTAVO_DEVICE float half_to_float(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
OCTAVO_DEVICE uint16_t float_to_half(float x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

#endif

}  // namespace octavo::gpu
