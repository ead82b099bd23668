// The ops that treat each token by itself.
//
// An op is a struct of its arguments, the same for every backend. check() looks at dtypes, shapes
// and strides, and runs before any kernel does. Indices are data, so kernels check those.
#pragma once

#include "core/tensor.h"

namespace octavo {

enum class Activation : uint8_t { identity, silu, gelu, gelu_tanh, relu, tanh };

// A packed [N, K] matrix is [N / kPanel, K, kPanel], zero-padded: the weights of kPanel outputs,
// in the order that a kernel streams them. A bfloat16 panel is really [K / 2, kPanel, 2], with K
// padded to even, so that a shift widens one k and a mask the next.
constexpr int64_t kPanel = 16;

// out = scale * table[ids], or out += that.
struct Embed {
  Tensor out;    // [tokens, width]
  Tensor table;  // [rows, width], or packed
  Tensor ids;    // [tokens] int32
  float scale;
  bool accumulate;

  void check() const;
};

// out = x, or out += x. Either may have gaps between its parts.
struct Copy {
  Tensor out;  // [tokens, parts, width]
  Tensor x;    // like out
  bool accumulate;

  void check() const;
};

// RMSNorm, or LayerNorm if `center`. With a residual: residual += branch_scale * x, in place, and
// the rounded sum is what gets normalised.
struct Norm {
  Tensor out;       // [tokens, width]; may be x
  Tensor x;         // [tokens, width]
  Tensor residual;  // [tokens, width], optional
  Tensor weight;    // [width], float32 or the dtype of x
  Tensor bias;      // like weight, optional
  float eps;
  bool center;
  float branch_scale;

  void check() const;
};

// out = activation(x), or if `gated`, activation(x[:, :width]) * x[:, width:].
struct Activate {
  Tensor out;  // [tokens, width]
  Tensor x;    // [tokens, width], or [tokens, 2 * width]
  Activation activation;
  bool gated;

  void check() const;
};

// out = activation(x @ weight.T + bias). If `gated`, gate and up panels alternate, and
// out = activation(gate) * up.
struct Linear {
  Tensor out;     // [tokens, N] float32
  Tensor x;       // [tokens, K] float32
  Tensor weight;  // packed
  Tensor bias;    // [panels * kPanel] float32 in the panels' order, optional
  Activation activation;
  bool gated;

  void check() const;
};

}  // namespace octavo
