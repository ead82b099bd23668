// What a GPU's cache may hold: the activations' own type, or FP8 with scales.
#pragma once

#include "gpu/device/kernel.h"

namespace octavo::gpu {

template <class Op>
void check_cache_type(const Op& op, DType activations) {
  if (size_of(op.key_cache.dtype) == 1) return;
  require(op.key_cache.dtype == activations,
          "on a GPU, the cache must have the dtype of the activations, or be FP8");
  require(!op.cache_scales, "on a GPU, only an FP8 cache takes scales");
}

// Calls body(C{}) with the type of a cache for activations of type T.
template <class T, class Body>
void with_cache_type(const Tensor& cache, Body body) {
  if (cache.dtype == DType::e4m3) return body(E4M3{});
  cache.dtype == DType::e5m2 ? body(E5M2{}) : body(T{});
}

template <class Op>
OCTAVO_DEVICE float cache_scale(const Op& op, bool values, int kv_head) {
  return op.cache_scales ? *at<float>(op.cache_scales, int{values}, kv_head) : 1;
}

}  // namespace octavo::gpu
