// The ops of manifold-constrained hyper-connections (mHC), which join branches to several residual
// streams.
//
// A token's n streams, as one vector, go through a weightless RMSNorm and a thin projection. Its
// outputs are the logits of the gates: n to read the streams, n to write the branch's output to
// them, and n x n to mix them meanwhile. The projection is summed in chunks of columns, so that one
// token keeps many cores busy, and the order of its sums depends only on the width.
#pragma once

#include "core/tensor.h"

namespace octavo {

constexpr int kMaxStreams = 4;
constexpr int kMaxStreamLogits = (2 + kMaxStreams) * kMaxStreams;
constexpr int kStreamUnit = 8;  // A stream's width is a multiple of this.
constexpr int kStreamChunk = 128;

// With a branch, stream j becomes gates[0][j] * branch + the sum of gates[1 + i][j] * stream i.
// With a projection, the rounded streams are then multiplied by it.
struct WriteStreams {
  Tensor streams;     // [tokens, n, width]; float32 on a CPU
  Tensor branch;      // [tokens, width], of the same dtype, optional
  Tensor gates;       // [tokens, 1 + n, n] float32, with a branch
  Tensor projection;  // [logits, n, width] float32, optional
  Tensor sums;        // [tokens, chunks, logits + 1] float32: the products, and the sum of squares

  void check() const;
};

// out = the sum of (sigmoid(logit i) + gate_eps) * stream i, or without `sums`, the streams' mean.
// With a `norm_weight`, the rounded result goes through an RMSNorm.
//
// `gates` gets those of the next write: twice the sigmoids of the second n logits, and the softmax
// of each further n, which Sinkhorn's iteration then makes doubly stochastic.
struct ReadStreams {
  Tensor out;          // [tokens, width], of the streams' dtype
  Tensor gates;        // as WriteStreams takes them, optional
  Tensor streams;      // as WriteStreams leaves them
  Tensor sums;         // likewise, optional: (2 + n) * n logits with `gates`, and otherwise n
  Tensor scales;       // [logits] float32: a logit is its scale * its normalised product + its bias
  Tensor bias;         // like scales
  Tensor norm_weight;  // [width] float32, optional
  float eps;           // Of both norms.
  float gate_eps;      // Also added to the softmax, and to each sum that Sinkhorn divides by.
  int64_t iterations;

  void check() const;
};

}  // namespace octavo
