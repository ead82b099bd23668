// RMSNorm and LayerNorm, with the residual add. A block does a row: see norm.h.
#include "gpu/layers/norm.h"

namespace octavo::gpu {
namespace {

template <class T, int N>
__global__ void __launch_bounds__(kMaxRowThreads) norm_kernel(const Norm op) {
  NormalizedRow<T, N>(op).write();
}

void launch_norm(const Norm& op, const Stream& stream) {
  const int64_t width = op.x.shape[1];
  with_float_type(op.x.dtype, [&](auto type) {
    with_pack_size(width, {op.out, op.x, op.residual, op.weight, op.bias}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      const Launch shape{{op.x.shape[0]}, threads_for(width / N, kMaxRowThreads)};
      launch(norm_kernel<decltype(type), N>, shape, stream, op);
    });
  });
}

const Registration kNorm(launch_norm);

}  // namespace
}  // namespace octavo::gpu
