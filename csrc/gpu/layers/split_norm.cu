// The two steps of a norm across ranks. A block sums one part of a row, and a thread scales a pack.
#include <numeric>

#include "core/split_norm_ops.h"
#include "gpu/device/kernel.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256;

template <class T, int N>
__global__ void __launch_bounds__(kThreads) mean_squares_kernel(const MeanSquares op) {
  const int64_t token = blockIdx.x;
  const int part = blockIdx.y, begin = part ? op.split : 0, end = part ? op.x.shape[1] : op.split;
  float sum = 0;
  for (int column = begin + threadIdx.x * N; column < end; column += blockDim.x * N) {
    const Floats<N> x = load<N>(at<T>(op.x, token) + column);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += x[i] * x[i];
  }
  sum = block_reduce(sum, Sum{});
  if (threadIdx.x == 0) *at<float>(op.out, token, part) = sum / (end - begin);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) norm_by_squares_kernel(const NormBySquares op) {
  const int64_t token = blockIdx.x;
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * N, part = column >= op.split;
  if (column >= op.x.shape[1]) return;
  const float scale = rsqrtf(*at<float>(op.squares, token, part) / op.ranks + op.eps);
  const Floats<N> weight = load<N>(at<float>(op.weight) + column);
  Floats<N> x = load<N>(at<T>(op.x, token) + column);
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] *= scale * weight[i];
  store(at<T>(op.x, token) + column, x);
}

void launch_mean_squares(const MeanSquares& op, const Stream& stream) {
  with_float_type(op.x.dtype, [&](auto type) {
    with_pack_size(std::gcd(op.split, op.x.shape[1]), {op.x}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      const Launch shape{{op.x.shape[0], 2}, threads_for(op.split / N, kThreads)};
      launch(mean_squares_kernel<decltype(type), N>, shape, stream, op);
    });
  });
}

void launch_norm_by_squares(const NormBySquares& op, const Stream& stream) {
  with_float_type(op.x.dtype, [&](auto type) {
    with_pack_size(std::gcd(op.split, op.x.shape[1]), {op.x, op.weight}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      const int64_t packs = op.x.shape[1] / N;
      const Launch shape{{op.x.shape[0], ceil_div(packs, kThreads)}, threads_for(packs, kThreads)};
      launch(norm_by_squares_kernel<decltype(type), N>, shape, stream, op);
    });
  });
}

const Registration kMeanSquares(launch_mean_squares), kNormBySquares(launch_norm_by_squares);

}  // namespace
}  // namespace octavo::gpu
