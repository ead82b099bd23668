// An indexer's scores, and the best of them. See row_entries.h for the products.
//
// A thread holds the scores of one token at a time, as integers that order as the floats do. The
// k-th is found digit by digit, so the time is linear in the entries, and nothing is sorted.
#include "cpu/kernels/row_entries.h"

namespace octavo::cpu {
namespace {

constexpr int64_t kSpan = 8 * kChunk;  // The least that a thread takes of a shared token.

uint32_t rank_of(float score) {
  score = score == score ? score + 0.0f : kInfinity;  // The sum turns -0 into 0.
  const auto bits = load_bits<uint32_t>(&score);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// Writes ranks[i] for each of these entries.
void score(const SelectEntries& op, const Query& query, const Entries& entries, Range places,
           uint32_t* ranks, Thread& thread) {
  const int64_t heads = op.query.shape[1], width = op.query.shape[2];
  const int64_t lanes = round_up(heads, kPanel);
  float* chunk = scratch<float>(kChunkFloats + lanes * (width + 1));
  float *panels = chunk + kChunkFloats, *weights = panels + lanes * width;
  to_panels(op.query, query.token, {0, heads}, 1, panels);
  for (int64_t h = 0; h < lanes; ++h) {
    weights[h] = h >= heads ? 0 : op.weights ? *op.weights.at<float>(query.token, h) : 1;
  }
  for (int64_t first = places.begin; first < places.end; first += kChunk) {
    const int64_t rows = std::min(kChunk, places.end - first);
    if (!entries.widen({first, first + rows}, false, chunk)) return thread.fail(kBadEntry);
    alignas(kCacheLine) Dots dots;
    Vec sums[kChunk] = {};
    for_panels(lanes / kPanel, [&](int64_t panel, auto count) {
      multiply_rows<count>(chunk, rows, panels + panel * width * kPanel, width, dots);
      for (int lane = 0; lane < count * kPanel; lane += kLanes) {
        const Vec weight = load(weights + panel * kPanel + lane);
        for (int64_t i = 0; i < rows; ++i) {
          sums[i] = fma(weight, max(Vec{}, load(dots[i] + lane)), sums[i]);
        }
      }
    });
    for (int64_t i = 0; i < rows; ++i) ranks[first + i] = rank_of(sum_of(sums[i]));
  }
}

// The best k are all that lie above `rank`, and the first `ties` of those that equal it.
struct Threshold {
  uint32_t rank;
  int64_t ties;
};

Threshold threshold_of(const uint32_t* ranks, int64_t count, int64_t k) {
  constexpr int kDigitBits = 11;
  uint32_t prefix = 0;
  for (int unknown = 32; unknown > 0;) {
    const int bits = std::min(unknown, kDigitBits), shift = unknown -= bits;
    int32_t counts[1 << kDigitBits] = {};
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t digit = (ranks[i] ^ prefix) >> shift;
      if (digit >> bits == 0) ++counts[digit];
    }
    uint32_t digit = (1 << bits) - 1;
    while (counts[digit] < k) k -= counts[digit--];
    prefix |= digit << shift;
  }
  return {prefix, k};
}

// `ranks` are not read if the token sees no more entries than it may keep.
void write_best(const SelectEntries& op, const Query& query, int64_t seen, const uint32_t* ranks) {
  int32_t *const row = op.indices.at<int32_t>(query.token), *next = row;
  const bool all = seen <= op.top_k;
  auto [least, ties] = all ? Threshold{} : threshold_of(ranks, seen, op.top_k);
  for (int64_t entry = 0; entry < seen; ++entry) {
    if (all || ranks[entry] > least || (ranks[entry] == least && ties-- > 0)) {
      for (int64_t i = 0; i < op.spread(); ++i) *next++ = entry * op.spread() + i;
    }
  }
  const int64_t end = query.position + 1;
  for (int64_t token = end - end % op.ratio; op.tail && token < end; ++token) *next++ = token;
  *op.counts.at<int32_t>(query.token) = next - row;
  std::fill(next, row + op.width(), -1);
}

}  // namespace

template <>
void kernel<kLevel>(const SelectEntries& op, Thread& thread) {
  const std::vector<Query>& queries = queries_of(op, thread);
  const RowSource source = op.source();
  const int64_t tokens = queries.size();
  int64_t most = 0;
  for (const Query& query : queries) {
    const Entries entries(source, query, 0);
    if (entries.fault()) return thread.fail(entries.fault());
    most = std::max(most, entries.count());
  }

  if (thread.count() == 1 || tokens >= kEnoughTokens * thread.count() || most <= op.top_k) {
    uint32_t* ranks = scratch<uint32_t>(most);
    // Late tokens see the most, so they go first.
    for (int64_t task; (task = thread.claim()) < tokens;) {
      const Query& query = queries[tokens - 1 - task];
      const Entries entries(source, query, 0);
      const int64_t seen = entries.count();
      if (seen > op.top_k) score(op, query, entries, {0, seen}, ranks, thread);
      write_best(op, query, seen, ranks);
    }
    return;
  }

  const int64_t wave = std::clamp<int64_t>(kMostSharedBytes / (4 * most), 1, tokens);
  const int64_t span = round_up(ceil_div(most, kEnoughTokens * thread.count()), kSpan);
  const int64_t spans = ceil_div(most, span);
  auto* ranks = reinterpret_cast<uint32_t*>(thread.shared_buffer(4 * wave * most));
  for (int64_t first = 0; first < tokens; first += wave) {
    const int64_t count = std::min(wave, tokens - first);
    if (first) thread.barrier();
    for (int64_t task; (task = thread.claim()) < count * spans;) {
      const Query& query = queries[first + task / spans];
      const Entries entries(source, query, 0);
      const int64_t begin = task % spans * span, seen = entries.count();
      if (seen <= std::max(op.top_k, begin)) continue;
      const Range places{begin, std::min(begin + span, seen)};
      score(op, query, entries, places, ranks + task / spans * most, thread);
    }
    thread.barrier();
    for (int64_t task; (task = thread.claim()) < count;) {
      const Query& query = queries[first + task];
      write_best(op, query, Entries(source, query, 0).count(), ranks + task * most);
    }
  }
}

}  // namespace octavo::cpu
