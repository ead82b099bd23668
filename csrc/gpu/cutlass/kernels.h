// The list of CUTLASS kernels. Each is a file of its own, as it takes a minute to compile, and the
// build leaves out those that its toolkit or its architectures rule out.
#pragma once

#include "core/scaled_matmul.h"
#include "gpu/backend.h"

namespace octavo::gpu {

struct ScaledKernel {
  DType dtype;
  bool block_scales;
  int architecture;     // The newest that a device can load is preferred.
  int64_t most_tokens;  // And then the smallest that takes the batch.
  const void* function;
  void (*launch)(const ScaledMatmul&, const Stream&);
};

constexpr int64_t kAnyTokens = INT32_MAX;

// Returns true, so that a file can call it to initialise a constant.
bool enlist(const ScaledKernel& kernel);

}  // namespace octavo::gpu
