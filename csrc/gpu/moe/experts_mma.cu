// All the experts' products as one grouped GEMM on tensor cores, for 16-bit or quantised weights.
//
// Weights are mma's A operand, and stream into a ring of stages in shared memory. Quantised ones
// lie in its order (gemm/slab.h), and 16-bit ones row by row. Tokens are the B operand, eight to an
// instruction, and the same asynchronous copies gather them by their sorted pairs.
//
// With few tokens it is bound by the stream of weights. Only a few experts are then at work, so
// tiles are narrow, to give every processor some, and a block's warps split K. With many it is
// bound by arithmetic, and a warp has 64 rows by 64 tokens. The grid is sized for the worst
// routing, and blocks beyond the last return at once, so the host never needs to know the routing.
#include <cstddef>
#include <iterator>

#include "gpu/moe/work.h"

#if OCTAVO_PTX
#include "gpu/gemm/fragments.h"

namespace octavo::gpu {
namespace {

// Fragment's counterpart for 16-bit weights. In a stage, a row's 16-byte chunks lie at
// `chunk ^ row / 2 % 8`: as in gemm/slab.h, each matrix of ldmatrix has every second row.
template <class T>
class PlainFragment {
 public:
  OCTAVO_DEVICE void load(const uint32_t* slab, int unit, const uint32_t*) {
    const uint32_t g = lane_index() % 8, matrix = lane_index() / 8;
    const uint32_t row = shared_address(slab) + (2 * g + matrix % 2) * 128;
#pragma unroll
    for (int square = 0; square < 2; ++square) {
      load_matrices(a_[square].element, row + ((4 * unit + 2 * square + matrix / 2) ^ g) * 16);
    }
  }

  OCTAVO_DEVICE void multiply(float (&sums)[4], const uint32_t (&x)[4], int) const {
    mma<T>(sums, a_[0].element, x[0], x[1]);
    mma<T>(sums, a_[1].element, x[2], x[3]);
  }

 private:
  Bytes16 a_[2];
};

template <class T, class Format>
struct Operand {
  using Type = Fragment<T, Format::value>;
  static constexpr int kSlabWords = slab_words(Format::value);
};

template <class T>
struct Operand<T, Plain> {
  using Type = PlainFragment<T>;
  static constexpr int kSlabWords = kSlabRows * kSlabColumns / 2;
};

template <class T, class Format, int kTile>
struct Shape {
  using Element = T;
  using Weights = typename Operand<T, Format>::Type;
  static constexpr bool kScaled = !std::is_same_v<Format, Plain>;
  static constexpr int kSlabWords = Operand<T, Format>::kSlabWords;
  static constexpr int kTokens = kExpertTiles[kTile].tokens, kRows = kExpertTiles[kTile].rows;
  using Work = ExpertWork<kTokens, kRows>;

  // A warp's share, and how the warps divide the tile. A stage has a slab along K for each part.
  static constexpr int kWarpTokens = lesser(kTokens, 64), kStrips = kTokens > 64 ? 4 : 2;
  static constexpr int kRowWarps = kRows / (kStrips * kSlabRows);
  static constexpr int kPartWarps = kRowWarps * kTokens / kWarpTokens;
  static constexpr int kParts = ceil_div(4, kPartWarps), kThreads = 32 * kPartWarps * kParts;

  struct alignas(128) Stage {
    // A row's 16-byte chunks lie at `chunk ^ token % 8`, so that ldmatrix meets no conflict.
    uint16_t x[kParts][kTokens][kSlabColumns];
    uint32_t slabs[kParts][kRows / kSlabRows][kSlabWords];
  };
  using Scales = uint32_t[2 * kParts][kRows];  // By unit. They follow their stage.
  using Sums = typename Work::template Sums<kParts>;

  static constexpr int kStageBytes = sizeof(Stage) + (kScaled ? sizeof(Scales) : 0);
  // Two blocks of four warps fit on a processor of an H100, and one on any other.
  static constexpr int kStages = greater(lesser((96 << 10) / kStageBytes, 6), 3);
  static constexpr int kSharedBytes = greater<int>(kStages * kStageBytes, sizeof(Sums));
};

// A thread's share of the copies that fill the stages. Whatever lies beyond an edge becomes zeros.
template <class S>
class Feed {
  static constexpr int kInputCopies = S::kParts * S::kTokens * 8 / S::kThreads;
  static constexpr int kRowChunks = S::kRows / kSlabRows * S::kSlabWords / 4;
  static constexpr uint32_t kPadding = UINT32_MAX;

 public:
  OCTAVO_DEVICE Feed(const ExpertMatmul& op, const typename S::Work& work) : op_(op) {
    const int strip = work.first_row / kSlabRows;
    if constexpr (S::kScaled) {
      slabs_ = reinterpret_cast<const char*>(at<uint32_t>(op.slabs, work.expert, 0, strip));
      row_chunks_ = op.slabs.shape[2] * S::kSlabWords / 4;
      chunks_left_ = row_chunks_ - strip * S::kSlabWords / 4;
      scales_ = at<uint32_t>(op.scales, work.expert) + work.first_row;
    } else {
      const auto* row = at<uint16_t>(op.slabs, work.expert, 0, strip, threadIdx.x / 8);
      slabs_ = reinterpret_cast<const char*>(row) + threadIdx.x % 8 * 16;
      row_chunks_ = op.slabs.stride[3] / 8;
    }
    rows_left_ = op.slabs.shape[2] * kSlabRows - work.first_row;
#pragma unroll
    for (int i = 0; i < kInputCopies; ++i) {
      const int row = work.input(line(i) % S::kTokens);
      inputs_[i] = row < 0 ? kPadding : row * op.x.stride[0] / 8;
    }
  }

  OCTAVO_DEVICE void fill(uint32_t stage) {
    if (slab_ < op_.slabs.shape[1]) {
      const uint32_t slabs = stage + offsetof(typename S::Stage, slabs);
      S::kScaled ? fill_slabs(slabs) : fill_rows(slabs);
      fill_inputs(stage);
      if constexpr (S::kScaled) fill_scales(stage + sizeof(typename S::Stage));
      slab_ += S::kParts;
    }
    commit_copies();
  }

 private:
  // Among a stage's rows of inputs, the one that a copy goes to.
  static OCTAVO_DEVICE int line(int copy) { return threadIdx.x / 8 + copy * (S::kThreads / 8); }

  OCTAVO_DEVICE bool inside(int part) const {
    return part == 0 || slab_ + part < static_cast<int>(op_.slabs.shape[1]);
  }

  OCTAVO_DEVICE void fill_slabs(uint32_t target) {
    static_assert(S::kParts * kRowChunks % S::kThreads == 0);
#pragma unroll
    for (int first = 0; first < S::kParts * kRowChunks; first += S::kThreads) {
      const uint32_t index = first + threadIdx.x % S::kThreads;
      const int part = S::kParts > 1 ? index / kRowChunks : 0, chunk = index - part * kRowChunks;
      copy_async(target + 16 * index, slabs_ + 16 * (part * row_chunks_ + chunk),
                 inside(part) && chunk < chunks_left_);
    }
    slabs_ += 16 * S::kParts * row_chunks_;
  }

  OCTAVO_DEVICE void fill_rows(uint32_t target) {
    const int own = threadIdx.x / 8;
    target += own * 128 + (threadIdx.x % 8 ^ own / 2 % 8) * 16;
#pragma unroll
    for (int first = 0; first < S::kParts * S::kRows; first += S::kThreads / 8) {
      const int part = first / S::kRows, row = first % S::kRows;
      copy_async(target + first * 128, slabs_ + 16 * (row * row_chunks_ + 8 * part),
                 inside(part) && row + own < rows_left_);
    }
    slabs_ += 128 * S::kParts;
  }

  OCTAVO_DEVICE void fill_inputs(uint32_t target) const {
    const int chunk = threadIdx.x % 8, chunks = op_.x.shape[1] / 8;
#pragma unroll
    for (int i = 0; i < kInputCopies; ++i) {
      const int along = (slab_ + (S::kParts > 1 ? line(i) / S::kTokens : 0)) * 8 + chunk;
      copy_async(target + line(i) * 128 + (chunk ^ line(0) % 8) * 16,
                 at<Bytes16>(op_.x) + (inputs_[i] + along),
                 inputs_[i] != kPadding && along < chunks);
    }
  }

  OCTAVO_DEVICE void fill_scales(uint32_t target) const {
    static_assert(sizeof(typename S::Scales) <= 16 * S::kThreads);
    const int unit = 4 * threadIdx.x / S::kRows, row = 4 * threadIdx.x % S::kRows;
    if (unit >= 2 * S::kParts) return;
    const int group = (slab_ * kSlabColumns + unit * kUnitColumns) >> op_.group_shift;
    copy_async(target + 16 * threadIdx.x, scales_ + group * op_.scales.stride[1] + row,
               inside(unit / 2) && row < rows_left_);
  }

  const ExpertMatmul& op_;
  const char* slabs_;
  const uint32_t* scales_;
  uint32_t inputs_[kInputCopies];  // Where their rows start, in chunks.
  int slab_ = 0, row_chunks_, chunks_left_, rows_left_;
};

// One warp's sums.
template <class S>
class WarpSums {
  static constexpr int kEights = S::kWarpTokens / 8;

 public:
  OCTAVO_DEVICE void add(const char* memory) {
    const auto& stage = *reinterpret_cast<const typename S::Stage*>(memory);
    const auto& scales = *reinterpret_cast<const typename S::Scales*>(memory + sizeof stage);
    const uint32_t token = lane_index() % 8, chunk = lane_index() / 8;
    const uint32_t row = shared_address(stage.x[part_][first_token_ + token]);
#pragma unroll
    for (int unit = 0; unit < 2; ++unit) {
      uint32_t x[kEights][4];
#pragma unroll
      for (int n = 0; n < kEights; ++n) {
        load_matrices(x[n], row + ((4 * unit + chunk) ^ token) * 16 + n * 8 * 128);
      }
#pragma unroll
      for (int s = 0; s < S::kStrips; ++s) {
        const int strip = first_strip_ + s;
        typename S::Weights weights;
        weights.load(stage.slabs[part_][strip], unit, scales[2 * part_ + unit] + strip * kSlabRows);
#pragma unroll
        for (int n = 0; n < kEights; ++n) weights.multiply(sums_[s][n], x[n], unit);
      }
    }
  }

  OCTAVO_DEVICE void write(typename S::Sums& target) const {
#pragma unroll
    for (int i = 0; i < S::kStrips * kEights * 2; ++i) {
      const int s = i / (2 * kEights), n = i / 2 % kEights, odd = i % 2;
      const int token = first_token_ + 8 * n + lane_index() % 4 * 2 + odd;
      const int row = (first_strip_ + s) * kSlabRows + lane_index() / 4 * 2;
      store(&target[part_][token][row], Floats<2>{sums_[s][n][odd], sums_[s][n][2 + odd]});
    }
  }

 private:
  const int part_ = S::kParts > 1 ? warp_index() / S::kPartWarps : 0;
  const int first_strip_ = warp_index() % S::kRowWarps * S::kStrips;
  const int first_token_ = warp_index() % S::kPartWarps / S::kRowWarps * S::kWarpTokens;
  float sums_[S::kStrips][kEights][4] = {};
};

template <class S>
OCTAVO_DEVICE void multiply(const ExpertMatmul& op) {
  const typename S::Work work(op);
  if (work.idle()) return;
  char* ring = dynamic_shared();
  Feed<S> feed(op, work);
#pragma unroll 1
  for (int i = 0; i < S::kStages - 1; ++i) feed.fill(shared_address(ring + i * S::kStageBytes));

  WarpSums<S> sums;
  int stage = S::kStages - 1;
#pragma unroll 1
  for (int left = op.slabs.shape[1]; left > 0; left -= S::kParts) {
    await_copies<S::kStages - 2>();
    __syncthreads();  // The next stage is here, and no warp still reads the one to be refilled.
    feed.fill(shared_address(ring + stage * S::kStageBytes));
    stage = stage + 1 == S::kStages ? 0 : stage + 1;
    sums.add(ring + stage * S::kStageBytes);
  }

  __syncthreads();
  auto& totals = *dynamic_shared<typename S::Sums>();
  sums.write(totals);
  work.template finish<typename S::Element, S::kParts>(totals);
}

template <class S>
__global__ void __launch_bounds__(S::kThreads) experts_mma_kernel(const ExpertMatmul op) {
  if constexpr (kHasMma) multiply<S>(op);
}

// Takes the op's tile. If that is too large for the GPU, the one before it has as many tokens.
template <class T, class Format, int kTile = std::size(kExpertTiles) - 1>
void launch_tile(const ExpertMatmul& op, const Stream& stream) {
  using S = Shape<T, Format, kTile>;
  if constexpr (kTile > 0) {
    const bool fits = S::kSharedBytes + 1024 <= stream.gpu.shared_bytes;
    if (S::kTokens > op.tile_tokens || S::kRows > op.tile_rows || !fits) {
      return launch_tile<T, Format, kTile - 1>(op, stream);
    }
  }
  launch(experts_mma_kernel<S>, {S::Work::grid(op), S::kThreads, S::kSharedBytes}, stream, op);
}

}  // namespace

void launch_experts_mma(const ExpertMatmul& op, const Stream& stream) {
  with_16_bit_type(op.x.dtype, [&](auto type) {
    with_expert_format(
        op, [&](auto format) { launch_tile<decltype(type), decltype(format)>(op, stream); });
  });
}

}  // namespace octavo::gpu
#endif
