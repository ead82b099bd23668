// Inputs for bfloat16 weights, on the levels that multiply in bfloat16 with float32 sums.
#pragma once

#include "cpu/products/blocked.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

// Rows rounded to bfloat16, each padded with zeros to whole cache lines.
class BFloatRows {
 public:
  static constexpr int64_t kLineDepth = kCacheLine / sizeof(BFloat);

  BFloatRows(const Linear& op, Block block)
      : rows_(block.rows),
        depth_(op.x.shape[1]),
        stride_(odd_lines(depth_ * sizeof(BFloat)) / sizeof(BFloat)),
        inputs_(reinterpret_cast<BFloat*>(block.data)) {}

  int64_t bytes() const { return rows_ * stride_ * sizeof(BFloat); }

  void prepare(int64_t row, const float* x, const float* next) const {
    const int64_t depth = depth_;
    BFloat* rounded = inputs_ + row * stride_;
    for (int64_t k = 0; k < round_up(depth, kLineDepth); k += kLanes) {
      __builtin_prefetch(next + k);
      store(rounded + k, k < depth ? load(x + k, depth - k) : Vec{});
    }
  }

 protected:
  const int64_t rows_, depth_, stride_;
  BFloat* const inputs_;
};

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
