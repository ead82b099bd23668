#include "core/split_norm_ops.h"

#include "core/check.h"

namespace octavo {
namespace {

void check_parts(const Tensor& x, int64_t split) {
  Expect("x", x).activations().shape({kAny, kAny}).dense_rows();
  require(split > 0 && split < x.shape[1], "split must leave a column of x on each side");
}

}  // namespace

void MeanSquares::check() const {
  check_parts(x, split);
  Expect("out", out).dtype(DType::f32).shape({x.shape[0], 2}).dense_rows();
}

void NormBySquares::check() const {
  check_parts(x, split);
  Expect("squares", squares).dtype(DType::f32).shape({x.shape[0], 2}).dense_rows();
  Expect("weight", weight).vector(DType::f32, x.shape[1]);
  require(ranks > 0, "ranks must be one or more");
  require(eps >= 0, "eps must be zero or more");
}

}  // namespace octavo
