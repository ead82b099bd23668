// The ops around a library's attention, which knows no pages and takes a part of the keys at a
// time.
#pragma once

#include "core/tensor.h"

namespace octavo {

// Copies one sequence's tokens from `first` on out of a GPU's cache, times its scales. Those from
// `length` on become zeros.
struct GatherKeys {
  Tensor keys;    // [tokens, kv_heads, head_size] float16 or bfloat16
  Tensor values;  // like keys
  Tensor key_cache;
  Tensor value_cache;
  Tensor cache_scales;  // [2, kv_heads] float32, optional
  Tensor pages;         // [max_pages] int32
  int64_t first, length;

  void check() const;
};

// Attention over two sets of keys, from the results for each and the log-sum-exps of their scores.
struct MergeAttention {
  Tensor out;       // [tokens, heads, head_size], of the part's dtype or float32
  Tensor out_lse;   // [tokens, heads] float32, optional
  Tensor part;      // like out, but float16 or bfloat16
  Tensor part_lse;  // like out_lse
  Tensor rest;      // like out, of any float type; optional: without it, zeros, as for a sink
  Tensor rest_lse;  // optional: without it, there are no other keys

  void check() const;
};

}  // namespace octavo
