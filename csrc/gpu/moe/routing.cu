// Choosing each token's experts, and sorting the pairs by expert. Both are tiny beside the products
// that follow, so each is one launch whose blocks need nothing from each other.
#include "core/moe_ops.h"
#include "core/routing_ops.h"
#include "gpu/device/kernel.h"
#include "gpu/layers/activation.h"

namespace octavo::gpu {
namespace {

constexpr int kRouteThreads = 128, kTokenLanes = 32, kAlignThreads = 512;

// Orders experts by logit, and equal ones by lower number. No expert's is 0.
OCTAVO_DEVICE uint64_t rank_of(float logit, int expert) {
  const auto bits = bit_cast<uint32_t>(logit == 0 ? 0.f : logit);
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 1u << 31;
  return uint64_t{ordered} << 32 | (kMaxExperts - expert);
}

// The kTokenLanes lanes that route one token.
template <class T>
class Router {
 public:
  OCTAVO_DEVICE explicit Router(const Tensor& logits)
      : token_((int64_t{blockIdx.x} * kRouteThreads + threadIdx.x) / kTokenLanes),
        experts_(logits.shape[1]),
        writes_(token_ < logits.shape[0] && lane() == 0),
        logits_(at<T>(logits, lesser(token_, logits.shape[0] - 1))) {}

  static OCTAVO_DEVICE int lane() { return threadIdx.x % kTokenLanes; }
  OCTAVO_DEVICE float logit(int expert) const { return widen(logits_[expert]); }

  // Combines term(expert) over all experts.
  template <class Value, class Combine, class Term>
  OCTAVO_DEVICE Value fold(Value value, Combine combine, Term term) const {
    for (int expert = lane(); expert < experts_; expert += kTokenLanes) {
      value = combine(value, term(expert));
    }
    return warp_reduce(value, combine, kTokenLanes);
  }

  // Writes the experts of the highest rank(expert), with weight(expert) / total(the sum of those).
  // Each choice is the highest rank below the last one's, so nothing needs to be struck out.
  template <class Op, class Rank, class Weight, class Total>
  OCTAVO_DEVICE void choose(const Op& op, Rank rank, Weight weight, Total total) const {
    const int top_k = op.ids.shape[1];
    float sum = 0;
    uint64_t last = UINT64_MAX;
    for (int k = 0; k < top_k; ++k) {
      last = fold(uint64_t{0}, Max{}, [&](int expert) {
        const uint64_t own = rank(expert);
        return own < last ? own : 0;
      });
      if (!writes_) continue;
      const int expert = kMaxExperts - static_cast<uint32_t>(last);
      *at<int32_t>(op.ids, token_, k) = expert;
      sum += *at<float>(op.weights, token_, k) = weight(expert);
    }
    for (int k = 0; writes_ && k < top_k; ++k) *at<float>(op.weights, token_, k) /= total(sum);
  }

  // Like choose(), for the experts that the op's table lists. One that is out of bounds becomes 0.
  template <class Weight, class Total>
  OCTAVO_DEVICE void look_up(const TopkSoftplus& op, Weight weight, Total total) const {
    if (!writes_) return;
    const int top_k = op.ids.shape[1], row = *at<int32_t>(op.token_ids, token_);
    float sum = 0;
    for (int k = 0; k < top_k; ++k) {
      const int listed = in_range(row, op.table.shape[0]) ? *at<int32_t>(op.table, row, k) : 0;
      const int expert = *at<int32_t>(op.ids, token_, k) = in_range(listed, experts_) ? listed : 0;
      sum += *at<float>(op.weights, token_, k) = weight(expert);
    }
    for (int k = 0; k < top_k; ++k) *at<float>(op.weights, token_, k) /= total(sum);
  }

  // Multiplies each weight that choose() wrote by its expert's scale.
  OCTAVO_DEVICE void scale_by_expert(const TopkSoftmax& op) const {
    for (int k = 0; writes_ && k < op.ids.shape[1]; ++k) {
      const int expert = *at<int32_t>(op.ids, token_, k);
      *at<float>(op.weights, token_, k) *= at<float>(op.expert_scales)[expert];
    }
  }

 private:
  const int64_t token_;
  const int experts_;
  const bool writes_;
  const T* logits_;
};

template <class T>
__global__ void __launch_bounds__(kRouteThreads) topk_softmax_kernel(const TopkSoftmax op) {
  const Router<T> router(op.logits);
  const float peak = router.fold(-kInfinity, Max{}, [&](int e) { return router.logit(e); });
  const auto power = [&](int e) { return fast_exp2((router.logit(e) - peak) * kLog2E); };
  const float all = router.fold(0.f, Sum{}, power);
  const auto rank = [&](int e) { return rank_of(router.logit(e), e); };
  const auto total = [&](float chosen) { return op.renormalize && all == all ? chosen : all; };
  router.choose(op, rank, power, total);
  if (op.expert_scales) router.scale_by_expert(op);
}

// A bit for each group that stays. A lane scores a group, and counts those that beat it.
template <class Score>
OCTAVO_DEVICE uint32_t kept_groups(const TopkSigmoid& op, int group, int size, Score score) {
  static_assert(kMaxExpertGroups <= kTokenLanes);
  if (op.top_groups == op.groups) return UINT32_MAX;
  float best = -kInfinity, second = -kInfinity;
  for (int i = 0; group < op.groups && i < size; ++i) {
    const float own = score(group * size + i);
    second = fmaxf(second, fminf(best, own));
    best = fmaxf(best, own);
  }
  const uint64_t rank = group < op.groups ? rank_of(best + second, group) : 0;
  int better = 0;
  for (int mask = 1; mask < kTokenLanes; ++mask) better += shuffle_xor(rank, mask) > rank;
  return warp_reduce(uint32_t{better < op.top_groups} << group, Sum{}, kTokenLanes);
}

template <class T>
__global__ void __launch_bounds__(kRouteThreads) topk_sigmoid_kernel(const TopkSigmoid op) {
  const Router<T> router(op.logits);
  const auto weight = [&](int e) { return sigmoid(router.logit(e)); };
  const auto score = [&](int e) { return weight(e) + (op.bias ? at<float>(op.bias)[e] : 0); };
  const int size = op.logits.shape[1] / op.groups;
  const uint32_t kept = kept_groups(op, router.lane(), size, score);
  const float all = router.fold(0.f, Sum{}, weight);
  const auto rank = [&](int e) { return kept >> (e / size) & 1 ? rank_of(score(e), e) : 0; };
  const auto total = [&](float chosen) {
    return all != all ? all : (op.renormalize ? chosen + kLeastTotalWeight : 1) / op.scale;
  };
  router.choose(op, rank, weight, total);
}

template <class T>
__global__ void __launch_bounds__(kRouteThreads) topk_softplus_kernel(const TopkSoftplus op) {
  const Router<T> router(op.logits);
  const auto weight = [&](int e) {
    const float x = router.logit(e);
    return sqrtf(x > 20 ? x : log1pf(expf(x)));
  };
  const float all = router.fold(0.f, Sum{}, weight);
  const auto total = [&](float chosen) {
    return all != all ? all : (chosen + kLeastTotalWeight) / op.scale;
  };
  if (op.table) return router.look_up(op, weight, total);
  const auto score = [&](int e) { return weight(e) + (op.bias ? at<float>(op.bias)[e] : 0); };
  router.choose(op, [&](int e) { return rank_of(score(e), e); }, weight, total);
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

Launch routing_shape(const Tensor& logits) {
  return {{ceil_div(logits.shape[0], kRouteThreads / kTokenLanes)}, kRouteThreads};
}

void launch_topk_softmax(const TopkSoftmax& op, const Stream& stream) {
  with_float_type(op.logits.dtype, [&](auto type) {
    launch(topk_softmax_kernel<decltype(type)>, routing_shape(op.logits), stream, op);
  });
}

void launch_topk_sigmoid(const TopkSigmoid& op, const Stream& stream) {
  with_float_type(op.logits.dtype, [&](auto type) {
    launch(topk_sigmoid_kernel<decltype(type)>, routing_shape(op.logits), stream, op);
  });
}

void launch_topk_softplus(const TopkSoftplus& op, const Stream& stream) {
  with_float_type(op.logits.dtype, [&](auto type) {
    launch(topk_softplus_kernel<decltype(type)>, routing_shape(op.logits), stream, op);
  });
}

void launch_align_blocks(const AlignBlocks& op, const Stream& stream) {
  const int threads = threads_for(op.ids.shape[0] * op.ids.shape[1], kAlignThreads);
  launch(align_blocks_kernel, {{op.experts}, threads}, stream, op);
}

const Registration kTopkSoftmax(launch_topk_softmax), kTopkSigmoid(launch_topk_sigmoid);
const Registration kTopkSoftplus(launch_topk_softplus);
const Registration kAlignBlocks(launch_align_blocks);

}  // namespace
}  // namespace octavo::gpu
