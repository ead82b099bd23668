// The gated delta rule and Mamba-2's scan.
//
// A head's state is cut into strips of columns, and every thread has the same strips of every
// sequence, so the work is even in any mix of them. Lanes are columns, so a sum over the key takes
// its terms one at a time, in order. Every token makes the same pass over a strip:
//
// - In prefill the strip stays in the L1 cache while the whole chunk goes through it. A pass decays
//   it, updates it and reads it out, and for the delta rule looks up the next token's key as well.
// - In decoding the pass goes from slot to slot, and fetches the next strip from memory meanwhile.
//
// So a token has the same bits in both. The matrix forms of these recurrences round by where a
// chunk begins, and without matrix units they are more arithmetic, not less.
#include <cmath>

#include "cpu/kernels/blocked.h"
#include "cpu/kernels/sequences.h"

namespace octavo::cpu {
namespace {

constexpr int kVecs = std::min(4, 32 / kLanes);
constexpr int64_t kStripWidth = kVecs * kLanes;
using Row = Vec[kVecs];

// What a token does to every column of a head:
//   S = decay * S + key (rate * (value - recall * S' key))'      out = scale * S' query + ...
struct Gates {
  float decay, rate, recall, scale;
};

float inverse_length(const float* x, int64_t size) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec part = load(x + i, size - i);
    squares = fma(part, part, squares);
  }
  return 1 / std::sqrt(sum_of(squares) + kL2NormEps);
}

const Gates* gates_of(const Scan& op, Range rows, int64_t head) {
  // A smaller decay leaves nothing that counts, but subnormal numbers, which can be very slow.
  constexpr float kLeastLogDecay = -50;
  Gates* all = scratch<Gates>(rows.size());
  const float a = -std::exp(*op.a_log.at<float>(head)), bias = *op.dt_bias.at<float>(head);
  const int64_t key_head = op.key_head(head), size = op.key.shape[2];
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float dt = *op.dt.at<float>(row, head) + bias;
    const float step = std::clamp(dt > 20 ? dt : std::log1p(std::exp(dt)), op.dt_min, op.dt_max);
    const float decay = a * step < kLeastLogDecay ? 0 : std::exp(a * step);
    Gates& gates = all[row - rows.begin] = {decay, step, 0, 1};
    if (!op.beta) continue;
    const float key_scale = inverse_length(op.key.at<float>(row, key_head), size);
    gates.rate = key_scale / (1 + std::exp(-*op.beta.at<float>(row, head)));
    gates.recall = key_scale * decay;
    gates.scale = inverse_length(op.query.at<float>(row, key_head), size) / std::sqrt(float(size));
  }
  return all;
}

// Where a strip is: in a slot, or in this thread's buffer.
struct Place {
  float* data;
  int64_t stride;
};

// The arithmetic on a strip, which unless it is `Whole` ends early.
template <bool Delta, bool Whole>
struct Strip {
  int64_t height, width;

  OCTAVO_INLINE Vec get(const float* row, int v) const {
    if (Whole) return load(row + v * kLanes);
    return v * kLanes < width ? load(row + v * kLanes, width - v * kLanes) : Vec{};
  }

  OCTAVO_INLINE void put(float* row, int v, Vec x) const {
    if (Whole) return store(row + v * kLanes, x);
    if (v * kLanes < width) store(row + v * kLanes, x, width - v * kLanes);
  }

  // recalled = S' key
  OCTAVO_INLINE void look_up(Place from, const float* key, Row& recalled) const {
    for (int64_t i = 0; i < height; ++i, from.data += from.stride) {
      const Vec k = splat(key[i]);
      unroll<kVecs>([&](int v) OCTAVO_INLINE { accumulate(recalled[v], k, get(from.data, v)); });
    }
  }

  // S = decay * S + key change', read = S' query, and if `Recalls`, recalled = S' next_key.
  template <bool Recalls, class Fetch>
  OCTAVO_INLINE void pass(Place from, Place to, Vec decay, const float* key, const Row& change,
                          const float* query, Row& read, const float* next_key, Row& recalled,
                          Fetch fetch) const {
    for (int64_t i = 0; i < height; ++i, from.data += from.stride, to.data += to.stride) {
      fetch(i);
      const Vec k = splat(key[i]), q = splat(query[i]), next = splat(Recalls ? next_key[i] : 0);
      unroll<kVecs>([&](int v) OCTAVO_INLINE {
        const Vec s = fma(k, change[v], decay * get(from.data, v));
        put(to.data, v, s);
        accumulate(read[v], q, s);
        if (Recalls) accumulate(recalled[v], next, s);
      });
    }
  }
};

template <bool Delta, bool Whole>
OCTAVO_NOINLINE void scan_strip(const Scan& op, const Sequence& sequence, int64_t head,
                                int64_t column, const Gates* gates, const float* ahead) {
  const Strip<Delta, Whole> strip{op.key.shape[2], op.value.shape[2] - column};
  const int64_t key_head = op.key_head(head), stride = op.value.shape[2];
  alignas(kCacheLine) float buffer[kMaxKeySize * kStripWidth];
  const auto place = [&](int64_t slot) {
    return slot < 0 ? Place{buffer, kStripWidth}
                    : Place{op.states.at<float>(slot, head) + column, stride};
  };
  Place from = place(sequence.source);
  if (sequence.source < 0) std::fill_n(buffer, strip.height * kStripWidth, 0.f);

  Row recalled = {};
  if (Delta) strip.look_up(from, op.key.at<float>(sequence.rows.begin, key_head), recalled);
  for (int64_t row = sequence.rows.begin; row < sequence.rows.end; ++row, ++gates) {
    const float *key = op.key.at<float>(row, key_head), *query = op.query.at<float>(row, key_head);
    const float* value = op.value.at<float>(row, head) + column;
    float* out = op.out.at<float>(row, head) + column;
    Row change, read = {};
    unroll<kVecs>([&](int v) OCTAVO_INLINE {
      const Vec x = strip.get(value, v);
      change[v] = gates->rate * (Delta ? fma(splat(-gates->recall), recalled[v], x) : x);
      recalled[v] = Vec{};
    });
    const Place to = place(*op.targets.at<int32_t>(row));
    const Vec decay = splat(gates->decay);
    if (row + 1 < sequence.rows.end) {
      for (int64_t i = 0; i < strip.height; i += kLineFloats) {
        __builtin_prefetch(key + 2 * op.key.stride[0] + i);
        __builtin_prefetch(query + op.query.stride[0] + i);
      }
      for (int64_t i = 0; i < kStripWidth; i += kLineFloats) {
        __builtin_prefetch(value + op.value.stride[0] + i);
        __builtin_prefetch(out + i);
      }
      strip.template pass<Delta>(from, to, decay, key, change, query, read, key + op.key.stride[0],
                                 recalled, [](int64_t) {});
    } else {
      strip.template pass<false>(from, to, decay, key, change, query, read, key, recalled,
                                 [&](int64_t i) OCTAVO_INLINE {
                                   for (int64_t j = 0; j < kStripWidth; j += kLineFloats) {
                                     __builtin_prefetch(ahead + i * stride + j, 0, 2);
                                   }
                                 });
    }
    const Vec skip = splat(Delta ? 0 : *op.skip.at<float>(head));
    unroll<kVecs>([&](int v) OCTAVO_INLINE {
      strip.put(out, v, Delta ? gates->scale * read[v] : fma(skip, strip.get(value, v), read[v]));
    });
    from = to;
  }
}

}  // namespace

template <>
void kernel<kLevel>(const Scan& op, Thread& thread) {
  const int64_t width = op.value.shape[2], strips = ceil_div(width, kStripWidth);
  const Range own = thread.share(op.value.shape[1] * strips);
  const auto& sequences = sequences_of(op, op.states.shape[0], thread);
  const auto source_of = [&](const Sequence& sequence, int64_t task) {
    const int64_t slot = std::max<int64_t>(sequence.source, 0);
    return op.states.at<float>(slot, task / strips) + task % strips * kStripWidth;
  };
  for (size_t s = 0; s < sequences.size(); ++s) {
    const Gates* gates = nullptr;
    for (int64_t task = own.begin; task < own.end; ++task) {
      const int64_t head = task / strips, column = task % strips * kStripWidth;
      if (!gates || !column) gates = gates_of(op, sequences[s].rows, head);
      const float* ahead = task + 1 < own.end         ? source_of(sequences[s], task + 1)
                           : s + 1 < sequences.size() ? source_of(sequences[s + 1], own.begin)
                                                      : source_of(sequences[s], task);
      const bool whole = column + kStripWidth <= width;
      const auto scan = op.beta ? (whole ? scan_strip<true, true> : scan_strip<true, false>)
                                : (whole ? scan_strip<false, true> : scan_strip<false, false>);
      scan(op, sequences[s], head, column, gates, ahead);
    }
  }
}

}  // namespace octavo::cpu
