// From a step's plan to the arrays that the model reads. It runs on the host, for every backend.
//
// A decode step streams the weights through the caches and evicts Python. In NumPy, this would then
// take as long as two layers of a small model.
#pragma once

#include <vector>

#include "core/tensor.h"

namespace octavo {

// All are int32 and in host memory. It does not own them.
struct Layout {
  // What is known of the sequence in each slot.
  Tensor history;         // [slots, max_length], its tokens; left out if they are on a GPU
  Tensor page_tables;     // [tables, slots, columns]: cache groups, then cross-attention's
  Tensor shared;          // [slots]: the positions below this are not written to the cache
  Tensor source_lengths;  // [slots]

  // Rows: the token, or without `history` its index there; its position; its place in each group.
  Tensor by_token;     // [2 + groups, tokens]
  Tensor by_sequence;  // [3, slots + 1]. Rows: query start, length, length of the source.
  Tensor step_tables;  // Like page_tables, with a row for each sequence of the step.

  int64_t page_size, max_length;

  void check() const;

  // Sequence i computes counts[i] tokens of slots[i], from position starts[i] on, and tokens up to
  // `padded` are padding. Returns how many columns of step_tables are in use.
  using List = std::vector<int32_t>;
  int64_t fill(const List& slots, const List& starts, const List& counts, int64_t padded) const;
};

}  // namespace octavo
