// The arrays that the model reads, filled from a step's plan on the host, for every backend.
//
// This is C++ because a decode step streams the weights through the caches and evicts Python. In
// NumPy, the same work would then take as long as two layers of a small model.
#pragma once

#include <vector>

#include "core/tensor.h"

namespace octavo {

// Borrowed int32 tensors in host memory: the runner's table of sequences, and a step's inputs.
struct Layout {
  // The table, with a row for each sequence.
  Tensor history;         // [sequences, max_length]: tokens; left out if they are on a GPU
  Tensor page_tables;     // [tables, sequences, columns]: cache groups, then cross-attention's
  Tensor shared;          // [sequences]: the positions below this are not written to the cache
  Tensor source_lengths;  // [sequences]: lengths of the encoder's inputs

  // Rows: the token, or without `history` its index there; its position; its slot in each group.
  Tensor by_token;     // [2 + groups, tokens]
  Tensor by_sequence;  // [3, sequences + 1]. Rows: query start, length, length of the source.
  Tensor step_tables;  // Like page_tables, with a row for each sequence of the step.

  int64_t page_size, max_length;

  void check() const;

  // The step's sequence i is row seq_indices[i] of the table, and computes counts[i] tokens from
  // position starts[i] on. Tokens up to `padded` are padding. Returns how many columns of
  // step_tables are in use.
  using List = std::vector<int32_t>;
  int64_t fill(const List& seq_indices, const List& starts, const List& counts,
               int64_t padded) const;
};

}  // namespace octavo
