#include "core/packing_ops.h"

#include "bindings/bind.h"

namespace octavo {

// These are never part of a forward pass, so they stand apart from the kernels that torch compiles.
void bind_packing_ops(pybind11::module_& parent) {
  pybind11::module_ module = parent.def_submodule("loading");
  bind(module, "pack_floats", &PackFloats::out, &PackFloats::x);
  bind(module, "pack_codes", &PackCodes::out, &PackCodes::codes, &PackCodes::scales,
       &PackCodes::zero_points, &PackCodes::owners, &PackCodes::encoding, &PackCodes::gated);
  bind(module, "pack_blocks", &PackBlocks::out, &PackBlocks::blocks, &PackBlocks::scales,
       &PackBlocks::grid, &PackBlocks::encoding, &PackBlocks::gated);
  bind(module, "round_rotated", &RoundRotated::values, &RoundRotated::scales, &RoundRotated::x);
  bind(module, "round_int4", &RoundInt4::codes, &RoundInt4::scales, &RoundInt4::zero_points,
       &RoundInt4::x, &RoundInt4::extra_steps);
}

}  // namespace octavo
