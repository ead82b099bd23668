// Takes the place of csrc/gpu/device/platform.h, so that a C++ compiler accepts the kernels.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#include "fibers.h"
#include "gpu/backend.h"

#define OCTAVO_PTX 1
#define OCTAVO_DEVICE inline
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static

inline void __syncthreads() { emulator::barrier(); }
inline void __threadfence() {}
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }

template <class T>
T atomicAdd(T* target, T value) {
  return std::exchange(*target, *target + value);
}
template <class T>
T atomicExch(T* target, T value) {
  return std::exchange(*target, value);
}

namespace emulator {

// The extra passes over shared memory that ldmatrix has needed so far.
extern int64_t bank_conflicts;

// Runs instruction(lanes), where lanes[l] points to the operands of lane l.
template <class Operands, void (*instruction)(Operands* const*)>
void warp_wide(Operands& operands) {
  converge([](void* const* lanes) { instruction(reinterpret_cast<Operands* const*>(lanes)); },
           &operands);
}

struct Shuffle {
  uint32_t sent;
  int from;
  uint32_t received;

  static void run(Shuffle* const* lanes) {
    for (int l = 0; l < warp_width; ++l) {
      lanes[l]->received = lanes[lanes[l]->from & (warp_width - 1)]->sent;
    }
  }
};

inline void vote(bool* const* lanes) {
  bool any = false;
  for (int l = 0; l < warp_width; ++l) any |= *lanes[l];
  for (int l = 0; l < warp_width; ++l) *lanes[l] = any;
}

}  // namespace emulator

namespace octavo::gpu {

template <class... Parameter>
void enqueue(void (*kernel)(Parameter...), dim3 blocks, int threads, int shared_bytes,
             const Stream& stream, Parameter... argument) {
  emulator::expect(shared_bytes <= stream.gpu.shared_bytes, "too much shared memory");
  emulator::run(blocks, threads, shared_bytes, [&] { kernel(argument...); });
}

template <class T = char>
T* dynamic_shared() {
  return reinterpret_cast<T*>(emulator::shared_memory);
}

inline int warp_size() { return emulator::warp_width; }

inline uint32_t shuffle_bits(uint32_t bits, int lane) {
  emulator::Shuffle operands{bits, lane, 0};
  emulator::warp_wide<emulator::Shuffle, emulator::Shuffle::run>(operands);
  return operands.received;
}
inline uint32_t shuffle_xor_bits(uint32_t bits, int mask) {
  return shuffle_bits(bits, threadIdx.x ^ mask);
}
inline bool warp_any(bool condition) {
  emulator::warp_wide<bool, emulator::vote>(condition);
  return condition;
}
inline void sync_warp() {
  emulator::converge([](void* const*) {}, nullptr);
}

#if defined(__aarch64__)
using NativeHalf = __fp16;
#else
using NativeHalf = _Float16;
#endif

inline float fast_exp2(float x) { return exp2f(x); }
inline float half_to_float(uint16_t bits) {
  NativeHalf half;
  std::memcpy(&half, &bits, 2);
  return half;
}
inline uint16_t float_to_half(float x) {
  const auto half = static_cast<NativeHalf>(x);
  uint16_t bits;
  std::memcpy(&bits, &half, 2);
  return bits;
}

}  // namespace octavo::gpu
