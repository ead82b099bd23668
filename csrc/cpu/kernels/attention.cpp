// Paged attention for any mix of prefill and decode.
//
// A row is one query head of one token. A task is up to kTaskRows rows of one sequence that share a
// KV head, so a whole query group is served from one pass over its keys. Both products are register
// tiles (simd/tile.h): a strip of 16 keys is a panel for Q @ K, as keys are stored with tokens
// innermost, and 16 channels of the values are a panel for P @ V.
//
// Scores are in units of log 2, so that the softmax takes powers of two.
//
// Keys are walked in blocks at fixed absolute positions, with an online softmax between blocks. A
// masked key adds an exact zero. So a row's result does not depend on the rows beside it, nor on
// whether it came as prefill or as decode.
#include "core/attention_ops.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/math.h"
#include "cpu/simd/tile.h"

namespace octavo::cpu {
namespace {

static_assert(kStrip == kPanel);
constexpr int64_t kBlockKeys = 256;
constexpr int64_t kBlockStrips = kBlockKeys / kStrip;
constexpr int64_t kTaskRows = 48;
// A block's keys and then its values are prefetched as one stream, this many strips ahead.
constexpr int64_t kAhead = 4;

Range intersect(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

// The whole strips that cover some keys.
Range strips_of(Range keys) { return {keys.begin / kStrip, ceil_div(keys.end, kStrip)}; }

template <class T>
class Task {
 public:
  Task(const Attention& op, int64_t sequence, int64_t kv_head, Range rows)
      : op_(op),
        head_size_(op.query.shape[2]),
        group_(op.query.shape[1] / op.key_cache.shape[1]),
        first_token_(*op.query_starts.at<int32_t>(sequence)),
        length_(*op.lengths.at<int32_t>(sequence)),
        pages_(op.page_table.at<int32_t>(sequence)),
        kv_head_(kv_head),
        first_row_(rows.begin),
        rows_(rows.size()) {
    const int64_t first_position =
        length_ - (*op.query_starts.at<int32_t>(sequence + 1) - first_token_);
    for (int64_t r = 0; r < rows_; ++r) position_[r] = first_position + (first_row_ + r) / group_;
  }

  // False if the page table names a page that does not exist.
  bool run() {
    for (int64_t r = 0; r < rows_; ++r) begin_row(r);
    const Range keys = visible({0, rows_});
    const int64_t tiles = ceil_div(rows_, kTallRows);
    for (base_ = keys.begin / kBlockKeys * kBlockKeys; base_ < keys.end; base_ += kBlockKeys) {
      if (!locate(in_block(keys))) return false;
      for (int64_t t = 0; t < tiles; ++t) {
        const Range rows = split(rows_, tiles, t), seen = in_block(visible(rows));
        if (seen.size() <= 0) continue;
        t ? attend<false>(rows, seen) : attend<true>(rows, seen);
      }
    }
    for (int64_t r = 0; r < rows_; ++r) end_row(r);
    return true;
  }

 private:
  int64_t token(int64_t r) const { return first_token_ + (first_row_ + r) / group_; }
  int64_t head(int64_t r) const { return kv_head_ * group_ + (first_row_ + r) % group_; }

  // The keys that at least one of these rows sees.
  Range visible(Range rows) const {
    return {op_.window ? std::max<int64_t>(position_[rows.begin] - op_.window + 1, 0) : 0,
            op_.causal ? position_[rows.end - 1] + 1 : length_};
  }

  // Those of `keys` that lie in the current block, counted from its start.
  Range in_block(Range keys) const {
    return intersect({keys.begin - base_, keys.end - base_}, {0, kBlockKeys});
  }

  // What loaded keys (0) or values (1) are short of. It goes into the queries or the output.
  float cache_scale(int of) const {
    return kLoadScale<T> * (op_.cache_scales ? *op_.cache_scales.at<float>(of, kv_head_) : 1);
  }

  void begin_row(int64_t r) {
    const float scale = op_.scale * kLog2E * cache_scale(0);
    with_float_type(op_.query.dtype, [&](auto type) {
      const auto* query = op_.query.at<decltype(type)>(token(r), head(r));
      for (int64_t c = 0; c < head_size_; c += kLanes) {
        store(queries_ + r * kMaxHeadSize + c, load(query + c) * scale);
        store(sums_ + r * head_size_ + c, Vec{});
      }
    });
    peak_[r] = std::numeric_limits<float>::lowest();
    total_[r] = Vec{};
  }

  void end_row(int64_t r) {
    const float inverse = cache_scale(1) / sum_of(total_[r]);
    with_float_type(op_.out.dtype, [&](auto type) {
      auto* out = op_.out.at<decltype(type)>(token(r), head(r));
      for (int64_t c = 0; c < head_size_; c += kLanes) {
        store(out + c, load(sums_ + r * head_size_ + c) * inverse);
      }
    });
  }

  // Looks up the strips of the current block in the page table.
  bool locate(Range keys) {
    const int64_t page_size = op_.key_cache.shape[2];
    const Range strips = strips_of(keys);
    for (int64_t s = strips.begin; s < strips.end; ++s) {
      const int64_t key = base_ + s * kStrip, page = pages_[key / page_size];
      if (page < 0 || page >= op_.key_cache.shape[0]) return false;
      keys_[s] = op_.key_cache.at<T>(page, kv_head_, key % page_size);
      values_[s] = op_.value_cache.at<T>(page, kv_head_, key % page_size);
    }
    return true;
  }

  // The block's first tile is the one that finds its keys and values `Cold`, and prefetches them.
  template <bool Cold>
  void attend(Range rows, Range keys) {
    score<Cold>(rows, keys);
    const Range padded{keys.begin / kLanes * kLanes, ceil_div(keys.end, kLanes) * kLanes};
    float peaks[kTallRows];
    for (int64_t r = 0; r < rows.size(); ++r) peaks[r] = bias(rows.begin + r, scores_[r], padded);
    for (int64_t r = 0; r < rows.size(); ++r) weigh(rows.begin + r, scores_[r], padded, peaks[r]);
    gather<Cold>(rows, keys);
  }

  // scores = queries @ keys.
  template <bool Cold>
  void score(Range rows, Range keys) {
    constexpr int kLineChannels = std::max<int>(kCacheLine / sizeof(T) / kStrip, 2);
    const Range strips = strips_of(keys);
    const int64_t size = head_size_, stride = op_.key_cache.stride[3];
    const float* queries = queries_ + rows.begin * kMaxHeadSize;
    for_each_tile<kTallRows>(
        rows.size(), strips.size(), [&](auto shape, int64_t first) OCTAVO_NOINLINE {
          typename decltype(shape)::Type tile;
          const int64_t s = strips.begin + first;
          const T *own[tile.kPanels], *ahead[tile.kPanels];
          unroll<tile.kPanels>([&](int p) {
            const int64_t later = s + p + kAhead, past = later - strips.end;
            own[p] = keys_[s + p];
            ahead[p] =
                past < 0 ? keys_[later] : values_[std::min(strips.begin + past, strips.end - 1)];
          });
          for (int64_t c = 0; c < size; c += kLineChannels) {
            if (Cold)
              unroll<tile.kPanels>(
                  [&](int p) { fetch<kLineChannels * kStrip>(ahead[p] + c * stride); });
            unroll<kLineChannels>([&](int i) OCTAVO_INLINE {
              tile.add(queries + c + i, kMaxHeadSize,
                       [&](int p, int lane) { return load(own[p] + (c + i) * stride + lane); });
            });
          }
          tile.write(scores_[0] + s * kStrip, kBlockKeys);
        });
  }

  // Caps, biases and masks one row's scores. Returns its largest so far.
  float bias(int64_t r, float* scores, Range keys) const {
    const auto [begin, end] = keys;
    if (const float cap = op_.soft_cap * kLog2E) {
      for (int64_t i = begin; i < end; i += kLanes) {
        store(scores + i, cap * tanh(load(scores + i) / cap));
      }
    }
    if (op_.alibi_slopes) {
      const Vec slope = splat(*op_.alibi_slopes.at<float>(head(r)) * kLog2E);
      for (int64_t i = begin; i < end; i += kLanes) {
        const Ints distance = lane_numbers() + static_cast<int32_t>(base_ + i - position_[r]);
        store(scores + i, fma(slope, __builtin_convertvector(distance, Vec), load(scores + i)));
      }
    }
    const Range own = in_block(visible({r, r + 1}));
    std::fill(scores + begin, scores + std::clamp(own.begin, begin, end), -kInfinity);
    std::fill(scores + std::clamp(own.end, begin, end), scores + end, -kInfinity);

    Vec peaks = splat(peak_[r]);
    for (int64_t i = begin; i < end; i += kLanes) peaks = max(load(scores + i), peaks);
    return max_of(peaks);
  }

  // Turns one row's scores into softmax weights, and rescales its sums to its new peak.
  void weigh(int64_t r, float* scores, Range keys, float peak) {
    const Vec shrink = exp2_below_zero(splat(std::exchange(peak_[r], peak) - peak));
    float* sums = sums_ + r * head_size_;
    for (int64_t c = 0; c < head_size_; c += kLanes) store(sums + c, load(sums + c) * shrink);
    Vec total = total_[r] * shrink;
    for (int64_t i = keys.begin; i < keys.end; i += kLanes) {
      const Vec weight = exp2_below_zero(load(scores + i) - peak);
      store(scores + i, weight);
      total += weight;
    }
    total_[r] = total;
  }

  // sums += weights @ values, over these keys alone: the rest of a page may hold anything.
  template <bool Cold>
  void gather(Range rows, Range keys) {
    const Range strips = strips_of(keys);
    const int64_t stride = op_.value_cache.stride[2];
    for_each_tile<kTallRows>(
        rows.size(), head_size_ / kPanel, [&](auto shape, int64_t first) OCTAVO_NOINLINE {
          typename decltype(shape)::Type tile;
          float* sums = sums_ + rows.begin * head_size_ + first * kPanel;
          tile.read(sums, head_size_);
          for (int64_t s = strips.begin; s < strips.end; ++s) {
            const Range part = intersect(keys, {s * kStrip, (s + 1) * kStrip});
            const T* value = values_[s] + part.begin % kStrip * stride + first * kPanel;
            const T* ahead = values_[std::min(s + kAhead, strips.end - 1)] + first * kPanel;
            for (int64_t key = part.begin; key < part.end;
                 ++key, value += stride, ahead += stride) {
              if (Cold) fetch<tile.kPanels * kPanel>(ahead);
              tile.add(scores_[0] + key, kBlockKeys,
                       [&](int p, int lane) { return load(value + p * kPanel + lane); });
            }
          }
          tile.write(sums, head_size_);
        });
  }

  template <int Count>
  static OCTAVO_INLINE void fetch(const T* elements) {
    unroll<ceil_div(Count * sizeof(T), kCacheLine)>(
        [&](int line) { __builtin_prefetch(elements + line * kCacheLine / sizeof(T)); });
  }

  const Attention& op_;
  const int64_t head_size_, group_, first_token_, length_;
  const int32_t* pages_;
  const int64_t kv_head_, first_row_, rows_;

  int64_t base_;  // The current block's first key.
  const T* keys_[kBlockStrips];
  const T* values_[kBlockStrips];

  int64_t position_[kTaskRows];
  float peak_[kTaskRows];  // The largest score so far.
  Vec total_[kTaskRows];   // The sum of the weights so far, lane by lane.
  alignas(kCacheLine) float queries_[kTaskRows * kMaxHeadSize];
  alignas(kCacheLine) float sums_[kTaskRows * kMaxHeadSize];
  alignas(kCacheLine) float scores_[kTallRows][kBlockKeys];
};

}  // namespace

template <>
void kernel<kLevel>(const Attention& op, Thread& thread) {
  const int64_t kv_heads = op.key_cache.shape[1], group = op.query.shape[1] / kv_heads;
  const int64_t tokens = thread.tokens(op.query.shape[0]);
  const int64_t capacity = op.page_table.shape[1] * op.key_cache.shape[2];
  const int32_t* starts = op.query_starts.at<int32_t>();

  int64_t task = thread.claim(), passed = 0;
  for (int64_t s = 0; s < op.lengths.shape[0]; ++s) {
    const int64_t queries = int64_t{starts[s + 1]} - starts[s], length = *op.lengths.at<int32_t>(s);
    if (queries == 0) continue;
    if (queries < 0 || starts[s] < 0 || starts[s + 1] > tokens) {
      return thread.fail("query_starts must rise from zero to at most the number of tokens");
    }
    if (length < (op.causal ? queries : 1) || length > capacity) {
      return thread.fail("a length must cover its sequence's queries and fit its page table");
    }
    const int64_t rows = queries * group, parts = ceil_div(rows, kTaskRows);
    for (; task < passed + kv_heads * parts; task = thread.claim()) {
      // Late rows see the most keys, so they go first and the short tasks even out the end.
      const int64_t first = (parts - 1 - (task - passed) % parts) * kTaskRows;
      const Range part{first, std::min(first + kTaskRows, rows)};
      const bool ok = with_cache_type(op.key_cache.dtype, [&](auto type) {
        return Task<decltype(type)>(op, s, (task - passed) / parts, part).run();
      });
      if (!ok) return thread.fail("page_table names a page outside the cache");
    }
    passed += kv_heads * parts;
  }
}

}  // namespace octavo::cpu
