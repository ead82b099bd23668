#include "core/layer_ops.h"

#include <pybind11/native_enum.h>

#include "bindings/bind.h"
#include "core/block_types.h"
#include "core/latent_ops.h"
#include "core/swiglu_ops.h"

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
      .value("relu2", Activation::relu2)
      .value("sigmoid", Activation::sigmoid)
      .finalize();
  module.attr("GROUP_UNIT") = kGroupUnit;
  module.attr("MAX_GROUP_SIZE") = kMaxGroupSize;
  pybind11::native_enum<Encoding> encodings(module, "Encoding", "enum.Enum");
  pybind11::dict block_types;
  for (int i = 0; i < kBlockTypes; ++i) {
    const auto type = static_cast<BlockType>(i);
    const BlockFormat format = format_of(type);
    encodings.value(format.name, encoding_of(type, false));
    encodings.value((format.name + std::string("_rounding")).c_str(), encoding_of(type, true));
    block_types[format.name] =
        pybind11::make_tuple(format.weights, format.bytes, step_bytes_of(type));
  }
  module.attr("BLOCK_TYPES") = block_types;
  encodings.value("plain", Encoding::plain)
      .value("e4m3", Encoding::e4m3)
      .value("int8", Encoding::int8)
      .value("int4", Encoding::int4)
      .value("rotated_int8", Encoding::rotated_int8)
      .value("bfloat", Encoding::bfloat)
      .finalize();

  bind(module, "embed", &Embed::out, &Embed::table, &Embed::ids, &Embed::scale, &Embed::accumulate,
       &Embed::encoding);
  bind(module, "copy", &Copy::out, &Copy::x, &Copy::accumulate);
  bind(module, "norm", &Norm::out, &Norm::x, &Norm::residual, &Norm::weight, &Norm::bias,
       &Norm::eps, &Norm::center, &Norm::branch_scale);
  bind(module, "activate", &Activate::out, &Activate::x, &Activate::activation, &Activate::gated);
  bind(module, "clamped_swiglu", &ClampedSwiglu::out, &ClampedSwiglu::x, &ClampedSwiglu::limit,
       &ClampedSwiglu::alpha, &ClampedSwiglu::beta);
  bind(module, "gate", &Gate::out, &Gate::x, &Gate::gate, &Gate::weight, &Gate::activation,
       &Gate::eps, &Gate::gate_first);
  bind(module, "linear", &Linear::out, &Linear::x, &Linear::weight, &Linear::bias,
       &Linear::activation, &Linear::gated, &Linear::encoding, &Linear::order);
  using R = RotateRows;
  bind(module, "rotate_rows", &R::out, &R::x, &R::norm_size, &R::weight, &R::bias, &R::center,
       &R::eps, &R::positions, &R::cos_sin, &R::rotary_start, &R::interleaved, &R::inverse,
       &R::cache, &R::cache_scales, &R::slots);
  using P = GroupedLinear;
  bind(module, "grouped_linear", &P::out, &P::x, &P::weight, &P::encoding, &P::order);
}

}  // namespace octavo
