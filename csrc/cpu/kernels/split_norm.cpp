// The two steps of a norm across ranks. Threads split the parts of all tokens.
#include <cmath>

#include "core/split_norm_ops.h"
#include "cpu/simd/vec.h"

namespace octavo::cpu {
namespace {

// Calls body(token, part, columns) for this thread's parts.
template <class Op, class Body>
void for_each_part(const Op& op, Thread& thread, Body body) {
  const Range own = thread.share(2 * thread.tokens(op.x.shape[0]));
  for (int64_t i = own.begin; i < own.end; ++i) {
    body(i / 2, i % 2, i % 2 ? Range{op.split, op.x.shape[1]} : Range{0, op.split});
  }
}

}  // namespace

template <>
void kernel<kLevel>(const MeanSquares& op, Thread& thread) {
  for_each_part(op, thread, [&](int64_t token, int64_t part, Range columns) {
    const float* x = op.x.at<float>(token);
    Vec sum{};
    for (int64_t i = columns.begin; i < columns.end; i += kLanes) {
      const Vec value = load(x + i, columns.end - i);
      sum = fma(value, value, sum);
    }
    *op.out.at<float>(token, part) = sum_of(sum) / columns.size();
  });
}

template <>
void kernel<kLevel>(const NormBySquares& op, Thread& thread) {
  for_each_part(op, thread, [&](int64_t token, int64_t part, Range columns) {
    const float scale = 1 / std::sqrt(*op.squares.at<float>(token, part) / op.ranks + op.eps);
    float* x = op.x.at<float>(token);
    for (int64_t i = columns.begin, left = columns.size(); left > 0; i += kLanes, left -= kLanes) {
      store(x + i, load(x + i, left) * scale * load(op.weight.at<float>(i), left), left);
    }
  });
}

}  // namespace octavo::cpu
