// Output gates, alone or with an RMSNorm. Threads split the groups of all tokens.
#include "cpu/simd/math.h"
#include "cpu/simd/norm.h"

namespace octavo::cpu {
namespace {

void gate_group(const Gate& op, int64_t token, int64_t group) {
  const int64_t size = op.x.shape[2];
  const float *x = op.x.at<float>(token, group), *gate = op.gate.at<float>(token, group);
  float* out = op.out.at<float>(token, group);
  const auto norm = [&](const float* source) {
    normalize<float, float>(out, source, op.weight.at<float>(group), nullptr, size, op.eps, false);
  };
  if (op.weight && !op.gate_first) norm(std::exchange(x, out));
  for (int64_t i = 0, left = size; left > 0; i += kLanes, left -= kLanes) {
    store(out + i, load(x + i, left) * activate(op.activation, load(gate + i, left)), left);
  }
  if (op.weight && op.gate_first) norm(out);
}

}  // namespace

template <>
void kernel<kLevel>(const Gate& op, Thread& thread) {
  const int64_t groups = op.x.shape[1];
  const Range own = thread.share(thread.tokens(op.x.shape[0]) * groups);
  for (int64_t i = own.begin; i < own.end; ++i) gate_group(op, i / groups, i % groups);
}

}  // namespace octavo::cpu
