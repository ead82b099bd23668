#include "core/recurrent_ops.h"

#include "bindings/bind.h"

namespace octavo {

void bind_recurrent_ops(pybind11::module_& module) {
  module.attr("MAX_TAPS") = kMaxTaps;
  module.attr("MAX_KEY_SIZE") = kMaxKeySize;
  using C = CausalConv;
  bind(module, "causal_conv", &C::out, &C::x, &C::weight, &C::bias, &C::input_gate, &C::output_gate,
       &C::activation, &C::dilation, &C::max_queries, &C::states, &C::query_starts, &C::sources,
       &C::targets);
  using S = Scan;
  bind(module, "scan", &S::out, &S::query, &S::key, &S::value, &S::dt, &S::beta, &S::a_log,
       &S::dt_bias, &S::skip, &S::dt_min, &S::dt_max, &S::lower_bound, &S::states, &S::query_starts,
       &S::sources, &S::targets);
}

}  // namespace octavo
