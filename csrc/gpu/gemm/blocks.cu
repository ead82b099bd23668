// Linear layers and embedding tables whose weights are GGUF's blocks. See blocks.h.
#include "gpu/gemm/blocks.h"
#include "gpu/gemm/tile.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256, kPairs = kThreads / kSlabRuns;
constexpr int kBlocksPerProcessor = 4;

template <class Sums>
using TileOf = OutputTile<2 * kPairs, Sums::kTokens>;

template <class Sums>
__global__ void __launch_bounds__(kThreads, 2) block_matmul_kernel(const MixedMatmul op) {
  if constexpr (Sums::kAvailable) {
    using Tile = TileOf<Sums>;
    Tile& tile = *dynamic_shared<Tile>();
    const int own = threadIdx.x / kSlabRuns, pair = blockIdx.y * kPairs + own;
    Sums sums([&](int t) { return t < Tile::tokens(op) ? int(Tile::first_token()) + t : -1; });
    const int end = 2 * pair < op.rows() ? Tile::first_slab(op, blockIdx.z + 1) : 0;
    const RowPair rows(op.codes, op.slabs, op.scales, pair, 0);
    add_slabs(sums, rows, op.x, Tile::first_slab(op, blockIdx.z), end, 1);
    sums.finish([&](int token, Floats<2> both) { store(&tile.sums[token][2 * own], both); });
    Sums::with_element(op.x.dtype, [&](auto type) { tile.template finish<decltype(type)>(op); });
  }
}

// Four threads take a slab of two rows, or with ids, of the one row that a token has.
__global__ void __launch_bounds__(kThreads) unpack_blocks_kernel(const Unpack op) {
  const int own = blockIdx.x * kPairs + threadIdx.x / kSlabRuns, rows = op.out.shape[0];
  const int run = blockIdx.y * kSlabRuns + threadIdx.x % kSlabRuns;
  if ((op.ids ? own : 2 * own) >= rows || run * kRun >= op.out.shape[1]) return;
  const int first = op.ids ? *at<int32_t>(op.ids, own) : 2 * own;
  if (!in_range(first, op.rows())) return;
  const RunPair weights = RowPair(op.codes, op.slabs, op.scales, first / 2, 0).read(run);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int n = first / 2 * 2 + row;
    if (op.ids ? n != first : n >= rows) continue;
    const int target = op.ids ? own : op.gated ? own + row * (rows / 2) : n;
    const float scale = *at<float>(op.row_scales, n);
#pragma unroll
    for (int k = 0; k < kRun; k += 8) {
      Floats<8> y;
#pragma unroll
      for (int i = 0; i < 8; ++i) y[i] = weights.weight(row, k + i) * scale;
      with_any_float(op.out.dtype, [&](auto type) {
        store_clipped<decltype(type)>(op.out, target, run * kRun + k, y);
      });
    }
  }
}

}  // namespace

void launch_block_matmul(const MixedMatmul& op, const Stream& stream) {
  with_block_sums(op.x, op.x.shape[0], stream, [&](auto tag) {
    using Sums = typename decltype(tag)::Type;
    TileOf<Sums>::launch(block_matmul_kernel<Sums>, kThreads, sizeof(TileOf<Sums>),
                         kBlocksPerProcessor * stream.gpu.processors, op, stream);
  });
}

void launch_unpack_blocks(const Unpack& op, const Stream& stream) {
  const Grid grid{ceil_div(op.out.shape[0], op.ids ? kPairs : 2 * kPairs),
                  ceil_div(op.out.shape[1], kSlabColumns)};
  launch(unpack_blocks_kernel, {grid, kThreads}, stream, op);
}

}  // namespace octavo::gpu
