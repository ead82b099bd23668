// The clamped SwiGLU. A thread does one pack of one row.
#include "core/swiglu_ops.h"
#include "gpu/device/kernel.h"
#include "gpu/layers/activation.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256;

template <class T, int N>
__global__ void __launch_bounds__(kThreads) swiglu_kernel(const ClampedSwiglu op) {
  const int64_t token = blockIdx.x, width = op.out.shape[1];
  const int64_t column = (int64_t{blockIdx.y} * kThreads + threadIdx.x) * N;
  if (column >= width) return;
  const T* x = at<T>(op.x, token) + column;
  const Floats<N> gate = load<N>(x), up = load<N>(x + width);
  Floats<N> y;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float g = lesser(gate[i], op.limit), u = greater(lesser(up[i], op.limit), -op.limit);
    y[i] = g * sigmoid(op.alpha * g) * (u + op.beta);
  }
  store(at<T>(op.out, token) + column, y);
}

void launch_swiglu(const ClampedSwiglu& op, const Stream& stream) {
  with_float_type(op.out.dtype, [&](auto type) {
    with_pack_size(op.out.shape[1], {op.out, op.x}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      const int64_t packs = op.out.shape[1] / N;
      const Launch shape{{op.out.shape[0], ceil_div(packs, kThreads)},
                         threads_for(packs, kThreads)};
      launch(swiglu_kernel<decltype(type), N>, shape, stream, op);
    });
  });
}

const Registration kSwiglu(launch_swiglu);

}  // namespace
}  // namespace octavo::gpu
