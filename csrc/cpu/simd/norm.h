// RMSNorm and LayerNorm of one row, for the kernels that fuse them.
#pragma once

#include <cmath>

#include "cpu/simd/vec.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

// `out` may be `x`, and `bias` may be null.
template <class T, class W>
inline void normalize(T* out, const T* x, const W* weight, const W* bias, int64_t width, float eps,
                      bool center) {
  float mean = 0;
  if (center) {
    Vec sum{};
    for (int64_t i = 0; i < width; i += kLanes) sum += load(x + i, width - i);
    mean = sum_of(sum) / width;
  }
  Vec squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec deviation = load(x + i, width - i, mean) - mean;
    squares = fma(deviation, deviation, squares);
  }
  const float scale = 1 / std::sqrt(sum_of(squares) / width + eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = width - i;
    const Vec y = (load(x + i, left) - mean) * scale * load(weight + i, left);
    store(out + i, bias ? y + load(bias + i, left) : y, left);
  }
}

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
