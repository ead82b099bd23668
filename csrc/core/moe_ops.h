// The ops of a mixture of experts.
//
// Each token chooses top_k experts. Pair p is choice p % top_k of token p / top_k.
#pragma once

#include "core/gemm_ops.h"

namespace octavo {

constexpr int64_t kMaxExperts = 1024, kMaxExpertGroups = 32;
constexpr float kLeastTotalWeight = 1e-20f;  // Added to a sum of sigmoids before dividing by it.

// The checks that several ops share.
void check_experts(int64_t experts);
void check_shared(const Tensor& shared, const Tensor& gate, const Tensor& out);
void check_limit(float limit, Activation activation, bool gated);

// The largest top_k of softmax(logits), largest first; of equals, the lower expert. A row's ids are
// distinct and in range whatever it holds, and a NaN in it makes its weights NaN.
struct TopkSoftmax {
  Tensor weights;    // [tokens, top_k] float32
  Tensor ids;        // [tokens, top_k] int32
  Tensor logits;     // [tokens, experts]
  bool renormalize;  // Scale each token's weights to a sum of one.
  // [experts] float32, optional: a factor on each expert's weight, after all else.
  Tensor expert_scales = {};

  void check() const;
};

// The top_k experts by sigmoid(logits) + bias, likewise, with the weights scale * sigmoid(logits).
// Experts form equal groups of neighbours, and only the top_groups whose best two add up to the
// most take part; of equals, the lower group.
struct TopkSigmoid {
  Tensor weights;  // [tokens, top_k] float32
  Tensor ids;      // [tokens, top_k] int32
  Tensor logits;   // [tokens, experts]
  Tensor bias;     // [experts] float32, optional
  int64_t groups, top_groups;
  bool renormalize;  // Scale each token's weights to a sum of `scale`.
  float scale;

  void check() const;
};

// Sorts the pairs by expert, keeping their order within each, and pads each expert's to whole
// blocks. Padding, and all that follows the last block, holds the number of pairs.
struct AlignBlocks {
  Tensor pairs;          // [blocks * block_size] int32
  Tensor block_experts;  // [blocks] int32; -1 after the last block
  Tensor length;         // [1] int32: where in `pairs` the last block ends
  Tensor ids;            // [tokens, top_k] int32
  int64_t experts;
  int64_t block_size;
  // [1] int32, optional, and for a GPU only: the rows of `ids` from here on join no block.
  Tensor num_tokens;

  void check() const;
};

// For a CPU: out = sigmoid(shared_gate) * shared + the sum over a token's experts e, in order of e,
// of weight * down[e](activation(gate[e](x)) * up[e](x)), or unless `gated`, of
// weight * down[e](activation(up[e](x))).
//
// With a `limit`, gated silu becomes the clamped SwiGLU: g * sigmoid(alpha * g) * (u + beta), where
// g is the gate, cut off above at the limit, and u is `up`, cut off on both sides.
struct FusedMoe {
  Tensor out;      // [tokens, width] float32
  Tensor x;        // like out
  Tensor weights;  // [tokens, top_k] float32
  Tensor ids;      // [tokens, top_k] int32
  // A Linear's weight and optional order, with a first axis of experts.
  Tensor up;
  Encoding up_encoding;
  Tensor up_order;
  // An ungated Linear's.
  Tensor down;
  Encoding down_encoding;
  Tensor down_order;
  Activation activation;
  bool gated;
  Tensor shared;       // like out, optional: the output of an expert that every token has
  Tensor shared_gate;  // [tokens, 1] float32, optional: without it, `shared` is added as it is
  Tensor hidden;       // [tokens * top_k, an expert's intermediate size] float32: workspace
  Tensor up_bias;      // A Linear's, with a first axis of experts; optional
  Tensor down_bias;    // likewise
  float limit;         // 0 for none
  float alpha, beta;
  // Optional: the gate as a matrix of its own, because it is not encoded as `up` is. That is then
  // packed as if it had no gate, and takes no activation.
  Tensor gate;
  Encoding gate_encoding;
  Tensor gate_order;

  // An expert's two layers, with these rows of `hidden` between them.
  Linear up_of(int64_t expert, const Tensor& inputs, const Tensor& hidden_rows) const;
  Linear gate_of(int64_t expert, const Tensor& inputs, const Tensor& hidden_rows) const;
  Linear down_of(int64_t expert, const Tensor& hidden_rows, const Tensor& outputs) const;

  void check() const;
};

// What one block of a GPU's grouped GEMM computes: sorted pairs by rows of a weight. Smallest
// first.
struct ExpertTile {
  int tokens, rows;
};
constexpr ExpertTile kExpertTiles[] = {{8, 32}, {16, 64}, {64, 128}, {128, 128}, {128, 256}};

// For a GPU: one of the experts' two layers, as a grouped GEMM. Without `out` it is the first, and
// clears the tickets: products[p] = activation(up), or if `gated`, activation(gate) * up, whose
// rows alternate. With `out` it is the second: products[p] = weights[p] * down(x), and `out` is as
// in FusedMoe but summed in order of choice. A token with a pair that is in no block is not
// written.
struct ExpertMatmul {
  Tensor products;  // [pairs, N]
  Tensor x;         // [tokens, K] or [pairs, K], of the same dtype
  // A FragmentWeight's, with a first axis of experts. An unquantised weight has neither kind of
  // scales, and has x's dtype. It lies row by row, as CUTLASS reads it, and is viewed as
  // [experts, depth / kSlabColumns, rows / kSlabRows, kSlabRows, kSlabColumns].
  Tensor slabs;
  Tensor scales;
  Tensor row_scales;
  Codes codes;
  int group_shift;
  // From AlignBlocks, with a block size of tile_tokens.
  Tensor pairs;
  Tensor block_experts;
  int tile_tokens;
  int tile_rows;
  Tensor tickets;  // [tokens, the width of `out` in the smallest tiles] int32
  Activation activation;
  bool gated;
  Tensor bias;               // [experts, the slabs' rows] float32, optional
  float limit, alpha, beta;  // As in FusedMoe.
  Tensor out;                // optional, and so are all that follow
  Tensor weights;
  Tensor shared;
  Tensor shared_gate;

  constexpr int pairs_per_input() const { return int(products.shape[0]) / int(x.shape[0]); }
  void check() const;
};

}  // namespace octavo
