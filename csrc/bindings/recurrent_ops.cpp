#include "core/recurrent_ops.h"

#include "bindings/bind.h"

namespace octavo {
namespace {

// Defines an op whose last arguments are those of StateSlots.
template <class Op, class... Field>
void bind_with_slots(pybind11::module_& module, const char* name, Field Op::*... field) {
  using Inherited = Tensor Op::*;
  bind(module, name, field..., Inherited{&Op::query_starts}, Inherited{&Op::sources},
       Inherited{&Op::targets});
}

}  // namespace

void bind_recurrent_ops(pybind11::module_& module) {
  module.attr("MAX_TAPS") = kMaxTaps;
  module.attr("MAX_KEY_SIZE") = kMaxKeySize;
  using C = CausalConv;
  bind_with_slots(module, "causal_conv", &C::out, &C::x, &C::weight, &C::bias, &C::input_gate,
                  &C::output_gate, &C::activation, &C::max_queries, &C::states);
  using S = Scan;
  bind_with_slots(module, "scan", &S::out, &S::query, &S::key, &S::value, &S::dt, &S::beta,
                  &S::a_log, &S::dt_bias, &S::skip, &S::dt_min, &S::dt_max, &S::states);
}

}  // namespace octavo
