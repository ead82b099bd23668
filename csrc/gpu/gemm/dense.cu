// Plain weights, as they lie in a checkpoint, for when the BLAS library may not choose the order.
//
// K is never split, and every tile adds its terms 16 at a time in order. So the tile can follow the
// number of tokens, and the bits do not. A few tokens fill the GPU with narrow tiles, each of which
// keeps 44 KiB of weights in flight. Many take 64 by 64 to a warp.
//
// A tile's rows go in pairs of eight, so that a gate and its up row meet in one lane.
#include "core/dense_matmul.h"
#include "gpu/device/kernel.h"
#include "gpu/layers/activation.h"

#if OCTAVO_PTX
#include "gpu/device/ptx.h"
#endif

namespace octavo::gpu {
namespace {

// The row of the weight that a row of the tiles stands for, or -1.
OCTAVO_DEVICE int weight_row(const DenseMatmul& op, int row) {
  const int outputs = op.out.shape[1], output = op.gated ? row / 16 * 8 + row % 8 : row;
  return output >= outputs ? -1 : op.gated && row % 16 >= 8 ? outputs + output : output;
}

// Takes a token's sums for N rows of the tiles from `row` on, and for those eight further on.
template <class T, int N>
OCTAVO_DEVICE void finish(const DenseMatmul& op, int64_t token, int row, Floats<N> first,
                          Floats<N> second) {
  if (token >= op.out.shape[0]) return;
  // Rounded as a library's product is, so that the two give an activation the same input.
  const auto biased = [&](float sum, int own) {
    const int source = op.bias ? weight_row(op, own) : -1;
    return widen(narrow<T>(source < 0 ? sum : sum + widen(*at<T>(op.bias, source))));
  };
#pragma unroll
  for (int i = 0; i < N; ++i) {
    first[i] = activate(op.activation, biased(first[i], row + i));
    second[i] = biased(second[i], row + 8 + i);
    second[i] = op.gated ? first[i] * second[i] : activate(op.activation, second[i]);
  }
  if (!op.gated) store_clipped<T>(op.out, token, row, first);
  store_clipped<T>(op.out, token, op.gated ? row / 16 * 8 + row % 8 : row + 8, second);
}

// Tokens change fastest, so that blocks which run together share their weights in L2.
Grid tiles(const DenseMatmul& op, int tokens, int rows) {
  return {ceil_div(op.out.shape[0], tokens), ceil_div(op.out.shape[1], rows / (op.gated ? 2 : 1))};
}

// Without tensor cores. A thread has one token and two rows.
constexpr int kPortableTokens = 16, kPortableRows = 32, kPortableDepth = 64;
constexpr int kPortableThreads = kPortableTokens * kPortableRows / 2;

template <class T>
__global__ void __launch_bounds__(kPortableThreads) dense_portable_kernel(const DenseMatmul op) {
  __shared__ float lines[kPortableTokens + kPortableRows][kPortableDepth + 1];
  const int64_t first_token = int64_t{blockIdx.x} * kPortableTokens;
  const int first_row = blockIdx.y * kPortableRows, thread = threadIdx.x;
  const int token = thread / (kPortableRows / 2), row = thread % 16 / 8 * 16 + thread % 8;
  Floats<1> first = {}, second = {};
  for (int start = 0; start < op.x.shape[1]; start += kPortableDepth) {
    __syncthreads();
    for (int line = thread / kPortableDepth; line < kPortableTokens + kPortableRows;
         line += kPortableThreads / kPortableDepth) {
      const bool input = line < kPortableTokens;
      const Tensor& matrix = input ? op.x : op.weight;
      const int64_t source =
          input ? first_token + line : weight_row(op, first_row + line - kPortableTokens);
      const int k = thread % kPortableDepth;
      const bool inside = in_range(source, matrix.shape[0]) && start + k < matrix.shape[1];
      lines[line][k] = inside ? widen(at<T>(matrix, source)[start + k]) : 0;
    }
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < kPortableDepth; ++k) {
      first[0] = fmaf(lines[token][k], lines[kPortableTokens + row][k], first[0]);
      second[0] = fmaf(lines[token][k], lines[kPortableTokens + row + 8][k], second[0]);
    }
  }
  finish<T>(op, first_token + token, first_row + row, first, second);
}

#if OCTAVO_PTX

// A warp has kDown by kAcross squares of 16 tokens by 16 rows, and two warps stand side by side.
template <int kTokenWarps, int Down, int Across, int Stages>
struct Shape {
  static constexpr int kDown = Down, kAcross = Across, kStages = Stages;
  static constexpr int kTokens = 16 * kDown * kTokenWarps, kRows = 32 * kAcross;
  static constexpr int kThreads = 64 * kTokenWarps;
  // A stage has a line of 64 columns for each token, and then for each row. A line's 16-byte chunks
  // lie at `chunk ^ line % 8`, so that ldmatrix meets no conflict.
  static constexpr int kStageBytes = 128 * (kTokens + kRows);
};

template <class T, class S>
OCTAVO_DEVICE void fill(const DenseMatmul& op, uint32_t stage, int start) {
  const int own = threadIdx.x / 8, column = start + threadIdx.x % 8 * 8;
  const uint32_t target = stage + own * 128 + (threadIdx.x ^ own) % 8 * 16;
  const bool inside = column < static_cast<int>(op.x.shape[1]);
#pragma unroll
  for (int line = 0; line < S::kTokens; line += S::kThreads / 8) {
    const int token = blockIdx.x * S::kTokens + line + own;
    copy_async(target + line * 128, at<T>(op.x, token) + column, inside && token < op.x.shape[0]);
  }
#pragma unroll
  for (int line = 0; line < S::kRows; line += S::kThreads / 8) {
    const int row = weight_row(op, blockIdx.y * S::kRows + line + own);
    copy_async(target + (S::kTokens + line) * 128, at<T>(op.weight, row) + column,
               inside && row >= 0);
  }
  commit_copies();
}

template <class T, class S>
OCTAVO_DEVICE void multiply(const DenseMatmul& op) {
  const uint32_t ring = shared_address(dynamic_shared());
#pragma unroll 1
  for (int i = 0; i < S::kStages - 1; ++i) fill<T, S>(op, ring + i * S::kStageBytes, 64 * i);

  const int lane = lane_index();
  const int token = warp_index() / 2 * 16 * S::kDown, row = warp_index() % 2 * 16 * S::kAcross;
  const auto place = [&](int line, int chunk) { return line * 128 + (chunk ^ line % 8) * 16; };
  const uint32_t inputs = place(token + lane % 16, lane / 16);
  const uint32_t weights = place(S::kTokens + row + lane % 8 + lane / 16 * 8, lane / 8 % 2);

  float sums[S::kDown][S::kAcross][2][4] = {};
  int stage = S::kStages - 1;
#pragma unroll 1
  for (int start = 0; start < op.x.shape[1]; start += 64) {
    await_copies<S::kStages - 2>();
    __syncthreads();  // The next stage has landed, and all are done with the last.
    fill<T, S>(op, ring + stage * S::kStageBytes, start + 64 * (S::kStages - 1));
    stage = stage + 1 == S::kStages ? 0 : stage + 1;
    const uint32_t lines = ring + stage * S::kStageBytes;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      uint32_t a[S::kDown][4], b[4];
#pragma unroll
      for (int m = 0; m < S::kDown; ++m) load_matrices(a[m], lines + (inputs ^ 32 * k) + m * 2048);
#pragma unroll
      for (int n = 0; n < S::kAcross; ++n) {
        load_matrices(b, lines + (weights ^ 32 * k) + n * 2048);
#pragma unroll
        for (int m = 0; m < S::kDown; ++m) {
          mma<T>(sums[m][n][0], a[m], b[0], b[1]);
          mma<T>(sums[m][n][1], a[m], b[2], b[3]);
        }
      }
    }
  }

  // By way of shared memory, so that the epilogue's code stands once, and stores are 16 bytes.
  await_copies<0>();
  __syncthreads();
  auto* tile = dynamic_shared<float[S::kRows + 8]>();
  static_assert(S::kTokens * sizeof *tile <= S::kStages * S::kStageBytes);
#pragma unroll
  for (int i = 0; i < 4 * S::kDown * S::kAcross; ++i) {
    const int m = i / 4 / S::kAcross, n = i / 4 % S::kAcross, eight = i / 2 % 2, half = i % 2;
    const float* pair = &sums[m][n][eight][2 * half];
    store(&tile[token + 16 * m + 8 * half + lane / 4][row + 16 * n + 8 * eight + lane % 4 * 2],
          Floats<2>{pair[0], pair[1]});
  }
  __syncthreads();
#pragma unroll 1
  for (int i = 16 * threadIdx.x; i < S::kTokens * S::kRows; i += 16 * S::kThreads) {
    const float* own = &tile[i / S::kRows][i % S::kRows];
    finish<T>(op, int64_t{blockIdx.x} * S::kTokens + i / S::kRows,
              blockIdx.y * S::kRows + i % S::kRows, load<8>(own), load<8>(own + 8));
  }
}

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads) dense_mma_kernel(const DenseMatmul op) {
  if constexpr (kHasMma) multiply<T, S>(op);
}

// Takes the first shape that the tokens more than half fill, and that occupies most processors.
template <class T, class S, class... Smaller>
void launch_largest(const DenseMatmul& op, const Stream& stream) {
  const Grid grid = tiles(op, S::kTokens, S::kRows);
  if constexpr (sizeof...(Smaller) > 0) {
    if (2 * op.x.shape[0] <= S::kTokens || 4 * grid.x * grid.y < 3 * stream.gpu.processors) {
      return launch_largest<T, Smaller...>(op, stream);
    }
  }
  launch(dense_mma_kernel<T, S>, {grid, S::kThreads, S::kStages * S::kStageBytes}, stream, op);
}

#endif

void launch_dense_matmul(const DenseMatmul& op, const Stream& stream) {
#if OCTAVO_PTX
  const bool copyable = rows_aligned(op.x) && rows_aligned(op.weight) && op.x.shape[1] % 8 == 0;
  if (stream.gpu.has_mma() && op.x.dtype != DType::f32 && copyable) {
    return with_16_bit_type(op.x.dtype, [&](auto type) {
      launch_largest<decltype(type), Shape<2, 4, 4, 3>, Shape<2, 2, 2, 6>, Shape<2, 1, 1, 12>,
                     Shape<1, 1, 1, 12>>(op, stream);
    });
  }
#endif
  with_float_type(op.x.dtype, [&](auto type) {
    launch(dense_portable_kernel<decltype(type)>,
           {tiles(op, kPortableTokens, kPortableRows), kPortableThreads}, stream, op);
  });
}

const Registration kDenseMatmul(launch_dense_matmul);

}  // namespace
}  // namespace octavo::gpu
