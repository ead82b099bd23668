// Penalties, sampling and logprobs, one row of logits to a thread.
//
// Nothing sorts the vocabulary. Top-k and top-p each come down to a threshold on the logits, which
// bisection finds in at most 32 vector passes over a row that sits in the cache.
#include <cmath>
#include <vector>

#include "core/noise.h"
#include "core/sampling_ops.h"
#include "cpu/simd/math.h"

namespace octavo::cpu {
namespace {

// A row of logits. Whatever lies past its end reads as minus infinity. NaN reads as infinity, which
// leaves the row with no token to sample and no logprob.
struct Logits {
  const float* data;
  int64_t size;

  Logits(const Tensor& logits, int64_t row) : data(logits.at<float>(row)), size(logits.shape[1]) {}

  Vec at(int64_t i) const { return min(load(data + i, size - i, -kInfinity), splat(kInfinity)); }

  float peak() const {
    Vec peaks = splat(-kInfinity);
    for (int64_t i = 0; i < size; i += kLanes) peaks = max(at(i), peaks);
    return max_of(peaks);
  }

  int32_t first_equal(float value) const {
    int64_t i = 0;
    while (!any(at(i) == value)) i += kLanes;
    return static_cast<int32_t>(std::find(data + i, data + size, value) - data);
  }

  int32_t count_above(float value) const {
    Ints count{};
    for (int64_t i = 0; i < size; i += kLanes) count -= at(i) > value;
    return sum_of(count);
  }

  // The sum of term(i) over the row's vectors. Short float sums feed a double, so that the many
  // tiny terms of a large vocabulary are not rounded away.
  template <class Term>
  double sum(Term term) const {
    constexpr int64_t kRun = 32 * kLanes;
    double total = 0;
    for (int64_t run = 0; run < size; run += kRun) {
      Vec part{};
      for (int64_t i = run; i < std::min(run + kRun, size); i += kLanes) part += term(i);
      total += sum_of(part);
    }
    return total;
  }
};

// Maps a float's bits to an integer of the same order, and back.
int32_t reorder(int32_t bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }

// The smallest float at which `keeps` holds, given that it holds from there up to `peak`.
template <class Predicate>
float lowest_kept(float peak, Predicate keeps) {
  const auto value = [](int64_t key) {
    const int32_t bits = reorder(static_cast<int32_t>(key));
    return load_bits<float>(&bits);
  };
  int64_t low = reorder(load_bits<int32_t>(&kInfinity) | INT32_MIN);
  int64_t high = reorder(load_bits<int32_t>(&peak));
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    keeps(value(middle)) ? high = middle : low = middle + 1;
  }
  return value(high);
}

// The winner of the race among tokens whose logit is at least `floor`.
int32_t race(Logits logits, const float* weights, float floor, Noise noise) {
  float best = 0;
  int32_t winner = -1;
  for (int64_t i = 0; i < logits.size; i += kLanes) {
    const Vec weight = logits.at(i) >= floor ? load(weights + i) : Vec{};
    const Words bits = noise.bits((Words)lane_numbers() + static_cast<uint32_t>(i));
    const Vec u =
        min((__builtin_convertvector((Ints)bits, Vec) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
    // -log(1 - u) exceeds u, so few tokens come close enough to need the logarithm.
    if (!any(weight > best * u)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      const float score = weight[lane] / -std::log1p(-u[lane]);
      if (score > best) best = score, winner = static_cast<int32_t>(i + lane);
    }
  }
  return winner;
}

int32_t sample(const Sample& op, int64_t row) {
  const Logits logits(op.logits, row);
  const float peak = logits.peak(), temperature = *op.temperature.at<float>(row);
  if (!std::isfinite(peak)) return -1;
  if (!(temperature > 0)) return logits.first_equal(peak);

  static thread_local std::vector<float> storage;
  storage.resize(logits.size + kLanes);
  float* weights = storage.data();  // Probabilities, relative to the largest.
  const float min_p = *op.min_p.at<float>(row), top_p = *op.top_p.at<float>(row);
  for (int64_t i = 0; i < logits.size; i += kLanes) {
    const Vec weight = exp((logits.at(i) - peak) / temperature);
    store(weights + i, weight >= min_p ? weight : Vec{});
  }

  float floor = -kInfinity;
  if (const int32_t k = *op.top_k.at<int32_t>(row); k > 0 && k < logits.size) {
    floor = lowest_kept(peak, [&](float x) { return logits.count_above(x) < k; });
  }
  if (top_p < 1) {
    const auto mass_above = [&](float x) {
      return logits.sum([&](int64_t i) { return logits.at(i) > x ? load(weights + i) : Vec{}; });
    };
    const double goal = top_p * mass_above(std::nextafter(floor, -kInfinity));
    floor = lowest_kept(peak, [&](float x) { return x >= floor && mass_above(x) < goal; });
  }
  const Noise noise(*op.seeds.at<int64_t>(row), *op.positions.at<int32_t>(row));
  return race(logits, weights, floor, noise);
}

struct Candidate {
  float logit;
  int32_t token;

  // The better candidate comes first.
  bool operator<(Candidate other) const {
    return logit > other.logit || (logit == other.logit && token < other.token);
  }
};

// The `count` best tokens in order, by way of a heap whose root is the worst of them so far.
const std::vector<Candidate>& best_tokens(Logits logits, size_t count) {
  static thread_local std::vector<Candidate> heap;
  heap.clear();
  for (int64_t i = 0; count && i < logits.size; i += kLanes) {
    const Vec x = logits.at(i);
    if (heap.size() == count && !any(x > heap.front().logit)) continue;
    for (int lane = 0; lane < kLanes && i + lane < logits.size; ++lane) {
      heap.push_back({x[lane], static_cast<int32_t>(i + lane)});
      std::push_heap(heap.begin(), heap.end());
      if (heap.size() > count) std::pop_heap(heap.begin(), heap.end()), heap.pop_back();
    }
  }
  std::sort_heap(heap.begin(), heap.end());
  return heap;
}

// False if the row's history is out of bounds.
bool penalize(const Penalize& op, int64_t row) {
  const int64_t slot = *op.slots.at<int32_t>(row), length = *op.lengths.at<int32_t>(row);
  if (slot < 0 || slot >= op.history.shape[0] || length > op.history.shape[1]) return false;
  const int32_t* seen = op.history.at<int32_t>(slot);
  int32_t* counts = op.counts.at<int32_t>(row);
  for (int64_t i = 0; i < length; ++i) {
    if (seen[i] < 0 || seen[i] >= op.logits.shape[1]) return false;
    counts[seen[i]] = 0;
  }
  for (int64_t i = std::max(*op.prompt_lengths.at<int32_t>(row), 0); i < length; ++i) {
    ++counts[seen[i]];
  }
  const float repetition = *op.repetition.at<float>(row), presence = *op.presence.at<float>(row);
  const float frequency = *op.frequency.at<float>(row);
  for (int64_t i = 0; i < length; ++i) {
    const int32_t count = std::exchange(counts[seen[i]], -1);  // Once for each distinct token.
    if (count < 0) continue;
    float& logit = *op.logits.at<float>(row, seen[i]);
    logit = logit > 0 ? logit / repetition : logit * repetition;
    if (count) logit -= frequency * count + presence;
  }
  return true;
}

}  // namespace

template <>
void kernel<kLevel>(const Penalize& op, Thread& thread) {
  for (int64_t row; (row = thread.claim()) < op.logits.shape[0];) {
    if (!penalize(op, row)) thread.fail("a slot, a length or a token of history is out of range");
  }
}

template <>
void kernel<kLevel>(const Sample& op, Thread& thread) {
  for (int64_t row; (row = thread.claim()) < op.logits.shape[0];) {
    const int32_t token = *op.tokens.at<int32_t>(row) = sample(op, row);
    if (!op.history) continue;
    const int64_t slot = *op.slots.at<int32_t>(row), position = *op.positions.at<int32_t>(row);
    if (slot < 0 || slot >= op.history.shape[0] || position < 0 ||
        position >= op.history.shape[1]) {
      return thread.fail("a slot or a position is outside history");
    }
    *op.history.at<int32_t>(slot, position) = std::max(token, 0);
  }
}

template <>
void kernel<kLevel>(const Logprobs& op, Thread& thread) {
  for (int64_t row; (row = thread.claim()) < op.logits.shape[0];) {
    const Logits logits(op.logits, row);
    const int32_t target = *op.targets.at<int32_t>(row);
    if (target < 0 || target >= logits.size) return thread.fail("a target is not a token id");
    const float peak = logits.peak();
    const auto log_total = static_cast<float>(
        std::log(logits.sum([&](int64_t i) { return exp(logits.at(i) - peak); })));
    const float logit = logits.at(target)[0];
    *op.logprobs.at<float>(row) = logit - peak - log_total;
    *op.ranks.at<int32_t>(row) = logits.count_above(logit) + 1;
    int64_t place = 0;
    for (const Candidate& best : best_tokens(logits, op.top_tokens.shape[1])) {
      *op.top_tokens.at<int32_t>(row, place) = best.token;
      *op.top_logprobs.at<float>(row, place++) = best.logit - peak - log_total;
    }
  }
}

}  // namespace octavo::cpu
