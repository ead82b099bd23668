// A GPU's matrix product on plain weights, whose sums take their terms in order of K.
#pragma once

#include "core/check.h"
#include "core/layer_ops.h"

namespace octavo {

// out = activation(x @ weight.T + bias). If `gated`, the gate's rows come first and then the up
// rows, and out = activation(gate) * up. A token's result does not depend on the other tokens.
struct DenseMatmul {
  Tensor out;     // [tokens, N]
  Tensor x;       // [tokens, K], of out's dtype
  Tensor weight;  // [N, K], or [2 * N, K]; of out's dtype
  Tensor bias;    // [its rows], of out's dtype; optional
  Activation activation;
  bool gated;

  void check() const {
    Expect("out", out).floating().shape({kAny, kAny}).dense_rows();
    Expect("x", x).dtype(out.dtype).shape({out.shape[0], kAny}).dense_rows();
    const int64_t rows = out.shape[1] * (gated ? 2 : 1);
    Expect("weight", weight).dtype(out.dtype).shape({rows, x.shape[1]}).dense_rows();
    if (bias) Expect("bias", bias).vector(out.dtype, rows);
  }
};

}  // namespace octavo
