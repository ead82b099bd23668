// The last step of a mixture of experts whose experts have run apart, as on several ranks.
#pragma once

#include "core/tensor.h"

namespace octavo {

// out = sigmoid(shared_gate) * shared + the sum over a token's choices of weight * product.
//
// A CPU adds in order of id, with the very arithmetic of FusedMoe, so both give the same bits. A
// GPU adds in order of choice.
struct SumExperts {
  Tensor out;       // [tokens, width]
  Tensor products;  // [tokens, choices, width], of the same dtype
  Tensor weights;   // [tokens, choices] float32, optional: without them, each is 1
  // [tokens, choices] int32, optional. The product of an id outside [0, experts) is not read.
  Tensor ids;
  int64_t experts;
  Tensor shared;       // like out, optional
  Tensor shared_gate;  // [tokens, 1], optional: without it, `shared` is added as it is

  void check() const;
};

}  // namespace octavo
