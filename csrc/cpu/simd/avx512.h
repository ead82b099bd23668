// 512-bit vectors: AVX-512 F, BW, DQ and VL.
#pragma once

// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Shorts = uint16_t __attribute__((vector_size(32)));

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
inline bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
inline Shorts sign_extend(const void* bytes) {
  return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(bytes)));
}
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec from_half(Shorts x) { return _mm512_cvtph_ps((__m256i)x); }
inline Shorts to_half(Vec x) { return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
inline Words zero_extend(Shorts x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
// A single vpermw can do this too, but is slower on Ice Lake.
inline Vec from_bfloat(Shorts x) { return (Vec)(zero_extend(x) << 16); }

inline void accumulate(Vec& sum, Vec a, Vec b) { sum = fma(a, b, sum); }

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
