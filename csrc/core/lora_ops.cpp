#include "core/lora_ops.h"

#include "core/check.h"

namespace octavo {
namespace {

void check_activations(const char* name, const Tensor& tensor) {
  const Expect expect(name, tensor);
  (tensor.device.kind == Device::cpu ? expect.dtype(DType::f32) : expect.floating())
      .shape({kAny, kAny})
      .dense_rows();
}

template <class Op>
void check_segments(const Op& op, int64_t slots) {
  constexpr int64_t kFields = sizeof(LoraPart) / sizeof(int32_t);
  Expect("parts", op.parts).dtype(DType::i32).shape({slots, kAny, kFields}).contiguous();
  require(op.parts.shape[1] > 0, "a layer must have at least one part");
  Expect("rows", op.rows).vector(DType::i32, kAny);
  Expect("starts", op.starts).vector(DType::i32, slots + 1);
}

template <class Op>
void check_shrinking(const Op& op, int64_t tokens, int64_t depth) {
  Expect("a", op.a).floating().shape({kAny, kAny, depth + depth % 2, kPanel}).contiguous();
  Expect("low", op.low).dtype(DType::f32).shape({tokens, op.a.shape[1] * kPanel}).dense_rows();
  check_segments(op, op.a.shape[0]);
}

}  // namespace

void LoraShrink::check() const {
  check_activations("x", x);
  check_shrinking(*this, x.shape[0], x.shape[1]);
}

void LoraLookup::check() const {
  Expect("ids", ids).vector(DType::i32, kAny);
  require(entries > 0, "the table must have at least one entry");
  check_shrinking(*this, ids.shape[0], entries);
}

void LoraExpand::check() const {
  check_activations("out", out);
  Expect("low", low).dtype(DType::f32).shape({out.shape[0], kAny}).dense_rows();
  Expect("b", b).floating().shape({kAny, kAny, kPanel}).contiguous();
  require(b.shape[1] % 2 == 0, "b must have an even number of lines");
  check_segments(*this, b.shape[0]);
}

}  // namespace octavo
