// Hashing n-grams, and fetching their rows.
//
// A block hashes a whole sequence, and so has read its state before any token overwrites that.
// Rows lie far apart in the table, so each element has a thread, and all are in flight at once.
#include "core/ngram_ops.h"
#include "gpu/device/kernel.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads, 1) hash_ngrams_kernel(const HashNgrams op) {
  __shared__ int32_t earlier[kMaxNgram - 1];
  const int32_t* starts = at<int32_t>(op.query_starts, blockIdx.x);
  const int first = starts[0], tokens = lesser<int>(starts[1], op.ids.shape[0]) - first;
  if (first < 0 || tokens <= 0) return;
  const int remembered = op.states.shape[1], heads = op.out.shape[1], own = threadIdx.x;
  if (own < remembered) {
    const int source = *at<int32_t>(op.sources, blockIdx.x);
    const bool kept = in_range(source, op.states.shape[0]);
    earlier[own] = kept ? *at<float>(op.states, source, own) - 1 : -1;
  }
  __syncthreads();
  const RecentIds ids{at<int32_t>(op.ids, first), earlier + remembered};
  for (int n = own; n < tokens * heads; n += blockDim.x) {
    const int token = n / heads, head = n % heads;
    const uint64_t hash = op.hash(ids, token, head, at<uint64_t>(op.multipliers));
    *at<int32_t>(op.out, first + token, head) =
        *at<int32_t>(op.offsets, head) + hash % greater(*at<int32_t>(op.sizes, head), 1);
    // There is a head for each length, and so for each remembered id.
    const int target = *at<int32_t>(op.targets, first + token);
    if (head < remembered && in_range(target, op.states.shape[0])) {
      *at<float>(op.states, target, head) = ids[token + 1 - remembered + head] + 1;
    }
  }
}

OCTAVO_DEVICE float entry(const GatherRows& op, int64_t row, int column) {
  if (op.block_scales) {
    const E4M3 scale = *at<E4M3>(op.block_scales, row, column / GatherRows::kBlock);
    return GatherRows::e2m1(at<uint8_t>(op.table, row), column) * widen(scale);
  }
  if (op.table.dtype == DType::e4m3) return widen(*at<E4M3>(op.table, row, column));
  return load_any<1>(op.table, row, column)[0];
}

template <class T>
__global__ void __launch_bounds__(kThreads) gather_rows_kernel(const GatherRows op) {
  const int64_t token = blockIdx.x;
  const int width = op.out.shape[2], own = blockIdx.y * blockDim.x + threadIdx.x;
  const int head = own / width, column = own % width;
  if (head >= op.out.shape[1]) return;
  const int64_t row = *at<int32_t>(op.ids, token, head) - op.first;
  const float value = in_range(row, op.table.shape[0]) ? entry(op, row, column) * op.scale : 0;
  *at<T>(op.out, token, head, column) = narrow<T>(value);
}

void launch_hash_ngrams(const HashNgrams& op, const Stream& stream) {
  launch(hash_ngrams_kernel, {{op.sources.shape[0]}, kThreads}, stream, op);
}

void launch_gather_rows(const GatherRows& op, const Stream& stream) {
  const int64_t width = op.out.shape[1] * op.out.shape[2];
  const Launch shape{{op.out.shape[0], ceil_div(width, kThreads)}, threads_for(width, kThreads)};
  with_float_type(op.out.dtype, [&](auto type) {
    launch(gather_rows_kernel<decltype(type)>, shape, stream, op);
  });
}

const Registration kHashNgrams(launch_hash_ngrams), kGatherRows(launch_gather_rows);

}  // namespace
}  // namespace octavo::gpu
