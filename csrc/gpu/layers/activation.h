// The activation functions, for any kernel that ends in one.
#pragma once

#include "core/layer_ops.h"
#include "gpu/device/numeric.h"

namespace octavo::gpu {

OCTAVO_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-kLog2E * x)); }

OCTAVO_DEVICE float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::silu: return x * sigmoid(x);
    case Activation::gelu: return 0.5f * x * (1 + erff(x * 0.7071067811865476f));
    // (1 + tanh(y)) / 2 is sigmoid(2 y).
    case Activation::gelu_tanh:
      return x * sigmoid(1.5957691216057308f * x * (1 + 0.044715f * x * x));
    case Activation::relu: return x < 0 ? 0 : x;
    case Activation::tanh: return tanhf(x);
    case Activation::relu2: return x < 0 ? 0 : x * x;
    case Activation::sigmoid: return sigmoid(x);
    default: return x;
  }
}

// A pack of what Activate computes, from the pack at `x` in a row that gives `width` outputs.
template <int N, class T>
OCTAVO_DEVICE Floats<N> activate(const Activate& op, const T* x, int64_t width) {
  Floats<N> y = load<N>(x);
  const Floats<N> up = op.gated ? load<N>(x + width) : y;
#pragma unroll
  for (int i = 0; i < N; ++i) y[i] = activate(op.activation, y[i]) * (op.gated ? up[i] : 1);
  return y;
}

}  // namespace octavo::gpu
