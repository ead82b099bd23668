#include "core/sparse_ops.h"

#include "core/check.h"

namespace octavo {
namespace {

void check_query(const Tensor& query, const Tensor& query_starts, const Tensor& lengths) {
  Expect("query", query).activations().shape({kAny, kAny, kAny}).dense_rows();
  const int64_t width = query.shape[2];
  require(query.shape[1] > 0, "the query must have a head");
  require(width > 0 && width <= kMaxRowWidth && width % kRowUnit == 0,
          "the width of a key must be a multiple of 16, up to 576");
  Expect("lengths", lengths).vector(DType::i32, kAny);
  Expect("query_starts", query_starts).vector(DType::i32, lengths.shape[0] + 1);
}

void check_source(const RowSource& source, const Tensor& query, int64_t sequences,
                  int64_t value_size) {
  const Tensor& keys = source.keys;
  Expect("keys", keys)
      .dtype({DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2})
      .shape({kAny, kAny, kAny, query.shape[2]})
      .dense_rows();
  require(keys.shape[1] > 0 && query.shape[1] % keys.shape[1] == 0,
          "the number of query heads must be a multiple of the number of KV heads");
  require(keys.shape[2] > 0, "a page must hold an entry");
  if (source.values) {
    Expect("values", source.values)
        .dtype(keys.dtype)
        .shape({keys.shape[0], keys.shape[1], keys.shape[2], value_size})
        .dense_rows();
  } else {
    require(value_size <= keys.shape[3], "values that are part of the keys cannot be wider");
  }
  if (source.scales) {
    Expect("scales", source.scales).dtype(DType::f32).shape({2, keys.shape[1]}).dense_rows();
    require(size_of(keys.dtype) == 1, "only an FP8 cache takes scales");
  }
  Expect("page_table", source.page_table).dtype(DType::i32).shape({sequences, kAny}).dense_rows();
  require(source.ratio > 0 && source.ratio <= 1 << 20, "ratio must be from 1 to 2^20");
  require(source.window >= 0, "window must be zero (none) or more");
  if (source.indices || source.counts) {
    Expect("indices", source.indices).dtype(DType::i32).shape({query.shape[0], kAny}).dense_rows();
    Expect("counts", source.counts).vector(DType::i32, query.shape[0]);
    require(source.window == 0, "a source has a window or a selection, not both");
  }
}

}  // namespace

void SelectEntries::check() const {
  check_query(query, query_starts, lengths);
  const int64_t tokens = query.shape[0];
  check_source(source(), query, lengths.shape[0], 0);
  require(keys.shape[1] == 1, "an indexer's keys have one head");
  if (weights) {
    Expect("weights", weights).dtype(query.dtype).shape({tokens, query.shape[1]}).dense_rows();
  }
  require(top_k > 0 && top_k <= 1 << 30, "top_k must be from 1 to 2^30");
  require(expand || !tail, "only a selection that is expanded to tokens can have a tail");
  Expect("indices", indices).dtype(DType::i32).shape({tokens, width()}).dense_rows();
  Expect("counts", counts).vector(DType::i32, tokens);
  if (query.device.kind == Device::gpu) {
    Expect("workspace", workspace).dtype(DType::f32).shape({kAny, kAny}).contiguous();
    require(workspace.shape[0] > 0 || tokens == 0, "the workspace must have a row");
  }
}

void AttendRows::check() const {
  check_query(query, query_starts, lengths);
  const int64_t tokens = query.shape[0], heads = query.shape[1];
  Expect("out", out).dtype(query.dtype).shape({tokens, heads, kAny}).dense_rows();
  const int64_t value_size = out.shape[2];
  require(value_size > 0 && value_size <= kMaxValueSize && value_size % kRowUnit == 0,
          "the size of a value must be a multiple of 16, up to 512");
  check_source(first(), query, lengths.shape[0], value_size);
  if (more_keys) {
    check_source(second(), query, lengths.shape[0], value_size);
    require(more_keys.dtype == keys.dtype && more_keys.shape[1] == keys.shape[1] &&
                bool{more_values} == bool{values},
            "two sources must agree in dtype, in KV heads, and in having values of their own");
  }
  if (sinks) Expect("sinks", sinks).vector(DType::f32, heads);
  require(max_queries >= 0, "max_queries must be zero (unknown) or more");
  if (workspace) {
    Expect("workspace", workspace)
        .dtype(DType::f32)
        .shape({tokens, heads, kAny, value_size + 4})
        .contiguous();
    require(workspace.shape[2] > 0, "the workspace must have room for a part");
  }
}

}  // namespace octavo
