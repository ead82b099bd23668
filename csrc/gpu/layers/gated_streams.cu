// Reading and writing gated residual streams. Where a norm is taken, a block has one stream of one
// token, and its threads read their packs a second time, from the cache. In a sum over the streams,
// a thread has one pack of columns.
#include "core/gated_stream_ops.h"
#include "gpu/device/kernel.h"
#include "gpu/layers/activation.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 512;

// Calls body(column) for this thread's packs of a block's row.
template <int N, class Body>
OCTAVO_DEVICE void for_each_pack(int width, Body body) {
  for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) body(column);
}

template <int N, class T>
OCTAVO_DEVICE void add_scaled(T* stream, const T* x, float scale) {
  const Floats<N> added = load<N>(x);
  Floats<N> y = load<N>(stream);
#pragma unroll
  for (int i = 0; i < N; ++i) y[i] += scale * added[i];
  store(stream, y);
}

template <int N, class T>
OCTAVO_DEVICE void store_weighted(T* out, const T* x, const float* weight, float scale) {
  const Floats<N> factors = load<N>(weight);
  Floats<N> y = load<N>(x);
#pragma unroll
  for (int i = 0; i < N; ++i) y[i] *= scale * factors[i];
  store(out, y);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) norm_streams_kernel(const NormStreams op) {
  const int64_t token = blockIdx.x, part = blockIdx.y;
  const int width = op.streams.shape[2];
  T* stream = at<T>(op.streams, token, part);
  const float gate = op.branch ? 2 * sigmoid(widen(*at<T>(op.gates, token, part))) : 0;
  float squares = 0;
  for_each_pack<N>(width, [&](int column) {
    if (op.branch) add_scaled<N>(stream + column, at<T>(op.branch, token) + column, gate);
    const Floats<N> x = load<N>(stream + column);
#pragma unroll
    for (int i = 0; i < N; ++i) squares += x[i] * x[i];
  });
  if (!op.out) return;
  const float scale = rsqrtf(block_reduce(squares, Sum{}) / width + op.eps);
  for_each_pack<N>(width, [&](int column) {
    store_weighted<N>(at<T>(op.out, token, part) + column, stream + column,
                      at<float>(op.weight, part) + column, scale);
  });
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) gated_sum_kernel(const GatedSum op) {
  const int64_t token = blockIdx.x;
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * N;
  if (column >= op.x.shape[2]) return;
  Floats<N> sum{};
  for (int part = 0; part < op.x.shape[1]; ++part) {
    const Floats<N> x = load<N>(at<T>(op.x, token, part) + column);
    const Floats<N> gate = load<N>(at<T>(op.gates, token, part) + column);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += sigmoid(gate[i]) * x[i];
  }
  store(at<T>(op.out, token) + column, sum);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) inject_value_kernel(const InjectValue op) {
  const int64_t token = blockIdx.x, part = blockIdx.y;
  const int width = op.streams.shape[2];
  const T *key = at<T>(op.keys, token, part), *value = at<T>(op.value, token);
  T* stream = at<T>(op.streams, token, part);
  float products = 0, stream_squares = 0, key_squares = 0, value_squares = 0;
  for_each_pack<N>(width, [&](int column) {
    const Floats<N> s = load<N>(stream + column), k = load<N>(key + column);
    const Floats<N> v = load<N>(value + column);
    const Floats<N> weight = load<N>(at<float>(op.match_weight, part) + column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      products += s[i] * k[i] * weight[i];
      stream_squares += s[i] * s[i], key_squares += k[i] * k[i], value_squares += v[i] * v[i];
    }
  });
  float match = block_reduce(products, Sum{}) * rsqrtf(width);
  match *= rsqrtf(block_reduce(stream_squares, Sum{}) / width + op.eps);
  match *= rsqrtf(block_reduce(key_squares, Sum{}) / width + op.eps);
  const float root = sqrtf(greater(fabsf(match), InjectValue::kLeastMatch));
  const float gate = sigmoid(match == 0 ? 0 : copysignf(root, match));
  const float scale =
      gate * rsqrtf(gate * gate * block_reduce(value_squares, Sum{}) / width + op.eps);
  for_each_pack<N>(width, [&](int column) {
    add_scaled<N>(stream + column, value + column, gate);
    store_weighted<N>(at<T>(op.out, token, part) + column, value + column,
                      at<float>(op.weight, part) + column, scale);
  });
}

Launch block_a_stream(const Tensor& streams, int pack) {
  return {{streams.shape[0], streams.shape[1]}, threads_for(streams.shape[2] / pack, kThreads)};
}

void launch_norm_streams(const NormStreams& op, const Stream& stream) {
  with_float_type(op.streams.dtype, [&](auto type) {
    with_pack_size(op.streams.shape[2], {op.out, op.streams, op.branch, op.weight}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      launch(norm_streams_kernel<decltype(type), N>, block_a_stream(op.streams, N), stream, op);
    });
  });
}

void launch_gated_sum(const GatedSum& op, const Stream& stream) {
  with_float_type(op.x.dtype, [&](auto type) {
    with_pack_size(op.x.shape[2], {op.out, op.x, op.gates}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      const int64_t packs = op.x.shape[2] / N;
      const Launch shape{{op.x.shape[0], ceil_div(packs, kThreads)}, threads_for(packs, kThreads)};
      launch(gated_sum_kernel<decltype(type), N>, shape, stream, op);
    });
  });
}

void launch_inject_value(const InjectValue& op, const Stream& stream) {
  const auto tensors = {op.out, op.streams, op.keys, op.value, op.match_weight, op.weight};
  with_float_type(op.streams.dtype, [&](auto type) {
    with_pack_size(op.streams.shape[2], tensors, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      launch(inject_value_kernel<decltype(type), N>, block_a_stream(op.streams, N), stream, op);
    });
  });
}

const Registration kNormStreams(launch_norm_streams), kGatedSum(launch_gated_sum),
    kInjectValue(launch_inject_value);

}  // namespace
}  // namespace octavo::gpu
