#include "core/latent_ops.h"

#include "core/check.h"
#include "core/views.h"

namespace octavo {

void RotateRows::check() const {
  Expect("x", x).floating().shape({kAny, kAny, kAny}).dense_rows();
  const int64_t tokens = x.shape[0], heads = x.shape[1], width = x.shape[2];
  require(width <= kMaxRotatedWidth, "a row may have at most 1024 channels");
  require(out || cache, "there must be an `out`, a cache, or both");
  if (out) Expect("out", out).like(x).dense_rows();
  require(norm_size >= 0 && norm_size <= width, "norm_size must be from zero to a row's width");
  if (weight) Expect("weight", weight).vector(DType::f32, norm_size);
  if (bias) Expect("bias", bias).vector(DType::f32, norm_size);
  if (cos_sin) {
    Expect("positions", positions).vector(DType::i32, tokens);
    Expect("cos_sin", cos_sin).dtype(DType::f32).shape({kAny, kAny}).dense_rows();
    require(
        cos_sin.shape[1] % 2 == 0 && rotary_start >= 0 && rotary_start <= width - cos_sin.shape[1],
        "the width of cos_sin must be even, and fit in a row from rotary_start on");
  }
  if (!cache) return;
  Expect("cache", cache)
      .dtype({DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2})
      .shape({kAny, heads, kAny, width})
      .dense_rows();
  if (cache_scales) Expect("cache_scales", cache_scales).vector(DType::f32, heads);
  Expect("slots", slots).vector(DType::i32, tokens);
}

Linear GroupedLinear::layer_of(int64_t group) const {
  return {item(out, group, 1),
          item(x, group, 1),
          item(weight, group),
          {},
          Activation::identity,
          false,
          encoding,
          item(order, group)};
}

void GroupedLinear::check() const {
  Expect("x", x).activations().shape({kAny, kAny, kAny}).dense_rows();
  const int64_t groups = x.shape[1];
  require(groups > 0 && x.shape[2] > 0, "x must have at least one group and one column");
  Expect("out", out).dtype(x.dtype).shape({x.shape[0], groups, kAny}).dense_rows();
  if (x.device.kind == Device::gpu) {
    Expect("weight", weight).dtype(x.dtype).shape({groups, out.shape[2], x.shape[2]}).dense_rows();
    return require(encoding == Encoding::plain && !order, "a GPU takes plain matrices");
  }
  Expect("weight", weight).shape({groups, kAny, kAny, kAny});
  if (order) Expect("order", order).shape({groups, kAny});
  layer_of(0).check();
}

}  // namespace octavo
