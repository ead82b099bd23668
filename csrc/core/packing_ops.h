// The ops that prepare weights for a CPU as they load. layer_ops.h has the packed layouts.
//
// They have no GPU kernels: a GPU rounds and packs with torch, whose ops are quick there.
#pragma once

#include "core/block_types.h"

namespace octavo {

// Packs a float matrix, which may be one part of a fused or gated one.
struct PackFloats {
  Tensor out;  // packed, in the dtype of x, and zero beforehand. Its panels may lie apart.
  Tensor x;    // [N, K], with any strides

  void check() const;
};

// Packs a quantised matrix. If `gated`, the panels of its two halves alternate.
struct PackCodes {
  Tensor out;          // packed, and zero beforehand
  Tensor codes;        // [N, K] uint8, e4m3, or int8, which is stored plus 128
  Tensor scales;       // [N, G] float32
  Tensor zero_points;  // [N, G] uint8, for integer codes
  Tensor owners;       // [packed groups] int64: the column of `scales` that each group takes
  Encoding encoding;
  bool gated;

  void check() const;
};

// Packs a matrix of GGUF's blocks, likewise. The process keeps the grid for the kernels.
struct PackBlocks {
  Tensor out;     // packed, and zero beforehand
  Tensor blocks;  // [N, bytes] uint8
  Tensor scales;  // [N] float32
  Tensor grid;    // [any] int8, if the type has one
  Encoding encoding;
  bool gated;

  void check() const;
};

// Rounds each row to int8, behind the rotation of Encoding::rotated_int8.
struct RoundRotated {
  Tensor values;  // [N, K padded to kGroupUnit] int8
  Tensor scales;  // [N, 1] float32
  Tensor x;       // [N, K]

  void check() const;
};

// Rounds each kGroupUnit columns of a row to 4 bits, on the best of several grids. It gives the
// same bits as _fit_grids in weights/rounding.py, which explains the search.
struct RoundInt4 {
  Tensor codes;        // [N, K padded to kGroupUnit] uint8
  Tensor scales;       // [N, groups] float32
  Tensor zero_points;  // [N, groups] uint8
  Tensor x;            // [N, K]
  Tensor extra_steps;  // [grids] float32

  void check() const;
};

}  // namespace octavo
