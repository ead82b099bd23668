// The experts' grouped GEMM without tensor cores: for AMD, for sm_75, and for float32.
//
// A block widens one slab of each of four strips into shared memory, beside the same 64 columns of
// its tokens. Both lie there by column, so a thread reads its four rows, and its tokens, in one
// access each. Every 32 threads play the lanes of one unit, whatever the warp's width.
#include "gpu/moe/work.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256, kRows = 64, kRowThreads = kRows / 4;

// Calls visit(row, column, value) for a lane's share of a unit, as for_each_value does.
template <class Format, class Visit>
OCTAVO_DEVICE void for_each_weight(const ExpertMatmul& op, int expert, int slab, int strip,
                                   int unit, int lane, Visit visit) {
  if constexpr (std::is_same_v<Format, Plain>) {
    const int first = unit * kUnitColumns + lane % 4 * 8;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Floats<8> values =
          load_any<8>(op.slabs, expert, slab, strip, lane / 4 * 2 + row, first);
#pragma unroll
      for (int i = 0; i < 8; ++i) visit(row, first + i, values[i]);
    }
  } else {
    const int group = (slab * kSlabColumns + unit * kUnitColumns) >> op.group_shift;
    const auto* scales = at<uint32_t>(op.scales, expert, group, strip * kSlabRows + lane / 4 * 2);
    for_each_value<Format::value>(at<uint32_t>(op.slabs, expert, slab, strip), unit, lane,
                                  *reinterpret_cast<const ScaleWords*>(scales), visit);
  }
}

template <class Format, int kTokens>
__global__ void __launch_bounds__(kThreads) experts_portable_kernel(const ExpertMatmul op) {
  using Work = ExpertWork<kTokens, kRows>;
  constexpr int kShare = kTokens * kRowThreads / kThreads;  // Tokens to a thread.
  __shared__ Floats<kRows + 4> weights[kSlabColumns];
  __shared__ Floats<kTokens + 4> x[kSlabColumns];
  __shared__ int inputs[kTokens];
  const Work work(op);
  if (work.idle()) return;
  const int thread = threadIdx.x, lane = thread % 32, own_strip = thread / 64;
  const int strip = work.first_row / kSlabRows + own_strip;
  const int first_row = thread % kRowThreads * 4, first_token = thread / kRowThreads * kShare;
  if (thread < kTokens) inputs[thread] = work.input(thread);

  Floats<4> sums[kShare] = {};
  for (int slab = 0; slab * kSlabColumns < op.x.shape[1]; ++slab) {
    __syncthreads();
    if (strip < op.slabs.shape[2]) {
      for_each_weight<Format>(op, work.expert, slab, strip, thread / 32 % 2, lane,
                              [&](int row, int k, float value) {
                                weights[k][own_strip * kSlabRows + lane / 4 * 2 + row] = value;
                              });
    }
    const int column = slab * kSlabColumns + thread % kSlabColumns;
    for (int slot = thread / kSlabColumns; slot < kTokens; slot += kThreads / kSlabColumns) {
      const bool inside = inputs[slot] >= 0 && column < op.x.shape[1];
      x[thread % kSlabColumns][slot] = inside ? load_any<1>(op.x, inputs[slot], column)[0] : 0;
    }
    __syncthreads();
    if (inputs[first_token] < 0) continue;
#pragma unroll 8
    for (int k = 0; k < kSlabColumns; ++k) {
      const Floats<4> w = load<4>(&weights[k][first_row]);
      const Floats<kShare> tokens = load<kShare>(&x[k][first_token]);
#pragma unroll
      for (int i = 0; i < 4 * kShare; ++i) sums[i / 4][i % 4] += w[i % 4] * tokens[i / 4];
    }
  }

  __syncthreads();
  auto& totals = reinterpret_cast<typename Work::template Sums<1>&>(weights);
#pragma unroll
  for (int t = 0; t < kShare; ++t) store(&totals[0][first_token + t][first_row], sums[t]);
  if (op.x.dtype == DType::f32) return work.template finish<float, 1>(totals);
  if (op.x.dtype == DType::f16) return work.template finish<Half, 1>(totals);
  work.template finish<BFloat, 1>(totals);
}

void launch_expert_matmul(const ExpertMatmul& op, const Stream& stream) {
  require(rows_aligned(op.slabs) && rows_aligned(op.scales),
          "packed experts must start at a multiple of 16 bytes");
  if (has_blocks(op.codes)) return launch_block_experts(op, stream);
#if OCTAVO_PTX
  const bool near = op.x.shape[0] * op.x.stride[0] / 8 < INT32_MAX;
  const bool copyable = near && rows_aligned(op.x) && op.x.shape[1] % 8 == 0;
  if (stream.gpu.has_mma() && op.x.dtype != DType::f32 && copyable) {
    return launch_experts_mma(op, stream);
  }
#endif
  with_expert_format(op, [&](auto format) {
    const auto launch_with = [&](auto tokens) {
      constexpr int kTokens = decltype(tokens)::value;
      launch(experts_portable_kernel<decltype(format), kTokens>,
             {ExpertWork<kTokens, kRows>::grid(op), kThreads}, stream, op);
    };
    op.tile_tokens <= 16 ? launch_with(Constant<16>{}) : launch_with(Constant<64>{});
  });
}

const Registration kExpertMatmul(launch_expert_matmul);

}  // namespace
}  // namespace octavo::gpu
