// 256-bit vectors: AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Shorts = uint16_t __attribute__((vector_size(16)));

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
inline bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
inline Shorts sign_extend(const void* bytes) {
  return (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(bytes)));
}
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec from_half(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
inline Shorts to_half(Vec x) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

// One shuffle, as cheap as from_half: the load itself fills both halves of the register.
inline Vec from_bfloat(Shorts x) {
  constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7};
  const Words bytes = kLane * 0x02020000 + 0x01008080;  // A byte of 0x80 picks zero.
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)x), (__m256i)bytes);
}

// sum += a * b in sum's own register. Given the intrinsic, GCC moves sums about and spills a tile.
inline void accumulate(Vec& sum, Vec a, Vec b) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
