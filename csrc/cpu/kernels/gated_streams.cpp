// Reading and writing gated residual streams. Threads split the streams of all tokens, or for a sum
// over the streams, runs of columns.
#include "core/gated_stream_ops.h"
#include "cpu/simd/math.h"
#include "cpu/simd/norm.h"

namespace octavo::cpu {
namespace {

constexpr int64_t kRunColumns = 256;

float sigmoid(float x) { return activate(Activation::sigmoid, splat(x))[0]; }

// Calls body(token, part) for this thread's share of the `parts` of each row of `rows`.
template <class Body>
void for_each_part(const Tensor& rows, int64_t parts, Thread& thread, Body body) {
  const Range own = thread.share(thread.tokens(rows.shape[0]) * parts);
  for (int64_t i = own.begin; i < own.end; ++i) body(i / parts, i % parts);
}

void add_scaled(float* stream, const float* x, float scale, int64_t width) {
  for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
    store(stream + i, fma(load(x + i, left), splat(scale), load(stream + i, left)), left);
  }
}

void inject(const InjectValue& op, int64_t token, int64_t part) {
  const int64_t width = op.streams.shape[2];
  const float *key = op.keys.at<float>(token, part), *value = op.value.at<float>(token);
  float *stream = op.streams.at<float>(token, part), *out = op.out.at<float>(token, part);
  Vec products{}, stream_squares{}, key_squares{}, value_squares{};
  for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
    const Vec s = load(stream + i, left), k = load(key + i, left), v = load(value + i, left);
    products = fma(s * k, load(op.match_weight.at<float>(part, i), left), products);
    stream_squares = fma(s, s, stream_squares);
    key_squares = fma(k, k, key_squares);
    value_squares = fma(v, v, value_squares);
  }
  const auto rms = [&](Vec squares) { return std::sqrt(sum_of(squares) / width + op.eps); };
  const float match = sum_of(products) / (rms(stream_squares) * rms(key_squares) * sqrtf(width));
  const float root = std::sqrt(std::max(std::abs(match), InjectValue::kLeastMatch));
  const float gate = sigmoid(match == 0 ? 0 : std::copysign(root, match));
  add_scaled(stream, value, gate, width);
  const float scale = gate / rms(value_squares * (gate * gate));
  for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
    store(out + i, load(value + i, left) * scale * load(op.weight.at<float>(part, i), left), left);
  }
}

}  // namespace

template <>
void kernel<kLevel>(const NormStreams& op, Thread& thread) {
  const int64_t width = op.streams.shape[2];
  for_each_part(op.streams, op.streams.shape[1], thread, [&](int64_t token, int64_t part) {
    float* stream = op.streams.at<float>(token, part);
    if (op.branch) {
      const float gate = 2 * sigmoid(*op.gates.at<float>(token, part));
      add_scaled(stream, op.branch.at<float>(token), gate, width);
    }
    if (!op.out) return;
    normalize<float, float>(op.out.at<float>(token, part), stream, op.weight.at<float>(part),
                            nullptr, width, op.eps, false);
  });
}

template <>
void kernel<kLevel>(const GatedSum& op, Thread& thread) {
  const int64_t width = op.x.shape[2];
  for_each_part(op.x, ceil_div(width, kRunColumns), thread, [&](int64_t token, int64_t run) {
    for (int64_t i = run * kRunColumns; i < std::min((run + 1) * kRunColumns, width); i += kLanes) {
      Vec sum{};
      for (int64_t part = 0; part < op.x.shape[1]; ++part) {
        const Vec gate = load(op.gates.at<float>(token, part, i), width - i);
        const Vec x = load(op.x.at<float>(token, part, i), width - i);
        sum = fma(activate(Activation::sigmoid, gate), x, sum);
      }
      store(op.out.at<float>(token, i), sum, width - i);
    }
  });
}

template <>
void kernel<kLevel>(const InjectValue& op, Thread& thread) {
  for_each_part(op.streams, op.streams.shape[1], thread,
                [&](int64_t token, int64_t part) { inject(op, token, part); });
}

}  // namespace octavo::cpu
