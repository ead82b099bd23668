// Pairs of row-wise ops that a GPU runs as one launch. They give the bits of the two apart.
#pragma once

#include "core/check.h"
#include "core/gemm_ops.h"

namespace octavo {

// A norm of the branch `x`, in place, and then Norm or NormAndQuantize with a residual. With
// neither `out` nor `values`, the normed branch is only added to the residual.
struct SandwichNorm : NormAndQuantize {
  Tensor inner_weight, inner_bias;
  float inner_eps;
  bool inner_center;

  constexpr Norm inner() const {
    return {x, x, {}, inner_weight, inner_bias, inner_eps, inner_center, 1};
  }

  void check() const {
    inner().check();
    Expect("residual", residual).like(x).dense_rows();
    if (values) NormAndQuantize::check();
    if (out) Norm::check();
  }
};

// Gate, and then its contiguous `out` quantised a token at a time.
struct GateAndQuantize : Gate, QuantizedRows {
  void check() const {
    Gate::check();
    Expect("out", out).contiguous();
    QuantizedRows::check(x.shape[0], x.shape[1] * x.shape[2]);
  }
};

}  // namespace octavo
