// Storage types, and their way to and from float32, in which all arithmetic is done.
// They are ours because the toolkits' differ from each other and from one version to the next.
#pragma once

#include <cmath>
#include <type_traits>

#include "gpu/device/platform.h"

namespace octavo::gpu {

constexpr float kInfinity = INFINITY;
constexpr float kLog2E = 1.4426950408889634f;

struct Half {
  uint16_t bits;
};

struct BFloat {
  uint16_t bits;
};

struct E4M3 {
  uint8_t bits;
};

struct E5M2 {
  uint8_t bits;
};

template <class To, class From>
OCTAVO_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

OCTAVO_DEVICE float widen(float x) { return x; }
OCTAVO_DEVICE float widen(Half x) { return half_to_float(x.bits); }
OCTAVO_DEVICE float widen(BFloat x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
OCTAVO_DEVICE float widen(E5M2 x) { return half_to_float(x.bits << 8); }
OCTAVO_DEVICE float widen(E4M3 x) {  // Its one NaN comes out as 480.
  return 256 * half_to_float((x.bits & 0x80) << 8 | (x.bits & 0x7F) << 7);
}

template <class T>
OCTAVO_DEVICE T narrow_to_8_bits(float x) {
  constexpr bool kE4M3 = std::is_same_v<T, E4M3>;
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  if constexpr (kE4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  }
  return {static_cast<uint8_t>(pair)};
#else
  constexpr int kMantissa = kE4M3 ? 3 : 2, kBias = kE4M3 ? 7 : 15, kDropped = 23 - kMantissa;
  const float size = fminf(fabsf(x), kE4M3 ? 448 : 57344);
  const auto bits = bit_cast<uint32_t>(size);
  const uint32_t rounded = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const uint32_t code = size < 2.0f / (1 << kBias)
                            ? static_cast<uint32_t>(rintf(size * (1 << (kBias - 1 + kMantissa))))
                            : rounded - ((127 - kBias) << kMantissa);
  return {static_cast<uint8_t>(x != x ? 0x7F : code | (bit_cast<uint32_t>(x) >> 24 & 0x80))};
#endif
}

// Rounds to nearest, ties to even. The 8-bit types saturate.
template <class T>
OCTAVO_DEVICE T narrow(float x) {
  if constexpr (std::is_same_v<T, Half>) {
    return {float_to_half(x)};
  } else if constexpr (std::is_same_v<T, BFloat>) {
#if __CUDA_ARCH__ >= 800
    uint16_t bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return {bits};
#else
    const auto bits = bit_cast<uint32_t>(x);
    return {static_cast<uint16_t>(x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
#endif
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return static_cast<int8_t>(rintf(fminf(fmaxf(x, -128), 127)));
  } else if constexpr (sizeof(T) == 1) {
    return narrow_to_8_bits<T>(x);
  } else {
    return x;
  }
}

constexpr int access_bytes(int size) { return size % 16 ? size & -size : 16; }

// N neighbouring elements, which move in accesses of up to 16 bytes.
template <class T, int N>
struct alignas(access_bytes(sizeof(T) * N)) Pack {
  T element[N];

  OCTAVO_DEVICE T& operator[](int i) { return element[i]; }
  OCTAVO_DEVICE const T& operator[](int i) const { return element[i]; }
};

template <int N>
using Floats = Pack<float, N>;

using Bytes16 = Pack<uint32_t, 4>;

// The unsigned words that hold a pack. Compilers split a copy of 16-bit fields, but not of these.
template <class P>
using WordsOf = std::conditional_t<sizeof(P) % 4 == 0, Pack<uint32_t, (sizeof(P) + 3) / 4>, P>;

template <int N, class T>
OCTAVO_DEVICE Floats<N> load(const T* source) {
  const auto words = *reinterpret_cast<const WordsOf<Pack<T, N>>*>(source);
  const auto stored = bit_cast<Pack<T, N>>(words);
  Floats<N> x;
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = widen(stored[i]);
  return x;
}

template <int N, class T>
OCTAVO_DEVICE void store(T* target, const Floats<N>& x) {
  using Words = WordsOf<Pack<T, N>>;
  Pack<T, N> stored;
#pragma unroll
  for (int i = 0; i < N; ++i) stored[i] = narrow<T>(x[i]);
  *reinterpret_cast<Words*>(target) = bit_cast<Words>(stored);
}

}  // namespace octavo::gpu
