// Views of a part of a tensor, for ops that are built from other ops.
#pragma once

#include "core/tensor.h"

namespace octavo {

// The tensor at one index of an axis, without that axis. Nothing, if the tensor was left out.
inline Tensor item(const Tensor& stack, int64_t index, int axis = 0) {
  if (!stack) return stack;
  Tensor view{stack.at() + index * stack.stride[axis] * size_of(stack.dtype), stack.dtype,
              stack.device, stack.rank - 1};
  for (int i = 0; i < view.rank; ++i) {
    view.shape[i] = stack.shape[i + (i >= axis)];
    view.stride[i] = stack.stride[i + (i >= axis)];
  }
  return view;
}

}  // namespace octavo
