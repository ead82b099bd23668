#include "core/gemm_ops.h"

#include <pybind11/native_enum.h>

#include "bindings/bind.h"
#include "core/dense_matmul.h"
#include "core/fused_ops.h"
#include "core/split_matmul.h"

namespace octavo {
namespace {

// A helper to bind an op that inherits some of its fields.
template <class Op, class... Field, class... Owner>
void bind_on_gpu(pybind11::module_& module, const char* name, Field Owner::*... field) {
  bind<Runs::on_gpu_only>(module, name, static_cast<Field Op::*>(field)...);
}

}  // namespace

void bind_gemm_ops(pybind11::module_& module) {
  pybind11::native_enum<Codes> codes(module, "Codes", "enum.Enum");
  for (int i = 0; i < kBlockTypes; ++i) {
    const auto type = static_cast<BlockType>(i);
    codes.value(format_of(type).name, codes_of(type));
  }
  codes.value("uint4", Codes::uint4)
      .value("uint8", Codes::uint8)
      .value("e4m3", Codes::e4m3)
      .value("sparse_uint4", Codes::sparse_uint4)
      .value("sparse_uint8", Codes::sparse_uint8)
      .finalize();

  using D = DenseMatmul;
  bind_on_gpu<D>(module, "dense_matmul", &D::out, &D::x, &D::weight, &D::bias, &D::activation,
                 &D::gated);
  using M = MixedMatmul;
  bind_on_gpu<M>(module, "mixed_matmul", &M::out, &M::x, &M::slabs, &M::scales, &M::row_scales,
                 &M::codes, &M::group_shift, &M::bias, &M::activation, &M::gated, &M::workspace,
                 &M::tickets);
  using U = Unpack;
  bind_on_gpu<U>(module, "unpack", &U::out, &U::slabs, &U::scales, &U::row_scales, &U::codes,
                 &U::group_shift, &U::gated, &U::ids);

  module.attr("SCALE_BLOCK") = kScaleBlock;
  using A = ActivateAndQuantize;
  bind_on_gpu<A>(module, "activate_and_quantize", &A::values, &A::scales, &A::static_scale,
                 &A::zero_point, &A::x, &A::activation, &A::gated);
  using N = NormAndQuantize;
  bind_on_gpu<N>(module, "norm_and_quantize", &N::values, &N::scales, &N::static_scale,
                 &N::zero_point, &N::x, &N::residual, &N::weight, &N::bias, &N::eps, &N::center,
                 &N::branch_scale);
  using W = SandwichNorm;
  bind_on_gpu<W>(module, "sandwich_norm", &W::out, &W::values, &W::scales, &W::static_scale,
                 &W::zero_point, &W::x, &W::residual, &W::inner_weight, &W::inner_bias,
                 &W::inner_eps, &W::inner_center, &W::weight, &W::bias, &W::eps, &W::center,
                 &W::branch_scale);
  using G = GateAndQuantize;
  bind_on_gpu<G>(module, "gate_and_quantize", &G::values, &G::scales, &G::static_scale,
                 &G::zero_point, &G::out, &G::x, &G::gate, &G::weight, &G::activation, &G::eps,
                 &G::gate_first);
  using S = ScaledMatmul;
  bind_on_gpu<S>(module, "scaled_matmul", &S::out, &S::x, &S::weight, &S::x_scales,
                 &S::weight_scales, &S::bias, &S::workspace);
  module.attr("SPLIT_TILE") = pybind11::make_tuple(kSplitTileTokens, kSplitTileRows);
  using P = SplitMatmul;
  bind_on_gpu<P>(module, "split_matmul", &P::out, &P::x, &P::weight, &P::x_scales,
                 &P::weight_scales, &P::bias, &P::workspace, &P::partials);
  module.def("has_scaled_matmul", [](int device, bool integers, bool block_scales) {
    return gpu::has_scaled_matmul(device, integers ? DType::i8 : DType::e4m3, block_scales);
  });
}

}  // namespace octavo
