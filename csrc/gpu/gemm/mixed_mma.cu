// 16-bit inputs times 4-bit, 8-bit, FP8 or 2:4 weights, on tensor cores.
//
// With few tokens it is bound by the stream of weights, which stay narrow all the way into the
// registers (fragments.h). A ring of stages in shared memory keeps 16 KiB or more of them in flight
// for each block. The four warps take different rows and share the inputs, so no weight is widened
// twice. A warp has at least two strips of 16 rows, or re-reading the inputs would use up shared
// memory's bandwidth. With many tokens it is bound by arithmetic: a warp then has 64 rows by 64
// tokens, and each widened register feeds eight mma.
#include <cstddef>

#include "gpu/gemm/tile.h"

#if OCTAVO_PTX
#include "gpu/gemm/fragments.h"

namespace octavo::gpu {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;

template <Codes C, int kTokens>
struct Shape {
  static constexpr int kStrips = kTokens < 64 ? 2 : 4;  // To a warp.
  static constexpr int kRows = kWarps * kStrips * kSlabRows;
  static constexpr int kDeep = kTokens < 64 ? 2 : 1;  // Slabs along K in a stage.
  static constexpr int kSlabWords = slab_words(C);
  using Tile = OutputTile<kRows, kTokens>;

  struct alignas(128) Stage {
    // A row's 16-byte chunks lie at `chunk ^ token % 8`, so that ldmatrix meets no conflict.
    uint16_t x[kDeep][kTokens][kSlabColumns];
    uint32_t slabs[kDeep][kWarps * kStrips][kSlabWords];
    uint32_t scales[2 * kDeep][kRows];  // By unit. Longer groups come again, from L2.
  };
  static_assert(sizeof(Stage::scales) == 16 * kThreads);

  static constexpr int kStages = sizeof(Stage) <= 18 << 10 ? 4 : 3;
  static constexpr int kSharedBytes = greater(kStages * sizeof(Stage), sizeof(Tile));
  static constexpr int kBlocks = kTokens < 64 ? 3 : 2;  // That the registers of a processor hold.
};

// A thread's share of the copies that fill the stages, one after another along K.
template <Codes C, int kTokens>
class Feed {
  using S = Shape<C, kTokens>;
  using Stage = typename S::Stage;
  using Tile = typename S::Tile;
  static constexpr int kChunks = S::kRows / kSlabRows * S::kSlabWords / 4;  // In a row of slabs.

 public:
  OCTAVO_DEVICE Feed(const MixedMatmul& op, int first_slab, int end_slab)
      : op_(op), column_(first_slab * kSlabColumns), end_(end_slab * kSlabColumns) {
    const int strip = Tile::first_row() / kSlabRows;
    x_ = at<uint16_t>(op.x, Tile::first_token() + threadIdx.x / 8) + threadIdx.x % 8 * 8;
    slabs_ = at<uint32_t>(op.slabs, first_slab, strip) + 4 * threadIdx.x;
    tokens_ = Tile::tokens(op) - threadIdx.x / 8;
    chunks_ = (op.slabs.shape[1] - strip) * S::kSlabWords / 4 - threadIdx.x;
  }

  OCTAVO_DEVICE void fill(uint32_t stage) {
    if (column_ < end_) {
#pragma unroll
      for (int deep = 0; deep < S::kDeep; ++deep) {
        fill_slabs(stage + offsetof(Stage, slabs) + deep * 16 * kChunks);
        fill_x(stage + deep * kTokens * 128, column_ + deep * kSlabColumns);
      }
      fill_scales(stage + offsetof(Stage, scales));
      column_ += S::kDeep * kSlabColumns;
    }
    commit_copies();
  }

 private:
  OCTAVO_DEVICE void fill_slabs(uint32_t target) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += kThreads) {
      if (chunk + kThreads > kChunks && chunk + threadIdx.x >= kChunks) break;
      copy_async(target + 16 * (chunk + threadIdx.x), slabs_ + 4 * chunk, chunk < chunks_);
    }
    slabs_ += op_.slabs.stride[0];
  }

  OCTAVO_DEVICE void fill_x(uint32_t target, int column) const {
    const uint32_t token = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const bool inside = static_cast<int>(column + 8 * chunk) < static_cast<int>(op_.x.shape[1]);
#pragma unroll
    for (int more = 0; more < kTokens; more += kThreads / 8) {
      copy_async(target + (token + more) * 128 + (chunk ^ token % 8) * 16,
                 x_ + more * op_.x.stride[0] + column, inside && more < tokens_);
    }
  }

  OCTAVO_DEVICE void fill_scales(uint32_t target) const {
    const int unit = 4 * threadIdx.x / S::kRows, rows = op_.rows();
    const int row = Tile::first_row() + 4 * threadIdx.x % S::kRows;
    const int group = (column_ + unit * kUnitColumns) >> op_.group_shift;
    const uint32_t* source = at<uint32_t>(op_.scales) + row + int64_t{group} * rows;
    copy_async(target + 16 * threadIdx.x, source, row < rows);
  }

  const MixedMatmul& op_;
  const uint16_t* x_;
  const uint32_t* slabs_;
  int column_, end_, tokens_, chunks_;
};

template <class T, Codes C, int kTokens, class S = Shape<C, kTokens>>
OCTAVO_DEVICE void multiply_stage(float (&sums)[S::kStrips][kTokens / 8][4],
                                  const typename S::Stage& stage) {
  const int first_strip = warp_index() * S::kStrips;
  const uint32_t token = lane_index() % 8, chunk = lane_index() / 8;
#pragma unroll
  for (int u = 0; u < 2 * S::kDeep; ++u) {
    const int deep = u / 2, unit = u % 2;
    uint32_t x[kTokens / 8][4];
    const uint32_t row = shared_address(stage.x[deep][token]) + ((4 * unit + chunk) ^ token) * 16;
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n) load_matrices(x[n], row + n * 8 * 128);
#pragma unroll
    for (int s = 0; s < S::kStrips; ++s) {
      const int strip = first_strip + s;
      Fragment<T, C> weights;
      weights.load(stage.slabs[deep][strip], unit, &stage.scales[u][strip * kSlabRows]);
#pragma unroll
      for (int n = 0; n < kTokens / 8; ++n) weights.multiply(sums[s][n], x[n], unit);
    }
  }
}

template <class T, Codes C, int kTokens>
OCTAVO_DEVICE void mixed_mma(const MixedMatmul& op) {
  using S = Shape<C, kTokens>;
  using Tile = typename S::Tile;
  auto* stages = dynamic_shared<typename S::Stage>();
  const int first = Tile::first_slab(op, blockIdx.z), end = Tile::first_slab(op, blockIdx.z + 1);
  Feed<C, kTokens> feed(op, first, end);
#pragma unroll 1
  for (int i = 0; i < S::kStages - 1; ++i) feed.fill(shared_address(stages + i));

  float sums[S::kStrips][kTokens / 8][4] = {};
#pragma unroll 1
  for (int slab = first, stage = S::kStages - 1; slab < end; slab += S::kDeep) {
    await_copies<S::kStages - 2>();
    __syncthreads();  // The next stage has landed, and all are done with the last.
    feed.fill(shared_address(stages + stage));
    stage = stage == S::kStages - 1 ? 0 : stage + 1;
    multiply_stage<T, C, kTokens>(sums, stages[stage]);
  }

  __syncthreads();
  Tile& tile = *dynamic_shared<Tile>();
#pragma unroll
  for (int s = 0; s < S::kStrips; ++s) {
    const int row = (warp_index() * S::kStrips + s) * kSlabRows + lane_index() / 4 * 2;
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const float* four = sums[s][i / 2];
      const int token = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      store(&tile.sums[token][row], Floats<2>{four[i % 2], four[2 + i % 2]});
    }
  }
  tile.template finish<T>(op);
}

template <class T, Codes C, int kTokens>
__global__ void __launch_bounds__(kThreads, (Shape<C, kTokens>::kBlocks))
    mixed_mma_kernel(const MixedMatmul op) {
  if constexpr (kHasMma) mixed_mma<T, C, kTokens>(op);
}

template <class T, Codes C, int kTokens>
void launch_shape(const MixedMatmul& op, const Stream& stream) {
  using S = Shape<C, kTokens>;
  const int resident = lesser(stream.gpu.shared_bytes / S::kSharedBytes, S::kBlocks);
  S::Tile::launch(mixed_mma_kernel<T, C, kTokens>, kThreads, S::kSharedBytes,
                  resident * stream.gpu.processors, op, stream);
}

}  // namespace

void launch_mixed_mma(const MixedMatmul& op, const Stream& stream) {
  with_16_bit_type(op.x.dtype, [&](auto type) {
    with_codes(op.codes, [&](auto codes) {
      using T = decltype(type);
      constexpr Codes C = decltype(codes)::value;
      if (op.x.shape[0] <= 16) return launch_shape<T, C, 16>(op, stream);
      if (op.x.shape[0] <= 32) return launch_shape<T, C, 32>(op, stream);
      launch_shape<T, C, 64>(op, stream);
    });
  });
}

}  // namespace octavo::gpu
#endif
