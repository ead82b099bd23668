// The RMSNorm of rows whose columns are spread over ranks, in two steps with a sum between them.
//
// A row of x is two parts, which are normalised apart: the columns before `split`, and the rest.
// So a projection's queries and keys take one collective.
#pragma once

#include "core/tensor.h"

namespace octavo {

// The mean of the squares of each part.
struct MeanSquares {
  Tensor out;  // [tokens, 2] float32
  Tensor x;    // [tokens, width]; float32 on a CPU
  int64_t split;

  void check() const;
};

// In place, x *= weight / sqrt(squares / ranks + eps).
struct NormBySquares {
  Tensor x;        // [tokens, width]; float32 on a CPU
  Tensor squares;  // [tokens, 2] float32: the sum of every rank's MeanSquares
  Tensor weight;   // [width] float32
  int64_t split, ranks;
  float eps;

  void check() const;
};

}  // namespace octavo
