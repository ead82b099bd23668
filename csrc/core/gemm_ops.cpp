#include "core/gemm_ops.h"

#include "core/check.h"
#include "core/split_matmul.h"

namespace octavo {
namespace {

void check_blocks(const FragmentWeight& weight, int64_t rows, int64_t depth) {
  const BlockFormat format = format_of(type_of(weight.codes));
  const int64_t blocks = (depth + format.weights - 1) / format.weights;
  const int64_t strips = (rows + kSlabRows - 1) / kSlabRows, halves = (format.bytes + 1) / 2;
  Expect("slabs", weight.slabs)
      .dtype(DType::i32)
      .shape({blocks, strips, halves * kSlabRows / 2})
      .contiguous();
  Expect("row_scales", weight.row_scales).vector(DType::f32, weight.rows());
  if (format.grid_bytes) Expect("scales", weight.scales).vector(DType::i8, format.grid_bytes);
}

}  // namespace

void FragmentWeight::check(int64_t used_rows, int64_t used_depth) const {
  require(used_depth > 0 && used_depth < 1 << 30, "the depth must be from 1 to 2^30");
  if (has_blocks(codes)) return check_blocks(*this, used_rows, used_depth);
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
  require(!gated || out.shape[0] % 2 == 0, "a gated weight must have an even number of rows");
  FragmentWeight::check(ids ? rows() : out.shape[0], out.shape[1]);
  if (ids) Expect("ids", ids).vector(DType::i32, out.shape[0]);
  require(!ids || (has_blocks(codes) && !gated), "only blocks that are not gated take ids");
}

void QuantizedRows::check(int64_t tokens, int64_t width) const {
  Expect("values", values).dtype({DType::i8, DType::e4m3}).shape({tokens, width}).dense_rows();
  require(width > 0 && width % 16 == 0 && width < 1 << 30, "16 must divide the width");
  Expect("scales", scales).dtype(DType::f32).shape({tokens, kAny});
  require(scales.shape[1] == 1 || (scales.shape[1] * kScaleBlock == width && static_scale == 0),
          "block scales must be dynamic, and 128 must divide the width");
  require(static_scale >= 0, "a static scale must be positive");
  require(zero_point == 0 || (static_scale > 0 && values.dtype == DType::i8),
          "only int8 with a static scale takes a zero point");
}

void ActivateAndQuantize::check() const {
  Expect("x", x).floating().shape({kAny, values.shape[1] * (gated ? 2 : 1)}).dense_rows();
  QuantizedRows::check(x.shape[0], values.shape[1]);
}

void NormAndQuantize::check() const {
  Norm in_place = *this;
  in_place.out = x;
  in_place.check();
  QuantizedRows::check(x.shape[0], x.shape[1]);
}

void ScaledMatmul::check() const {
  Expect("x", x).dtype({DType::i8, DType::e4m3}).shape({kAny, kAny}).dense_rows();
  Expect("weight", weight).dtype(x.dtype).shape({kAny, x.shape[1]}).dense_rows();
  const int64_t m = x.shape[0], n = weight.shape[0], k = x.shape[1];
  require(k > 0 && k % 16 == 0 && n > 0 && n % 8 == 0, "16 must divide K, and 8 must divide N");
  require(m <= INT32_MAX && n <= INT32_MAX && k <= INT32_MAX, "M, N and K must be below 2^31");
  Expect("out", out).dtype({DType::f16, DType::bf16}).shape({m, n}).dense_rows();
  const int64_t blocks = x_scales.rank == 2 && has_block_scales() ? k / kScaleBlock : 1;
  Expect("x_scales", x_scales).dtype(DType::f32).shape({m, blocks}).dense_along(0);
  Expect("weight_scales", weight_scales)
      .dtype(DType::f32)
      .shape({blocks > 1 ? n / kScaleBlock : n, blocks})
      .dense_along(0);
  if (has_block_scales()) {
    require(k % kScaleBlock == 0 && n % kScaleBlock == 0, "128 must divide K and N");
    require(x_scales.stride[1] >= m && x_scales.stride[1] % 4 == 0 &&
                weight_scales.stride[1] == weight_scales.shape[0],
            "block scales must lie column by column, with x's padded to a multiple of 4");
  }
  if (bias) Expect("bias", bias).vector(DType::f32, n);
  Expect("workspace", workspace).vector(DType::u8, kAny);
}

void SplitMatmul::check() const {
  ScaledMatmul::check();
  Expect("partials", partials)
      .dtype(x.dtype == DType::i8 ? DType::i32 : DType::f32)
      .shape({kAny, out.shape[0], out.shape[1]})
      .contiguous();
  require(partials.shape[0] > 0 && x.shape[1] % (partials.shape[0] * kScaleBlock) == 0,
          "each part of K must be a multiple of 128");
}

}  // namespace octavo
