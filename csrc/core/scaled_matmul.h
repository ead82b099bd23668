// It has a header of its own because every change to it recompiles the CUTLASS kernels.
#pragma once

#include "core/tensor.h"

namespace octavo {

constexpr int kScaleBlock = 128;

// out = (x * x_scales) @ (weight * weight_scales).T + bias, by CUTLASS. 16 divides K, and 8 N.
// With block scales, for FP8 only, x_scales is [tokens, K / kScaleBlock], with room in each column
// for a multiple of 4 tokens, and weight_scales is [N / kScaleBlock, K / kScaleBlock].
struct ScaledMatmul {
  Tensor out;            // [tokens, N] float16 or bfloat16
  Tensor x;              // [tokens, K] int8 or float8_e4m3fn
  Tensor weight;         // [N, K], of x's dtype
  Tensor x_scales;       // [tokens, 1] float32, column by column
  Tensor weight_scales;  // [N, 1], likewise
  Tensor bias;           // [N] float32, optional
  Tensor workspace;      // [any] uint8

  bool has_block_scales() const { return x_scales.shape[1] > 1; }
  void check() const;
};

}  // namespace octavo
