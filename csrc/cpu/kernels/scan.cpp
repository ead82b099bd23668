// The gated delta rule, Kimi's delta attention (KDA) and Mamba-2's scan.
//
// A head's state is cut into strips of columns. Lanes are columns, so a sum over the key takes its
// terms one at a time, in order. Each token makes one pass over a strip, which decays it, updates
// it and reads it out, and for the delta rule looks up the next token's key as well.
//
// - Prefill is bound by arithmetic. Threads split strips, and a strip stays in the L1 cache
//   while the whole chunk goes through it.
// - Decoding is bound by memory. Threads split whole heads, a pass goes from slot to slot, and
//   meanwhile the next head is fetched in the order of its addresses.
//
// So a token has the same bits in both. The matrix forms of these recurrences round by where a
// chunk begins, and without matrix units they are more arithmetic, not less.
#include <cmath>

#include "cpu/kernels/sequences.h"
#include "cpu/products/blocked.h"
#include "cpu/simd/math.h"

namespace octavo::cpu {
namespace {

constexpr int kVecs = std::min(4, 32 / kLanes);
constexpr int64_t kStripWidth = kVecs * kLanes;
constexpr int64_t kMostShortTokens = 4;  // With more, the arithmetic takes longer than the memory.
using Row = Vec[kVecs];

// What a token does to every column of a head:
//   S = decay * S + key (rate * (value - recall * S' key))'      out = scale * S' query + ...
// In KDA `decay` is one, and rows decay apart: the key that looks S up is the `probe`.
struct Gates {
  float decay, rate, recall, scale;
  const float *probe, *row_decays;
};

// A smaller decay leaves nothing that counts, but subnormal numbers, which can be very slow.
constexpr float kLeastLogDecay = -50;

float step_of(const Scan& op, float dt) {
  return std::clamp(dt > 20 ? dt : std::log1p(std::exp(dt)), op.dt_min, op.dt_max);
}

// Writes a token's decay for each row of a head, and then its key times those.
void decay_rows(const Scan& op, int64_t row, int64_t head, float a, float* decays) {
  const int64_t size = op.key.shape[2];
  const float *dt = op.dt.at<float>(row, head), *bias = op.dt_bias.at<float>(head);
  const float* key = op.key.at<float>(row, op.key_head(head));
  for (int64_t i = 0, left = size; left > 0; i += kLanes, left -= kLanes) {
    Vec x = load(dt + i, left) + load(bias + i, left);
    if (op.lower_bound) {
      x = op.lower_bound / (1 + exp(a * x));
    } else {
      for (int lane = 0; lane < kLanes; ++lane) x[lane] = a * step_of(op, x[lane]);
    }
    const Vec decay = x < kLeastLogDecay ? Vec{} : exp(x);
    store(decays + i, decay, left);
    store(decays + size + i, decay * load(key + i, left), left);
  }
}

float inverse_length(const float* x, int64_t size) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec part = load(x + i, size - i);
    squares = fma(part, part, squares);
  }
  return 1 / std::sqrt(sum_of(squares) + kL2NormEps);
}

const Gates* gates_of(const Scan& op, Range rows, int64_t head) {
  Gates* all = scratch<Gates>(rows.size());
  const float a = -std::exp(*op.a_log.at<float>(head)), bias = *op.dt_bias.at<float>(head);
  const int64_t key_head = op.key_head(head), size = op.key.shape[2];
  float* by_row = op.rule() == Scan::kda ? scratch<float>(rows.size() * 2 * size) : nullptr;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* key = op.key.at<float>(row, key_head);
    Gates& gates = all[row - rows.begin];
    if (by_row) {
      decay_rows(op, row, head, a, by_row);
      gates = {1, 0, 0, 1, by_row + size, by_row};
      by_row += 2 * size;
    } else {
      const float step = step_of(op, *op.dt.at<float>(row, head) + bias);
      gates = {a * step < kLeastLogDecay ? 0 : std::exp(a * step), step, 0, 1, key, nullptr};
    }
    if (!op.beta) continue;
    const float key_scale = inverse_length(key, size);
    gates.rate = key_scale / (1 + std::exp(-*op.beta.at<float>(row, head)));
    gates.recall = key_scale * gates.decay;
    gates.scale = inverse_length(op.query.at<float>(row, key_head), size) / std::sqrt(float(size));
  }
  return all;
}

// Where a strip is: in a slot, or in this thread's buffer.
struct Place {
  float* data;
  int64_t stride;
};

// The arithmetic on a strip, which unless it is `Whole` ends before kStripWidth columns.
template <Scan::Rule Rule, bool Whole>
struct Strip {
  static constexpr bool kDelta = Rule != Scan::mamba2;
  int64_t height, width;
  const float* ahead;  // As many floats as the strip has, to be fetched from memory.

  OCTAVO_INLINE Vec get(const float* row, int v) const {
    if (Whole) return load(row + v * kLanes);
    return v * kLanes < width ? load(row + v * kLanes, width - v * kLanes) : Vec{};
  }

  OCTAVO_INLINE void put(float* row, int v, Vec x) const {
    if (Whole) return store(row + v * kLanes, x);
    if (v * kLanes < width) store(row + v * kLanes, x, width - v * kLanes);
  }

  // One row's share of `ahead`. The delta rule fetches half of it during its first look-up.
  OCTAVO_INLINE void fetch() {
    constexpr int64_t kShare = kStripWidth / (kDelta ? 2 : 1);
    for (int64_t i = 0; i < kShare; i += kLineFloats) __builtin_prefetch(ahead + i, 0, 2);
    ahead += kShare;
  }

  // recalled += S' key
  OCTAVO_INLINE void look_up(Place from, const float* key, Row& recalled) {
    for (int64_t i = 0; i < height; ++i, from.data += from.stride) {
      fetch();
      const Vec k = splat(key[i]);
      unroll<kVecs>([&](int v) OCTAVO_INLINE { accumulate(recalled[v], k, get(from.data, v)); });
    }
  }

  // S = decay * S + key change', read += S' query, and unless it is the `Last` token's, for the
  // delta rule, recalled += S' probe, which is the next token's.
  template <bool Last>
  OCTAVO_INLINE void pass(Place from, Place to, const Gates& gates, const float* key,
                          const Row& change, const float* query, Row& read, const float* probe,
                          Row& recalled) {
    constexpr bool kRecalls = kDelta && !Last;
    const float* row_decays = gates.row_decays;
    Vec decay = splat(gates.decay);
    for (int64_t i = 0; i < height; ++i, from.data += from.stride, to.data += to.stride) {
      if (Last) fetch();
      if (Rule == Scan::kda) decay = splat(row_decays[i]);
      const Vec k = splat(key[i]), q = splat(query[i]), next = splat(kRecalls ? probe[i] : 0);
      unroll<kVecs>([&](int v) OCTAVO_INLINE {
        const Vec s = fma(k, change[v], decay * get(from.data, v));
        put(to.data, v, s);
        accumulate(read[v], q, s);
        if (kRecalls) accumulate(recalled[v], next, s);
      });
    }
  }
};

// Tokens lie too far apart for the hardware to foresee them.
inline OCTAVO_INLINE void fetch_floats(const float* first, int64_t count) {
  for (int64_t i = 0; i < count; i += kLineFloats) __builtin_prefetch(first + i);
}

template <Scan::Rule Rule, bool Whole>
OCTAVO_NOINLINE void scan_strip(const Scan& op, const Sequence& sequence, int64_t head,
                                int64_t column, const Gates* gates, const float* ahead) {
  const int64_t key_head = op.key_head(head), height = op.key.shape[2], width = op.value.shape[2];
  constexpr bool kDelta = Rule != Scan::mamba2;
  Strip<Rule, Whole> strip{height, width - column, ahead};
  alignas(kCacheLine) float buffer[kMaxKeySize * kStripWidth];
  const auto place = [&](int64_t slot) {
    return slot < 0 ? Place{buffer, kStripWidth}
                    : Place{op.states.at<float>(slot, head) + column, width};
  };
  Place from = place(sequence.source);
  if (sequence.source < 0) std::fill_n(buffer, height * kStripWidth, 0.f);

  Row recalled = {};
  if (kDelta) strip.look_up(from, gates->probe, recalled);
  for (int64_t row = sequence.rows.begin; row < sequence.rows.end; ++row, ++gates) {
    const float *key = op.key.at<float>(row, key_head), *query = op.query.at<float>(row, key_head);
    const float* value = op.value.at<float>(row, head) + column;
    float* out = op.out.at<float>(row, head) + column;
    Row change, read = {};
    unroll<kVecs>([&](int v) OCTAVO_INLINE {
      const Vec x = strip.get(value, v);
      change[v] = gates->rate * (kDelta ? fma(splat(-gates->recall), recalled[v], x) : x);
      recalled[v] = Vec{};
    });
    const Place to = place(*op.targets.at<int32_t>(row));
    if (row + 1 < sequence.rows.end) {
      fetch_floats(key + 2 * op.key.stride[0], height);
      fetch_floats(query + op.query.stride[0], height);
      fetch_floats(value + op.value.stride[0], kStripWidth);
      fetch_floats(out, kStripWidth);
      strip.template pass<false>(from, to, *gates, key, change, query, read, gates[1].probe,
                                 recalled);
    } else {
      strip.template pass<true>(from, to, *gates, key, change, query, read, nullptr, recalled);
    }
    const Vec skip = splat(kDelta ? 0 : *op.skip.at<float>(head));
    unroll<kVecs>([&](int v) OCTAVO_INLINE {
      strip.put(out, v, kDelta ? gates->scale * read[v] : fma(skip, strip.get(value, v), read[v]));
    });
    from = to;
  }
}

template <bool Whole>
auto strip_of(Scan::Rule rule) {
  if (rule == Scan::kda) return scan_strip<Scan::kda, Whole>;
  return rule == Scan::delta ? scan_strip<Scan::delta, Whole> : scan_strip<Scan::mamba2, Whole>;
}

// Takes a sequence through these strips of a head, and fetches the same share of the head `ahead`.
void scan_head(const Scan& op, const Sequence& sequence, int64_t head, Range strips,
               const float* ahead) {
  const Gates* gates = gates_of(op, sequence.rows, head);
  for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
    const int64_t column = strip * kStripWidth;
    const bool whole = column + kStripWidth <= op.value.shape[2];
    const auto scan = whole ? strip_of<true>(op.rule()) : strip_of<false>(op.rule());
    scan(op, sequence, head, column, gates, ahead + column * op.key.shape[2]);
  }
}

}  // namespace

template <>
void kernel<kLevel>(const Scan& op, Thread& thread) {
  const int64_t heads = op.value.shape[1], strips = ceil_div(op.value.shape[2], kStripWidth);
  const auto source = [&](const Sequence& sequence, int64_t head) {
    return op.states.at<float>(std::max<int64_t>(sequence.source, 0), head);
  };
  std::vector<Sequence>& sequences = sequences_of(op, thread);
  const auto is_short = [](const Sequence& each) { return each.rows.size() <= kMostShortTokens; };
  const auto long_ones = std::partition(sequences.begin(), sequences.end(), is_short);

  const Range whole_heads = thread.share((long_ones - sequences.begin()) * heads);
  for (int64_t task = whole_heads.begin; task < whole_heads.end; ++task) {
    const int64_t next = std::min(task + 1, whole_heads.end - 1);
    const float* ahead = source(sequences[next / heads], next % heads);
    scan_head(op, sequences[task / heads], task % heads, {0, strips}, ahead);
  }

  const Range own = thread.share(heads * strips);
  for (auto sequence = long_ones; own.size() && sequence != sequences.end(); ++sequence) {
    for (int64_t head = own.begin / strips; head * strips < own.end; ++head) {
      const int64_t first = head * strips;
      const Range part{std::max(own.begin, first) - first, std::min(own.end - first, strips)};
      scan_head(op, *sequence, head, part, source(*sequence, head));
    }
  }
}

}  // namespace octavo::cpu
