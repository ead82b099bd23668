// What the kernels of MixedMatmul share: how it is cut into blocks, and how a block's sums leave.
//
// A few tokens make too few tiles to fill a GPU, so K is split into parts too. Each part leaves its
// sums in the workspace and draws a ticket. Whichever comes last adds them up in order: there is no
// second launch, nobody waits, and the result does not depend on who was last.
#pragma once

#include "gpu/gemm/slab.h"
#include "gpu/layers/activation.h"

namespace octavo::gpu {

constexpr int kLeastPartColumns = 512;  // A shorter part would be mostly prologue and epilogue.

// The parts of a batch-invariant product, which follow the weight's shape alone. They give one
// token two blocks of 128 rows for each processor.
inline int64_t fixed_parts(const MixedMatmul& op, const Stream& stream) {
  const int64_t useful = 2 * stream.gpu.processors / ceil_div(op.rows(), 128);
  return greater(lesser(useful, op.x.shape[1] / kLeastPartColumns), 1);
}

template <int kRows, int kTokens>
struct OutputTile {
  // In shared memory. The padding spreads the tokens that a warp writes at once over the banks.
  float sums[kTokens][kRows + 4];

  // Launches a kernel of which a GPU holds `resident_blocks` at once.
  static void launch(void (*kernel)(MixedMatmul), int threads, int shared_bytes,
                     int64_t resident_blocks, const MixedMatmul& op, const Stream& stream) {
    const int64_t tokens = op.x.shape[0], row_tiles = ceil_div(op.rows(), kRows);
    if (tokens == 0) return;
    const int64_t parts =
        stream.invariant ? fixed_parts(op, stream) : parts_to_fill(op, resident_blocks);
    // Fixed parts may have room for only some of the tokens at a time.
    int64_t most = tokens;
    if (parts > 1 && parts > most_parts(op)) {
      most = lesser(op.workspace.shape[0] / (parts * op.rows()),
                    op.tickets.shape[0] / row_tiles * kTokens);
      require(most > 0, "the workspace is too small for a batch-invariant product");
    }
    for (int64_t first = 0; first < tokens; first += most) {
      MixedMatmul some = op;
      for (Tensor* matrix : {&some.x, &some.out}) {
        matrix->data = at<char>(*matrix, first * size_of(matrix->dtype));
        matrix->shape[0] = lesser(tokens - first, most);
      }
      // Tokens change fastest, so that blocks which run together share their weights in L2.
      const Grid grid{ceil_div(some.x.shape[0], kTokens), row_tiles, parts};
      gpu::launch(kernel, {grid, threads, shared_bytes}, stream, some);
    }
  }

  static OCTAVO_DEVICE int64_t first_token() { return int64_t{blockIdx.x} * kTokens; }
  static OCTAVO_DEVICE int first_row() { return blockIdx.y * kRows; }
  static OCTAVO_DEVICE int tokens(const MixedMatmul& op) {
    return lesser<int64_t>(op.x.shape[0] - first_token(), kTokens);
  }
  // The first slab along K of a part.
  static OCTAVO_DEVICE int first_slab(const MixedMatmul& op, int part) {
    constexpr int kStep = kDepthMultiple / kSlabColumns;
    return ceil_div<uint32_t>(op.x.shape[1], kDepthMultiple) * part / gridDim.z * kStep;
  }

  // Every thread calls this once it has written its `sums`.
  template <class T>
  OCTAVO_DEVICE void finish(const MixedMatmul& op) const {
    __syncthreads();
    if (gridDim.z > 1 && !hand_in(op)) return;
    for_own_fours(op, [&](int64_t token, int row, Floats<4> y) {
      if (gridDim.z > 1) {
        y = {};
#pragma unroll 4
        for (unsigned part = 0; part < gridDim.z; ++part) {
          const Floats<4> share = load<4>(partial(op, part, token) + row);
#pragma unroll
          for (int i = 0; i < 4; ++i) y[i] += share[i];
        }
      }
      write<T>(op, token, row, y);
    });
  }

 private:
  static int64_t tiles(const MixedMatmul& op) {
    return ceil_div(op.x.shape[0], kTokens) * ceil_div(op.rows(), kRows);
  }

  static int64_t most_parts(const MixedMatmul& op) {
    if (tiles(op) > op.tickets.shape[0]) return 1;
    return op.workspace.shape[0] / (op.x.shape[0] * op.rows());
  }

  static int64_t parts_to_fill(const MixedMatmul& op, int64_t resident_blocks) {
    const int64_t useful = lesser(resident_blocks / tiles(op), op.x.shape[1] / kLeastPartColumns);
    return greater(lesser(useful, most_parts(op)), 1);
  }

  template <class Body>
  OCTAVO_DEVICE void for_own_fours(const MixedMatmul& op, Body body) const {
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < tokens(op) * kRows; i += 4 * blockDim.x) {
      const int token = i / kRows, row = i % kRows;
      if (first_row() + row >= op.rows()) continue;
      body(first_token() + token, first_row() + row, load<4>(&sums[token][row]));
    }
  }

  static OCTAVO_DEVICE float* partial(const MixedMatmul& op, int part, int64_t token) {
    return at<float>(op.workspace) + (part * op.x.shape[0] + token) * op.rows();
  }

  // Returns whether this block was its tile's last.
  OCTAVO_DEVICE bool hand_in(const MixedMatmul& op) const {
    for_own_fours(op, [&](int64_t token, int row, Floats<4> y) {
      store(partial(op, blockIdx.z, token) + row, y);
    });
    return arrives_last(at<int32_t>(op.tickets, blockIdx.y * gridDim.x + blockIdx.x), gridDim.z);
  }

  template <class T>
  static OCTAVO_DEVICE void write(const MixedMatmul& op, int64_t token, int row, Floats<4> y) {
    const Floats<4> scale = load<4>(at<float>(op.row_scales) + row);
    const Floats<4> bias = op.bias ? load<4>(at<float>(op.bias) + row) : Floats<4>{};
#pragma unroll
    for (int i = 0; i < 4; ++i) y[i] = y[i] * scale[i] + bias[i];
    y[0] = activate(op.activation, y[0]), y[2] = activate(op.activation, y[2]);
    if (op.gated)
      return store_clipped<T>(op.out, token, row / 2, Floats<2>{y[0] * y[1], y[2] * y[3]});
    y[1] = activate(op.activation, y[1]), y[3] = activate(op.activation, y[3]);
    store_clipped<T>(op.out, token, row, y);
  }
};

void launch_mixed_mma(const MixedMatmul& op, const Stream& stream);
void launch_block_matmul(const MixedMatmul& op, const Stream& stream);
void launch_unpack_blocks(const Unpack& op, const Stream& stream);

}  // namespace octavo::gpu
