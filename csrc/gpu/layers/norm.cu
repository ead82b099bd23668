// RMSNorm and LayerNorm, with the residual add. A block does a row.
//
// In decoding this kernel is all latency. So a thread keeps its first pack in registers and asks
// for its weights before the reduction: a row of up to 8,192 makes one trip to memory. What lies
// beyond that is read again, from the cache.
#include "core/layer_ops.h"
#include "gpu/device/kernel.h"

namespace octavo::gpu {
namespace {

constexpr int kMaxThreads = 1024;

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads) norm_kernel(const Norm op) {
  const int64_t token = blockIdx.x, width = op.x.shape[1];
  const int64_t first = threadIdx.x * N, step = blockDim.x * N;
  const T* x = at<T>(op.x, token);
  T* residual = at<T>(op.residual, token);

  Floats<N> kept{}, kept_weight{};
  if (first < width) kept_weight = load_any<N>(op.weight, first);
  float sum = 0;
  for (int64_t column = first; column < width; column += step) {
    Floats<N> y = load<N>(x + column);
    if (op.residual) {
      const Floats<N> trunk = load<N>(residual + column);
#pragma unroll
      for (int i = 0; i < N; ++i) y[i] = widen(narrow<T>(fmaf(y[i], op.branch_scale, trunk[i])));
      store(residual + column, y);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) sum += op.center ? y[i] : y[i] * y[i];
    if (column == first) kept = y;
  }
  sum = block_reduce(sum, Sum{});

  const T* source = op.residual ? residual : x;
  const float mean = op.center ? sum / width : 0;
  if (op.center) {
    sum = 0;
    for (int64_t column = first; column < width; column += step) {
      const Floats<N> y = column == first ? kept : load<N>(source + column);
#pragma unroll
      for (int i = 0; i < N; ++i) sum += (y[i] - mean) * (y[i] - mean);
    }
    sum = block_reduce(sum, Sum{});
  }

  const float scale = rsqrtf(sum / width + op.eps);
  for (int64_t column = first; column < width; column += step) {
    Floats<N> y = column == first ? kept : load<N>(source + column);
    const Floats<N> weight = column == first ? kept_weight : load_any<N>(op.weight, column);
    const Floats<N> bias = op.bias ? load_any<N>(op.bias, column) : Floats<N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = (y[i] - mean) * scale * weight[i] + bias[i];
    store(at<T>(op.out, token) + column, y);
  }
}

void launch_norm(const Norm& op, const Stream& stream) {
  const int64_t width = op.x.shape[1];
  with_float_type(op.x.dtype, [&](auto type) {
    with_pack_size(width, {op.out, op.x, op.residual, op.weight, op.bias}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      const Launch shape{{op.x.shape[0]}, threads_for(width / N, kMaxThreads)};
      launch(norm_kernel<decltype(type), N>, shape, stream, op);
    });
  });
}

const Registration kNorm(launch_norm);

}  // namespace
}  // namespace octavo::gpu
