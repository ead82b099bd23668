#include "core/attention_ops.h"

#include <string>

#include "core/check.h"

namespace octavo {
namespace {

void check_head_size(int64_t head_size) {
  static const std::string message = "the head size must be a multiple of " +
                                     std::to_string(kStrip) + ", up to " +
                                     std::to_string(kMaxHeadSize);
  require(head_size > 0 && head_size <= kMaxHeadSize && head_size % kStrip == 0, message.c_str());
}

void check_caches(const Tensor& keys, const Tensor& values, const Tensor& scales, int64_t kv_heads,
                  int64_t head_size) {
  Expect("key_cache", keys)
      .dtype({DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2})
      .shape({kAny, kv_heads, kAny, head_size})
      .dense_along(keys.device.kind == Device::cpu ? 2 : 3);
  Expect("value_cache", values).like(keys).dense_rows();
  if (scales)
    Expect("cache_scales", scales).dtype(DType::f32).shape({2, keys.shape[1]}).contiguous();
  require(keys.shape[2] > 0 && keys.shape[2] % kStrip == 0,
          "the page size must be a multiple of 16");
}

}  // namespace

void RotateAndCache::check() const {
  Expect("key", key).floating().shape({kAny, kAny, kAny}).dense_rows();
  const int64_t tokens = key.shape[0], head_size = key.shape[2];
  check_head_size(head_size);
  if (query) Expect("query", query).dtype(key.dtype).shape({tokens, kAny, head_size}).dense_rows();
  if (query_weight || key_weight) {
    Expect("query_weight", query_weight).vector(DType::f32, head_size);
    Expect("key_weight", key_weight).vector(DType::f32, head_size);
  }
  if (cos_sin) {
    Expect("positions", positions).vector(DType::i32, tokens);
    Expect("cos_sin", cos_sin).dtype(DType::f32).shape({kAny, kAny}).dense_rows();
    require(cos_sin.shape[1] % 2 == 0 && cos_sin.shape[1] <= head_size,
            "the width of cos_sin must be even and at most the head size");
  }
  if (key_cache || value_cache) {
    Expect("value", value).like(key).dense_rows();
    Expect("slots", slots).vector(DType::i32, tokens);
    check_caches(key_cache, value_cache, cache_scales, key.shape[1], head_size);
  }
}

void Attention::check() const {
  Expect("query", query).floating().shape({kAny, kAny, kAny}).dense_rows();
  Expect("out", out).like(query).dense_rows();
  check_head_size(query.shape[2]);
  check_caches(key_cache, value_cache, cache_scales, kAny, query.shape[2]);
  const int64_t heads = query.shape[1], kv_heads = key_cache.shape[1];
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0,
          "the number of query heads must be a multiple of the number of KV heads");
  Expect("page_table", page_table).dtype(DType::i32).shape({kAny, kAny}).dense_rows();
  Expect("query_starts", query_starts).vector(DType::i32, page_table.shape[0] + 1);
  Expect("lengths", lengths).vector(DType::i32, page_table.shape[0]);
  if (alibi_slopes) Expect("alibi_slopes", alibi_slopes).vector(DType::f32, heads);
  if (sinks) Expect("sinks", sinks).vector(DType::f32, heads);
  if (last_keys) Expect("last_keys", last_keys).vector(DType::i32, query.shape[0]);
  require(window >= 0, "window must be zero (none) or more");
  require(soft_cap >= 0, "soft_cap must be zero (none) or more");
  require(max_queries >= 0, "max_queries must be zero (unknown) or more");
  if (query.device.kind == Device::gpu) {
    Expect("workspace", workspace).dtype(DType::f32).shape({kAny, query.shape[2] + 4}).contiguous();
    Expect("tickets", tickets).vector(DType::i32, kAny);
  }
}

void CopyPages::check() const {
  Expect("target", target).shape({kAny, kAny, kAny}).dense_rows();
  Expect("source", source)
      .dtype(target.dtype)
      .shape({target.shape[0], kAny, target.shape[2]})
      .dense_rows();
  Expect("pairs", pairs).dtype(DType::i32).shape({kAny, 2}).contiguous();
}

}  // namespace octavo
