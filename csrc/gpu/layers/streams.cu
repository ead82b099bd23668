// Hyper-connections.
//
// To write, a block has one chunk of columns of 16 tokens. It leaves their new streams in shared
// memory, where eight lanes multiply six rows of the projection by four tokens. So one token's
// projection is read by a block for each chunk, and no sum depends on the batch.
//
// To read, a token has two blocks: one weighs and normalises its streams, while the other goes
// through Sinkhorn's iterations, which are all latency.
#include "core/stream_ops.h"
#include "gpu/device/kernel.h"
#include "gpu/layers/activation.h"

namespace octavo::gpu {
namespace {

constexpr int kWriteThreads = 128, kMostReadThreads = 512, kBlockTokens = 16;
constexpr int kTileLanes = 8, kTileTokens = 4, kTileLogits = 6;
constexpr int kLogitTiles = kMaxStreamLogits / kTileLogits;
static_assert(kLogitTiles * kBlockTokens / kTileTokens * kTileLanes == kWriteThreads);

using Piece = Floats<kStreamUnit>;
using Staged = Floats<4>[kBlockTokens][kMaxStreams][kStreamChunk / 4];

// Brings a piece of each of a token's streams up to date, and leaves them in `pieces`.
template <class T>
OCTAVO_DEVICE void write_pieces(const WriteStreams& op, int64_t token, int column,
                                Piece (&pieces)[kMaxStreams]) {
  const int n = op.streams.shape[1];
  Piece old[kMaxStreams] = {};
#pragma unroll
  for (int i = 0; i < kMaxStreams; ++i) {
    if (i < n) old[i] = load<kStreamUnit>(at<T>(op.streams, token, i) + column);
    pieces[i] = old[i];
  }
  if (!op.branch) return;
  const Piece output = load<kStreamUnit>(at<T>(op.branch, token) + column);
  const float* gates = at<float>(op.gates, token);
#pragma unroll
  for (int j = 0; j < kMaxStreams; ++j) {
    if (j >= n) continue;
    float mix[kMaxStreams];
#pragma unroll
    for (int i = 0; i < kMaxStreams; ++i) mix[i] = i < n ? gates[(1 + i) * n + j] : 0;
#pragma unroll
    for (int c = 0; c < kStreamUnit; ++c) {
      float y = gates[j] * output[c];
#pragma unroll
      for (int i = 0; i < kMaxStreams; ++i) y = fmaf(mix[i], old[i][c], y);
      pieces[j][c] = widen(narrow<T>(y));
    }
    store(at<T>(op.streams, token, j) + column, pieces[j]);
  }
}

// Multiplies the block's `tokens` by the projection. A tile's last column is the sum of squares.
OCTAVO_DEVICE void project(const WriteStreams& op, const Staged& staged, int tokens, int columns) {
  const int lane = threadIdx.x % kTileLanes, tile = threadIdx.x / kTileLanes;
  const int first_logit = tile % kLogitTiles * kTileLogits, logits = op.projection.shape[0];
  const int first_token = tile / kLogitTiles * kTileTokens;
  const int n = first_token < tokens && first_logit < logits ? op.streams.shape[1] : 0;
  float sums[kTileTokens][kTileLogits + 1] = {};
  for (int i = 0; i < n; ++i) {
    const float* chunk = at<float>(op.projection, 0, i) + blockIdx.y * kStreamChunk;
#pragma unroll 4
    for (int quad = lane; quad < columns / 4; quad += kTileLanes) {
      Floats<4> weights[kTileLogits];
#pragma unroll
      for (int r = 0; r < kTileLogits; ++r) {
        const int logit = lesser(first_logit + r, logits - 1);
        weights[r] = load<4>(chunk + logit * op.projection.stride[0] + 4 * quad);
      }
#pragma unroll
      for (int t = 0; t < kTileTokens; ++t) {
        const Floats<4> x = staged[lesser(first_token + t, tokens - 1)][i][quad];
#pragma unroll
        for (int c = 0; c < 4; ++c) {
#pragma unroll
          for (int r = 0; r < kTileLogits; ++r) sums[t][r] = fmaf(weights[r][c], x[c], sums[t][r]);
          sums[t][kTileLogits] = fmaf(x[c], x[c], sums[t][kTileLogits]);
        }
      }
    }
  }
#pragma unroll
  for (int t = 0; t < kTileTokens; ++t) {
    const int64_t token = int64_t{blockIdx.x} * kBlockTokens + first_token + t;
#pragma unroll
    for (int r = 0; r <= kTileLogits; ++r) {
      const float sum = warp_reduce(sums[t][r], Sum{}, kTileLanes);
      const bool wanted = r < kTileLogits ? first_logit + r < logits : first_logit == 0;
      if (lane != r || !wanted || first_token + t >= tokens) continue;
      *at<float>(op.sums, token, blockIdx.y, r < kTileLogits ? first_logit + r : logits) = sum;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kWriteThreads) write_streams_kernel(const WriteStreams op) {
  constexpr int kPieces = kStreamChunk / kStreamUnit;
  __shared__ Staged staged;
  const int64_t first_token = int64_t{blockIdx.x} * kBlockTokens;
  const int tokens = lesser<int64_t>(op.streams.shape[0] - first_token, kBlockTokens);
  const int first_column = blockIdx.y * kStreamChunk, own = threadIdx.x % kPieces * kStreamUnit;
  const int columns = lesser<int>(op.streams.shape[2] - first_column, kStreamChunk);
  for (int t = threadIdx.x / kPieces; t < tokens && own < columns; t += kWriteThreads / kPieces) {
    Piece pieces[kMaxStreams];
    write_pieces<T>(op, first_token + t, first_column + own, pieces);
#pragma unroll
    for (int i = 0; i < kMaxStreams; ++i) {
      const Piece& x = pieces[i];
      staged[t][i][own / 4] = {x[0], x[1], x[2], x[3]};
      staged[t][i][own / 4 + 1] = {x[4], x[5], x[6], x[7]};
    }
  }
  if (!op.projection) return;
  __syncthreads();
  project(op, staged, tokens, columns);
}

// A token's logits. Every thread of the block must make them.
class Logits {
 public:
  OCTAVO_DEVICE Logits(const ReadStreams& op, float* sums) : op_(op), sums_(sums) {
    const int count = op.scales.shape[0];
    if (static_cast<int>(threadIdx.x) <= count) {
      const float* parts = at<float>(op.sums, blockIdx.x) + threadIdx.x;
      float sum = 0;
#pragma unroll 8
      for (int chunk = 0; chunk < op.sums.shape[1]; ++chunk) sum += parts[chunk * (count + 1)];
      sums[threadIdx.x] = sum;
    }
    __syncthreads();
    norm_ = rsqrtf(sums[count] / (op.streams.shape[1] * op.streams.shape[2]) + op.eps);
  }

  OCTAVO_DEVICE float operator[](int i) const {
    return sums_[i] * norm_ * *at<float>(op_.scales, i) + *at<float>(op_.bias, i);
  }

 private:
  const ReadStreams& op_;
  const float* sums_;
  float norm_;
};

// Each lane of the first warp has one entry of the mix. Those beyond its edges stay zero.
OCTAVO_DEVICE void derive_gates(const ReadStreams& op, const Logits& logits) {
  static_assert(kMaxStreams == 4);
  if (warp_index()) return;
  const int n = op.streams.shape[1], i = lane_index() / kMaxStreams, j = lane_index() % kMaxStreams;
  const bool inside = i < n && j < n;
  const auto share = [&](float x, int step, float eps) {
    const float pair = x + shuffle_xor(x, step), sum = pair + shuffle_xor(pair, 2 * step);
    return inside ? x / (sum + eps) : 0;
  };
  const float logit = inside ? logits[(2 + i) * n + j] : -kInfinity;
  const float highest = warp_reduce(logit, Max{}, kMaxStreams);
  float mix = share(inside ? expf(logit - highest) : 0, 1, 0) + (inside ? op.gate_eps : 0);
  for (int iteration = 0; iteration < op.iterations; ++iteration) {
    if (iteration) mix = share(mix, 1, op.gate_eps);
    mix = share(mix, kMaxStreams, op.gate_eps);
  }
  if (!inside) return;
  *at<float>(op.gates, blockIdx.x, 1 + i, j) = mix;
  if (i == 0) *at<float>(op.gates, blockIdx.x, 0, j) = 2 * sigmoid(logits[n + j]);
}

template <class T>
__global__ void __launch_bounds__(kMostReadThreads) read_streams_kernel(const ReadStreams op) {
  __shared__ float sums[kMaxStreamLogits + 1];
  const int64_t token = blockIdx.x;
  const int n = op.streams.shape[1], width = op.streams.shape[2];
  float weights[kMaxStreams];
#pragma unroll
  for (int i = 0; i < kMaxStreams; ++i) weights[i] = 1.f / n;
  if (op.sums) {
    const Logits logits(op, sums);
    if (blockIdx.y) return derive_gates(op, logits);
#pragma unroll
    for (int i = 0; i < kMaxStreams; ++i) weights[i] = i < n ? sigmoid(logits[i]) + op.gate_eps : 0;
  }

  T* out = at<T>(op.out, token);
  const int first = threadIdx.x * kStreamUnit, step = blockDim.x * kStreamUnit;
  float squares = 0;
  for (int column = first; column < width; column += step) {
    Piece y = {};
#pragma unroll
    for (int i = 0; i < kMaxStreams; ++i) {
      if (i >= n) continue;
      const Piece x = load<kStreamUnit>(at<T>(op.streams, token, i) + column);
#pragma unroll
      for (int c = 0; c < kStreamUnit; ++c) y[c] += weights[i] * x[c];
    }
    store(out + column, y);
#pragma unroll
    for (int c = 0; c < kStreamUnit; ++c)
      squares += widen(narrow<T>(y[c])) * widen(narrow<T>(y[c]));
  }
  if (!op.norm_weight) return;
  const float scale = rsqrtf(block_reduce(squares, Sum{}) / width + op.eps);
  for (int column = first; column < width; column += step) {
    Piece y = load<kStreamUnit>(out + column);
    const Piece weight = load<kStreamUnit>(at<float>(op.norm_weight, column));
#pragma unroll
    for (int c = 0; c < kStreamUnit; ++c) y[c] *= scale * weight[c];
    store(out + column, y);
  }
}

void require_aligned(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    require(rows_aligned(tensor), "on a GPU, each row must start at a multiple of 16 bytes");
  }
}

void launch_write(const WriteStreams& op, const Stream& stream) {
  require_aligned({op.streams, op.branch, op.projection});
  const Grid grid{ceil_div(op.streams.shape[0], kBlockTokens),
                  ceil_div(op.streams.shape[2], kStreamChunk)};
  with_float_type(op.streams.dtype, [&](auto type) {
    launch(write_streams_kernel<decltype(type)>, {grid, kWriteThreads}, stream, op);
  });
}

void launch_read(const ReadStreams& op, const Stream& stream) {
  require_aligned({op.out, op.streams, op.norm_weight});
  const int threads = threads_for(op.out.shape[1] / kStreamUnit, kMostReadThreads);
  const Launch shape{{op.out.shape[0], op.gates ? 2 : 1}, threads};
  with_float_type(op.out.dtype, [&](auto type) {
    launch(read_streams_kernel<decltype(type)>, shape, stream, op);
  });
}

const Registration kWriteStreams(launch_write), kReadStreams(launch_read);

}  // namespace
}  // namespace octavo::gpu
