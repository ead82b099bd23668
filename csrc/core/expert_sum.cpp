#include "core/expert_sum.h"

#include "core/check.h"

namespace octavo {

void SumExperts::check() const {
  Expect("out", out).activations().shape({kAny, kAny}).dense_rows();
  const int64_t tokens = out.shape[0];
  Expect("products", products).dtype(out.dtype).shape({tokens, kAny, out.shape[1]}).dense_rows();
  const int64_t choices = products.shape[1];
  if (weights) Expect("weights", weights).dtype(DType::f32).shape({tokens, choices}).dense_rows();
  if (ids) Expect("ids", ids).dtype(DType::i32).shape({tokens, choices}).dense_rows();
  if (shared || shared_gate) Expect("shared", shared).like(out).dense_rows();
  if (shared_gate) Expect("shared_gate", shared_gate).dtype(out.dtype).shape({tokens, 1});
}

}  // namespace octavo
