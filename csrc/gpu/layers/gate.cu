// Output gates, with a token's groups spread over blocks. See gate.h.
#include "gpu/layers/gate.h"

namespace octavo::gpu {
namespace {

template <class T, int N>
__global__ void __launch_bounds__(kGateThreads) gate_kernel(const Gate op, int lanes) {
  gate_group<T, N>(op, (blockIdx.y * blockDim.x + threadIdx.x) / lanes, lanes);
}

void launch_gate(const Gate& op, const Stream& stream) {
  const int64_t groups = op.x.shape[1], size = op.x.shape[2];
  with_float_type(op.x.dtype, [&](auto type) {
    with_pack_size(size, {op.out, op.x, op.gate, op.weight}, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      const int lanes = gate_lanes(size / N);
      const int threads =
          lanes > kMostGateLanes ? lanes : threads_for(groups * lanes, kGateThreads);
      const Launch shape{{op.x.shape[0], ceil_div(groups * lanes, threads)}, threads};
      launch(gate_kernel<decltype(type), N>, shape, stream, op, lanes);
    });
  });
}

const Registration kGate(launch_gate);

}  // namespace
}  // namespace octavo::gpu
