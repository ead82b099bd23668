#include "core/layer_ops.h"

#include "core/block_types.h"
#include "core/check.h"

namespace octavo {
namespace {

void check_blocks(const char* name, const Tensor& weight, Encoding encoding, const Tensor& order,
                  int64_t panels, int64_t depth) {
  const BlockType type = type_of(encoding);
  const int64_t size = format_of(type).weights;
  if (order) Expect("order", order).vector(DType::i32, kAny);
  const int64_t steps = ((order ? order.shape[0] : depth) + size - 1) / size;
  require(steps > 0 && (!order || order.shape[0] % size == 0), "an order must cover whole blocks");
  Expect(name, weight)
      .dtype(DType::u8)
      .shape({panels, 1, panel_bytes_of(type, steps)})
      .contiguous();
}

}  // namespace

void check_packed(const char* name, const Tensor& weight, Encoding encoding, const Tensor& order,
                  int64_t panels, int64_t depth) {
  if (has_blocks(encoding)) return check_blocks(name, weight, encoding, order, panels, depth);
  require(!order || is_integer(encoding), "only integer weights take an order");
  if (encoding == Encoding::bfloat) Expect(name, weight).dtype(DType::bf16);
  if (encoding == Encoding::plain || encoding == Encoding::bfloat) {
    const int64_t padded = weight.dtype == DType::bf16 ? depth + depth % 2 : depth;
    Expect(name, weight).floating().shape({panels, padded, kPanel}).contiguous();
    return;
  }
  Expect(name, weight).dtype(DType::u8).shape({panels, kAny, kAny}).contiguous();
  const int64_t size = packed_group_size(weight, encoding), groups = weight.shape[1];
  require(
      weight.shape[2] % kPanel == 0 && size > 0 && size <= kMaxGroupSize && size % kGroupUnit == 0,
      "a packed group must hold a multiple of 32 inputs, up to 256");
  require(order ? groups > 0 : groups == (depth + size - 1) / size,
          "the packed groups must cover the inputs");
  if (order) Expect("order", order).vector(DType::i32, groups * size);
}

void Embed::check() const {
  Expect("out", out).floating().shape({kAny, kAny}).dense_rows();
  Expect("ids", ids).vector(DType::i32, out.shape[0]);
  if (table.rank == 3 || encoding != Encoding::plain) {
    check_packed("table", table, encoding, {}, kAny, out.shape[1]);
  } else {
    Expect("table", table).floating().shape({kAny, out.shape[1]}).dense_rows();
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

void Gate::check() const {
  Expect("x", x).activations().shape({kAny, kAny, kAny}).dense_rows();
  Expect("gate", gate).like(x).dense_rows();
  Expect("out", out).like(x).dense_rows();
  if (weight)
    Expect("weight", weight).dtype(DType::f32).shape({x.shape[1], x.shape[2]}).dense_rows();
  require(eps >= 0, "eps must be zero or more");
}

void Linear::check() const {
  Expect("x", x).dtype(DType::f32).shape({kAny, kAny}).dense_rows();
  require(x.shape[1] > 0, "x must have at least one column");
  Expect("out", out).dtype(DType::f32).shape({x.shape[0], kAny}).dense_rows();
  const int64_t panels = (out.shape[1] + kPanel - 1) / kPanel * (gated ? 2 : 1);
  check_packed("weight", weight, encoding, order, panels, x.shape[1]);
  if (bias) Expect("bias", bias).vector(DType::f32, panels * kPanel);
}

}  // namespace octavo
