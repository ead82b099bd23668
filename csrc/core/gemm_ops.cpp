#include "core/gemm_ops.h"

#include "core/check.h"

namespace octavo {

void FragmentWeight::check(int64_t used_rows, int64_t used_depth) const {
  require(used_depth > 0 && used_depth < 1 << 30, "the depth must be from 1 to 2^30");
  require(group_shift >= 5 && group_shift <= 30, "group_shift must be from 5 to 30");
  const int64_t depth = (used_depth + kDepthMultiple - 1) / kDepthMultiple * kDepthMultiple;
  const int64_t strips = (used_rows + kSlabRows - 1) / kSlabRows;
  const int64_t groups = ((depth - 1) >> group_shift) + 1;
  Expect("slabs", slabs)
      .dtype(DType::i32)
      .shape({depth / kSlabColumns, strips, slab_words(codes)})
      .contiguous();
  Expect("scales", scales).dtype(DType::i32).shape({groups, rows()}).contiguous();
  Expect("row_scales", row_scales).vector(DType::f32, rows());
}

void MixedMatmul::check() const {
  Expect("x", x).floating().shape({kAny, kAny}).dense_rows();
  Expect("out", out).dtype(x.dtype).shape({x.shape[0], kAny}).dense_rows();
  FragmentWeight::check(out.shape[1] * (gated ? 2 : 1), x.shape[1]);
  if (bias) Expect("bias", bias).vector(DType::f32, rows());
  Expect("workspace", workspace).vector(DType::f32, kAny);
  Expect("tickets", tickets).vector(DType::i32, kAny);
}

void Unpack::check() const {
  Expect("out", out).floating().shape({kAny, kAny}).dense_rows();
  FragmentWeight::check(out.shape[0], out.shape[1]);
}

}  // namespace octavo
