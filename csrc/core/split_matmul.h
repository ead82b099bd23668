// It has a header of its own because every change to it recompiles CUTLASS kernels.
#pragma once

#include "core/scaled_matmul.h"

namespace octavo {

// The tile of its kernel: rows of the weight, by tokens.
constexpr int kSplitTileRows = 128, kSplitTileTokens = 32;

// ScaledMatmul for few tokens, on Hopper. K is cut into equal parts of whole scale blocks, whose
// sums are added in order.
struct SplitMatmul : ScaledMatmul {
  // [parts, tokens, N], contents ignored: int32 for int8 operands, and otherwise float32
  Tensor partials;

  void check() const;
};

}  // namespace octavo
