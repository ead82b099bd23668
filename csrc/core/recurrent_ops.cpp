#include "core/recurrent_ops.h"

#include "core/check.h"

namespace octavo {
namespace {

template <class Op>
void check_slots(const Op& op) {
  Expect("sources", op.sources).vector(DType::i32, kAny);
  Expect("query_starts", op.query_starts).vector(DType::i32, op.sources.shape[0] + 1);
  Expect("targets", op.targets).vector(DType::i32, op.out.shape[0]);
}

}  // namespace

void CausalConv::check() const {
  Expect("x", x).activations().shape({kAny, kAny}).dense_rows();
  Expect("out", out).like(x).dense_rows();
  if (input_gate) Expect("input_gate", input_gate).like(x).dense_rows();
  if (output_gate) Expect("output_gate", output_gate).like(x).dense_rows();
  const int64_t channels = x.shape[1];
  Expect("weight", weight).dtype(DType::f32).shape({kAny, channels}).contiguous();
  const int64_t taps = weight.shape[0];
  require(taps >= 2 && taps <= kMaxTaps, "a convolution must have from 2 to 4 taps");
  if (bias) Expect("bias", bias).vector(DType::f32, channels);
  require(dilation >= 1, "dilation must be one or more");
  const int64_t remembered = (taps - 1) * dilation;
  Expect("states", states).dtype(DType::f32).shape({kAny, remembered, channels}).contiguous();
  require(max_queries >= 0, "max_queries must be zero or more");
  check_slots(*this);
}

void Scan::check() const {
  Expect("value", value).activations().shape({kAny, kAny, kAny}).dense_rows();
  const int64_t tokens = value.shape[0], heads = value.shape[1], value_size = value.shape[2];
  Expect("out", out).like(value).contiguous();
  Expect("key", key).dtype(value.dtype).shape({tokens, kAny, kAny}).dense_rows();
  Expect("query", query).like(key).dense_rows();
  const int64_t key_heads = key.shape[1], key_size = key.shape[2];
  require(heads > 0 && key_heads > 0 && heads % key_heads == 0,
          "the number of heads must be a multiple of the number of key heads, or groups");
  require(key_size > 0 && key_size <= kMaxKeySize, "the key or state size must be from 1 to 256");
  require(value_size > 0 && value_size % 2 == 0, "the size of a value head must be even");
  if (rule() == kda) {
    Expect("dt", dt).dtype(value.dtype).shape({tokens, heads, key_size}).dense_rows();
    Expect("dt_bias", dt_bias).dtype(DType::f32).shape({heads, key_size}).dense_rows();
    require(lower_bound <= 0, "the lower bound of a decay's logarithm must be negative");
  } else {
    Expect("dt", dt).dtype(value.dtype).shape({tokens, heads});
    Expect("dt_bias", dt_bias).vector(DType::f32, heads);
    require(lower_bound == 0, "a lower bound needs a dt for each channel of the key");
  }
  Expect("a_log", a_log).vector(DType::f32, heads);
  require(!beta || !skip, "the delta rule has no skip");
  beta ? Expect("beta", beta).dtype(value.dtype).shape({tokens, heads})
       : Expect("skip", skip).vector(DType::f32, heads);
  require(dt_min <= dt_max, "the lower limit of dt must not be above the upper one");
  Expect("states", states)
      .dtype(DType::f32)
      .shape({kAny, heads, key_size, value_size})
      .contiguous();
  check_slots(*this);
}

}  // namespace octavo
