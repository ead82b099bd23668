// The two 8-bit floats, for weights and the KV cache. Both widen by way of float16.
#pragma once

#include "cpu/simd/vec.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

enum class E4M3 : uint8_t {};
enum class E5M2 : uint8_t {};

// A stored value is load() times this. E4M3's fields move into a float16 with their bias unchanged,
// and the caller mends that in a scale that it applies anyway.
template <class T>
constexpr float kLoadScale = std::is_same_v<T, E4M3> ? 256 : 1;

template <class T>
constexpr float kLargest = std::is_same_v<T, E4M3>     ? 448
                           : std::is_same_v<T, E5M2>   ? 57344
                           : std::is_same_v<T, Half>   ? 65504
                           : std::is_same_v<T, BFloat> ? 0x1.fep127f
                                                       : 0x1.fffffep127f;

// Calls body(T{}) with the element type of a KV cache.
template <class Body>
inline auto with_cache_type(DType dtype, Body body) {
  if (dtype == DType::e4m3) return body(E4M3{});
  return dtype == DType::e5m2 ? body(E5M2{}) : with_float_type(dtype, body);
}

inline Vec load(const E4M3* source) { return from_half(sign_extend(source) << 7 & 0xBFFF); }
inline Vec load(const E5M2* source) { return from_half(sign_extend(source) << 8); }

// Rounds to nearest even. No magnitude may be beyond the type's largest.
template <int Mantissa, int Bias>
inline void store_fp8(void* target, Vec x) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  constexpr int kDropped = 23 - Mantissa;
  // Next to this, a float's last place is worth as much as a subnormal's.
  constexpr float kAnchor = 1 << (kDropped + 1 - Bias);
  const Words sign = (Words)x >> 24 & 0x80, bits = (Words)x & 0x7FFFFFFF;
  const Words to_even = bits + ((1 << (kDropped - 1)) - 1) + (bits >> kDropped & 1);
  const Words normal = (to_even >> kDropped) - ((127 - Bias) << Mantissa);
  const Words subnormal = (Words)((Vec)bits + kAnchor) - (Words)splat(kAnchor);
  const Words magnitude = (Vec)bits < 2.f / (1 << Bias) ? subnormal : normal;
  store_bits(target, __builtin_convertvector(x == x ? magnitude | sign : sign | 0x7F, Bytes));
}

inline void store(E4M3* target, Vec x) { store_fp8<3, 7>(target, x); }
inline void store(E5M2* target, Vec x) { store_fp8<2, 15>(target, x); }

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
