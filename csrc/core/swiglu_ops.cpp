#include "core/swiglu_ops.h"

#include "core/check.h"

namespace octavo {

void ClampedSwiglu::check() const {
  Expect("out", out).activations().shape({kAny, kAny}).dense_rows();
  Expect("x", x).dtype(out.dtype).shape({out.shape[0], 2 * out.shape[1]}).dense_rows();
  require(limit > 0, "the limit must be positive");
}

}  // namespace octavo
