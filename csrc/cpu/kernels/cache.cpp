// Writing the KV cache: QK-norm, rotary and the write in one pass over each head, and page copies.
// A task is one KV head of one token with its share of the query heads, tokens innermost, so that
// two threads seldom write to the same line of a page.
#include "core/attention_ops.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/norm.h"
#include "cpu/simd/rotary.h"

namespace octavo::cpu {
namespace {

template <class T>
void transform(const RotateAndCache& op, T* head, const Tensor& weight, const float* cos_sin) {
  if (!weight && !cos_sin) return;
  const int64_t size = op.key.shape[2];
  float widened[kMaxHeadSize], *x = widened;
  if constexpr (std::is_same_v<T, float>) {
    x = head;
  } else {
    convert(x, head, size);
  }
  if (weight) normalize<float, float>(x, x, weight.at<float>(), nullptr, size, op.eps, false);
  if (cos_sin) rotate(x, cos_sin, op.cos_sin.shape[1] / 2, op.interleaved);
  if (x == widened) convert(head, x, size);
}

// Copies a value, as it is to be cached.
template <class T>
void read_value(const RotateAndCache& op, const T* given, float* value) {
  const int64_t size = op.key.shape[2];
  convert(value, given, size);
  if (!op.normalize_values) return;
  Vec squares{};
  for (int64_t c = 0; c < size; c += kLanes)
    squares = fma(load(value + c), load(value + c), squares);
  const float scale = 1 / std::sqrt(sum_of(squares) / size + op.eps);
  for (int64_t c = 0; c < size; c += kLanes) store(value + c, load(value + c) * scale);
}

template <class T, class C>
void write(const RotateAndCache& op, const T* given_key, const float* given_value, int64_t head,
           int64_t slot) {
  const int64_t size = op.key.shape[2], page_size = op.key_cache.shape[2];
  const int64_t page = slot / page_size, offset = slot % page_size;
  const auto fitted = [&](Vec x, int of) {
    if (op.cache_scales) x /= *op.cache_scales.at<float>(of, head);
    return min(splat(kLargest<C>), max(splat(-kLargest<C>), x));
  };
  C key[kMaxHeadSize], *value = op.value_cache.at<C>(page, head, offset);
  for (int64_t c = 0; c < size; c += kLanes) {
    const Vec k = load(given_key + c), v = load(given_value + c);
    store(key + c, fitted(v == v ? k : v, 0));
    store(value + c, fitted(v == v ? v : Vec{}, 1));
  }
  C* target = op.key_cache.at<C>(page, head, offset);
  for (int64_t c = 0, stride = op.key_cache.stride[3]; c < size; ++c) target[c * stride] = key[c];
}

template <class T>
void rotate_and_cache(const RotateAndCache& op, Thread& thread, int64_t token, int64_t kv_head) {
  const float* cos_sin = nullptr;
  if (op.cos_sin) {
    const int64_t position = *op.positions.at<int32_t>(token);
    if (position < 0 || position >= op.cos_sin.shape[0]) {
      return thread.fail("a position is outside the cos_sin table");
    }
    cos_sin = op.cos_sin.at<float>(position);
  }
  const Range heads = split(op.query ? op.query.shape[1] : 0, op.key.shape[1], kv_head);
  for (int64_t head = heads.begin; head < heads.end; ++head) {
    transform(op, op.query.at<T>(token, head), op.query_weight, cos_sin);
  }

  const int64_t slot = op.key_cache ? *op.slots.at<int32_t>(token) : -1;
  float value[kMaxHeadSize];  // Read first, since it may be the key.
  if (slot >= 0) read_value(op, op.value.at<T>(token, kv_head), value);
  T* key = op.key.at<T>(token, kv_head);
  transform(op, key, op.key_weight, cos_sin);
  if (slot < 0) return;
  if (slot >= op.key_cache.shape[0] * op.key_cache.shape[2]) {
    return thread.fail("a slot is outside the cache");
  }
  with_cache_type(op.key_cache.dtype,
                  [&](auto cached) { write<T, decltype(cached)>(op, key, value, kv_head, slot); });
}

}  // namespace

template <>
void kernel<kLevel>(const RotateAndCache& op, Thread& thread) {
  const int64_t tokens = thread.tokens(op.key.shape[0]);
  const Range tasks = thread.share(op.key.shape[1] * tokens);
  with_float_type(op.key.dtype, [&](auto type) {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      rotate_and_cache<decltype(type)>(op, thread, task % tokens, task / tokens);
    }
  });
}

template <>
void kernel<kLevel>(const CopyPages& op, Thread& thread) {
  const int64_t pairs = op.pairs.shape[0], bytes = op.target.shape[2] * size_of(op.target.dtype);
  const Range tasks = thread.share(op.target.shape[0] * pairs);
  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    const int32_t* pair = op.pairs.at<int32_t>(task % pairs);
    const int64_t plane = task / pairs, from = pair[0], to = pair[1];
    if (from < 0 || from >= op.source.shape[1] || to < 0 || to >= op.target.shape[1]) {
      return thread.fail("pairs names a page outside the cache");
    }
    std::memmove(op.target.at(plane, to), op.source.at(plane, from), bytes);
  }
}

}  // namespace octavo::cpu
