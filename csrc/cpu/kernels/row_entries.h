// What the indexer and attention over rows have in common: which entries a token reads, and their
// dot products with its heads.
//
// Neighbouring tokens read different entries, so a task is one token. Its heads are the lanes of a
// register tile, 16 to a panel, and entries are the tile's rows. A chunk of entries is widened to
// float32 once, and then serves every head. No sum depends on any other token, or on the threads.
#pragma once

#include <vector>

#include "core/sparse_ops.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/tile.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

constexpr int kRowsAtOnce = std::min(12, kAccumulators / kPanelVecs);
constexpr int kPanelsAtOnce = kAccumulators / (kRowsAtOnce * kPanelVecs);

constexpr int64_t kChunk = 48;  // Entries.
static_assert(kChunk % kRowsAtOnce == 0);
// Of a widened chunk. A tile may read a little beyond a row's end, or below a chunk's last row.
constexpr int64_t kChunkStride = odd_lines((kMaxRowWidth + kRowUnit) * 4) / 4;
constexpr int64_t kChunkFloats = kChunk * kChunkStride;

// With fewer tokens than this for each thread, threads share the entries of a token.
constexpr int64_t kEnoughTokens = 4;
// The memory for what they then hand to each other. More tokens than fit in it take turns.
constexpr int64_t kMostSharedBytes = 64 << 20;

constexpr const char* kBadEntry =
    "an index names an entry that its token does not see, or page_table a page outside the cache";

struct Query {
  int64_t token, sequence, position;
};

// The tokens that a sequence owns. There are none if a number is out of bounds, which fails the op.
template <class Op>
const std::vector<Query>& queries_of(const Op& op, Thread& thread) {
  static thread_local std::vector<Query> queries;
  queries.clear();
  const int32_t* starts = op.query_starts.template at<int32_t>();
  for (int64_t s = 0; s < op.lengths.shape[0]; ++s) {
    const int64_t begin = starts[s], end = starts[s + 1];
    if (begin == end) continue;
    const int64_t first = *op.lengths.template at<int32_t>(s) - (end - begin);
    if (begin < 0 || end < begin || end > thread.tokens(op.query.shape[0]) || first < 0) {
      thread.fail("query_starts must ascend within the tokens, and lengths must cover the queries");
      queries.clear();
      break;
    }
    for (int64_t t = begin; t < end; ++t) queries.push_back({t, s, first + t - begin});
  }
  return queries;
}

// The entries of one source that a token reads, in order.
class Entries {
 public:
  Entries(const RowSource& source, const Query& query, int64_t kv_head)
      : source_(source), kv_head_(kv_head) {
    if (!source.keys) return;
    pages_ = source.page_table.at<int32_t>(query.sequence);
    seen_ = std::min((query.position + 1) / source.ratio, source.capacity() + 1);
    if (source.indices) {
      indices_ = source.indices.at<int32_t>(query.token);
      count_ = *source.counts.at<int32_t>(query.token);
      sound_ = count_ >= 0 && count_ <= source.indices.shape[1];
    } else {
      count_ = source.window ? std::min(seen_, source.window) : seen_;
    }
    sound_ = sound_ && seen_ <= source.capacity();
    if (!sound_) count_ = 0;
  }

  int64_t count() const { return count_; }

  const char* fault() const {
    return sound_ ? nullptr : "a length must fit its page table, and a count its row of indices";
  }

  // Writes the keys, or the values, of some of them as rows of a chunk. False if one is missing.
  bool widen(Range places, bool values, float* chunk) const {
    const Tensor& cache = values ? source_.values : source_.keys;
    const float scale = source_.scales ? *source_.scales.at<float>(int{values}, kv_head_) : 1;
    const int64_t width = cache.shape[3], bytes = width * size_of(cache.dtype);
    const char* rows[kChunk];
    // Selected rows lie anywhere, so all are asked for before the first is needed.
    for (int64_t i = 0; i < places.size(); ++i) {
      if (!(rows[i] = find(cache, places.begin + i))) return false;
      for (int64_t b = 0; b < bytes; b += kCacheLine) __builtin_prefetch(rows[i] + b, 0, 2);
    }
    with_cache_type(cache.dtype, [&](auto type) {
      using T = decltype(type);
      for (int64_t i = 0; i < places.size(); ++i, chunk += kChunkStride) {
        const T* row = reinterpret_cast<const T*>(rows[i]);
        for (int64_t c = 0; c < width; c += kLanes) {
          store(chunk + c, load(row + c) * (kLoadScale<T> * scale));
        }
      }
    });
    return true;
  }

 private:
  const char* find(const Tensor& cache, int64_t place) const {
    const int64_t entry = indices_ ? indices_[place] : seen_ - count_ + place;
    if (entry < 0 || entry >= seen_) return nullptr;
    const uint32_t each = cache.shape[2], number = entry;  // A division of 32 bits is faster.
    const int64_t page = pages_[number / each];
    return page < 0 || page >= cache.shape[0] ? nullptr : cache.at(page, kv_head_, number % each);
  }

  const RowSource& source_;
  const int64_t kv_head_;
  const int32_t *pages_ = nullptr, *indices_ = nullptr;
  int64_t seen_ = 0, count_ = 0;
  bool sound_ = true;
};

// Writes some heads of a token as [panels, width, kPanel], times `scale`. Spare lanes get zeros.
inline void to_panels(const Tensor& query, int64_t token, Range heads, float scale, float* panels) {
  const int64_t width = query.shape[2];
  for (int64_t h = 0; h < round_up(heads.size(), kPanel); ++h) {
    const float* head = h < heads.size() ? query.at<float>(token, heads.begin + h) : nullptr;
    float* lane = panels + h / kPanel * width * kPanel + h % kPanel;
    for (int64_t c = 0; c < width; ++c) lane[c * kPanel] = head ? head[c] * scale : 0;
  }
}

// Calls body(first, count) for runs of panels that fill a tile, with `count` a constant.
template <class Body>
inline void for_panels(int64_t panels, Body body) {
  for (int64_t first = 0; first < panels; first += kPanelsAtOnce) {
    with_constant<kPanelsAtOnce>(panels - first, [&](auto count) { body(first, count); });
  }
}

// A number for each entry of a chunk, and each head of a run of panels.
using Dots = float[kChunk][kPanelsAtOnce * kPanel];

// dots[i] = row i of a chunk . each head of some panels.
template <int Panels>
OCTAVO_NOINLINE void multiply_rows(const float* chunk, int64_t rows, const float* panels,
                                   int64_t width, Dots& dots) {
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    const float *keys = chunk + first * kChunkStride, *heads = panels;
    Tile<kRowsAtOnce, Panels> tile;
#pragma GCC unroll 4
    for (int64_t c = 0; c < width; ++c, heads += kPanel) {
      tile.add(keys + c, kChunkStride, [&](int p, int lane) OCTAVO_INLINE {
        return load(heads + p * width * kPanel + lane);
      });
    }
    tile.write(dots[first], kPanelsAtOnce * kPanel);
  }
}

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
