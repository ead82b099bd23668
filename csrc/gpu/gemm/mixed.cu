// Quantised weights without tensor cores: for AMD, for sm_75, and for float32.
//
// Each 32 threads play the lanes of one strip, so the weights are read in the order in which they
// lie, whatever the warp's width. A thread multiplies its two rows by four tokens, which it reads
// from shared memory in one access for each column. That suits decoding. For many tokens it is
// better to unpack the weight and leave the product to the BLAS library.
#include "gpu/gemm/tile.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256, kStrips = kThreads / 32, kTokens = 4;
constexpr int kDeep = kThreads / kSlabColumns;  // Slabs between barriers: a column to a thread.
constexpr int kBlocksPerProcessor = 4;
using Tile = OutputTile<kStrips * kSlabRows, kTokens>;

// See for_each_value.
template <Codes C, class Visit>
OCTAVO_DEVICE void for_own_values(const FragmentWeight& weight, int slab, int strip, Visit visit) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int unit = 0; unit < 2; ++unit) {
    const int group = (slab * kSlabColumns + unit * kUnitColumns) >> weight.group_shift;
    const uint32_t* scales = at<uint32_t>(weight.scales, group) + strip * kSlabRows;
    for_each_value<C>(at<uint32_t>(weight.slabs, slab, strip), unit, lane,
                      reinterpret_cast<const ScaleWords*>(scales)[lane / 4], visit);
  }
}

template <Codes C>
__global__ void __launch_bounds__(kThreads) mixed_portable_kernel(const MixedMatmul op) {
  __shared__ Floats<kTokens> x[kThreads];
  Tile& tile = *dynamic_shared<Tile>();
  const int strip = blockIdx.y * kStrips + threadIdx.x / 32;
  const int end = Tile::first_slab(op, blockIdx.z + 1);
  Floats<kTokens> sums[2] = {};
  for (int first = Tile::first_slab(op, blockIdx.z); first < end; first += kDeep) {
    const int column = first * kSlabColumns + threadIdx.x;
    __syncthreads();
#pragma unroll 1
    for (int t = 0; t < kTokens; ++t) {
      const bool inside = t < Tile::tokens(op) && column < op.x.shape[1];
      x[threadIdx.x][t] = inside ? load_any<1>(op.x, Tile::first_token() + t, column)[0] : 0;
    }
    __syncthreads();
    const int deep = strip < op.slabs.shape[1] ? lesser(end - first, kDeep) : 0;
#pragma unroll 2
    for (int i = 0; i < deep; ++i) {
      for_own_values<C>(op, first + i, strip, [&](int row, int k, float weight) {
        const Floats<kTokens> inputs = x[i * kSlabColumns + k];
#pragma unroll
        for (int t = 0; t < kTokens; ++t) sums[row][t] += weight * inputs[t];
      });
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kTokens; ++i) {
    const float sum = warp_reduce(sums[i % 2][i / 2], Sum{}, 4);
    if (threadIdx.x % 4 == 0) tile.sums[i / 2][threadIdx.x / 4 * 2 + i % 2] = sum;
  }
  if (op.out.dtype == DType::f32) return tile.finish<float>(op);
  op.out.dtype == DType::f16 ? tile.finish<Half>(op) : tile.finish<BFloat>(op);
}

// A block takes a slab of each of its strips, by way of shared memory so that it writes whole
// lines, 16 bytes or more to a thread.
template <class T, Codes C>
__global__ void __launch_bounds__(kThreads) unpack_kernel(const Unpack op) {
  constexpr int kRows = kStrips * kSlabRows, kRowThreads = kSlabColumns / 8;
  __shared__ Floats<kSlabColumns + 4> values[kRows];
  const int strip = blockIdx.y * kStrips + threadIdx.x / 32;
  const int column = threadIdx.x % kRowThreads * 8, first_row = threadIdx.x / kRowThreads;
  if constexpr (is_sparse(C)) {
    for (int row = first_row; row < kRows; row += kThreads / kRowThreads) {
      store(&values[row][column], Floats<8>{});
    }
    __syncthreads();
  }
  if (strip < op.slabs.shape[1]) {
    for_own_values<C>(op, blockIdx.x, strip, [&](int row, int k, float weight) {
      values[threadIdx.x / 4 * 2 + row][k] = weight;
    });
  }
  __syncthreads();
  for (int row = first_row; row < kRows; row += kThreads / kRowThreads) {
    const int n = blockIdx.y * kRows + row, rows = op.out.shape[0];
    if (n >= rows) return;
    Floats<8> weights = load<8>(&values[row][column]);
#pragma unroll
    for (int i = 0; i < 8; ++i) weights[i] *= *at<float>(op.row_scales, n);
    store_clipped<T>(op.out, op.gated ? n / 2 + n % 2 * (rows / 2) : n,
                     blockIdx.x * kSlabColumns + column, weights);
  }
}

void require_aligned(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    require(rows_aligned(tensor), "a packed weight must start at a multiple of 16 bytes");
  }
}

void launch_mixed_matmul(const MixedMatmul& op, const Stream& stream) {
  require_aligned({op.slabs, op.scales, op.row_scales, op.bias, op.workspace});
  if (has_blocks(op.codes)) return launch_block_matmul(op, stream);
#if OCTAVO_PTX
  const bool copyable = rows_aligned(op.x) && op.x.shape[1] % 8 == 0;
  if (stream.gpu.has_mma() && op.x.dtype != DType::f32 && copyable) {
    return launch_mixed_mma(op, stream);
  }
#endif
  with_codes(op.codes, [&](auto codes) {
    Tile::launch(mixed_portable_kernel<decltype(codes)::value>, kThreads, sizeof(Tile),
                 kBlocksPerProcessor * stream.gpu.processors, op, stream);
  });
}

void launch_unpack(const Unpack& op, const Stream& stream) {
  require_aligned({op.slabs, op.scales});
  if (has_blocks(op.codes)) return launch_unpack_blocks(op, stream);
  const Grid grid{op.slabs.shape[0], ceil_div(op.slabs.shape[1], kStrips)};
  with_float_type(op.out.dtype, [&](auto type) {
    with_codes(op.codes, [&](auto codes) {
      launch(unpack_kernel<decltype(type), decltype(codes)::value>, {grid, kThreads}, stream, op);
    });
  });
}

const Registration kMixedMatmul(launch_mixed_matmul), kUnpack(launch_unpack);

}  // namespace
}  // namespace octavo::gpu
