// The clamped SwiGLU of a dense MLP. Experts have the same activation within FusedMoe.
#pragma once

#include "core/tensor.h"

namespace octavo {

// out = g * sigmoid(alpha * g) * (u + beta), where g is a row's first half, cut off above at the
// limit, and u is its second, cut off on both sides.
struct ClampedSwiglu {
  Tensor out;  // [tokens, width]
  Tensor x;    // [tokens, 2 * width]; float32 on a CPU
  float limit, alpha, beta;

  void check() const;
};

}  // namespace octavo
