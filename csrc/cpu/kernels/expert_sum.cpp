// Adding up the outputs of each token's experts. Threads split tokens.
#include "core/expert_sum.h"

#include "cpu/simd/math.h"

namespace octavo::cpu {
namespace {

// out += scale * y
void add_scaled(float* out, const float* y, float scale, int64_t width) {
  for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
    store(out + i, fma(load(y + i, left), splat(scale), load(out + i, left)), left);
  }
}

// Lists the choices that count, in order of id, and returns how many there are.
int64_t order_choices(const SumExperts& op, int64_t token, int32_t* order) {
  const int32_t* ids = op.ids ? op.ids.at<int32_t>(token) : nullptr;
  int64_t count = 0;
  for (int32_t choice = 0; choice < op.products.shape[1]; ++choice) {
    if (ids && (ids[choice] < 0 || ids[choice] >= op.experts)) continue;
    int64_t place = count++;
    for (; ids && place > 0 && ids[choice] < ids[order[place - 1]]; --place) {
      order[place] = order[place - 1];
    }
    order[place] = choice;
  }
  return count;
}

}  // namespace

template <>
void kernel<kLevel>(const SumExperts& op, Thread& thread) {
  const int64_t width = op.out.shape[1];
  int32_t* order = scratch<int32_t>(op.products.shape[1]);
  const Range tokens = thread.share(thread.tokens(op.out.shape[0]));
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    float* out = op.out.at<float>(token);
    std::fill_n(out, width, 0.f);
    if (op.shared) {
      const float gate =
          op.shared_gate ? activate(Activation::sigmoid, splat(*op.shared_gate.at<float>(token)))[0]
                         : 1;
      add_scaled(out, op.shared.at<float>(token), gate, width);
    }
    for (int64_t i = 0, count = order_choices(op, token, order); i < count; ++i) {
      const float weight = op.weights ? *op.weights.at<float>(token, order[i]) : 1;
      add_scaled(out, op.products.at<float>(token, order[i]), weight, width);
    }
  }
}

}  // namespace octavo::cpu
