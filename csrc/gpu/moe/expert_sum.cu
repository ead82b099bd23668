// Adding up the outputs of each token's experts. A thread sums one pack of one token's row.
#include "core/expert_sum.h"
#include "gpu/device/kernel.h"
#include "gpu/layers/activation.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 128;

template <class T, int N>
__global__ void __launch_bounds__(kThreads) sum_experts_kernel(const SumExperts op) {
  const int64_t token = blockIdx.x;
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * N;
  if (column >= op.out.shape[1]) return;
  Floats<N> sum = {};
  const auto add = [&](const T* row, float scale) {
    const Floats<N> term = load<N>(row + column);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += scale * term[i];
  };
  if (op.shared) {
    add(at<T>(op.shared, token),
        op.shared_gate ? sigmoid(widen(*at<T>(op.shared_gate, token))) : 1);
  }
  for (int k = 0; k < op.products.shape[1]; ++k) {
    if (op.ids && !in_range(*at<int32_t>(op.ids, token, k), op.experts)) continue;
    add(at<T>(op.products, token, k), op.weights ? *at<float>(op.weights, token, k) : 1);
  }
  store(at<T>(op.out, token) + column, sum);
}

void launch_sum_experts(const SumExperts& op, const Stream& stream) {
  with_float_type(op.out.dtype, [&](auto type) {
    with_pack_size(op.out.shape[1], {op.out, op.products, op.shared}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      const int64_t packs = op.out.shape[1] / N;
      const int threads = threads_for(packs, kThreads);
      launch(sum_experts_kernel<decltype(type), N>,
             {{op.out.shape[0], ceil_div(packs, threads)}, threads}, stream, op);
    });
  });
}

const Registration kSumExperts(launch_sum_experts);

}  // namespace
}  // namespace octavo::gpu
