// SplitMatmul: CUTLASS multiplies each part of K, and a second launch adds the parts in order while
// they are still in L2. No block waits for another, and nothing has to be cleared first.
#include "gpu/cutlass/collectives.h"
#include "gpu/gemm/scaled.h"

#if OCTAVO_PTX
namespace octavo::gpu {
namespace {

constexpr int kThreads = 128;

template <class T, class Partial>
__global__ void __launch_bounds__(kThreads) add_parts_kernel(const SplitMatmul op) {
  const int64_t token = blockIdx.x, row = 4 * (int64_t{blockIdx.y} * kThreads + threadIdx.x);
  if (row >= op.out.shape[1]) return;
  using Four = Pack<Partial, 4>;
  Four sums = {};
#pragma unroll 4
  for (int part = 0; part < op.partials.shape[0]; ++part) {
    const Four share = *reinterpret_cast<const Four*>(at<Partial>(op.partials, part, token) + row);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += share[i];
  }
  const bool scaled = op.x_scales.shape[1] > 1;  // By block, in the main loop.
  const float x_scale = scaled ? 1 : at<float>(op.x_scales)[token];
  Floats<4> y = op.bias ? load<4>(at<float>(op.bias) + row) : Floats<4>{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    y[i] = fmaf(sums[i] * x_scale, scaled ? 1 : at<float>(op.weight_scales)[row + i], y[i]);
  }
  store(at<T>(op.out, token) + row, y);
}

void launch_split_matmul(const SplitMatmul& op, const Stream& stream) {
  check_alignment(op);
  require(rows_aligned(op.partials), "partials must start at a multiple of 16 bytes");
  const auto multiply =
      Collectives<PartialProducts>::find(op.x.dtype, op.has_block_scales(), stream);
  if (op.x.shape[0] == 0) return;
  multiply({op}, stream);
  const Launch shape{{op.out.shape[0], ceil_div(op.out.shape[1], 4 * kThreads)}, kThreads};
  with_16_bit_type(op.out.dtype, [&](auto type) {
    using T = decltype(type);
    launch(op.x.dtype == DType::i8 ? add_parts_kernel<T, int32_t> : add_parts_kernel<T, float>,
           shape, stream, op);
  });
}

const Registration kSplitMatmul(launch_split_matmul);

}  // namespace
}  // namespace octavo::gpu
#endif
