// Rotary of one head, for the kernels that fuse it.
#pragma once

#include "cpu/simd/vec.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

// Turns the first 2 * pairs channels in place, or with a `direction` of -1 turns them back.
inline void rotate(float* x, const float* cos_sin, int64_t pairs, bool interleaved,
                   float direction = 1) {
  const float *cos = cos_sin, *sin = cos_sin + pairs;
  if (interleaved) {
    for (int64_t i = 0; i < pairs; ++i) {
      const float a = x[2 * i], b = x[2 * i + 1], s = direction * sin[i];
      x[2 * i] = a * cos[i] - b * s;
      x[2 * i + 1] = b * cos[i] + a * s;
    }
    return;
  }
  for (int64_t i = 0, left = pairs; left > 0; i += kLanes, left -= kLanes) {
    const Vec a = load(x + i, left), b = load(x + pairs + i, left);
    const Vec c = load(cos + i, left), s = direction * load(sin + i, left);
    store(x + i, a * c - b * s, left);
    store(x + pairs + i, b * c + a * s, left);
  }
}

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
