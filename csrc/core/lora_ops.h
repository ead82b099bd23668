// Low-rank adapters, many in one batch: out += B(A(x)), with each token's own A and B.
//
// An adapter lives in a slot, and rows[starts[s]] to rows[starts[s + 1] - 1] are the tokens that
// use slot s. No token is listed twice, and the rows of one that is not listed are left alone.
// Kernels read these and the ranks from memory, so a graph outlives both batches and adapters.
//
// A layer may be several parts side by side (q, k and v), each with its own A and B. A slot holds
// them without gaps, so its cost follows its real ranks: the As stacked as one matrix, and the Bs
// one after another. Each matrix is in a Linear's panels (layer_ops.h), with its depth padded to an
// even number. On a GPU, every dtype is interleaved as bfloat16 is there.
#pragma once

#include "core/layer_ops.h"

namespace octavo {

// A row of the `parts` tensor: where one part of a slot's adapter reads and writes.
struct LoraPart {
  int32_t column, width;  // In `out`.
  int32_t first, rank;    // In `low`, and so among the rows of A. The rank may be zero.
  int32_t line;           // In the slot's `b`.

  constexpr int64_t end() const { return int64_t{first} + rank; }
  constexpr int64_t panels() const { return (int64_t{width} + kPanel - 1) / kPanel; }
  constexpr int64_t panel_lines() const { return int64_t{rank} + rank % 2; }
};

constexpr const LoraPart& part_of(const Tensor& parts, int64_t slot, int64_t index) {
  return static_cast<const LoraPart*>(parts.data)[slot * parts.shape[1] + index];
}

// The rows of a slot's stacked A, or -1 if `low` has no room for them.
constexpr int64_t stacked_rank(const Tensor& parts, int64_t slot, const Tensor& low) {
  const int64_t rank = part_of(parts, slot, parts.shape[1] - 1).end();
  return rank >= 0 && rank <= low.shape[1] ? rank : -1;
}

// low = A(x). Columns beyond a slot's stacked rank hold nothing of use.
struct LoraShrink {
  Tensor low;     // [tokens, panels * kPanel] float32
  Tensor x;       // [tokens, K]; float32 on a CPU
  Tensor a;       // [slots, panels, K rounded up to even, kPanel]
  Tensor parts;   // [slots, parts, 5] int32
  Tensor rows;    // [at least starts[slots]] int32
  Tensor starts;  // [slots + 1] int32

  void check() const;
};

// LoraShrink of one-hot inputs, for an embedding: low is a column of A.
struct LoraLookup {
  Tensor low;
  Tensor ids;       // [tokens] int32
  int64_t entries;  // K
  Tensor a;
  Tensor parts;
  Tensor rows;
  Tensor starts;

  void check() const;
};

// out += B(low)
struct LoraExpand {
  Tensor out;  // [tokens, N]; float32 on a CPU
  Tensor low;
  Tensor b;  // [slots, lines, kPanel]
  Tensor parts;
  Tensor rows;
  Tensor starts;

  // Whether a part lies within the tensors.
  constexpr bool holds(const LoraPart& part) const {
    return (part.column | part.width | part.first | part.rank | part.line) >= 0 &&
           int64_t{part.column} + part.width <= out.shape[1] && part.end() <= low.shape[1] &&
           part.line % 2 == 0 && part.line + part.panels() * part.panel_lines() <= b.shape[1];
  }
  void check() const;
};

}  // namespace octavo
