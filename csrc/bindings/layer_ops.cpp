#include "core/layer_ops.h"

#include <pybind11/native_enum.h>

#include "bindings/bind.h"

namespace octavo {

void bind_layer_ops(pybind11::module_& module) {
  module.attr("PANEL") = kPanel;
  pybind11::native_enum<Activation>(module, "Activation", "enum.Enum")
      .value("identity", Activation::identity)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("tanh", Activation::tanh)
      .finalize();

  bind(module, "embed", &Embed::out, &Embed::table, &Embed::ids, &Embed::scale, &Embed::accumulate);
  bind(module, "copy", &Copy::out, &Copy::x, &Copy::accumulate);
  bind(module, "norm", &Norm::out, &Norm::x, &Norm::residual, &Norm::weight, &Norm::bias,
       &Norm::eps, &Norm::center, &Norm::branch_scale);
  bind(module, "activate", &Activate::out, &Activate::x, &Activate::activation, &Activate::gated);
  bind(module, "linear", &Linear::out, &Linear::x, &Linear::weight, &Linear::bias,
       &Linear::activation, &Linear::gated);
}

}  // namespace octavo
