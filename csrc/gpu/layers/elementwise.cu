// Embedding, copies and activations. A thread does one pack of one row, and a row is cut into
// several blocks, so that even a single token's loads are all in flight at once.
#include "core/layer_ops.h"
#include "gpu/device/kernel.h"
#include "gpu/layers/activation.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256;

Launch pack_a_thread(const Tensor& out, int pack) {
  const int64_t packs = out.shape[1] * (out.rank == 3 ? out.shape[2] : 1) / pack;
  return {{out.shape[0], ceil_div(packs, kThreads)}, threads_for(packs, kThreads)};
}

template <int N>
OCTAVO_DEVICE int64_t own_column() {
  return (int64_t{blockIdx.y} * kThreads + threadIdx.x) * N;
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) embed_kernel(const Embed op) {
  const int64_t token = blockIdx.x, column = own_column<N>(), id = *at<int32_t>(op.ids, token);
  if (column >= op.out.shape[1] || !in_range(id, op.table.shape[0])) return;
  T* out = at<T>(op.out, token) + column;
  const Floats<N> entry = load_any<N>(op.table, id, column);
  Floats<N> y = op.accumulate ? load<N>(out) : Floats<N>{};
#pragma unroll
  for (int i = 0; i < N; ++i) y[i] += op.scale * entry[i];
  store(out, y);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) copy_kernel(const Copy op) {
  const int64_t token = blockIdx.x, width = op.out.shape[2];
  const int64_t part = own_column<N>() / width, column = own_column<N>() % width;
  if (part >= op.out.shape[1]) return;
  T* out = at<T>(op.out, token, part) + column;
  const Floats<N> x = load<N>(at<T>(op.x, token, part) + column);
  Floats<N> y = op.accumulate ? load<N>(out) : Floats<N>{};
#pragma unroll
  for (int i = 0; i < N; ++i) y[i] += x[i];
  store(out, y);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) activate_kernel(const Activate op) {
  const int64_t token = blockIdx.x, column = own_column<N>(), width = op.out.shape[1];
  if (column >= width) return;
  store(at<T>(op.out, token) + column, activate<N>(op, at<T>(op.x, token) + column, width));
}

void launch_embed(const Embed& op, const Stream& stream) {
  require(op.table.rank == 2, "on a GPU, table must be a plain matrix");
  with_float_type(op.out.dtype, [&](auto type) {
    with_pack_size(op.out.shape[1], {op.out, op.table}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      launch(embed_kernel<decltype(type), N>, pack_a_thread(op.out, N), stream, op);
    });
  });
}

void launch_copy(const Copy& op, const Stream& stream) {
  with_float_type(op.out.dtype, [&](auto type) {
    with_pack_size(op.out.shape[2], {op.out, op.x}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      launch(copy_kernel<decltype(type), N>, pack_a_thread(op.out, N), stream, op);
    });
  });
}

void launch_activate(const Activate& op, const Stream& stream) {
  with_float_type(op.out.dtype, [&](auto type) {
    with_pack_size(op.out.shape[1], {op.out, op.x}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      launch(activate_kernel<decltype(type), N>, pack_a_thread(op.out, N), stream, op);
    });
  });
}

const Registration kEmbed(launch_embed), kCopy(launch_copy), kActivate(launch_activate);

}  // namespace
}  // namespace octavo::gpu
