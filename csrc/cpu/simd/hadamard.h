// The rotation of Encoding::rotated_int8.
#pragma once

#include "cpu/simd/tile.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

constexpr int kUnitVecs = kGroupUnit / kLanes;

// Multiplies kGroupUnit values by Sylvester's Hadamard matrix, with a butterfly for each bit of a
// value's index: first the bits that name its lane, then those that name its vector.
template <int Distance = 1>
inline OCTAVO_INLINE void hadamard(Vec (&x)[kUnitVecs]) {
  unroll<kUnitVecs>([&](int v) OCTAVO_INLINE {
    if constexpr (Distance < kLanes) {
      const Vec signs = (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1);
      x[v] = fma(x[v], signs, permute(x[v], [](int lane) { return lane ^ Distance; }));
    } else if (const int partner = v ^ Distance / kLanes; v < partner) {
      const Vec a = x[v], b = x[partner];
      x[v] = a + b, x[partner] = a - b;
    }
  });
  if constexpr (2 * Distance < kGroupUnit) hadamard<2 * Distance>(x);
}

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
