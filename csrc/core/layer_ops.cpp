#include "core/layer_ops.h"

#include "core/check.h"

namespace octavo {
namespace {

int64_t packed_depth(const Tensor& packed, int64_t depth) {
  return packed.dtype == DType::bf16 ? depth + depth % 2 : depth;
}

}  // namespace

void Embed::check() const {
  Expect("out", out).floating().shape({kAny, kAny}).dense_rows();
  Expect("ids", ids).vector(DType::i32, out.shape[0]);
  const Expect rows = Expect("table", table).floating();
  if (table.rank == 3) {
    rows.shape({kAny, packed_depth(table, out.shape[1]), kPanel}).contiguous();
  } else {
    rows.shape({kAny, out.shape[1]}).dense_rows();
  }
}

void Copy::check() const {
  Expect("out", out).floating().shape({kAny, kAny, kAny}).dense_rows();
  Expect("x", x).like(out).dense_rows();
}

void Norm::check() const {
  Expect("x", x).floating().shape({kAny, kAny}).dense_rows();
  Expect("out", out).like(x).dense_rows();
  if (residual) Expect("residual", residual).like(x).dense_rows();
  Expect("weight", weight).dtype({DType::f32, x.dtype}).shape({x.shape[1]}).contiguous();
  if (bias) Expect("bias", bias).like(weight).contiguous();
  require(eps >= 0, "eps must be zero or more");
}

void Activate::check() const {
  Expect("out", out).floating().shape({kAny, kAny}).dense_rows();
  const int64_t width = out.shape[1] * (gated ? 2 : 1);
  Expect("x", x).dtype(out.dtype).shape({out.shape[0], width}).dense_rows();
}

void Linear::check() const {
  Expect("x", x).dtype(DType::f32).shape({kAny, kAny}).dense_rows();
  require(x.shape[1] > 0, "x must have at least one column");
  Expect("out", out).dtype(DType::f32).shape({x.shape[0], kAny}).dense_rows();
  const int64_t panels = (out.shape[1] + kPanel - 1) / kPanel * (gated ? 2 : 1);
  const int64_t depth = packed_depth(weight, x.shape[1]);
  Expect("weight", weight).floating().shape({panels, depth, kPanel}).contiguous();
  if (bias) Expect("bias", bias).vector(DType::f32, panels * kPanel);
}

}  // namespace octavo
