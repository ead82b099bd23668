// An indexer's scores, and the best of them: two launches for as many tokens as the workspace
// holds.
//
// In the first, a warp scores a span of one token's entries. Neighbouring warps take the same span
// for neighbouring tokens, so in prefill a key comes from memory once and then from the caches. In
// the second, a block finds a token's k-th score digit by digit, and lists the entries that reach
// it. No sum is split, so a token's choice does not depend on its batch.
#include "gpu/rows/entries.h"
#include "gpu/sampling/logits.h"

#if OCTAVO_PTX
#include "gpu/device/ptx.h"
#endif

namespace octavo::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kLeastSpan = 256;  // A shorter one would be mostly the loading of its query.

// Some of a step's tokens.
struct Wave {
  SelectEntries op;
  RowSource source;
  Runs runs;
  int first_token, tokens, spans;

  OCTAVO_DEVICE int seen(int position) const {
    return lesser<int64_t>(seen_at(source, position), op.workspace.shape[1]);
  }
};

// Some entries of one token. There are none if it keeps all that it sees.
struct Span {
  int token, sequence, begin, end;
  float* scores;

  static OCTAVO_DEVICE Span of(const Wave& wave, int task) {
    const int row = task % wave.tokens, index = task / wave.tokens, token = wave.first_token + row;
    const Run run = wave.runs.owner_of(token);
    const int seen = run.tokens ? wave.seen(run.position_of(token)) : 0;
    if (seen <= wave.op.top_k || index >= wave.spans) return {};
    const int size = ceil_div(ceil_div(seen, wave.spans), kLeastSpan) * kLeastSpan;
    return {token, run.sequence, index * size, lesser((index + 1) * size, seen),
            at<float>(wave.op.workspace, row)};
  }

  template <class T>
  OCTAVO_DEVICE float weight(const SelectEntries& op, int head) const {
    if (head >= op.query.shape[1]) return 0;
    return op.weights ? widen(at<T>(op.weights, token)[head]) : 1;
  }
};

// Unlike fmaxf, it keeps a NaN.
OCTAVO_DEVICE float relu(float x) { return x < 0 ? 0 : x; }

// A block takes a span, and a thread an entry.
template <class T>
__global__ void __launch_bounds__(kThreads, 4) score_entries_portable_kernel(const Wave wave) {
  constexpr int kHeads = 8;
  const SelectEntries& op = wave.op;
  const Span span = Span::of(wave, blockIdx.x);
  const int heads = op.query.shape[1], width = op.query.shape[2];
  for (int entry = span.begin + threadIdx.x; entry < span.end; entry += kThreads) {
    const char* row = row_in(op.keys, page_of(wave.source, span.sequence, entry), 0, entry);
    float score = 0;
    for (int first = 0; row && first < heads; first += kHeads) {
      float dots[kHeads] = {};
      for (int channel = 0; channel < width; channel += 8) {
        const Floats<8> key = load_channels<8>(row, op.keys.dtype, channel);
#pragma unroll
        for (int h = 0; h < kHeads; ++h) {
          const int head = lesser(first + h, heads - 1);
          const Floats<8> query = load<8>(at<T>(op.query, span.token, head) + channel);
#pragma unroll
          for (int i = 0; i < 8; ++i) dots[h] = fmaf(query[i], key[i], dots[h]);
        }
      }
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        score = fmaf(span.weight<T>(op, first + h), relu(dots[h]), score);
      }
    }
    span.scores[entry] = score;
  }
}

#if OCTAVO_PTX

// Heads are the rows of A, and stay in registers. Eight entries are the columns of B, and come
// straight from memory: a lane reads 8 neighbouring channels of every 32, of queries and keys
// alike, which only reorders the terms of a dot product.
template <class T, int kStrips, int kChunks>
OCTAVO_DEVICE void score_entries(const Wave& wave) {
  const SelectEntries& op = wave.op;
  const Span span = Span::of(wave, blockIdx.x * (kThreads / 32) + warp_index());
  if (span.begin >= span.end) return;
  const int group = lane_index() / 4, first_channel = lane_index() % 4 * 8;
  const int width = op.query.shape[2];
  const bool fp8 = size_of(op.keys.dtype) == 1;
  const auto read = [&](const void* row, int chunk, bool bytes) {
    const int channel = 32 * chunk + first_channel;
    if (!row || channel >= width) return Bytes16{};
    if (!bytes) return static_cast<const Bytes16*>(row)[channel / 8];
    const auto half = static_cast<const Pack<uint32_t, 2>*>(row)[channel / 8];
    return Bytes16{half[0], half[1], 0, 0};
  };

  uint32_t queries[kStrips][2 * kChunks][4];
  float weights[kStrips][2];
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    const int head = 8 * i + group;
    const T* row = head < op.query.shape[1] ? at<T>(op.query, span.token, head) : nullptr;
    weights[i / 2][i % 2] = span.weight<T>(op, head);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Bytes16 words = read(row, chunk, false);
#pragma unroll
      for (int w = 0; w < 4; ++w) queries[i / 2][2 * chunk + w / 2][w % 2 * 2 + i % 2] = words[w];
    }
  }

  // An entry's page is asked for two steps before its product, and its key one step before.
  const auto page_at = [&](int entry) {
    return entry < span.end ? page_of(wave.source, span.sequence, entry) : -1;
  };
  Bytes16 next[kChunks];
  int page = page_at(span.begin + group);
  const auto fetch = [&](int entry) {
    const char* row = row_in(op.keys, page, 0, entry);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) next[chunk] = read(row, chunk, fp8);
    page = page_at(entry + 8);
  };
  fetch(span.begin + group);
#pragma unroll 1
  for (int first = span.begin; first < span.end; first += 8) {
    Bytes16 keys[kChunks];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      keys[chunk] = next[chunk];
      if (!fp8) continue;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const auto channel = [&](int i) {
          const auto byte = static_cast<uint8_t>(next[chunk][w / 2] >> 8 * (w % 2 * 2 + i));
          return op.keys.dtype == DType::e4m3 ? widen(E4M3{byte}) : widen(E5M2{byte});
        };
        keys[chunk][w] = narrow_pair<T>(channel(0), channel(1));
      }
    }
    fetch(first + 8 + group);

    float dots[kStrips][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kChunks * kStrips; ++i) {
      const int strip = i % kStrips, k = i / kStrips;
      mma<T>(dots[strip], queries[strip][k], keys[k / 2][k % 2 * 2], keys[k / 2][k % 2 * 2 + 1]);
    }
    float pair[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * kStrips; ++i) {
      pair[i % 2] = fmaf(weights[i / 4][i / 2 % 2], relu(dots[i / 4][i % 4]), pair[i % 2]);
    }
    // Even groups go on with the first entry of the pair, and odd ones with the second.
    const bool odd = group % 2;
    float score = (odd ? pair[1] : pair[0]) + shuffle_xor(odd ? pair[0] : pair[1], 4);
    score += shuffle_xor(score, 8);
    score += shuffle_xor(score, 16);
    const int entry = first + lane_index() % 4 * 2 + group;
    if (group < 2 && entry < span.end) span.scores[entry] = score;
  }
}

template <class T, int kStrips, int kChunks>
__global__ void __launch_bounds__(kThreads) score_entries_mma_kernel(const Wave wave) {
  if constexpr (kHasMma) score_entries<T, kStrips, kChunks>(wave);
}

// False if a warp has no room for a token's queries.
template <int kStrips, int kChunks>
bool launch_if_it_fits(const Wave& wave, const Stream& stream) {
  const Tensor& query = wave.op.query;
  if (query.shape[1] > 16 * kStrips || query.shape[2] > 32 * kChunks) return false;
  const Grid grid{ceil_div(int64_t{wave.tokens} * wave.spans, kThreads / 32)};
  with_16_bit_type(query.dtype, [&](auto type) {
    launch(score_entries_mma_kernel<decltype(type), kStrips, kChunks>, {grid, kThreads}, stream,
           wave);
  });
  return true;
}

#endif

void launch_scores(const Wave& wave, const Stream& stream) {
#if OCTAVO_PTX
  if (stream.gpu.has_mma() && wave.op.query.dtype != DType::f32 &&
      (launch_if_it_fits<2, 4>(wave, stream) || launch_if_it_fits<4, 4>(wave, stream) ||
       launch_if_it_fits<1, 8>(wave, stream))) {
    return;
  }
#endif
  with_float_type(wave.op.query.dtype, [&](auto type) {
    launch(score_entries_portable_kernel<decltype(type)>,
           {{int64_t{wave.tokens} * wave.spans}, kThreads}, stream, wave);
  });
}

// A thread takes a few neighbouring entries at a time, so the block lists them in order.
OCTAVO_DEVICE void list_best(const Logits& scores, int top_k, int spread, int32_t* indices) {
  constexpr int kEach = 8;
  __shared__ int listed;
  const Ranked bound = scores.bound_of_top(top_k, 64);
  for (int base = 0, before = 0; base < scores.size; base += kEach * kRowThreads) {
    const int first = base + kEach * threadIdx.x;
    int kept = 0, count = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int entry = first + i;
      const bool keeps = entry < scores.size && !(Ranked::of(scores[entry], entry) < bound);
      kept |= keeps << i, count += keeps;
    }
    int place = before + block_sum_before(count);
    for (int i = 0; i < kEach; ++i) {
      if (!(kept >> i & 1)) continue;
      for (int t = 0; t < spread; ++t) indices[place * spread + t] = (first + i) * spread + t;
      ++place;
    }
    if (threadIdx.x == kRowThreads - 1) listed = place;
    __syncthreads();
    before = listed;
  }
}

__global__ void __launch_bounds__(kRowThreads, 1) keep_best_kernel(const Wave wave) {
  const SelectEntries& op = wave.op;
  const int token = wave.first_token + blockIdx.x, spread = op.spread(), top_k = op.top_k;
  const Run run = wave.runs.owner_of(token);
  if (!run.tokens) return;
  const int end = run.position_of(token) + 1, seen = wave.seen(end - 1);
  int32_t* indices = at<int32_t>(op.indices, token);
  if (seen > top_k) list_best({at<float>(op.workspace, blockIdx.x), seen}, top_k, spread, indices);

  const int chosen = lesser(seen, top_k) * spread;
  const int count = chosen + (op.tail ? end % static_cast<int>(op.ratio) : 0);
  for (int i = (seen > top_k ? chosen : 0) + threadIdx.x; i < op.width(); i += kRowThreads) {
    indices[i] = i < chosen ? i : i < count ? end - (count - i) : -1;
  }
  if (threadIdx.x == 0) *at<int32_t>(op.counts, token) = count;
}

void select_entries(const SelectEntries& op, const Stream& stream) {
  constexpr int kWantedWarps = 32,
                kLeastSpans = 16;  // For each processor; so that lengths even out.
  const int64_t tokens = op.query.shape[0], most = op.workspace.shape[1];
  if (tokens == 0 || op.lengths.shape[0] == 0) return;
  check_rows(op.source(), op.query);
  // Where no token can see more than it may keep, nothing is scored.
  const bool scores = most > op.top_k;
  const int64_t at_once = scores ? op.workspace.shape[0] : tokens;
  Wave wave{op, op.source(), Runs::of(op), 0, 0, 0};
  for (; wave.first_token < tokens; wave.first_token += wave.tokens) {
    wave.tokens = lesser(at_once, tokens - wave.first_token);
    const int wanted = greater(kWantedWarps * stream.gpu.processors / wave.tokens, kLeastSpans);
    wave.spans = lesser<int64_t>(wanted, ceil_div(most, kLeastSpan));
    if (scores) launch_scores(wave, stream);
    launch(keep_best_kernel, {{wave.tokens}, kRowThreads}, stream, wave);
  }
}

const Registration kSelectEntries(select_entries);

}  // namespace
}  // namespace octavo::gpu
