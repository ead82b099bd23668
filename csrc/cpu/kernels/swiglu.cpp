// The clamped SwiGLU. Threads split runs of columns, so that they share even one row.
#include "core/swiglu_ops.h"
#include "cpu/simd/math.h"

namespace octavo::cpu {

template <>
void kernel<kLevel>(const ClampedSwiglu& op, Thread& thread) {
  constexpr int64_t kRun = 256;
  const int64_t width = op.out.shape[1], runs = ceil_div(width, kRun);
  const Vec limit = splat(op.limit);
  const Range own = thread.share(thread.tokens(op.out.shape[0]) * runs);
  for (int64_t task = own.begin; task < own.end; ++task) {
    const float* x = op.x.at<float>(task / runs);
    float* out = op.out.at<float>(task / runs);
    const int64_t begin = task % runs * kRun, end = std::min(begin + kRun, width);
    for (int64_t i = begin; i < end; i += kLanes) {
      const Vec gate = min(limit, load(x + i, end - i));
      const Vec up = min(limit, max(-limit, load(x + width + i, end - i)));
      store(out + i, gate / (1 + exp(-op.alpha * gate)) * (up + op.beta), end - i);
    }
  }
}

}  // namespace octavo::cpu
