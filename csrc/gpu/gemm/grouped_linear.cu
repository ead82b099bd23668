// A linear layer for each group, whose sums take their terms in an order that depends on K alone.
//
// A group's matrix is small and has few tokens, so operands go straight from memory to registers.
// On tensor cores a warp takes 16 outputs by 32 tokens. A lane loads eight neighbouring inputs of
// both operands, which permutes K alike in each. The portable kernel gives 32 lanes one output.
#include "core/latent_ops.h"
#include "gpu/device/kernel.h"

#if OCTAVO_PTX
#include "gpu/device/ptx.h"
#endif

namespace octavo::gpu {
namespace {

constexpr int kThreads = 128, kLanes = 32, kTeams = kThreads / kLanes;
constexpr int kPortableTokens = 8;

template <class T>
__global__ void __launch_bounds__(kThreads) grouped_linear_portable_kernel(const GroupedLinear op) {
  const int64_t first = int64_t{blockIdx.x} * kPortableTokens, last = op.x.shape[0] - 1;
  const int lane = threadIdx.x % kLanes, row = blockIdx.y * kTeams + threadIdx.x / kLanes;
  const int group = blockIdx.z, depth = row < op.weight.shape[1] ? op.x.shape[2] : 0;
  Floats<kPortableTokens> sums = {};
  for (int k = lane; k < depth; k += kLanes) {
    const float weight = widen(at<T>(op.weight, group, row)[k]);
#pragma unroll
    for (int t = 0; t < kPortableTokens; ++t) {
      sums[t] = fmaf(weight, widen(at<T>(op.x, lesser(first + t, last), group)[k]), sums[t]);
    }
  }
#pragma unroll
  for (int t = 0; t < kPortableTokens; ++t) {
    const T sum = narrow<T>(warp_reduce(sums[t], Sum{}, kLanes));
    if (depth && lane == 0 && first + t <= last) at<T>(op.out, first + t, group)[row] = sum;
  }
}

#if OCTAVO_PTX

constexpr int kWarpRows = 16, kEighths = 4, kWarpTokens = 8 * kEighths, kStep = 32;

template <class T>
OCTAVO_DEVICE void multiply_tile(const GroupedLinear& op) {
  const int64_t first = int64_t{blockIdx.x} * kWarpTokens, tokens = op.x.shape[0];
  const int rows = op.weight.shape[1], first_row = (blockIdx.y * kTeams + warp_index()) * kWarpRows;
  const int group = blockIdx.z, g = lane_index() / 4, quad = lane_index() % 4;
  if (first_row >= rows) return;
  const auto packs = [&](const T* row) { return reinterpret_cast<const Bytes16*>(row) + quad; };
  const Bytes16* upper = packs(at<T>(op.weight, group, lesser(first_row + g, rows - 1)));
  const Bytes16* lower = packs(at<T>(op.weight, group, lesser(first_row + g + 8, rows - 1)));
  const Bytes16* inputs[kEighths];
#pragma unroll
  for (int n = 0; n < kEighths; ++n) {
    inputs[n] = packs(at<T>(op.x, lesser(first + 8 * n + g, tokens - 1), group));
  }

  float sums[kEighths][4] = {};
#pragma unroll 4
  for (int pack = 0; pack < op.x.shape[2] / 8; pack += kStep / 8) {
    const Bytes16 u = upper[pack], l = lower[pack];
    const uint32_t a[2][4] = {{u[0], l[0], u[1], l[1]}, {u[2], l[2], u[3], l[3]}};
#pragma unroll
    for (int n = 0; n < kEighths; ++n) {
      if (first + 8 * n >= tokens) continue;
      const Bytes16 b = inputs[n][pack];
      mma<T>(sums[n], a[0], b[0], b[1]);
      mma<T>(sums[n], a[1], b[2], b[3]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kEighths; ++i) {
    const int64_t token = first + i / 4 * 8 + 2 * quad + i % 2;
    const int row = first_row + g + i / 2 % 2 * 8;
    if (token < tokens && row < rows) {
      at<T>(op.out, token, group)[row] = narrow<T>(sums[i / 4][i % 4]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) grouped_linear_mma_kernel(const GroupedLinear op) {
  if constexpr (kHasMma) multiply_tile<T>(op);
}

#endif

void launch_grouped_linear(const GroupedLinear& op, const Stream& stream) {
  const auto tiles = [&](int tokens, int rows) -> Launch {
    const Tensor& out = op.out;
    return {{ceil_div(out.shape[0], tokens), ceil_div(out.shape[2], kTeams * rows), out.shape[1]},
            kThreads};
  };
#if OCTAVO_PTX
  if (stream.gpu.has_mma() && op.x.dtype != DType::f32 && op.x.shape[2] % kStep == 0) {
    require(rows_aligned(op.x) && rows_aligned(op.weight),
            "on a GPU, every group must start at a multiple of 16 bytes");
    return with_16_bit_type(op.x.dtype, [&](auto type) {
      launch(grouped_linear_mma_kernel<decltype(type)>, tiles(kWarpTokens, kWarpRows), stream, op);
    });
  }
#endif
  with_float_type(op.x.dtype, [&](auto type) {
    launch(grouped_linear_portable_kernel<decltype(type)>, tiles(kPortableTokens, 1), stream, op);
  });
}

const Registration kGroupedLinear(launch_grouped_linear);

}  // namespace
}  // namespace octavo::gpu
