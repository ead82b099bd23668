// Stands in for csrc/gpu/cutlass, which cannot be emulated: plain loops that do what the op says.
// It lets tests run everything around those kernels, and says nothing about the kernels themselves.
#include "core/gemm_ops.h"
#include "gpu/device/kernel.h"

namespace octavo::gpu {
namespace {

float value(const Tensor& matrix, int64_t row, int64_t k) {
  return matrix.dtype == DType::i8 ? *at<int8_t>(matrix, row, k) : widen(*at<E4M3>(matrix, row, k));
}

void scaled_matmul(const ScaledMatmul& op, const Stream&) {
  const bool blocks = op.has_block_scales();
  with_16_bit_type(op.out.dtype, [&](auto type) {
    for (int64_t m = 0; m < op.out.shape[0]; ++m) {
      for (int64_t n = 0; n < op.out.shape[1]; ++n) {
        double sum = op.bias ? *at<float>(op.bias, n) : 0;
        for (int64_t k = 0; k < op.x.shape[1]; ++k) {
          const int64_t block = blocks ? k / kScaleBlock : 0;
          sum += value(op.x, m, k) * value(op.weight, n, k) * *at<float>(op.x_scales, m, block) *
                 *at<float>(op.weight_scales, blocks ? n / kScaleBlock : n, block);
        }
        *at<decltype(type)>(op.out, m, n) = narrow<decltype(type)>(sum);
      }
    }
  });
}

const Registration kScaledMatmul(scaled_matmul);

[[maybe_unused]] const bool kAnnounced = [] {
  built().has_scaled_matmul = [](DType dtype, bool block_scales) {
    return built().properties(0).capability >= (block_scales ? 90 : dtype == DType::i8 ? 80 : 89);
  };
  return true;
}();

}  // namespace
}  // namespace octavo::gpu
