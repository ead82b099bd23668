// Penalties, one block to a row. The work goes with the length of the history, not with the
// vocabulary: only the counts of tokens that were seen are ever cleared or read.
#include "core/sampling_ops.h"
#include "gpu/device/kernel.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) penalize_kernel(const Penalize op) {
  const int64_t row = blockIdx.x, slot = *at<int32_t>(op.slots, row);
  const int64_t length = *at<int32_t>(op.lengths, row);
  if (!in_range(slot, op.history.shape[0]) || length > op.history.shape[1]) return;
  const auto for_seen = [&](int64_t first, auto visit) {
    for (int64_t i = first + threadIdx.x; i < length; i += kThreads) {
      const int token = at<int32_t>(op.history, slot)[i];
      if (in_range(token, op.logits.shape[1])) visit(token);
    }
    __syncthreads();
  };

  int32_t* counts = at<int32_t>(op.counts, row);
  for_seen(0, [&](int token) { atomicExch(counts + token, 0); });
  for_seen(greater(*at<int32_t>(op.prompt_lengths, row), 0),
           [&](int token) { atomicAdd(counts + token, 1); });
  const float repetition = *at<float>(op.repetition, row), presence = *at<float>(op.presence, row);
  const float frequency = *at<float>(op.frequency, row);
  for_seen(0, [&](int token) {
    const int count = atomicExch(counts + token, -1);  // Once for each distinct token.
    if (count < 0) return;
    float& logit = at<float>(op.logits, row)[token];
    logit = logit > 0 ? logit / repetition : logit * repetition;
    if (count) logit -= frequency * count + presence;
  });
}

void launch_penalize(const Penalize& op, const Stream& stream) {
  launch(penalize_kernel, {{op.logits.shape[0]}, kThreads}, stream, op);
}

const Registration kPenalize(launch_penalize);

}  // namespace
}  // namespace octavo::gpu
