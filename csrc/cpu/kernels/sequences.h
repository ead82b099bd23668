// The sequences of a step, for the kernels that carry a state through them.
#pragma once

#include <vector>

#include "core/recurrent_ops.h"
#include "cpu/simd/vec.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

struct Sequence {
  Range rows;
  int64_t source;  // Negative for a state of zeros.
};

// The sequences that have tokens. There are none if an index is out of bounds, which fails the op.
template <class Op>
std::vector<Sequence>& sequences_of(const Op& op, Thread& thread) {
  static thread_local std::vector<Sequence> sequences;
  const auto refuse = [&](const char* message) -> auto& {
    thread.fail(message);
    sequences.clear();
    return sequences;
  };
  sequences.clear();
  const auto ints = [](const Tensor& tensor) { return tensor.at<int32_t>(); };
  const int32_t *starts = ints(op.query_starts), *targets = ints(op.targets);
  const int64_t slots = op.states.shape[0];
  for (int64_t s = 0; s < op.sources.shape[0]; ++s) {
    const Sequence sequence{{starts[s], starts[s + 1]}, ints(op.sources)[s]};
    const auto [begin, end] = sequence.rows;
    if (begin == end) continue;
    if (begin < 0 || end < begin || end > thread.tokens(op.targets.shape[0])) {
      return refuse("query_starts must ascend, and stay within the tokens");
    }
    if (sequence.source >= slots || *std::max_element(targets + begin, targets + end) >= slots) {
      return refuse("a slot is outside the states");
    }
    sequences.push_back(sequence);
  }
  return sequences;
}

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
