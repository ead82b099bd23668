#include "core/prefill_ops.h"

#include "core/check.h"

namespace octavo {
namespace {

void check_heads(const char* name, const Tensor& heads) {
  Expect(name, heads).dtype({DType::f16, DType::bf16}).shape({kAny, kAny, kAny}).dense_rows();
  require(heads.shape[2] % 8 == 0, "8 must divide the head size");
}

}  // namespace

void GatherKeys::check() const {
  check_heads("keys", keys);
  Expect("values", values).like(keys).dense_rows();
  Expect("key_cache", key_cache)
      .dtype({keys.dtype, DType::e4m3, DType::e5m2})
      .shape({kAny, keys.shape[1], kAny, keys.shape[2]})
      .dense_rows();
  Expect("value_cache", value_cache).like(key_cache).dense_rows();
  if (cache_scales) {
    Expect("cache_scales", cache_scales).dtype(DType::f32).shape({2, keys.shape[1]});
  }
  Expect("pages", pages).vector(DType::i32, kAny);
  require(first >= 0 && length <= pages.shape[0] * key_cache.shape[2],
          "the tokens must lie within the sequence's pages");
}

void MergeAttention::check() const {
  check_heads("part", part);
  const int64_t tokens = part.shape[0], heads = part.shape[1], size = part.shape[2];
  Expect("out", out).dtype({part.dtype, DType::f32}).shape({tokens, heads, size}).dense_rows();
  Expect("part_lse", part_lse).dtype(DType::f32).shape({tokens, heads});
  if (out_lse) Expect("out_lse", out_lse).like(part_lse);
  if (rest_lse || rest) Expect("rest_lse", rest_lse).like(part_lse);
  if (rest) Expect("rest", rest).floating().shape({tokens, heads, size}).dense_rows();
}

}  // namespace octavo
