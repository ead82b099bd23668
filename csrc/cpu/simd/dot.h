// Dot products of narrow numbers. Each 32-bit lane is an output, and takes a word of weights and a
// word of inputs: two or four terms of its sum.
//
// A Dot has the types of its Input and its Sum, and add(sum, weights, inputs). An integer Dot
// multiplies unsigned codes by signed inputs, and its Sum takes kMaxTerms without overflow.
#pragma once

#include <array>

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

// Zen 3 does a third more when products come two by two than when each is followed by its add.
#define OCTAVO_MULTIPLY_ADD(multiply, plus)                                                    \
  static constexpr bool kTwins = true;                                                         \
  static void add(Sum& sum, Pairs codes, Pairs inputs) {                                       \
    Sum terms;                                                                                 \
    asm(multiply " %3, %2, %1;" plus " %1, %0, %0"                                             \
        : "+x"(sum), "=&x"(terms)                                                              \
        : "x"(codes), "x"(inputs));                                                            \
  }                                                                                            \
  static void add_twins(Sum(&sums)[2], const Pairs(&codes)[2], Pairs inputs) {                 \
    Sum terms;                                                                                 \
    asm(multiply " %3, %4, %2;" multiply " %3, %5, %3;" plus " %2, %0, %0;" plus " %3, %1, %1" \
        : "+x"(sums[0]), "+x"(sums[1]), "=&x"(terms), "+x"(inputs)                             \
        : "x"(codes[0]), "x"(codes[1]));                                                       \
  }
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

// Each byte, from 0 to 15, replaced by that byte of `table`, whose 16 bytes repeat to fill it.
inline OCTAVO_INLINE Pairs look_up(Pairs table, Pairs bytes) {
#if defined(__AVX512F__)
  return (Pairs)_mm512_shuffle_epi8((__m512i)table, (__m512i)bytes);
#elif defined(__AVX2__)
  return (Pairs)_mm256_shuffle_epi8((__m256i)table, (__m256i)bytes);
#elif defined(__aarch64__)
  return (Pairs)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)bytes);
#else
  auto found = load_bits<std::array<uint8_t, sizeof(Pairs)> >(&bytes);
  for (uint8_t& byte : found) byte = reinterpret_cast<const uint8_t*>(&table)[byte];
  return load_bits<Pairs>(&found);
#endif
}

struct PlainDot {
  // Whether add_square(sum, weights, inputs) exists: two outputs by two rows, of two words each.
  static constexpr bool kSquare = false;
  // Whether add_twins(sums, weights, inputs) exists, which is `add` for two vectors of outputs.
  static constexpr bool kTwins = false;
  static constexpr float kCodeOffset = 0;  // What `recode` takes from each code.

  static Pairs inputs_at(const void* word) { return (Pairs)splat(load_bits<float>(word)); }
  static Pairs recode(Pairs codes) { return codes; }
  static Ints total(Ints sum) { return sum; }
};

// Any code, at twice the rate of float32. Inputs this wide lose nothing that matters.
struct ShortDot : PlainDot {
  using Input = int16_t;
  using Sum = Ints;
  static constexpr int kMaxTerms = 256;

#if defined(OCTAVO_FULL_TILES)
  OCTAVO_MULTIPLY_ADD("vpmaddwd", "vpaddd")
#else
  static void add(Sum& sum, Pairs codes, Pairs inputs) { sum += dot_shorts(codes, inputs); }
#endif
};

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)

// Any code, in one instruction.
template <int Bits, int Terms>
struct ByteDot : PlainDot {
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int kMaxTerms = Terms;

#if defined(__AVX512VNNI__)
  static void add(Sum& sum, Pairs codes, Pairs inputs) {
    sum = (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)inputs);
  }
#elif defined(__AVXVNNI__)
  static void add(Sum& sum, Pairs codes, Pairs inputs) {
    sum = (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)inputs);
    asm("" : "+x"(sum));
  }
#elif defined(__ARM_FEATURE_MATMUL_INT8)
  static constexpr bool kSquare = true;

  static void add(Sum& sum, Pairs codes, Pairs inputs) {
    sum = vusdotq_s32(sum, (uint8x16_t)codes, (int8x16_t)inputs);
  }
  static void add_square(Sum& sum, Pairs codes, Pairs inputs) {
    sum = vusmmlaq_s32(sum, (uint8x16_t)codes, (int8x16_t)inputs);
  }
#else
  // Both operands are signed here. The instruction picks its word, which saves a broadcast, so the
  // word after the inputs is read too.
  static constexpr float kCodeOffset = Bits == 8 ? 128 : 0;

  static int8x8_t inputs_at(const void* word) { return load_bits<int8x8_t>(word); }
  static Pairs recode(Pairs codes) { return Bits == 8 ? codes ^ 0x8080 : codes; }
  static void add(Sum& sum, Pairs codes, int8x8_t inputs) {
    sum = vdotq_lane_s32(sum, (int8x16_t)codes, inputs, 0);
  }
#endif
};

// Bytes need a scale for every 32 inputs, unless a rotation has spread their outliers.
template <int Bits, bool Rotated>
using BestDot = ByteDot<Bits, Rotated ? 256 : 32>;

#elif defined(__AVX2__)

// Narrow codes only, whose sums stay within 16 bits: 16 * 15 * 127 is less than 2^15. Sums wrap
// around, so only the last need be within range.
struct NibbleDot : PlainDot {
  using Input = int8_t;
  using Sum = Pairs;
  static constexpr int kMaxTerms = 32;

#if defined(OCTAVO_FULL_TILES)
  OCTAVO_MULTIPLY_ADD("vpmaddubsw", "vpaddw")
#else
  static void add(Sum& sum, Pairs codes, Pairs inputs) { sum += dot_bytes(codes, inputs); }
#endif
  static Ints total(Sum sum) { return dot_shorts(sum, Pairs{} + 1); }
};

template <int Bits, bool Rotated>
using BestDot = std::conditional_t<Bits == 4, NibbleDot, ShortDot>;

#else

template <int Bits, bool Rotated>
using BestDot = ShortDot;

#endif

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)

// Pairs of bfloat16, into float32 sums. Subnormals count as zero.
struct BFloatDot : PlainDot {
  using Input = BFloat;
  using Sum = Vec;

#if defined(__AVX512BF16__)
  static void add(Sum& sum, Pairs weights, Pairs inputs) {
    sum = _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)inputs);
  }
#else
  static constexpr bool kSquare = true;  // Arm defines it as `add` twice, so the bits agree.

  static void add(Sum& sum, Pairs weights, Pairs inputs) {
    sum = vbfdotq_f32(sum, (bfloat16x8_t)weights, (bfloat16x8_t)inputs);
  }
  static void add_square(Sum& sum, Pairs weights, Pairs inputs) {
    sum = vbfmmlaq_f32(sum, (bfloat16x8_t)weights, (bfloat16x8_t)inputs);
  }
#endif
};

#endif

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
