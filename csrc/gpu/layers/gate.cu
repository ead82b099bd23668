// Output gates, alone or with an RMSNorm. A small group, such as a head, takes some lanes of a
// warp, and a large one a whole block. The norm reads its group a second time, from the cache.
#include "core/layer_ops.h"
#include "gpu/device/kernel.h"
#include "gpu/layers/activation.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256, kMostLanes = 32;

template <class T, int N>
__global__ void __launch_bounds__(kThreads) gate_kernel(const Gate op, int lanes) {
  const int groups = op.x.shape[1], group = (blockIdx.y * blockDim.x + threadIdx.x) / lanes;
  const int64_t token = blockIdx.x;
  const int size = group < groups ? op.x.shape[2] : 0, first = threadIdx.x % lanes * N;
  const auto input = [&](int column, bool gated) {
    Floats<N> y = load<N>(at<T>(op.x, token, group) + column);
    if (!gated) return y;
    const Floats<N> gate = load<N>(at<T>(op.gate, token, group) + column);
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] *= activate(op.activation, gate[i]);
    return y;
  };

  float scale = 1;
  if (op.weight) {
    float sum = 0;
    for (int column = first; column < size; column += lanes * N) {
      const Floats<N> y = input(column, op.gate_first);
#pragma unroll
      for (int i = 0; i < N; ++i) sum += y[i] * y[i];
    }
    sum = lanes <= kMostLanes ? warp_reduce(sum, Sum{}, lanes) : block_reduce(sum, Sum{});
    scale = rsqrtf(sum / op.x.shape[2] + op.eps);
  }
  for (int column = first; column < size; column += lanes * N) {
    Floats<N> y = input(column, true);
    if (op.weight) {
      const Floats<N> weight = load<N>(at<float>(op.weight, group) + column);
#pragma unroll
      for (int i = 0; i < N; ++i) y[i] *= scale * weight[i];
    }
    store(at<T>(op.out, token, group) + column, y);
  }
}

// The threads that share a group.
int lanes_for(int64_t packs) {
  if (packs > kMostLanes) return threads_for(packs, kThreads);
  int lanes = 1;
  while (lanes < packs) lanes *= 2;
  return lanes;
}

void launch_gate(const Gate& op, const Stream& stream) {
  const int64_t groups = op.x.shape[1], size = op.x.shape[2];
  with_float_type(op.x.dtype, [&](auto type) {
    with_pack_size(size, {op.out, op.x, op.gate, op.weight}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      const int lanes = lanes_for(size / N);
      const int threads = lanes > kMostLanes ? lanes : threads_for(groups * lanes, kThreads);
      const Launch shape{{op.x.shape[0], ceil_div(groups * lanes, threads)}, threads};
      launch(gate_kernel<decltype(type), N>, shape, stream, op, lanes);
    });
  });
}

const Registration kGate(launch_gate);

}  // namespace
}  // namespace octavo::gpu
