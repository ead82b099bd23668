// The way into a library's attention, and the way out. Both only move memory: a thread has eight
// channels of one head of one token.
#include "core/prefill_ops.h"
#include "gpu/cache/types.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256, kPack = 8;

// This thread's place in a [tokens, heads, head_size] tensor. A token is a row of blocks.
struct Channels {
  int64_t token;
  int head, first;

  static Launch over(const Tensor& heads, std::initializer_list<Tensor> operands) {
    for (const Tensor& tensor : operands) {
      require(rows_aligned(tensor), "on a GPU, every head must start at a multiple of 16 bytes");
    }
    const int64_t packs = heads.shape[1] * heads.shape[2] / kPack;
    return {{heads.shape[0], ceil_div(packs, kThreads)}, threads_for(packs, kThreads)};
  }

  static OCTAVO_DEVICE Channels in(const Tensor& heads) {
    const int channel = (blockIdx.y * kThreads + threadIdx.x) * kPack, size = heads.shape[2];
    return {blockIdx.x, channel / size, channel % size};
  }

  template <class T>
  OCTAVO_DEVICE T* of(const Tensor& heads) const {
    return at<T>(heads, token, head) + first;
  }
};

template <class T, class Cached>
__global__ void __launch_bounds__(kThreads) gather_keys_kernel(const GatherKeys op) {
  const Channels own = Channels::in(op.keys);
  if (own.head >= op.keys.shape[1]) return;
  const int64_t token = op.first + own.token, page_size = op.key_cache.shape[2];
  const int page = token < op.length ? at<int32_t>(op.pages)[token / page_size] : -1;
  const auto copy = [&](const Tensor& target, const Tensor& cache, bool values) {
    Floats<kPack> x = {};
    if (in_range(page, cache.shape[0])) {
      x = load<kPack>(at<Cached>(cache, page, own.head, token % page_size) + own.first);
    }
    const float scale = cache_scale(op, values, own.head);
#pragma unroll
    for (int i = 0; i < kPack; ++i) x[i] *= scale;
    store(own.of<T>(target), x);
  };
  copy(op.keys, op.key_cache, false);
  copy(op.values, op.value_cache, true);
}

template <class T>
__global__ void __launch_bounds__(kThreads) merge_attention_kernel(const MergeAttention op) {
  const Channels own = Channels::in(op.part);
  if (own.head >= op.part.shape[1]) return;
  Floats<kPack> y = load<kPack>(own.of<T>(op.part));
  float lse = *at<float>(op.part_lse, own.token, own.head);
  if (op.rest_lse) {
    const float other = *at<float>(op.rest_lse, own.token, own.head), peak = fmaxf(lse, other);
    const float ours = fast_exp2(kLog2E * (lse - peak)),
                theirs = fast_exp2(kLog2E * (other - peak));
    const float total = ours + theirs, inverse = 1 / total;
    const Floats<kPack> rest =
        op.rest ? load_any<kPack>(op.rest, own.token, own.head, own.first) : Floats<kPack>{};
#pragma unroll
    for (int i = 0; i < kPack; ++i) y[i] = (ours * y[i] + theirs * rest[i]) * inverse;
    lse = peak + logf(total);
  }
  op.out.dtype == DType::f32 ? store(own.of<float>(op.out), y) : store(own.of<T>(op.out), y);
  if (op.out_lse && own.first == 0) *at<float>(op.out_lse, own.token, own.head) = lse;
}

void launch_gather_keys(const GatherKeys& op, const Stream& stream) {
  check_cache_type(op, op.keys.dtype);
  const Launch shape = Channels::over(op.keys, {op.keys, op.values, op.key_cache, op.value_cache});
  with_16_bit_type(op.keys.dtype, [&](auto type) {
    using T = decltype(type);
    with_cache_type<T>(op.key_cache, [&](auto cached) {
      launch(gather_keys_kernel<T, decltype(cached)>, shape, stream, op);
    });
  });
}

void launch_merge_attention(const MergeAttention& op, const Stream& stream) {
  const Launch shape = Channels::over(op.part, {op.out, op.part, op.rest});
  with_16_bit_type(op.part.dtype, [&](auto type) {
    launch(merge_attention_kernel<decltype(type)>, shape, stream, op);
  });
}

const Registration kGatherKeys(launch_gather_keys), kMergeAttention(launch_merge_attention);

}  // namespace
}  // namespace octavo::gpu
