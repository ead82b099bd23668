// The ops that read a cache of rows: an indexer's choice of entries, and attention over them.
//
// A cache of rows is [pages, kv_heads, entries of a page, width], with the width innermost on every
// backend, so that an entry is one contiguous read. An entry stands for `ratio` tokens, and the
// token at position p sees the first (p + 1) / ratio. Rows that no token sees may hold anything.
//
// Sequences are as in Attention: sequence s owns queries [query_starts[s], query_starts[s + 1]),
// the last of its lengths[s] tokens. Rows of an output that no sequence owns are left alone.
#pragma once

#include "core/tensor.h"

namespace octavo {

constexpr int64_t kMaxRowWidth = 576, kMaxValueSize = 512;
constexpr int64_t kRowUnit = 16;  // Widths are multiples of this.

// Some of the arguments of an op: a cache of rows, and which of its entries a token reads.
struct RowSource {
  Tensor keys;        // A cache of rows.
  Tensor values;      // Another, optional: without it, they are the first channels of the keys.
  Tensor scales;      // [2, kv_heads] float32, optional: FP8 holds keys and values over these
  Tensor page_table;  // [sequences, max_pages] int32; pages behind the window are not read
  int64_t ratio;
  int64_t window;  // A token reads only the last so many of the entries that it sees; 0 for all.
  Tensor indices;  // [tokens, any] int32, optional: a token reads only these entries,
  Tensor counts;   // [tokens] int32: and only the first so many of them

  constexpr int64_t capacity() const { return page_table.shape[1] * keys.shape[2]; }
};

// For each token, the `top_k` entries that score highest among those that it sees, in ascending
// order. A score is the sum over heads of weight * max(query . key, 0). Of equal scores the earlier
// entry wins, and NaN counts as infinity. The rest of a row of `indices` becomes -1.
struct SelectEntries {
  Tensor indices;  // [tokens, width()] int32
  Tensor counts;   // [tokens] int32
  Tensor query;    // [tokens, heads, width]
  Tensor weights;  // [tokens, heads] of the query's dtype, optional: ones
  Tensor keys;     // A cache of rows, with one head.
  Tensor page_table;
  int64_t ratio;
  Tensor query_starts;  // [sequences + 1] int32
  Tensor lengths;       // [sequences] int32
  int64_t top_k;
  bool expand;  // Each entry is listed as its `ratio` tokens.
  bool tail;    // With `expand`: then come the tokens that no entry stands for yet.
  // Only a GPU reads this: [any, no fewer than a token sees] float32, contents ignored. It holds
  // the scores of as many tokens at a time as it has rows.
  Tensor workspace;

  constexpr int64_t spread() const { return expand ? ratio : 1; }
  constexpr int64_t width() const { return top_k * spread() + (tail ? ratio - 1 : 0); }
  RowSource source() const { return {keys, {}, {}, page_table, ratio, 0, {}, {}}; }

  void check() const;
};

// Attention of each token over the entries that it reads of one source or two, in one softmax.
// With one source and no selection, this is latent attention in its absorbed form. A token that
// reads nothing gets zeros.
struct AttendRows {
  Tensor out;    // [tokens, heads, value_size]
  Tensor query;  // [tokens, heads, width]
  // The fields of a RowSource.
  Tensor keys, values, scales, page_table;
  int64_t ratio, window;
  Tensor indices, counts;
  // Those of another, optional, whose rows have the same heads, widths and dtype.
  Tensor more_keys, more_values, more_scales, more_page_table;
  int64_t more_ratio, more_window;
  Tensor more_indices, more_counts;
  Tensor query_starts;  // [sequences + 1] int32
  Tensor lengths;       // [sequences] int32
  float scale;
  Tensor sinks;  // [heads] float32, optional: one more score in the softmax, with no value
  // Only a GPU reads the rest.
  int64_t max_queries;  // No sequence has more; 0 if unknown. It chooses the height of a tile.
  // [tokens, heads, parts, value_size + 4] float32, optional, contents ignored: room to split a
  // token's entries over up to `parts` blocks.
  Tensor workspace;

  RowSource first() const {
    return {keys, values, scales, page_table, ratio, window, indices, counts};
  }
  RowSource second() const {
    return {more_keys,  more_values, more_scales,  more_page_table,
            more_ratio, more_window, more_indices, more_counts};
  }

  void check() const;
};

}  // namespace octavo
