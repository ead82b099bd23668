// Output gates, alone or with an RMSNorm. A small group, such as a head, takes some lanes of a
// warp, and a large one a whole block. The norm reads its group a second time, from the cache.
#pragma once

#include "core/layer_ops.h"
#include "gpu/device/kernel.h"
#include "gpu/layers/activation.h"

namespace octavo::gpu {

constexpr int kGateThreads = 256, kMostGateLanes = 32;

// Every thread of a block calls this, `lanes` of them for each group of its token.
template <class T, int N>
OCTAVO_DEVICE void gate_group(const Gate& op, int group, int lanes) {
  const int groups = op.x.shape[1];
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
    sum = lanes <= kMostGateLanes ? warp_reduce(sum, Sum{}, lanes) : block_reduce(sum, Sum{});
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
inline int gate_lanes(int64_t packs) {
  if (packs > kMostGateLanes) return threads_for(packs, kGateThreads);
  int lanes = 1;
  while (lanes < packs) lanes *= 2;
  return lanes;
}

}  // namespace octavo::gpu
