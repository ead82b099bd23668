// Choosing each token's experts, and sorting the pairs by expert. Both are tiny beside the products
// that follow, so each is one launch whose blocks need nothing from each other.
#include "core/moe_ops.h"
#include "gpu/device/kernel.h"

namespace octavo::gpu {
namespace {

constexpr int kRouteThreads = 128, kTokenLanes = 32, kAlignThreads = 512;

// Orders experts by logit, and equal ones by lower number. No expert's is 0.
OCTAVO_DEVICE uint64_t rank_of(float logit, int expert) {
  const auto bits = bit_cast<uint32_t>(logit == 0 ? 0.f : logit);
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 1u << 31;
  return uint64_t{ordered} << 32 | (kMaxExperts - expert);
}

// Each choice is the highest rank below the last one's, so nothing needs to be struck out.
template <class T>
__global__ void __launch_bounds__(kRouteThreads) topk_softmax_kernel(const TopkSoftmax op) {
  const int experts = op.logits.shape[1], top_k = op.ids.shape[1], lane = threadIdx.x % kTokenLanes;
  const int64_t token = (int64_t{blockIdx.x} * kRouteThreads + threadIdx.x) / kTokenLanes;
  const bool writes = token < op.logits.shape[0] && lane == 0;
  const T* logits = at<T>(op.logits, lesser(token, op.logits.shape[0] - 1));
  const auto fold = [&](auto value, auto combine, auto term) {
    for (int expert = lane; expert < experts; expert += kTokenLanes) {
      value = combine(value, term(widen(logits[expert]), expert));
    }
    return warp_reduce(value, combine, kTokenLanes);
  };
  const float peak = fold(-kInfinity, Max{}, [](float logit, int) { return logit; });
  const auto power = [&](float logit, int) { return fast_exp2((logit - peak) * kLog2E); };
  const float all = fold(0.f, Sum{}, power);

  float chosen = 0;
  uint64_t last = UINT64_MAX;
  for (int k = 0; k < top_k; ++k) {
    last = fold(uint64_t{0}, Max{}, [&](float logit, int expert) {
      const uint64_t rank = rank_of(logit, expert);
      return rank < last ? rank : 0;
    });
    if (!writes) continue;
    const int expert = kMaxExperts - static_cast<uint32_t>(last);
    *at<int32_t>(op.ids, token, k) = expert;
    chosen += *at<float>(op.weights, token, k) = power(widen(logits[expert]), expert);
  }
  const float total = op.renormalize && all == all ? chosen : all;
  for (int k = 0; writes && k < top_k; ++k) *at<float>(op.weights, token, k) /= total;
}

// A block places one expert's pairs. It counts every expert's to learn where its own begin.
__global__ void __launch_bounds__(kAlignThreads) align_blocks_kernel(const AlignBlocks op) {
  __shared__ int counts[kMaxExperts];
  const int expert = blockIdx.x, experts = op.experts, size = op.block_size;
  const int thread = threadIdx.x, threads = blockDim.x, rows = op.ids.shape[0];
  const int tokens = op.num_tokens ? greater(lesser(*at<int32_t>(op.num_tokens), rows), 0) : rows;
  const int pairs = tokens * op.ids.shape[1], padding = rows * op.ids.shape[1];
  const int32_t* ids = at<int32_t>(op.ids);
  for (int e = thread; e < experts; e += threads) counts[e] = 0;
  __syncthreads();
  for (int pair = thread; pair < pairs; pair += threads) {
    if (in_range(ids[pair], experts)) atomicAdd(&counts[ids[pair]], 1);
  }
  __syncthreads();
  const auto blocks_before = [&](int end) {
    int blocks = 0;
    for (int e = thread; e < end; e += threads) blocks += ceil_div(counts[e], size);
    return block_reduce(blocks, Sum{});
  };
  const int first = blocks_before(expert), used = blocks_before(experts);

  // Threads take runs of pairs in turn, which keeps their order.
  const int run = ceil_div(pairs, threads), begin = thread * run, end = lesser(begin + run, pairs);
  int own = 0;
  for (int pair = begin; pair < end; ++pair) own += ids[pair] == expert;
  int32_t *sorted = at<int32_t>(op.pairs), *block_experts = at<int32_t>(op.block_experts);
  int place = first * size + block_sum_before(own);
  for (int pair = begin; pair < end; ++pair) {
    if (ids[pair] == expert) sorted[place++] = pair;
  }
  const int count = counts[expert], blocks = ceil_div(count, size);
  for (int i = count + thread; i < blocks * size; i += threads) sorted[first * size + i] = padding;
  for (int i = thread; i < blocks; i += threads) block_experts[first + i] = expert;

  const int start = expert * threads + thread, step = experts * threads;
  for (int i = used * size + start; i < op.pairs.shape[0]; i += step) sorted[i] = padding;
  for (int i = used + start; i < op.block_experts.shape[0]; i += step) block_experts[i] = -1;
  if (start == 0) *at<int32_t>(op.length) = used * size;
}

void launch_topk_softmax(const TopkSoftmax& op, const Stream& stream) {
  const Launch shape{{ceil_div(op.logits.shape[0], kRouteThreads / kTokenLanes)}, kRouteThreads};
  with_float_type(op.logits.dtype, [&](auto type) {
    launch(topk_softmax_kernel<decltype(type)>, shape, stream, op);
  });
}

void launch_align_blocks(const AlignBlocks& op, const Stream& stream) {
  const int threads = threads_for(op.ids.shape[0] * op.ids.shape[1], kAlignThreads);
  launch(align_blocks_kernel, {{op.experts}, threads}, stream, op);
}

const Registration kTopkSoftmax(launch_topk_softmax), kAlignBlocks(launch_align_blocks);

}  // namespace
}  // namespace octavo::gpu
