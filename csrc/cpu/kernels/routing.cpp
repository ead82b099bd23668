// Choosing each token's experts. Threads split tokens.
#include <cmath>

#include "core/moe_ops.h"
#include "core/routing_ops.h"
#include "cpu/simd/math.h"

namespace octavo::cpu {
namespace {

// Keeps the top_k of the candidates that it is offered, by score, and of equals the earlier one.
// It is an insertion sort, and most candidates fail its first comparison.
class Best {
 public:
  Best(int32_t* ids, int64_t top_k, const float* scores)
      : ids_(ids), top_k_(top_k), scores_(scores) {}

  void offer(Range candidates) {
    for (int64_t id = candidates.begin; id < candidates.end; ++id) {
      int64_t place = std::min(offered_++, top_k_);
      for (; place > 0 && scores_[id] > scores_[ids_[place - 1]]; --place) {
        if (place < top_k_) ids_[place] = ids_[place - 1];
      }
      if (place < top_k_) ids_[place] = id;
    }
  }

 private:
  int32_t* ids_;
  int64_t top_k_, offered_ = 0;
  const float* scores_;
};

void route(const TopkSoftmax& op, int64_t token, float* logits) {
  const int64_t experts = op.logits.shape[1], top_k = op.ids.shape[1];
  int32_t* ids = op.ids.at<int32_t>(token);
  Best(ids, top_k, logits).offer({0, experts});

  const float peak = logits[ids[0]];
  Vec sums{};
  for (int64_t i = 0; i < experts; i += kLanes) {
    const Vec power = exp(load(logits + i, experts - i, -kInfinity) - peak);
    store(logits + i, power);
    sums += power;
  }
  float total = sum_of(sums);
  if (op.renormalize && total == total) {
    total = 0;
    for (int64_t k = 0; k < top_k; ++k) total += logits[ids[k]];
  }
  for (int64_t k = 0; k < top_k; ++k) {
    const float scale = op.expert_scales ? *op.expert_scales.at<float>(ids[k]) : 1;
    op.weights.at<float>(token)[k] = logits[ids[k]] / total * scale;
  }
}

// Writes the numbers of the groups that stay, in ascending order.
void choose_groups(const TopkSigmoid& op, const float* scores, int32_t* kept) {
  float of_group[kMaxExpertGroups] = {};
  for (int64_t group = 0; op.top_groups < op.groups && group < op.groups; ++group) {
    int32_t two[2] = {};
    Best(two, 2, scores).offer(split(op.logits.shape[1], op.groups, group));
    of_group[group] = scores[two[0]] + scores[two[1]];
  }
  Best(kept, op.top_groups, of_group).offer({0, op.groups});
  std::sort(kept, kept + op.top_groups);
}

void route(const TopkSigmoid& op, int64_t token, float* logits) {
  const int64_t experts = op.logits.shape[1], top_k = op.ids.shape[1];
  float scores[kMaxExperts];
  bool has_nan = false;
  for (int64_t i = 0, left = experts; left > 0; i += kLanes, left -= kLanes) {
    const Vec weight = activate(Activation::sigmoid, load(logits + i, left));
    has_nan |= any(weight != weight);
    store(logits + i, weight);
    store(scores + i, op.bias ? weight + load(op.bias.at<float>(i), left) : weight);
  }
  int32_t kept[kMaxExpertGroups], *ids = op.ids.at<int32_t>(token);
  choose_groups(op, scores, kept);
  Best best(ids, top_k, scores);
  for (int64_t i = 0; i < op.top_groups; ++i) best.offer(split(experts, op.groups, kept[i]));

  float total = op.renormalize ? kLeastTotalWeight : 1;
  for (int64_t k = 0; op.renormalize && k < top_k; ++k) total += logits[ids[k]];
  if (has_nan) total = std::numeric_limits<float>::quiet_NaN();
  float* weights = op.weights.at<float>(token);
  for (int64_t k = 0; k < top_k; ++k) weights[k] = logits[ids[k]] / total * op.scale;
}

void route(const TopkSoftplus& op, int64_t token, float* logits) {
  const int64_t experts = op.logits.shape[1], top_k = op.ids.shape[1];
  const auto root = [](float x) { return std::sqrt(x > 20 ? x : std::log1p(std::exp(x))); };
  int32_t* ids = op.ids.at<int32_t>(token);
  if (!op.table) {
    float scores[kMaxExperts];
    for (int64_t e = 0; e < experts; ++e) {
      scores[e] = root(logits[e]) + (op.bias ? *op.bias.at<float>(e) : 0);
    }
    Best(ids, top_k, scores).offer({0, experts});
  }
  float total = kLeastTotalWeight, *weights = op.weights.at<float>(token);
  for (int64_t k = 0; k < top_k; ++k) total += weights[k] = root(logits[ids[k]]);
  if (std::any_of(logits, logits + experts, [](float x) { return x != x; })) total = NAN;
  for (int64_t k = 0; k < top_k; ++k) weights[k] = weights[k] / total * op.scale;
}

// Copies the experts that the table lists for each token. One that is out of bounds becomes 0.
void look_up(const TopkSoftplus& op, Thread& thread) {
  const Range tokens = thread.share(thread.tokens(op.logits.shape[0]));
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const int64_t row = *op.token_ids.at<int32_t>(token);
    for (int64_t k = 0; k < op.ids.shape[1]; ++k) {
      const int32_t id = row >= 0 && row < op.table.shape[0] ? *op.table.at<int32_t>(row, k) : -1;
      const bool valid = id >= 0 && id < op.logits.shape[1];
      if (!valid) thread.fail("a token is outside the table, or its expert does not exist");
      *op.ids.at<int32_t>(token, k) = valid ? id : 0;
    }
  }
}

template <class Op>
void route_tokens(const Op& op, Thread& thread) {
  const Range tokens = thread.share(thread.tokens(op.logits.shape[0]));
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    float logits[kMaxExperts];
    with_float_type(op.logits.dtype, [&](auto type) {
      convert(logits, op.logits.template at<decltype(type)>(token), op.logits.shape[1]);
    });
    route(op, token, logits);
  }
}

}  // namespace

template <>
void kernel<kLevel>(const TopkSoftmax& op, Thread& thread) {
  route_tokens(op, thread);
}

template <>
void kernel<kLevel>(const TopkSigmoid& op, Thread& thread) {
  route_tokens(op, thread);
}

template <>
void kernel<kLevel>(const TopkSoftplus& op, Thread& thread) {
  if (op.table) look_up(op, thread);
  route_tokens(op, thread);
}

}  // namespace octavo::cpu
