// Attention without tensor cores: for AMD, for sm_75, for float32, and for head sizes between 256
// and 512.
//
// A block takes 8 rows through 128 keys at a time. For the scores a thread owns a key, and reads
// the queries as broadcasts from shared memory; for the output it owns 8 channels of every few
// values. Either way, one 16-byte load from the cache feeds 64 multiply-adds, and nothing crosses
// lanes in the inner loops, so the warp's width does not matter.
#include "gpu/attention/split.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 128, kRows = 8;
using PerRow = Floats<kRows>;

template <class Combine>
OCTAVO_DEVICE PerRow reduce_rows(PerRow values, Combine combine, PerRow identity) {
  const auto each = [&](PerRow a, PerRow b) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) a[r] = combine(a[r], b[r]);
    return a;
  };
  return block_reduce(values, each, identity);
}

template <class T>
OCTAVO_DEVICE PerRow dot_products(const PerRow* queries, const T* key, int size) {
  PerRow dots{};
#pragma unroll 2
  for (int channel = 0; channel < size; channel += 8) {
    const Floats<8> k = load<8>(key + channel);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const PerRow q = queries[channel + i];
#pragma unroll
      for (int r = 0; r < kRows; ++r) dots[r] += q[r] * k[i];
    }
  }
  return dots;
}

template <class T, class C>
__global__ void __launch_bounds__(kThreads) attention_portable_kernel(const Plan plan) {
  __shared__ PerRow queries[kMaxHeadSize], weights[kThreads];
  __shared__ Floats<8> partial_sums[kThreads];
  __shared__ const C* values[kThreads];
  __shared__ Row rows[kRows];

  const Part part = Part::find<&Demand::blocks>(plan);
  if (part.count == 0) return;
  const Attention& op = plan.op;
  const Tile& tile = part;
  const int thread = threadIdx.x, size = plan.head_size;
  const float key_scale = cache_scale(op, false, tile.kv_head);
  const float value_scale = cache_scale(op, true, tile.kv_head);
  for (int i = thread; i < kRows * size; i += kThreads) {
    const int row = i / size, channel = i % size;
    queries[channel][row] =
        row < tile.rows ? key_scale * widen(tile.row_of<T>(plan, op.query, row)[channel]) : 0;
  }
  if (thread < kRows) rows[thread] = tile.describe(plan, thread);
  __syncthreads();

  // A team is the threads that cover one value. Those left over sit out the second half.
  const int packs = size / 8, teams = kThreads / packs, team = thread / packs;
  Floats<8> sums[kRows] = {};
  PerRow peak, total{};
#pragma unroll
  for (int r = 0; r < kRows; ++r) peak[r] = kNoPeak;

  // An unsplit tile's rounds start at absolute positions, so that its bits do not follow the chunk.
  const int start = part.count == 1 ? tile.begin / kThreads * kThreads : tile.begin;
  for (int first = start; first < tile.end; first += kThreads) {
    const int key = first + thread, offset = plan.page_size.remainder(key);
    const int page =
        key >= tile.begin && key < tile.end ? plan.page_of(tile.sequence.index, key) : -1;
    const bool cached = in_range(page, op.key_cache.shape[0]);
    PerRow scores{}, top;
    if (cached)
      scores = dot_products(queries, at<C>(op.key_cache, page, tile.kv_head, offset), size);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float score =
          rows[r].score(plan, plan.cap == 0 ? scores[r] : plan.capped(scores[r]), key);
      scores[r] = cached && rows[r].sees(key) ? score : -kInfinity;
      top[r] = fmaxf(scores[r], peak[r]);
    }
    top = reduce_rows(top, Max{}, peak);  // Its barriers also free `weights` and `values`.
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float fade = fast_exp2(peak[r] - top[r]);
      scores[r] = fast_exp2(scores[r] - top[r]);
      total[r] = total[r] * fade + scores[r];
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[r][i] *= fade;
    }
    peak = top;
    weights[thread] = scores;
    values[thread] = cached ? at<C>(op.value_cache, page, tile.kv_head, offset) : nullptr;
    __syncthreads();

    const int count = team < teams ? lesser(tile.end - first, kThreads) : 0;
#pragma unroll 2
    for (int k = team; k < count; k += teams) {
      const Floats<8> value = values[k] ? load<8>(values[k] + thread % packs * 8) : Floats<8>{};
      const PerRow weight = weights[k];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[r][i] += weight[r] * value[i];
      }
    }
  }

  total = reduce_rows(total, Sum{}, {});
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (r >= tile.rows) continue;
    __syncthreads();
    partial_sums[thread] = sums[r];
    __syncthreads();
    for (int channel = thread; channel < size; channel += kThreads) {
      float sum = 0;
      for (int t = 0; t < teams; ++t) sum += partial_sums[t * packs + channel / 8][channel % 8];
      part.finish<T>(plan, r, channel, value_scale * sum, peak[r], total[r]);
    }
  }
  part.merge_if_last<T>(plan);
}

}  // namespace

void launch_portable(const Plan& whole, const Stream& stream) {
  const Plan plan = whole.tiled(1, INT32_MAX, kRows, kThreads, split_blocks(stream));
  with_float_type(plan.op.query.dtype, [&](auto type) {
    using T = decltype(type);
    with_cache_type<T>(plan.op.key_cache, [&](auto cached) {
      launch(attention_portable_kernel<T, decltype(cached)>, {plan.grid(), kThreads}, stream, plan);
    });
  });
}

}  // namespace octavo::gpu
