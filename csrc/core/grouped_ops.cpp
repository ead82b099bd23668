#include "core/grouped_ops.h"

#include "core/check.h"
#include "core/moe_ops.h"

namespace octavo {
namespace {

struct GroupedLayer {
  const Tensor &weights, &scales, &row_scales, &bias, &inputs, &input_scales, &products;

  void check(const GroupedExperts& op, int64_t n, int64_t k) const {
    const int64_t experts = op.up.shape[0], pairs = op.pairs.shape[0];
    const bool fp8 = op.up.dtype == DType::e4m3;
    const int64_t unit = fp8 ? kScaleBlock : 8;
    require(n > 0 && k > 0 && n % unit == 0 && k % unit == 0,
            "8 must divide the experts' sizes, and for FP8 128 must");
    Expect("experts", weights).dtype(op.up.dtype).shape({experts, kAny, kAny}).contiguous();
    require(weights.shape[1] >= n && weights.shape[2] >= k, "the experts' matrices are too small");
    for (const Tensor& by_row : {row_scales, bias}) {
      if (!by_row) continue;
      Expect("row scales and biases", by_row)
          .dtype(DType::f32)
          .shape({experts, weights.shape[1]})
          .contiguous();
    }
    Expect("inputs", inputs).dtype(op.up.dtype).shape({pairs, k}).contiguous();
    Expect("products", products)
        .dtype(fp8 ? DType::bf16 : op.x.dtype)
        .shape({pairs, n})
        .contiguous();
    if (!fp8) return require(!scales && !input_scales, "only FP8 takes block scales");
    Expect("scales", scales).dtype(DType::f32).shape({experts, n / unit, k / unit}).contiguous();
    Expect("input_scales", input_scales).dtype(DType::f32).shape({pairs, k / unit}).contiguous();
  }
};

void check_workspace(const Tensor& workspace) {
  Expect("workspace", workspace).vector(DType::u8, kAny);
  require(workspace.shape[0] >= 2 * kGroupTableBytes, "the workspace is too small");
}

}  // namespace

void GroupedExperts::check() const {
  Expect("x", x).dtype({DType::f16, DType::bf16}).shape({kAny, kAny}).dense_rows();
  Expect("out", out).like(x).dense_rows();
  Expect("weights", weights).dtype(DType::f32).shape({x.shape[0], kAny}).contiguous();
  const int64_t count = weights.shape[0] * weights.shape[1];
  require(count <= 1 << 30, "tokens * top_k must be at most 2 ** 30");
  for (const Tensor& list : {pairs, pair_experts, places}) {
    Expect("pairs, pair_experts and places", list).vector(DType::i32, count);
  }
  Expect("up", up).dtype({x.dtype, DType::e4m3}).shape({kAny, kAny, kAny});
  check_experts(up.shape[0]);
  Expect("down_inputs", down_inputs).shape({count, kAny});
  const int64_t width = x.shape[1], inner = down_inputs.shape[1];
  GroupedLayer{up, up_scales, up_row_scales, up_bias, up_inputs, up_input_scales, up_products}
      .check(*this, gated ? 2 * inner : inner, width);
  GroupedLayer{down,        down_scales,       down_row_scales, down_bias,
               down_inputs, down_input_scales, down_products}
      .check(*this, width, inner);
  check_limit(limit, activation, gated);
  check_shared(shared, shared_gate, out);
  check_workspace(workspace);
}

void CutlassMatmul::check() const {
  Expect("x", x).dtype({DType::f16, DType::bf16}).shape({kAny, kAny}).dense_rows();
  Expect("weight", weight).dtype(x.dtype).shape({kAny, x.shape[1]}).dense_rows();
  const int64_t m = x.shape[0], n = weight.shape[0], k = x.shape[1];
  Expect("out", out).dtype(x.dtype).shape({m, n}).dense_rows();
  require(n > 0 && k > 0 && n % 8 == 0 && k % 8 == 0, "8 must divide N and K");
  require(m <= INT32_MAX && n <= INT32_MAX && k <= INT32_MAX, "M, N and K must be below 2^31");
  check_workspace(workspace);
}

}  // namespace octavo
