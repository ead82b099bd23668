#include "core/gated_stream_ops.h"

#include "bindings/bind.h"

namespace octavo {

void bind_gated_stream_ops(pybind11::module_& module) {
  using N = NormStreams;
  bind(module, "norm_streams", &N::out, &N::streams, &N::branch, &N::gates, &N::weight, &N::eps);
  bind(module, "gated_sum", &GatedSum::out, &GatedSum::x, &GatedSum::gates);
  using I = InjectValue;
  bind(module, "inject_value", &I::out, &I::streams, &I::keys, &I::value, &I::match_weight,
       &I::weight, &I::eps);
}

}  // namespace octavo
