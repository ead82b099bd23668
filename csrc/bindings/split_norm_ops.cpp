#include "core/split_norm_ops.h"

#include "bindings/bind.h"

namespace octavo {

void bind_split_norm_ops(pybind11::module_& module) {
  bind(module, "mean_squares", &MeanSquares::out, &MeanSquares::x, &MeanSquares::split);
  using N = NormBySquares;
  bind(module, "norm_by_squares", &N::x, &N::squares, &N::weight, &N::split, &N::ranks, &N::eps);
}

}  // namespace octavo
