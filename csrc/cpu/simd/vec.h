// Vectors of floats at the level being compiled, and moving them to and from memory.
//
// A level's header gives the vector types, kLanes, kAccumulators (the registers that a tile may
// fill) and the few operations that the compiler cannot spell by itself. As on x86, max(a, b) and
// min(a, b) give b if either is NaN. All else is written once, inside the level's namespace.
#pragma once

#if defined(__AVX512F__)
#include "cpu/simd/avx512.h"
#elif defined(__AVX2__)
#include "cpu/simd/avx2.h"
#else
#include "cpu/simd/portable.h"
#endif

#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "core/tensor.h"
#include "cpu/kernel.h"

#define OCTAVO_INLINE __attribute__((always_inline))
#define OCTAVO_NOINLINE __attribute__((noinline))

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

constexpr Level kLevel = Level::OCTAVO_LEVEL;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

// Calls body(T{}) with the element type of a floating dtype.
template <class Body>
inline auto with_float_type(DType dtype, Body body) {
  if (dtype == DType::f32) return body(float{});
  return dtype == DType::f16 ? body(Half{}) : body(BFloat{});
}

template <class V>
inline V load_bits(const void* source) {
  V bits;
  std::memcpy(&bits, source, sizeof bits);
  return bits;
}

template <class V>
inline void store_bits(void* target, V bits) {
  std::memcpy(target, &bits, sizeof bits);
}

inline Shorts to_bfloat(Vec x) {
#if defined(__AVX512BF16__)
  return (Shorts)_mm512_cvtneps_pbh(x);  // Subnormals become zero, as they would in a product.
#else
  const Words bits = (Words)x, to_even = bits + 0x7FFF + (bits >> 16 & 1);
  return __builtin_convertvector((x == x ? to_even : bits | 0x400000) >> 16, Shorts);
#endif
}

inline Vec load(const float* source) { return load_bits<Vec>(source); }
inline Vec load(const Half* source) { return from_half(load_bits<Shorts>(source)); }
inline Vec load(const BFloat* source) { return from_bfloat(load_bits<Shorts>(source)); }

inline void store(float* target, Vec x) { store_bits(target, x); }
inline void store(Half* target, Vec x) { store_bits(target, to_half(x)); }
inline void store(BFloat* target, Vec x) { store_bits(target, to_bfloat(x)); }

// 0, 1, 2, ...
inline Ints lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_bits<Ints>(kNumbers);
}

// For the end of a row: only `count` elements are left, and lanes beyond them read as `fill`.
template <class T>
inline Vec load(const T* source, int64_t count, float fill = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(source);
  T padded[kLanes] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return lane_numbers() < static_cast<int32_t>(count) ? load(padded) : splat(fill);
}

template <class T>
inline void store(T* target, Vec x, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(target, x);
  T padded[kLanes];
  store(padded, x);
  std::memcpy(target, padded, count * sizeof(T));
}

template <class To, class From>
inline void convert(To* target, const From* source, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(target + i, load(source + i, count - i), count - i);
  }
}

// Lane l of the result is lane source(l) of x.
template <class V, class Source>
inline OCTAVO_INLINE V permute(V x, Source source) {
#if defined(__clang__)
  V y;
  for (int lane = 0; lane < kLanes; ++lane) y[lane] = x[source(lane)];
  return y;
#else
  Ints sources;
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) sources[lane] = source(lane);
  return __builtin_shuffle(x, sources);
#endif
}

// Folds the lanes as a tree, in one fixed order, and leaves the result in each of them.
template <int Distance = kLanes / 2, class V, class Combine>
inline OCTAVO_INLINE V across_lanes(V x, Combine combine) {
  x = combine(x, permute(x, [](int lane) { return lane ^ Distance; }));
  if constexpr (Distance > 1) return across_lanes<Distance / 2>(x, combine);
  return x;
}

template <class V>
inline auto sum_of(V x) {
  return across_lanes(x, [](V a, V b) { return a + b; })[0];
}

inline float max_of(Vec x) {
  return across_lanes(x, [](Vec a, Vec b) { return max(a, b); })[0];
}

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
