// A row's norm, rotary and cache write, in one pass.
//
// Thirty-two lanes take one head of one token, in packs of 16 bytes where rows allow. The row waits
// in shared memory, where a channel meets its rotary partner, so its width costs no registers.
#include "core/latent_ops.h"
#include "gpu/cache/rows.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 128, kLanes = 32, kRows = kThreads / kLanes;

// Every lane of the warp calls it. `size` is zero for those that have no row.
OCTAVO_DEVICE void normalize(const RotateRows& op, float* row, int size, int lane) {
  const auto mean_of = [&](auto term) {
    float sum = 0;
    for (int c = lane; c < size; c += kLanes) sum += term(row[c]);
    return warp_reduce(sum, Sum{}, kLanes) / op.norm_size;
  };
  const float mean = op.center ? mean_of([](float x) { return x; }) : 0;
  const float factor = rsqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + op.eps);
  for (int c = lane; c < size; c += kLanes) {
    const float weight = op.weight ? at<float>(op.weight)[c] : 1;
    row[c] = (row[c] - mean) * factor * weight + (op.bias ? at<float>(op.bias)[c] : 0);
  }
  sync_warp();
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) rotate_rows_kernel(const RotateRows op) {
  __shared__ Floats<kMaxRotatedWidth> staged[kRows];
  const int lane = threadIdx.x % kLanes, heads = op.x.shape[1];
  const uint32_t index = blockIdx.x * kRows + threadIdx.x / kLanes;
  const int64_t token = index / heads, head = index % heads;
  const bool exists = token < op.x.shape[0];
  const int width = exists ? op.x.shape[2] : 0;
  float* row = staged[threadIdx.x / kLanes].element;
  for (int c = lane * N; c < width; c += kLanes * N) {
    store(row + c, load<N>(at<T>(op.x, token, head) + c));
  }
  sync_warp();
  if (op.norm_size) normalize(op, row, lesser(width, op.norm_size), lane);
  if (!exists) return;

  const int position = op.cos_sin ? *at<int32_t>(op.positions, token) : -1;
  const int pairs = in_range(position, op.cos_sin.shape[0]) ? op.cos_sin.shape[1] / 2 : 0;
  const int slot = op.cache ? *at<int32_t>(op.slots, token) : -1, entries = op.cache.shape[2];
  const bool cached = in_range(slot, op.cache.shape[0] * entries);
  const float scale = op.cache_scales ? *at<float>(op.cache_scales, head) : 1;
  for (int c = lane * N; c < width; c += kLanes * N) {
    Floats<N> x = load<N>(row + c);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (const int channel = c + i - op.rotary_start; in_range(channel, 2 * pairs)) {
        x[i] = rotated(row + op.rotary_start, channel, at<float>(op.cos_sin, position), pairs,
                       op.interleaved, op.inverse);
      }
    }
    if (op.out) store(at<T>(op.out, token, head) + c, x);
    if (!cached) continue;
    const auto write = [&](auto type) {
      using C = decltype(type);
      store_in_cache(at<C>(op.cache, slot / entries, head, slot % entries) + c, x, scale);
    };
    const DType type = op.cache.dtype;
    type == DType::e4m3 ? write(E4M3{}) : type == DType::e5m2 ? write(E5M2{}) : write(T{});
  }
}

void launch_rotate_rows(const RotateRows& op, const Stream& stream) {
  if (op.cache && size_of(op.cache.dtype) > 1) {
    require(op.cache.dtype == op.x.dtype,
            "on a GPU, the cache must have the dtype of the activations, or be FP8");
    require(!op.cache_scales, "on a GPU, only an FP8 cache takes scales");
  }
  const int64_t rows = op.x.shape[0] * op.x.shape[1];
  require(rows < 1 << 30, "on a GPU, tokens times heads must be below 2^30");
  with_float_type(op.x.dtype, [&](auto type) {
    with_pack_size(op.x.shape[2], {op.out, op.x, op.cache}, [&](auto size) {
      using T = decltype(type);
      constexpr int kPack = lesser(decltype(size)::value, 16 / sizeof(T));
      launch(rotate_rows_kernel<T, kPack>, {{ceil_div(rows, kRows)}, kThreads}, stream, op);
    });
  });
}

const Registration kRotateRows(launch_rotate_rows);

}  // namespace
}  // namespace octavo::gpu
