// Chooses among the CUTLASS kernels.
//
// Nothing here knows which GPU runs which code. The runtime does: a kernel for sm_90a loads on
// Hopper alone, and one for sm_80 or sm_89 wherever the build has machine code or PTX for it.
#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "gpu/cutlass/kernels.h"
#include "gpu/gemm/scaled.h"

namespace octavo::gpu {
namespace {

std::vector<ScaledKernel>& enlisted() {
  static std::vector<ScaledKernel> kernels;
  return kernels;
}

// Those of the current device, the best first.
const std::vector<ScaledKernel>& loadable() {
  static std::mutex mutex;
  static std::map<int, std::vector<ScaledKernel>> by_device;
  int device;
  check(cudaGetDevice(&device));
  const std::lock_guard<std::mutex> lock(mutex);
  const auto [entry, is_new] = by_device.try_emplace(device);
  std::vector<ScaledKernel>& kernels = entry->second;
  if (!is_new) return kernels;
  for (const ScaledKernel& kernel : enlisted()) {
    cudaFuncAttributes code;
    if (cudaFuncGetAttributes(&code, kernel.function) == cudaSuccess) kernels.push_back(kernel);
    static_cast<void>(cudaGetLastError());
  }
  std::sort(kernels.begin(), kernels.end(), [](const ScaledKernel& a, const ScaledKernel& b) {
    return std::tie(b.architecture, a.most_tokens) < std::tie(a.architecture, b.most_tokens);
  });
  return kernels;
}

const ScaledKernel* choose(DType dtype, bool block_scales, int64_t tokens) {
  for (const ScaledKernel& kernel : loadable()) {
    const bool suits = kernel.dtype == dtype && kernel.block_scales == block_scales;
    if (suits && tokens <= kernel.most_tokens) return &kernel;
  }
  return nullptr;
}

void launch_scaled_matmul(const ScaledMatmul& op, const Stream& stream) {
  check_alignment(op);
  // Integer sums are exact in any tile.
  const bool one_tile = stream.invariant && op.x.dtype != DType::i8;
  const ScaledKernel* kernel =
      choose(op.x.dtype, op.has_block_scales(), one_tile ? kAnyTokens : op.x.shape[0]);
  require(kernel,
          "this build has no such kernel for this GPU: int8 needs sm_80, FP8 sm_89, and block "
          "scales sm_90a");
  if (op.x.shape[0] > 0) kernel->launch(op, stream);
}

const Registration kScaledMatmul(launch_scaled_matmul);

[[maybe_unused]] const bool kAnnounced = [] {
  built().has_scaled_matmul = [](DType dtype, bool block_scales) {
    return choose(dtype, block_scales, kAnyTokens) != nullptr;
  };
  return true;
}();

}  // namespace

bool enlist(const ScaledKernel& kernel) {
  enlisted().push_back(kernel);
  return true;
}

}  // namespace octavo::gpu
