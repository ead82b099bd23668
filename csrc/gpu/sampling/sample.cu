// Sampling, one block to a row.
//
// Top-p needs no threshold. The race is run over all that min-p and top-k leave; if its winner lies
// inside the nucleus, it is the winner of the nucleus too. If not, neither it nor any smaller logit
// is inside, and the race is run again above it. At p = 0.9 the first run stands nine times in ten.
#include "core/noise.h"
#include "core/sampling_ops.h"
#include "gpu/sampling/logits.h"

namespace octavo::gpu {
namespace {

// Probabilities relative to the largest, and zero for the tokens that are out.
struct Weights {
  float peak, sharpness, min_p, floor;

  OCTAVO_DEVICE float operator()(float logit) const {
    const float weight = logit == peak ? 1 : fast_exp2((logit - peak) * sharpness);
    return logit >= floor && weight >= min_p ? weight : 0;
  }
};

OCTAVO_DEVICE int race(Logits logits, Weights weights, Noise noise) {
  float best = 0;
  int winner = 0;
  logits.each([&](float logit, int token) {
    const float weight = weights(logit);
    if (weight == 0) return;
    const float u = fminf((noise.bits<uint32_t>(token) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
    // -log(1 - u) exceeds u, so few tokens come close enough to need the logarithm.
    if (weight <= best * u) return;
    if (const float score = weight / -log1pf(-u); score > best) best = score, winner = token;
  });
  return block_reduce(Ranked::of(best, winner), Max{}).token();
}

OCTAVO_DEVICE int draw(const Sample& op, int64_t row) {
  const Logits logits = own_row(op.logits);
  const Ranked best = logits.best();
  const float peak = best.value(), temperature = *at<float>(op.temperature, row);
  if (fabsf(peak) == kInfinity) return -1;
  if (!(temperature > 0)) return best.token();

  Weights weights{peak, kLog2E / temperature, fminf(*at<float>(op.min_p, row), 1), -kInfinity};
  if (const int k = *at<int32_t>(op.top_k, row); k > 0 && k < logits.size) {
    weights.floor = fmaxf(logits.bound_of_top(k, 32).value(), -kInfinity);
  }
  const Noise noise(*at<int64_t>(op.seeds, row), *at<int32_t>(op.positions, row));
  const float top_p = *at<float>(op.top_p, row);
  const float goal = top_p < 1 ? top_p * logits.sum(weights) : 0;
  while (true) {
    const int winner = race(logits, weights, noise);
    if (!(top_p < 1) || logits[winner] == peak) return winner;
    weights.floor = nextafterf(logits[winner], kInfinity);
    if (logits.sum(weights) < goal) return winner;
  }
}

__global__ void __launch_bounds__(kRowThreads) sample_kernel(const Sample op) {
  const int token = draw(op, blockIdx.x);
  if (threadIdx.x) return;
  *at<int32_t>(op.tokens, blockIdx.x) = token;
  if (!op.history) return;
  const int slot = *at<int32_t>(op.slots, blockIdx.x);
  const int position = *at<int32_t>(op.positions, blockIdx.x);
  if (in_range(slot, op.history.shape[0]) && in_range(position, op.history.shape[1])) {
    *at<int32_t>(op.history, slot, position) = token < 0 ? 0 : token;
  }
}

void launch_sample(const Sample& op, const Stream& stream) {
  launch(sample_kernel, block_a_row(op.logits), stream, op);
}

const Registration kSample(launch_sample);

}  // namespace
}  // namespace octavo::gpu
