// The ops that write and read the paged KV cache.
//
// Key and value caches are [pages, kv_heads, page_size, head_size] by shape; their strides are the
// backend's choice. Values always have the head innermost. So do keys on a GPU; on a CPU they have
// the page's tokens innermost, so that a vector holds one channel of neighbouring keys.
// Slot s is token s % page_size of page s / page_size.
//
// A cache holds x / scale, saturated, with the scales of its KV head. They matter to 8-bit floats.
#pragma once

#include "core/tensor.h"

namespace octavo {

constexpr int64_t kMaxHeadSize = 512;
constexpr int64_t kStrip = 16;  // Page sizes and head sizes are multiples of this.

// What a GPU that splits keys can use, for each of its processors: blocks enough that uneven
// sequences even out, and rows of the workspace for the tallest tiles that run at once.
constexpr int kSplitBlocks = 4, kSplitRows = 256;

// All that comes between the QKV projection and attention. Each part is optional: an RMSNorm of
// every query and key head, then rotary (both in place), then the write to the cache.
//
// Cached values are finite, since attention masks one by a weight of zero. An infinity saturates.
// A NaN becomes zero and moves to the key, where it reaches only the queries that see its token.
struct RotateAndCache {
  Tensor query;         // [tokens, heads, head_size], optional
  Tensor key;           // [tokens, kv_heads, head_size]
  Tensor value;         // like key, and may be it; only with a cache
  Tensor query_weight;  // [head_size] float32, optional
  Tensor key_weight;    // with query_weight
  float eps;
  Tensor positions;  // [tokens] int32; only with cos_sin
  Tensor cos_sin;    // [max_positions, rotary_size] float32: cosines, then sines; optional
  bool interleaved;  // Pairs are (2i, 2i + 1), not (i, i + rotary_size / 2).
  Tensor key_cache;  // optional
  Tensor value_cache;
  Tensor cache_scales;    // [2, kv_heads] float32, optional: of keys, then of values
  Tensor slots;           // [tokens] int32; a token with a negative slot is not written
  bool normalize_values;  // Values are cached after an RMSNorm that has no weight.

  void check() const;
};

// Attention of each sequence's newest tokens over its cached keys, their own included.
// Sequence s owns queries [query_starts[s], query_starts[s + 1]), which are the last of its
// lengths[s] tokens. It may own none, or unless `causal` more than it has keys, as in
// cross-attention. Rows of `out` that no sequence owns are left alone.
struct Attention {
  Tensor out;    // like query
  Tensor query;  // [tokens, heads, head_size]
  Tensor key_cache;
  Tensor value_cache;
  Tensor cache_scales;  // [2, kv_heads] float32, optional
  Tensor page_table;    // [sequences, max_pages] int32; entries behind the window are not read
  Tensor query_starts;  // [sequences + 1] int32
  Tensor lengths;       // [sequences] int32
  float scale;
  bool causal;
  int64_t window;       // A query sees only keys less than this far behind it; 0 for no window.
  float soft_cap;       // Scores become soft_cap * tanh(score / soft_cap); 0 for no cap.
  Tensor alibi_slopes;  // [heads] float32, optional: adds slope * (key - query position)
  Tensor sinks;         // [heads] float32, optional: one more score in the softmax, with no value
  // [tokens] int32, optional: under a causal mask, a query also sees the keys after its own up to
  // this one. No query may see further than the next one of its sequence does.
  Tensor last_keys;
  // Only a GPU reads the rest.
  int64_t max_queries;  // No sequence has more; 0 if unknown. A small bound saves a launch.
  // To split keys over several blocks. The larger they are, the further keys can be split.
  Tensor workspace;  // [any, head_size + 4] float32, contents ignored
  Tensor tickets;    // [any] int32: zeros, which the kernel leaves as zeros

  void check() const;
};

// target[:, t] = source[:, s] for each pair (s, t). No page may be both read and written.
struct CopyPages {
  Tensor target;  // [planes, pages, elements]
  Tensor source;  // [planes, any number of pages, elements]
  Tensor pairs;   // [count, 2] int32

  void check() const;
};

}  // namespace octavo
