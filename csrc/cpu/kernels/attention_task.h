// Attention for up to kTaskRows rows of one sequence that share a KV head.
//
// A row is one query head of one token, so a whole query group is served from one pass over its
// keys. Both products are register tiles: a strip of 16 keys is a panel for Q @ K, as keys are
// stored with tokens innermost, and 16 channels of the values are a panel for P @ V. Scores are in
// units of log 2, so that the softmax takes powers of two.
//
// Keys come in blocks at fixed absolute positions. Each block has a softmax of its own, and a row
// folds them in order. A masked key adds an exact zero. So a row's result does not depend on the
// rows beside it, on whether it came as prefill or as decode, or on which thread took which block.
#pragma once

#include <cmath>

#include "core/attention_ops.h"
#include "cpu/simd/dot_tile.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/math.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

static_assert(kStrip == kPanel);
constexpr int64_t kBlockKeys = 256;
constexpr int64_t kBlockStrips = kBlockKeys / kStrip;
constexpr int64_t kTaskRows = 48;
// While a block's keys are scored its values are prefetched, and while those are summed the next
// block's keys. A first block's keys come only this many strips ahead.
constexpr int64_t kAhead = 4;
constexpr int kToL1 = 3, kToL2 = 2;

// The whole strips, or blocks, that cover some keys.
inline Range covering(Range keys, int64_t size) {
  return {keys.begin / size, ceil_div(keys.end, size)};
}

// add_terms adds kTerms terms to each sum of a tile: left[i] * right(panel)[i * step]. Queries and
// softmax weights are Operands.
#if defined(__AVX512BF16__)

using Operand = BFloat;
constexpr int kTerms = 2;
template <class Shape>
using Sums = DotTile<BFloatDot, Shape::Type::kRows, Shape::Type::kPanels>;

template <class TileType, class Right>
inline OCTAVO_INLINE void add_terms(TileType& tile, const Operand* left, int64_t stride,
                                    Right right, int64_t step) {
  tile.add(left, stride, [&](int p) OCTAVO_INLINE {
    return (Pairs)(zero_extend(load_bits<Shorts>(right(p))) | (Words)load(right(p) + step));
  });
}

#else

using Operand = float;
constexpr int kTerms = 1;
template <class Shape>
using Sums = typename Shape::Type;

template <class TileType, class Right>
inline OCTAVO_INLINE void add_terms(TileType& tile, const Operand* left, int64_t stride,
                                    Right right, int64_t) {
  tile.add(left, stride, [&](int p, int lane) OCTAVO_INLINE { return load(right(p) + lane); });
}

#endif

// A row's attention over some of its keys: their largest score, the sum of their weights relative
// to that, and their values' weighted sum. A view of floats_for(head size) floats.
struct Partial {
  float* data;

  static constexpr int64_t floats_for(int64_t head_size) { return kPanel + head_size; }

  float& peak() const { return data[0]; }
  float& total() const { return data[1]; }
  float* sums() const { return data + kPanel; }

  void clear(int64_t head_size) const {
    peak() = std::numeric_limits<float>::lowest(), total() = 0;
    std::fill_n(sums(), head_size, 0.f);
  }

  void fold(Partial later, int64_t head_size) const {
    const float top = std::max(peak(), later.peak());
    const Vec own = exp2_below_zero(splat(std::exchange(peak(), top) - top));
    const Vec added = exp2_below_zero(splat(later.peak() - top));
    total() = total() * own[0] + later.total() * added[0];
    float *target = sums(), *source = later.sums();
    for (int64_t c = 0; c < head_size; c += kLanes) {
      store(target + c, fma(load(source + c), added, load(target + c) * own));
    }
  }
};

// Where a sequence's rows are, and which keys they see.
struct SequenceRows {
  const Attention& op;
  const int64_t sequence;
  const int64_t group = op.query.shape[1] / op.key_cache.shape[1];
  const int64_t first_token = *op.query_starts.at<int32_t>(sequence);
  const int64_t queries = *op.query_starts.at<int32_t>(sequence + 1) - first_token;
  const int64_t length = *op.lengths.at<int32_t>(sequence);

  int64_t count() const { return queries * group; }  // For each KV head.

  // One past the last key that the token at this position sees.
  int64_t end_for(int64_t position) const {
    if (!op.causal) return length;
    if (!op.last_keys) return position + 1;
    const int64_t last = *op.last_keys.at<int32_t>(first_token + position - (length - queries));
    return std::clamp(last, position, length - 1) + 1;
  }

  // The keys that at least one token from the first position to the last sees.
  Range visible(int64_t first, int64_t last) const {
    return {op.window ? std::max<int64_t>(first - op.window + 1, 0) : 0, end_for(last)};
  }

  Range blocks() const { return covering(visible(length - queries, length - 1), kBlockKeys); }
};

template <class T>
class Task {
 public:
  Task(const SequenceRows& sequence, int64_t kv_head, Range rows)
      : op_(sequence.op),
        sequence_(sequence),
        head_size_(op_.query.shape[2]),
        floats_(Partial::floats_for(head_size_)),
        kv_head_(kv_head),
        first_row_(rows.begin),
        rows_(rows.size()) {
    for (int64_t r = 0; r < rows_; ++r) {
      position_[r] = sequence.length - sequence.queries + (first_row_ + r) / sequence.group;
    }
  }

  // Writes the rows' outputs. False if the page table names a page that does not exist.
  bool run() {
    alignas(kCacheLine) float whole[kTaskRows * kMostFloats], part[kTallRows * kMostFloats];
    load_queries();
    for (int64_t r = 0; r < rows_; ++r) at(whole, r).clear(head_size_);
    const Range blocks = covering(visible({0, rows_}), kBlockKeys);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const bool found = for_each_tile_of({block, blocks.end}, [&](Range rows, Range keys) {
        attend(rows, keys, part);
        for (int64_t r = 0; r < rows.size(); ++r) {
          at(whole, rows.begin + r).fold(at(part, r), head_size_);
        }
      });
      if (!found) return false;
    }
    for (int64_t r = 0; r < rows_; ++r) write(r, at(whole, r));
    return true;
  }

  // The first half of `run`, for some of the blocks: writes their Partials, [blocks, rows].
  bool run_blocks(Range blocks, float* partials) {
    load_queries();
    for (int64_t block = blocks.begin; block < blocks.end; ++block, partials += rows_ * floats_) {
      for (int64_t r = 0; r < rows_; ++r) at(partials, r).clear(head_size_);
      const bool found = for_each_tile_of({block, blocks.end}, [&](Range rows, Range keys) {
        attend(rows, keys, at(partials, rows.begin).data);
      });
      if (!found) return false;
    }
    return true;
  }

  // The second half, for one row.
  void fold_blocks(int64_t r, int64_t blocks, float* partials) const {
    alignas(kCacheLine) float floats[kMostFloats];
    const Partial whole{floats};
    whole.clear(head_size_);
    for (int64_t b = 0; b < blocks; ++b) whole.fold(at(partials, b * rows_ + r), head_size_);
    write(r, whole);
  }

 private:
  static constexpr int64_t kMostFloats = Partial::floats_for(kMaxHeadSize);
  // Not a power of two, which would put a tile's rows in the same sets of the L1 cache.
  static constexpr int64_t kQueryStride = kMaxHeadSize + kCacheLine / sizeof(Operand);
  static constexpr int64_t kWeightStride = kBlockKeys * sizeof(float) / sizeof(Operand);

  int64_t token(int64_t r) const {
    return sequence_.first_token + (first_row_ + r) / sequence_.group;
  }
  int64_t head(int64_t r) const {
    return kv_head_ * sequence_.group + (first_row_ + r) % sequence_.group;
  }
  Partial at(float* partials, int64_t index) const { return {partials + index * floats_}; }

  // The keys that at least one of these rows sees.
  Range visible(Range rows) const {
    return sequence_.visible(position_[rows.begin], position_[rows.end - 1]);
  }

  // Makes the first of these blocks the current one, and calls body(rows, keys) for each tile that
  // sees any of it.
  template <class Body>
  bool for_each_tile_of(Range blocks, Body body) {
    base_ = blocks.begin * kBlockKeys;
    const Range keys = visible({0, rows_});
    if (!locate(in_block(keys), std::min(keys.end, blocks.end * kBlockKeys))) return false;
    const int64_t tiles = ceil_div(rows_, kTallRows);
    for (int64_t t = 0; t < tiles; ++t) {
      const Range rows = split(rows_, tiles, t), seen = in_block(visible(rows));
      if (seen.size() > 0) body(rows, seen);
    }
    return true;
  }

  // Those of `keys` that lie in the current block, counted from its start.
  Range in_block(Range keys) const {
    return intersect({keys.begin - base_, keys.end - base_}, {0, kBlockKeys});
  }

  // What loaded keys (0) or values (1) are short of. It goes into the queries or the output.
  float cache_scale(int of) const {
    return kLoadScale<T> * (op_.cache_scales ? *op_.cache_scales.at<float>(of, kv_head_) : 1);
  }

  void load_queries() {
    const float scale = op_.scale * kLog2E * cache_scale(0);
    with_float_type(op_.query.dtype, [&](auto type) {
      for (int64_t r = 0; r < rows_; ++r) {
        const auto* query = op_.query.at<decltype(type)>(token(r), head(r));
        for (int64_t c = 0; c < head_size_; c += kLanes) {
          store(queries_ + r * kQueryStride + c, load(query + c) * scale);
        }
      }
    });
  }

  void write(int64_t r, Partial whole) const {
    float total = whole.total();
    if (op_.sinks) total += std::exp2(*op_.sinks.at<float>(head(r)) * kLog2E - whole.peak());
    const float inverse = cache_scale(1) / total;
    with_float_type(op_.out.dtype, [&](auto type) {
      auto* out = op_.out.at<decltype(type)>(token(r), head(r));
      for (int64_t c = 0; c < head_size_; c += kLanes) {
        store(out + c, load(whole.sums() + c) * inverse);
      }
    });
  }

  // Looks up the strips of the current block in the page table, and the next block's up to `end`.
  bool locate(Range keys, int64_t end) {
    const int64_t page_size = op_.key_cache.shape[2];
    const int32_t* pages = op_.page_table.at<int32_t>(sequence_.sequence);
    const auto strip_at = [&](const Tensor& cache, int64_t key) -> const T* {
      const int64_t page = pages[key / page_size];
      return page < 0 || page >= cache.shape[0] ? nullptr
                                                : cache.at<T>(page, kv_head_, key % page_size);
    };
    const Range strips = covering(keys, kStrip);
    for (int64_t s = strips.begin; s < strips.end; ++s) {
      const int64_t key = base_ + s * kStrip, next = key + kBlockKeys;
      keys_[s] = strip_at(op_.key_cache, key), values_[s] = strip_at(op_.value_cache, key);
      if (!keys_[s]) return false;
      const T* later = next < end ? strip_at(op_.key_cache, next) : nullptr;
      next_keys_[s] = later ? later : keys_[s];
    }
    return true;
  }

  // Writes a Partial for each of a tile's rows. The block's first tile is the one that finds its
  // keys and values cold, and prefetches them.
  void attend(Range rows, Range keys, float* partials) {
    rows.begin ? score<false>(rows, keys) : score<true>(rows, keys);
    const Range padded{keys.begin / kLanes * kLanes, round_up(keys.end, kLanes)};
    for (int64_t r = 0; r < rows.size(); ++r) {
      at(partials, r).peak() = bias(rows.begin + r, scores_[r], padded);
    }
    for (int64_t r = 0; r < rows.size(); ++r) {
      at(partials, r).total() = weigh(scores_[r], padded, at(partials, r).peak());
    }
    float* sums = at(partials, 0).sums();
    rows.begin ? gather<false>(rows, keys, sums) : gather<true>(rows, keys, sums);
  }

  // scores = queries @ keys.
  template <bool Cold>
  void score(Range rows, Range keys) {
    const Range strips = covering(keys, kStrip);
    for_each_tile<kTallRows>(rows.size(), strips.size(), [&](auto shape, int64_t first) {
      score_tile<Sums<decltype(shape)>, Cold>(rows.begin, strips, strips.begin + first);
    });
  }

  template <class TileType, bool Cold>
  OCTAVO_NOINLINE void score_tile(int64_t row, Range strips, int64_t first) {
    // How many channels one turn takes: if cold, whole lines to prefetch.
    constexpr int kChannels = Cold ? std::max<int>(kCacheLine / sizeof(T) / kStrip, 2) : kTerms;
    constexpr int kPanels = TileType::kPanels;
    const T *own[kPanels], *ahead[kPanels], *values[kPanels];
    unroll<kPanels>([&](int p) {
      own[p] = keys_[first + p], values[p] = values_[first + p];
      ahead[p] = keys_[std::min(first + p + kAhead, strips.end - 1)];
    });
    const int64_t stride = op_.key_cache.stride[3];
    const Operand *queries = queries_ + row * kQueryStride, *end = queries + head_size_;
    TileType tile;
    for (int64_t offset = 0, fetched = 0; queries != end; fetched += kChannels * kStrip) {
      unroll<kPanels>([&](int p) OCTAVO_INLINE {
        if (!Cold) return;
        fetch<kChannels * kStrip, kToL1>(ahead[p] + offset);
        fetch<kChannels * kStrip, kToL2>(values[p] + fetched);
      });
      unroll<kChannels / kTerms>([&](int) OCTAVO_INLINE {
        add_terms(tile, queries, kQueryStride, [&](int p) { return own[p] + offset; }, stride);
        queries += kTerms, offset += kTerms * stride;
      });
    }
    tile.write(scores_[0] + first * kStrip, kBlockKeys);
  }

  // Caps, biases and masks one row's scores. Returns the largest.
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

    Vec peaks = splat(std::numeric_limits<float>::lowest());
    for (int64_t i = begin; i < end; i += kLanes) peaks = max(load(scores + i), peaks);
    return max_of(peaks);
  }

  // Turns one row's scores into softmax weights, which are Operands, in place. Returns their sum.
  static float weigh(float* scores, Range keys, float peak) {
    Operand* weights = reinterpret_cast<Operand*>(scores);
    Vec total{};
    for (int64_t i = keys.begin; i < keys.end; i += kLanes) {
      store(weights + i, exp2_below_zero(load(scores + i) - peak));
      total += load(weights + i);
    }
    return sum_of(total);
  }

  // sums = weights @ values.
  template <bool Cold>
  void gather(Range rows, Range keys, float* sums) const {
    for_each_tile<kTallRows>(rows.size(), head_size_ / kPanel, [&](auto shape, int64_t first) {
      gather_tile<Sums<decltype(shape)>, Cold>(keys, first * kPanel, sums);
    });
  }

  // It reads these keys' values alone, since the rest of a page may hold anything. A term that lies
  // outside them has a weight of zero, and takes its neighbour's value.
  template <class TileType, bool Cold>
  OCTAVO_NOINLINE void gather_tile(Range keys, int64_t channel, float* sums) const {
    const Range strips = covering(keys, kStrip);
    const int64_t stride = op_.value_cache.stride[2], key_stride = op_.key_cache.stride[3];
    TileType tile;
    for (int64_t s = strips.begin; s < strips.end; ++s) {
      const Range part = intersect(keys, {s * kStrip, (s + 1) * kStrip});
      const Operand* weights = reinterpret_cast<const Operand*>(scores_) + part.begin;
      const T* value = values_[s] + part.begin % kStrip * stride + channel;
      const T* ahead = next_keys_[s] + channel * key_stride;
      const auto add = [&](int keys_present, int missing_before = 0) OCTAVO_INLINE {
        for (int i = 0; Cold && i < keys_present; ++i, ahead += TileType::kPanels * key_stride) {
          fetch<TileType::kPanels * kStrip, kToL2>(ahead);
        }
        const auto values = [&](int p) { return value + p * kPanel; };
        add_terms(tile, weights - missing_before, kWeightStride, values,
                  (keys_present - 1) * stride);
        weights += keys_present, value += keys_present * stride;
      };
      const Operand* end = weights + part.size();
      if (kTerms == 2 && part.begin % 2) add(1, 1);
      while (weights + kTerms <= end) add(kTerms);
      if (kTerms == 2 && weights < end) add(1);
    }
    tile.write(sums + channel, floats_);
  }

  // GCC takes a function that only prefetches for one that does nothing, unless it is inlined.
  template <int Count, int Locality>
  static OCTAVO_INLINE void fetch(const T* elements) {
    unroll<ceil_div(Count * sizeof(T), kCacheLine)>([&](int line) OCTAVO_INLINE {
      __builtin_prefetch(elements + line * kCacheLine / sizeof(T), 0, Locality);
    });
  }

  const Attention& op_;
  const SequenceRows& sequence_;
  const int64_t head_size_, floats_, kv_head_, first_row_, rows_;

  int64_t base_;  // The current block's first key.
  const T *keys_[kBlockStrips], *values_[kBlockStrips], *next_keys_[kBlockStrips];

  int64_t position_[kTaskRows];
  alignas(kCacheLine) Operand queries_[kTaskRows * kQueryStride];
  alignas(kCacheLine) float scores_[kTallRows][kBlockKeys];
};

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
