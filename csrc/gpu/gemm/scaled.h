// What every kernel of ScaledMatmul asks of its operands.
#pragma once

#include "core/scaled_matmul.h"
#include "gpu/device/kernel.h"

namespace octavo::gpu {

inline void check_alignment(const ScaledMatmul& op) {
  for (const Tensor& tensor : {op.out, op.x, op.weight, op.bias, op.workspace}) {
    require(rows_aligned(tensor), "every row must start at a multiple of 16 bytes");
  }
  for (const Tensor& scales : {op.x_scales, op.weight_scales}) {
    require(reinterpret_cast<uintptr_t>(scales.data) % 16 == 0,
            "scales must start at a multiple of 16 bytes");
  }
}

}  // namespace octavo::gpu
