// The ops on either side of attention over rows: what prepares a row, and per-head projections.
//
// A cache of rows is [pages, heads, entries, width], with the width innermost on every backend.
// Slot s is entry s % entries of page s / entries.
#pragma once

#include "core/layer_ops.h"

namespace octavo {

constexpr int64_t kMaxRotatedWidth = 1024;

// A norm of some channels of each head, then rotary of some, then the write to `out`, to a cache
// or to both. Each part is optional. The cache holds x / scale, saturated.
struct RotateRows {
  Tensor out;         // like x, and may be it; optional
  Tensor x;           // [tokens, heads, width]
  int64_t norm_size;  // The first so many channels pass an RMSNorm, or a LayerNorm if `center`.
  Tensor weight;      // [norm_size] float32, optional
  Tensor bias;        // likewise
  bool center;
  float eps;
  Tensor positions;      // [tokens] int32; only with cos_sin
  Tensor cos_sin;        // [max_positions, rotary_size] float32: cosines, then sines; optional
  int64_t rotary_start;  // The first channel that turns.
  bool interleaved;      // Pairs are (2i, 2i + 1), not (i, i + rotary_size / 2).
  bool inverse;          // Turns by the opposite angles.
  Tensor cache;          // optional
  Tensor cache_scales;   // [heads] float32, optional
  Tensor slots;          // [tokens] int32; a token with a negative slot is not cached

  void check() const;
};

// out[:, g] = x[:, g] @ weight[g].T: a linear layer for each group, such as a head.
struct GroupedLinear {
  Tensor out;     // [tokens, groups, N]
  Tensor x;       // [tokens, groups, K]; float32 on a CPU
  Tensor weight;  // A CPU's: [groups, ...], each packed as Linear's. A GPU's: [groups, N, K].
  Encoding encoding;
  Tensor order;  // [groups, any] int32, optional: see Linear

  Linear layer_of(int64_t group) const;
  void check() const;
};

}  // namespace octavo
