// Logprobs, one block to a row. The best tokens are selected, gathered in any order, and then
// sorted where they lie in the output, so there is no limit on how many are asked for.
#include "core/sampling_ops.h"
#include "gpu/sampling/logits.h"

namespace octavo::gpu {
namespace {

// A bitonic network in which every exchange puts the better token first. Places past the end would
// hold the worst tokens and never move, so the count need not be a power of two.
OCTAVO_DEVICE void sort_best_first(int32_t* tokens, int count, Logits logits) {
  for (int run = 2; run / 2 < count; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      for (int i = threadIdx.x; i < count; i += kRowThreads) {
        const int j = i ^ (gap == run / 2 ? run - 1 : gap);
        if (j < i || j >= count) continue;
        const int a = tokens[i], b = tokens[j];
        if (Ranked::of(logits[a], a) < Ranked::of(logits[b], b)) tokens[i] = b, tokens[j] = a;
      }
      __syncthreads();
    }
  }
}

__global__ void __launch_bounds__(kRowThreads) logprobs_kernel(const Logprobs op) {
  __shared__ int gathered;
  const int64_t row = blockIdx.x;
  const Logits logits = own_row(op.logits);
  const int target = *at<int32_t>(op.targets, row), count = op.top_tokens.shape[1];
  const float own = in_range(target, logits.size) ? logits[target] : -kInfinity;
  const float peak = logits.best().value();
  float total = 0;
  int larger = 0;
  logits.each([&](float logit, int) {
    total += fast_exp2((logit - peak) * kLog2E);
    larger += logit > own;
  });
  const float log_total = logf(block_reduce(total, Sum{}));
  larger = block_reduce(larger, Sum{});
  if (threadIdx.x == 0) {
    *at<float>(op.logprobs, row) = own - peak - log_total;
    *at<int32_t>(op.ranks, row) = larger + 1;
    gathered = 0;
  }
  if (count == 0) return;

  int32_t* tokens = at<int32_t>(op.top_tokens, row);
  const Ranked bound = logits.bound_of_top(count, 64);
  logits.each([&](float logit, int token) {
    if (!(Ranked::of(logit, token) < bound)) tokens[atomicAdd(&gathered, 1)] = token;
  });
  __syncthreads();
  sort_best_first(tokens, count, logits);
  for (int i = threadIdx.x; i < count; i += kRowThreads) {
    at<float>(op.top_logprobs, row)[i] = logits[tokens[i]] - peak - log_total;
  }
}

void launch_logprobs(const Logprobs& op, const Stream& stream) {
  launch(logprobs_kernel, block_a_row(op.logits), stream, op);
}

const Registration kLogprobs(launch_logprobs);

}  // namespace
}  // namespace octavo::gpu
