// The ops around Hopper's grouped GEMM, whose weights lie row by row.
#pragma once

#include "core/layer_ops.h"

namespace octavo {

// A workspace has room for two tables of groups, and for each processor's TMA descriptors.
constexpr int64_t kGroupTableBytes = 80 << 10, kDescriptorBytes = 1 << 10;

// What FusedMoe computes, summed in order of choice. A pair that is not among `pairs` adds nothing.
//
// Weights are [experts, at least N, at least K]. If they have x's dtype, gate and up rows
// alternate. If they are float8_e4m3fn, the gate's come first, and their inputs are quantised to
// that type with a scale for each kScaleBlock columns.
struct GroupedExperts {
  Tensor out;      // like x
  Tensor x;        // [tokens, width] float16 or bfloat16
  Tensor weights;  // [tokens, top_k] float32
  // From AlignBlocks, with a block size of 1.
  Tensor pairs;
  Tensor pair_experts;
  Tensor places;  // like pairs, contents ignored

  Tensor up;
  Tensor up_scales;      // [experts, N / kScaleBlock, K / kScaleBlock] float32; for FP8 only
  Tensor up_row_scales;  // [experts, at least N] float32, optional
  Tensor up_bias;        // likewise
  // The contents of these three are ignored.
  Tensor up_inputs;        // [pairs, K], of the weights' dtype
  Tensor up_input_scales;  // [pairs, K / kScaleBlock] float32; for FP8 only
  Tensor up_products;      // [pairs, N], of x's dtype, or for FP8 bfloat16

  Tensor down;
  Tensor down_scales;
  Tensor down_row_scales;
  Tensor down_bias;
  Tensor down_inputs;
  Tensor down_input_scales;
  Tensor down_products;

  // As in FusedMoe.
  Activation activation;
  bool gated;
  float limit, alpha, beta;
  Tensor shared;
  Tensor shared_gate;

  Tensor workspace;  // [any] uint8

  void check() const;
};

// out = x @ weight.T, as a single group. K is never split, so a row does not depend on the others.
struct CutlassMatmul {
  Tensor out;        // [tokens, N], where 8 divides N
  Tensor x;          // [tokens, K] float16 or bfloat16, where 8 divides K
  Tensor weight;     // [N, K]
  Tensor workspace;  // [any] uint8

  void check() const;
};

}  // namespace octavo
