// DeepSeek-V4's choice of experts. The other routers are in moe_ops.h.
#pragma once

#include "core/tensor.h"

namespace octavo {

// The top_k experts by sqrt(softplus(logits)) + bias, best first; of equals, the lower expert. With
// a `table`, they are instead those that it lists for the token's id. Their weights are those
// roots, scaled to a sum of `scale`. A NaN among a row's logits makes its weights NaN.
struct TopkSoftplus {
  Tensor weights;    // [tokens, top_k] float32
  Tensor ids;        // [tokens, top_k] int32
  Tensor logits;     // [tokens, experts]
  Tensor bias;       // [experts] float32, optional
  Tensor table;      // [vocabulary, top_k] int32; optional, and not with a bias
  Tensor token_ids;  // [tokens] int32; only with a table
  float scale;

  void check() const;
};

}  // namespace octavo
