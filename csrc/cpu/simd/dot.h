// Integer dot products. Each 32-bit lane is an output, and holds a few terms of its sum.
#pragma once

#include "cpu/simd/vec.h"

#if defined(__SSE2__) && !defined(__AVX2__)
#include <emmintrin.h>
#endif

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

using Pairs = uint16_t __attribute__((vector_size(sizeof(Vec))));

// dot_shorts: in each lane, the sum of two products of signed 16-bit numbers.
// dot_bytes: in each half of a lane, the sum of two products of an unsigned and a signed byte.
#if defined(__AVX512F__)
inline Ints dot_shorts(Pairs a, Pairs b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
inline Pairs dot_bytes(Pairs a, Pairs b) {
  return (Pairs)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
#elif defined(__AVX2__)
inline Ints dot_shorts(Pairs a, Pairs b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#elif defined(__SSE2__)
inline Ints dot_shorts(Pairs a, Pairs b) { return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b); }
#elif defined(__aarch64__)
inline Ints dot_shorts(Pairs a, Pairs b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
#else
inline Ints dot_shorts(Pairs a, Pairs b) {
  const auto low = [](Pairs x) { return (Ints)((Words)x << 16) >> 16; };
  return low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16);
}
#endif

// With AVX2 a tile needs all 16 registers. GCC would spill it, to keep a mask or a product in one,
// so the inner loop's instructions are spelled out.
#if defined(__AVX2__) && !defined(__AVX512F__)
#define OCTAVO_FULL_TILES
#endif

template <uint16_t Mask>
inline OCTAVO_INLINE Pairs masked(Pairs x) {
#if defined(OCTAVO_FULL_TILES)
  static constexpr Pairs kMask = Pairs{} + Mask;
  asm("vpand %1, %0, %0" : "+x"(x) : "m"(kMask));
  return x;
#else
  return x & Mask;
#endif
}

// Three ways to multiply unsigned codes by signed Inputs. A Sum takes kMaxTerms without overflow.

// Any code, at twice the rate of float32. Inputs this wide lose nothing that matters.
struct ShortDot {
  using Input = int16_t;
  using Sum = Ints;
  static constexpr int kMaxTerms = 256;

  static void add(Sum& sum, Pairs codes, Pairs inputs) {
#if defined(OCTAVO_FULL_TILES)
    Sum terms;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
        : "+x"(sum), "=&x"(terms)
        : "x"(codes), "x"(inputs));
#else
    sum += dot_shorts(codes, inputs);
#endif
  }
  static Ints total(Sum sum) { return sum; }
};

#if defined(__AVX512VNNI__)

// Any code, in one instruction.
template <int Terms>
struct ByteDot {
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int kMaxTerms = Terms;

  static void add(Sum& sum, Pairs codes, Pairs inputs) {
    sum = (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)inputs);
  }
  static Ints total(Sum sum) { return sum; }
};

// Bytes need a scale for every 32 inputs, unless a rotation has spread their outliers.
template <int Bits, bool Rotated>
using BestDot = ByteDot<Rotated ? 256 : 32>;

#elif defined(__AVX2__)

// 4-bit codes only, whose sums stay within 16 bits: 16 * 15 * 127 is less than 2^15.
struct NibbleDot {
  using Input = int8_t;
  using Sum = Pairs;
  static constexpr int kMaxTerms = 32;

  static void add(Sum& sum, Pairs codes, Pairs inputs) {
#if defined(OCTAVO_FULL_TILES)
    Sum terms;
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
        : "+x"(sum), "=&x"(terms)
        : "x"(codes), "x"(inputs));
#else
    sum += dot_bytes(codes, inputs);
#endif
  }
  static Ints total(Sum sum) { return dot_shorts(sum, Pairs{} + 1); }
};

template <int Bits, bool Rotated>
using BestDot = std::conditional_t<Bits == 4, NibbleDot, ShortDot>;

#else

template <int Bits, bool Rotated>
using BestDot = ShortDot;

#endif

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
