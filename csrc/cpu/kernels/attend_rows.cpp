// Attention over rows, dense or selected. See row_entries.h for the scores.
//
// A token's entries are cut into spans, by their number alone. Each span has an online softmax of
// its own, and spans are folded in order. So the result is the same whether one thread takes the
// token, as in prefill, or many take its spans, as in decode.
//
// Heads are lanes throughout, so the softmax never crosses lanes. Scores are in units of log 2.
#include <cmath>

#include "cpu/kernels/row_entries.h"
#include "cpu/simd/math.h"

namespace octavo::cpu {
namespace {

constexpr int64_t kMostSpans = 32, kLeastSpan = 2 * kChunk;

// A panel's attention over some entries: its heads' largest scores, the sums of their weights
// relative to those, and their values' weighted sums. Each is a row of kPanel floats.
struct Running {
  float* data;

  static int64_t floats_for(int64_t value_size) {
    return (2 + round_up(value_size, kRowsAtOnce)) * kPanel;
  }

  float* peaks() const { return data; }
  float* totals() const { return data + kPanel; }
  float* sums(int64_t channel) const { return data + (2 + channel) * kPanel; }

  void clear(int64_t value_size) const {
    std::fill_n(peaks(), kPanel, std::numeric_limits<float>::lowest());
    std::fill(totals(), data + floats_for(value_size), 0.f);
  }

  // Turns the scores of a chunk, from `column` on, into weights. Gives the factors that bring the
  // sums so far to the same peaks.
  void weigh(Dots& scores, int64_t column, int64_t rows, Vec* fades) const {
    for (int lane = 0; lane < kPanel; lane += kLanes, column += kLanes, ++fades) {
      Vec peak = load(peaks() + lane), total{};
      for (int64_t i = 0; i < rows; ++i) peak = max(load(scores[i] + column), peak);
      for (int64_t i = 0; i < rows; ++i) {
        const Vec weight = exp2_below_zero(load(scores[i] + column) - peak);
        store(scores[i] + column, weight);
        total += weight;
      }
      *fades = exp2_below_zero(load(peaks() + lane) - peak);
      store(peaks() + lane, peak);
      store(totals() + lane, fma(load(totals() + lane), *fades, total));
    }
  }

  void fold(Running later, int64_t value_size) const {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const Vec before = load(peaks() + lane), after = load(later.peaks() + lane);
      const Vec peak = max(before, after);
      const Vec own = exp2_below_zero(before - peak), added = exp2_below_zero(after - peak);
      store(peaks() + lane, peak);
      for (int64_t i = kPanel + lane; i < (2 + value_size) * kPanel; i += kPanel) {
        store(data + i, fma(load(later.data + i), added, load(data + i) * own));
      }
    }
  }
};

// sums = sums * fades + some channels of the values @ weights. Panels' sums lie `stride` apart.
template <int Panels>
OCTAVO_NOINLINE void gather(float* sums, int64_t stride, const Vec* fades, const Dots& weights,
                            const float* values, int64_t rows) {
  constexpr int kVecs = Panels * kPanelVecs;
  const auto place = [&](int i) OCTAVO_INLINE {
    return sums + i % kVecs / kPanelVecs * stride + i / kVecs * kPanel + i % kPanelVecs * kLanes;
  };
  Tile<kRowsAtOnce, Panels> tile;
  unroll<kRowsAtOnce * kVecs>([&](int i) OCTAVO_INLINE {
    tile.sums[i / kVecs][i % kVecs] = load(place(i)) * fades[i % kVecs];
  });
#pragma GCC unroll 2
  for (int64_t i = 0; i < rows; ++i, values += kChunkStride) {
    tile.add(values, 1,
             [&](int p, int lane) OCTAVO_INLINE { return load(weights[i] + p * kPanel + lane); });
  }
  unroll<kRowsAtOnce * kVecs>(
      [&](int i) OCTAVO_INLINE { store(place(i), tile.sums[i / kVecs][i % kVecs]); });
}

// What is the same for all tasks of a call.
struct Call {
  const AttendRows& op;
  const RowSource first = op.first(), second = op.second();
  const int64_t kv_heads = op.keys.shape[1], group = op.query.shape[1] / kv_heads;
  const int64_t width = op.query.shape[2], value_size = op.out.shape[2];
  const int64_t panels = ceil_div(group, kPanel), panel_floats = Running::floats_for(value_size);
  const int64_t span_floats = panels * panel_floats;
  // This thread's: a chunk each of keys and values, the queries, and the results of two spans.
  float* const keys = scratch<float>(2 * kChunkFloats + panels * width * kPanel + 2 * span_floats);
  float* const values = op.values ? keys + kChunkFloats : keys;
  float* const queries = keys + 2 * kChunkFloats;
  float* const results = queries + panels * width * kPanel;
};

// The heads of one token that share a KV head. A span's result is a Running for each panel.
class TokenTask {
 public:
  TokenTask(const Call& call, const Query& query, int64_t kv_head)
      : call_(call),
        token_(query.token),
        heads_{kv_head * call.group, (kv_head + 1) * call.group},
        first_(call.first, query, kv_head),
        second_(call.second, query, kv_head),
        count_(first_.count() + second_.count()),
        span_(std::max(round_up(ceil_div(count_, kMostSpans), kChunk), kLeastSpan)) {}

  int64_t spans() const { return std::max<int64_t>(ceil_div(count_, span_), 1); }

  void load_queries() const {
    to_panels(call_.op.query, token_, heads_, call_.op.scale * kLog2E, call_.queries);
  }

  void attend(int64_t span, float* result, Thread& thread) const {
    for (int64_t p = 0; p < call_.panels; ++p) at(result, p).clear(call_.value_size);
    for (const char* fault : {first_.fault(), second_.fault()}) {
      if (fault) return thread.fail(fault);
    }
    const int64_t end = std::min((span + 1) * span_, count_);
    for (int64_t begin = span * span_; begin < end; begin += kChunk) {
      const Range chunk{begin, std::min(begin + kChunk, end)};
      if (!widen(first_, 0, chunk) || !widen(second_, first_.count(), chunk)) {
        return thread.fail(kBadEntry);
      }
      for_panels(call_.panels, [&](int64_t p, auto count) { add<count>(p, chunk.size(), result); });
    }
  }

  void fold(int64_t panel, float* whole, float* later) const {
    at(whole, panel).fold(at(later, panel), call_.value_size);
  }

  void write(int64_t panel, float* result) const {
    const AttendRows& op = call_.op;
    const Running whole = at(result, panel);
    const int64_t first = heads_.begin + panel * kPanel;
    for (int64_t lane = 0; lane < std::min(kPanel, heads_.end - first); ++lane) {
      float total = whole.totals()[lane];
      if (op.sinks) {
        total += std::exp2(*op.sinks.at<float>(first + lane) * kLog2E - whole.peaks()[lane]);
      }
      const float inverse = count_ ? 1 / total : 0;
      float* out = op.out.at<float>(token_, first + lane);
      for (int64_t c = 0; c < call_.value_size; ++c) out[c] = whole.sums(c)[lane] * inverse;
    }
  }

 private:
  Running at(float* result, int64_t panel) const { return {result + panel * call_.panel_floats}; }

  // Takes the chunk that has been widened into some panels' results.
  template <int Panels>
  void add(int64_t first, int64_t rows, float* result) const {
    alignas(kCacheLine) Dots scores;
    Vec fades[Panels * kPanelVecs];
    const float* queries = call_.queries + first * call_.width * kPanel;
    multiply_rows<Panels>(call_.keys, rows, queries, call_.width, scores);
    for (int p = 0; p < Panels; ++p)
      at(result, first + p).weigh(scores, p * kPanel, rows, fades + p * kPanelVecs);
    for (int64_t channel = 0; channel < call_.value_size; channel += kRowsAtOnce) {
      gather<Panels>(at(result, first).sums(channel), call_.panel_floats, fades, scores,
                     call_.values + channel, rows);
    }
  }

  // Widens a source's share of a chunk. Its entries come after `before` others.
  bool widen(const Entries& entries, int64_t before, Range chunk) const {
    const Range own = intersect({chunk.begin - before, chunk.end - before}, {0, entries.count()});
    if (own.size() <= 0) return true;
    const int64_t offset = (before + own.begin - chunk.begin) * kChunkStride;
    return entries.widen(own, false, call_.keys + offset) &&
           (!call_.op.values || entries.widen(own, true, call_.values + offset));
  }

  const Call& call_;
  const int64_t token_;
  const Range heads_;
  const Entries first_, second_;
  const int64_t count_, span_;
};

void by_tokens(const Call& call, const std::vector<Query>& queries, Thread& thread) {
  const int64_t tasks = queries.size() * call.kv_heads;
  float *whole = call.results, *part = whole + call.span_floats;
  for (int64_t claimed; (claimed = thread.claim()) < tasks;) {
    const int64_t index = tasks - 1 - claimed;  // Late tokens see the most, so they go first.
    const TokenTask task(call, queries[index / call.kv_heads], index % call.kv_heads);
    task.load_queries();
    task.attend(0, whole, thread);
    for (int64_t span = 1; span < task.spans(); ++span) {
      task.attend(span, part, thread);
      for (int64_t p = 0; p < call.panels; ++p) task.fold(p, whole, part);
    }
    for (int64_t p = 0; p < call.panels; ++p) task.write(p, whole);
  }
}

void by_spans(const Call& call, const std::vector<Query>& queries, Thread& thread) {
  const int64_t tasks = queries.size() * call.kv_heads, floats = kMostSpans * call.span_floats;
  const int64_t wave = std::clamp<int64_t>(kMostSharedBytes / (4 * floats), 1, tasks);
  auto* results = reinterpret_cast<float*>(thread.shared_buffer(4 * wave * floats));
  const auto task_at = [&](int64_t index) {
    return TokenTask(call, queries[index / call.kv_heads], index % call.kv_heads);
  };
  for (int64_t first = 0; first < tasks; first += wave) {
    const int64_t count = std::min(wave, tasks - first);
    if (first) thread.barrier();
    for (int64_t part, loaded = -1; (part = thread.claim()) < count * kMostSpans;) {
      const int64_t index = part / kMostSpans, span = part % kMostSpans;
      const TokenTask task = task_at(first + index);
      if (span >= task.spans()) continue;
      if (std::exchange(loaded, index) != index) task.load_queries();
      task.attend(span, results + part * call.span_floats, thread);
    }
    thread.barrier();
    for (int64_t part; (part = thread.claim()) < count * call.panels;) {
      const int64_t index = part / call.panels, panel = part % call.panels;
      const TokenTask task = task_at(first + index);
      float* whole = results + index * floats;
      for (int64_t span = 1; span < task.spans(); ++span) {
        task.fold(panel, whole, whole + span * call.span_floats);
      }
      task.write(panel, whole);
    }
  }
}

}  // namespace

template <>
void kernel<kLevel>(const AttendRows& op, Thread& thread) {
  const std::vector<Query>& queries = queries_of(op, thread);
  if (queries.empty()) return;
  const Call call{op};
  const int64_t tasks = queries.size() * call.kv_heads;
  const bool few = thread.count() > 1 && tasks < kEnoughTokens * thread.count();
  few ? by_spans(call, queries, thread) : by_tokens(call, queries, thread);
}

}  // namespace octavo::cpu
