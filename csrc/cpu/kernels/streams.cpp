// Hyper-connections.
//
// To write, threads split the chunks of a few tokens at a time, and project each while it is in the
// L1 cache. So a single token's projection is read by all of them. To read, they split tokens.
#include <array>
#include <cmath>

#include "core/stream_ops.h"
#include "cpu/simd/norm.h"
#include "cpu/simd/tile.h"

namespace octavo::cpu {
namespace {

constexpr int kTileTokens = 3, kTileLogits = 4;

void write_chunk(const WriteStreams& op, int64_t token, Range columns) {
  const int64_t n = op.streams.shape[1], stride = op.streams.stride[1];
  const float *gates = op.gates.at<float>(token), *branch = op.branch.at<float>(token);
  float* streams = op.streams.at<float>(token);
  for (int64_t c = columns.begin; c < columns.end; c += kLanes) {
    const int64_t left = columns.end - c;
    const Vec output = load(branch + c, left);
    Vec old[kMaxStreams];
    for (int64_t i = 0; i < n; ++i) old[i] = load(streams + i * stride + c, left);
    for (int64_t j = 0; j < n; ++j) {
      Vec y = gates[j] * output;
      for (int64_t i = 0; i < n; ++i) y = fma(splat(gates[(1 + i) * n + j]), old[i], y);
      store(streams + j * stride + c, y, left);
    }
  }
}

// Every sum has lanes of its own, so it does not depend on the tile.
template <int Tokens>
void project_chunk(const WriteStreams& op, int64_t first_token, int64_t chunk, Range columns) {
  const int64_t n = op.streams.shape[1], logits = op.projection.shape[0];
  for (int64_t first = 0; first < logits; first += kTileLogits) {
    const auto logit = [&](int r) { return std::min(first + r, logits - 1); };
    Vec sums[kTileLogits][Tokens] = {};
    for (int64_t i = 0; i < n; ++i) {
      const float *weights[kTileLogits], *inputs[Tokens];
      for (int r = 0; r < kTileLogits; ++r) weights[r] = op.projection.at<float>(logit(r), i);
      for (int t = 0; t < Tokens; ++t) inputs[t] = op.streams.at<float>(first_token + t, i);
      for (int64_t c = columns.begin; c < columns.end; c += kLanes) {
        Vec x[Tokens];
        unroll<Tokens>([&](int t) OCTAVO_INLINE { x[t] = load(inputs[t] + c, columns.end - c); });
        unroll<kTileLogits>([&](int r) OCTAVO_INLINE {
          const Vec w = load(weights[r] + c, columns.end - c);
          unroll<Tokens>([&](int t) OCTAVO_INLINE { sums[r][t] = fma(w, x[t], sums[r][t]); });
        });
      }
    }
    unroll<kTileLogits * Tokens>([&](int each) OCTAVO_INLINE {
      const int r = each / Tokens, t = each % Tokens;
      *op.sums.at<float>(first_token + t, chunk, logit(r)) = sum_of(sums[r][t]);
    });
  }
}

void square_chunk(const WriteStreams& op, int64_t token, int64_t chunk, Range columns) {
  Vec squares{};
  for (int64_t i = 0; i < op.streams.shape[1]; ++i) {
    const float* stream = op.streams.at<float>(token, i);
    for (int64_t c = columns.begin; c < columns.end; c += kLanes) {
      const Vec x = load(stream + c, columns.end - c);
      squares = fma(x, x, squares);
    }
  }
  *op.sums.at<float>(token, chunk, op.projection.shape[0]) = sum_of(squares);
}

using Logits = std::array<float, kMaxStreamLogits + 1>;

Logits logits_of(const ReadStreams& op, int64_t token) {
  const int64_t count = op.scales.shape[0], size = op.streams.shape[1] * op.streams.shape[2];
  Logits sums{};
  for (int64_t chunk = 0; chunk < op.sums.shape[1]; ++chunk) {
    const float* part = op.sums.at<float>(token, chunk);
    for (int64_t i = 0; i <= count; ++i) sums[i] += part[i];
  }
  const float norm = 1 / std::sqrt(sums[count] / size + op.eps);
  for (int64_t i = 0; i < count; ++i) {
    sums[i] = sums[i] * norm * *op.scales.at<float>(i) + *op.bias.at<float>(i);
  }
  return sums;
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Divides each of n lines of an n x n matrix by its sum.
void balance(float* matrix, int64_t n, int64_t line_stride, int64_t step, float eps) {
  for (float* line = matrix; line < matrix + n * line_stride; line += line_stride) {
    float sum = 0;
    for (int64_t i = 0; i < n; ++i) sum += line[i * step];
    for (int64_t i = 0; i < n; ++i) line[i * step] /= sum + eps;
  }
}

void derive_gates(const ReadStreams& op, const Logits& logits, float* gates) {
  const int64_t n = op.streams.shape[1];
  for (int64_t j = 0; j < n; ++j) gates[j] = 2 * sigmoid(logits[n + j]);
  float* mix = gates + n;
  for (int64_t i = 0; i < n; ++i) {
    const float *row = &logits[(2 + i) * n], highest = *std::max_element(row, row + n);
    for (int64_t j = 0; j < n; ++j) mix[i * n + j] = std::exp(row[j] - highest);
  }
  balance(mix, n, n, 1, 0);
  for (int64_t i = 0; i < n * n; ++i) mix[i] += op.gate_eps;
  for (int64_t iteration = 0; iteration < op.iterations; ++iteration) {
    if (iteration) balance(mix, n, n, 1, op.gate_eps);
    balance(mix, n, 1, n, op.gate_eps);
  }
}

void read_token(const ReadStreams& op, int64_t token) {
  const int64_t n = op.streams.shape[1], width = op.streams.shape[2];
  float weights[kMaxStreams];
  std::fill_n(weights, n, 1.f / n);
  if (op.sums) {
    const Logits logits = logits_of(op, token);
    for (int64_t i = 0; i < n; ++i) weights[i] = sigmoid(logits[i]) + op.gate_eps;
    if (op.gates) derive_gates(op, logits, op.gates.at<float>(token));
  }
  const float* streams = op.streams.at<float>(token);
  float* out = op.out.at<float>(token);
  for (int64_t c = 0; c < width; c += kLanes) {
    Vec y{};
    for (int64_t i = 0; i < n; ++i) {
      y = fma(splat(weights[i]), load(streams + i * op.streams.stride[1] + c, width - c), y);
    }
    store(out + c, y, width - c);
  }
  if (!op.norm_weight) return;
  normalize<float, float>(out, out, op.norm_weight.at<float>(), nullptr, width, op.eps, false);
}

}  // namespace

template <>
void kernel<kLevel>(const WriteStreams& op, Thread& thread) {
  const int64_t tokens = thread.tokens(op.streams.shape[0]), width = op.streams.shape[2];
  const int64_t tiles = ceil_div(tokens, kTileTokens);
  const Range own = thread.share(ceil_div(width, kStreamChunk) * tiles);
  for (int64_t task = own.begin; task < own.end; ++task) {
    const int64_t chunk = task / tiles, first = task % tiles * kTileTokens;
    const int64_t count = std::min<int64_t>(kTileTokens, tokens - first);
    const Range columns{chunk * kStreamChunk, std::min((chunk + 1) * kStreamChunk, width)};
    for (int64_t token = first; token < first + count; ++token) {
      if (op.branch) write_chunk(op, token, columns);
      if (op.projection) square_chunk(op, token, chunk, columns);
    }
    if (!op.projection) continue;
    with_constant<kTileTokens>(
        count, [&](auto tile) { project_chunk<decltype(tile)::value>(op, first, chunk, columns); });
  }
}

template <>
void kernel<kLevel>(const ReadStreams& op, Thread& thread) {
  const Range own = thread.share(thread.tokens(op.out.shape[0]));
  for (int64_t token = own.begin; token < own.end; ++token) read_token(op, token);
}

}  // namespace octavo::cpu
