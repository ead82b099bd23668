// 128-bit vectors in the compiler's own terms: SSE2 on x86-64, NEON on aarch64.
#pragma once

#include <cstdint>

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

constexpr int kLanes = 4;
using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Shorts = uint16_t __attribute__((vector_size(8)));

inline Vec splat(float x) { return Vec{x, x, x, x}; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }
inline bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
inline Words zero_extend(Shorts x) { return __builtin_convertvector(x, Words); }
inline Vec from_bfloat(Shorts x) { return (Vec)(zero_extend(x) << 16); }
inline Shorts sign_extend(const void* bytes) {
  using Bytes = int8_t __attribute__((vector_size(4), aligned(1), may_alias));
  return __builtin_convertvector(*static_cast<const Bytes*>(bytes), Shorts);
}

#if defined(__aarch64__)

constexpr int kAccumulators = 24;

inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec from_half(Shorts x) { return vcvt_f32_f16((float16x4_t)x); }
inline Shorts to_half(Vec x) { return (Shorts)vcvt_f16_f32(x); }

#else

constexpr int kAccumulators = 12;

inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

// Moving the fields into place leaves the exponent 112 too small. A multiply mends that, and
// normalises subnormals on the way.
inline Vec from_half(Shorts x) {
  const Words bits = zero_extend(x), magnitude = (bits & 0x7FFF) << 13;
  const Words infinite = (Words)((Ints)magnitude >= 0x7C00 << 13) & 0x7F800000;
  return (Vec)((Words)((Vec)magnitude * 0x1p112f) | infinite | (bits & 0x8000) << 16);
}

inline Shorts to_half(Vec x) {
  const Words sign = (Words)x >> 16 & 0x8000, bits = (Words)x & 0x7FFFFFFF;
  const Vec magnitude = (Vec)bits;
  const Words normal = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  // Next to 0.5, a float's last place is worth 2^-24, as a subnormal half's is.
  const Words subnormal = (Words)(magnitude + 0.5f) - (Words)splat(0.5f);
  const Words overflow = 0x7C00 | ((Words)(x != x) & 0x200);
  const Words half = magnitude < 0x1p-14f ? subnormal : magnitude < 65536.f ? normal : overflow;
  return __builtin_convertvector(half | sign, Shorts);
}

#endif

inline void accumulate(Vec& sum, Vec a, Vec b) { sum = fma(a, b, sum); }

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
