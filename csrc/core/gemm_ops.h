// A GPU's matrix products on quantised weights.
#pragma once

#include "core/block_types.h"
#include "core/scaled_matmul.h"

namespace octavo {

// How a weight's values are stored. The sparse ones keep two of every four.
enum class Codes : uint8_t { uint4, uint8, e4m3, sparse_uint4, sparse_uint8 };

// Each of GGUF's block types is one too.
constexpr int kFirstBlockCodes = 64;
constexpr Codes codes_of(BlockType type) {
  return static_cast<Codes>(kFirstBlockCodes + static_cast<int>(type));
}
constexpr bool has_blocks(Codes codes) { return static_cast<int>(codes) >= kFirstBlockCodes; }
constexpr BlockType type_of(Codes codes) {
  return static_cast<BlockType>(static_cast<int>(codes) - kFirstBlockCodes);
}

// A weight in fragment order is cut into slabs of 16 rows by 64 columns, each of two units of 32
// columns. gpu/gemm/slab.h says where a value lies in its slab.
constexpr int kSlabRows = 16, kSlabColumns = 64, kUnitColumns = 32;
constexpr int kDepthMultiple = 128;  // What the columns are padded to.

constexpr bool is_sparse(Codes codes) {
  return codes == Codes::sparse_uint4 || codes == Codes::sparse_uint8;
}
constexpr int bits_of(Codes codes) {
  return codes == Codes::uint4 || codes == Codes::sparse_uint4 ? 4 : 8;
}
constexpr int slab_words(Codes codes) {
  return is_sparse(codes) ? 16 * bits_of(codes) + 32 : 32 * bits_of(codes);
}

// weight[row, k] = row_scales[row] * scale * (code - zero), by the scale and zero of k's group.
// Group scales are at most 1, so that they survive in 16 bits whatever the weight's magnitude.
//
// Blocks have their scales within `slabs`, which gpu/gemm/blocks.h lays out. Their `scales` are the
// type's int8 grid, if it has one, and `group_shift` is not read.
struct FragmentWeight {
  Tensor slabs;       // [depth / 64, rows / 16, slab_words] int32
  Tensor scales;      // [groups, rows] int32: a float32 whose lowest byte is really the zero point
  Tensor row_scales;  // [rows] float32
  Codes codes;
  int group_shift;  // Column k is in group k >> group_shift. At least 5.

  constexpr int64_t rows() const { return slabs.shape[1] * kSlabRows; }
  void check(int64_t used_rows, int64_t used_depth) const;
};

// out = activation(x @ weight.T + bias). If `gated`, gate and up rows alternate, and
// out = activation(gate) * up.
struct MixedMatmul : FragmentWeight {
  Tensor out;   // [tokens, N]
  Tensor x;     // [tokens, K], of out's dtype
  Tensor bias;  // [rows] float32, optional
  Activation activation;
  bool gated;
  // To split K over several blocks. The larger they are, the further it can be split.
  Tensor workspace;  // [any] float32
  Tensor tickets;    // [any] int32: zeros, which the kernel leaves as zeros

  void check() const;
};

// out = weight, as a plain matrix. If `gated`, the gate's rows come first, and then the up rows.
struct Unpack : FragmentWeight {
  Tensor out;  // [N, K]
  bool gated;
  Tensor ids;  // [N] int32, optional, for blocks that are not gated: the rows to take

  void check() const;
};

// Rows of 8-bit inputs: x = scale * (value - zero_point). A dynamic scale gives the largest value
// of a row, or of each kScaleBlock columns, the largest code.
struct QuantizedRows {
  Tensor values;       // [tokens, width] int8 or float8_e4m3fn, where 16 divides the width
  Tensor scales;       // [tokens, 1] or [tokens, width / kScaleBlock] float32; always written
  float static_scale;  // 0 for dynamic ones
  int zero_point;

  void check(int64_t tokens, int64_t width) const;
};

// What Activate or Norm would write, quantised. Their `out` is left out.
struct ActivateAndQuantize : Activate, QuantizedRows {
  void check() const;
};

struct NormAndQuantize : Norm, QuantizedRows {
  void check() const;
};

}  // namespace octavo
