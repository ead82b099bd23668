// QK-norm, rotary and the cache write, in one pass over the projections.
//
// Sixteen lanes take one head (query, key or value) of one token, in 16-byte packs. A channel's
// rotary partner may be any distance away, so the head passes through shared memory to meet it.
#include "core/attention_ops.h"
#include "gpu/cache/types.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 128, kLanes = 16, kHeads = kThreads / kLanes;
constexpr int kPacks = kMaxHeadSize / 8 / kLanes;  // The most that a lane holds.

// Saturates. The 8-bit types do so as they narrow.
template <class C>
OCTAVO_DEVICE void store_in_cache(C* target, Floats<8> x, [[maybe_unused]] float scale) {
  if constexpr (sizeof(C) == 1) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] /= scale;
  } else {
    constexpr float kLargest = std::is_same_v<C, Half>     ? 65504
                               : std::is_same_v<C, BFloat> ? 0x1.fep127f
                                                           : 0x1.fffffep127f;
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = fabsf(x[i]) > kLargest ? copysignf(kLargest, x[i]) : x[i];
  }
  store(target, x);
}

OCTAVO_DEVICE float rotated(const float* head, int channel, const float* cos_sin, int pairs,
                            bool interleaved) {
  const bool second = interleaved ? channel % 2 : channel >= pairs;
  const int pair = interleaved ? channel / 2 : channel - second * pairs;
  const float partner = head[interleaved ? channel ^ 1 : second ? pair : pair + pairs];
  return head[channel] * cos_sin[pair] + (second ? partner : -partner) * cos_sin[pairs + pair];
}

template <class T, class C>
__global__ void __launch_bounds__(kThreads) rotate_and_cache_kernel(const RotateAndCache op) {
  __shared__ Floats<kMaxHeadSize> staged[kHeads];
  const int64_t token = blockIdx.x;
  const int lane = threadIdx.x % kLanes, size = op.key.shape[2], kv_heads = op.key.shape[1];
  // Counted from the first key head: queries come before, and values after.
  const int head = static_cast<int>(blockIdx.y * kHeads + threadIdx.x / kLanes - op.query.shape[1]);
  const bool is_query = head < 0, is_value = head >= kv_heads;
  const bool exists = head < (op.key_cache ? 2 : 1) * kv_heads;
  T* data = is_query   ? at<T>(op.query, token, head + op.query.shape[1])
            : is_value ? at<T>(op.value, token, head - kv_heads)
                       : at<T>(op.key, token, head);
  const int position = op.cos_sin ? *at<int32_t>(op.positions, token) : -1;
  const int slot = op.key_cache && !is_query ? *at<int32_t>(op.slots, token) : -1;
  const bool normed = op.key_weight && !is_value;
  const bool turned = in_range(position, op.cos_sin.shape[0]) && !is_value;
  const auto for_own_packs = [&](auto body) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (const int channel = (p * kLanes + lane) * 8; exists && channel < size) body(p, channel);
    }
  };

  Floats<8> x[kPacks];
  float squares = 0;
  for_own_packs([&](int p, int channel) {
    x[p] = load<8>(data + channel);
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += x[p][i] * x[p][i];
  });
  if (op.key_weight) squares = warp_reduce(squares, Sum{}, kLanes);

  float* shared = staged[threadIdx.x / kLanes].element;
  for_own_packs([&](int p, int channel) {
    if (normed) {
      const float* weight = is_query ? at<float>(op.query_weight) : at<float>(op.key_weight);
      const float scale = rsqrtf(squares / size + op.eps);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[p][i] *= scale * weight[channel + i];
    }
    store(shared + channel, x[p]);
  });
  sync_warp();

  for_own_packs([&](int p, int channel) {
    const int pairs = turned ? op.cos_sin.shape[1] / 2 : 0;
    const float* cos_sin = at<float>(op.cos_sin, position);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (channel + i < 2 * pairs) {
        x[p][i] = rotated(shared, channel + i, cos_sin, pairs, op.interleaved);
      }
    }
    if (normed || turned) store(data + channel, x[p]);

    const int page_size = op.key_cache.shape[2];
    if (!in_range(slot, op.key_cache.shape[0] * page_size)) return;
    const int page = slot / page_size, row = slot % page_size;
    const int kv_head = is_value ? head - kv_heads : head;
    C* cached = is_value ? at<C>(op.value_cache, page, kv_head, row)
                         : at<C>(op.key_cache, page, kv_head, row);
    const Floats<8> value = load<8>(at<T>(op.value, token, kv_head) + channel);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (value[i] != value[i]) x[p][i] = is_value ? 0 : value[i];
    }
    store_in_cache(cached + channel, x[p], cache_scale(op, is_value, kv_head));
  });
}

void launch_rotate_and_cache(const RotateAndCache& op, const Stream& stream) {
  if (op.key_cache) check_cache_type(op, op.key.dtype);
  for (const Tensor& tensor : {op.query, op.key, op.value, op.key_cache, op.value_cache}) {
    require(rows_aligned(tensor), "on a GPU, every head must start at a multiple of 16 bytes");
  }
  const int64_t heads = op.query.shape[1] + op.key.shape[1] * (op.key_cache ? 2 : 1);
  with_float_type(op.key.dtype, [&](auto type) {
    const Launch shape{{op.key.shape[0], ceil_div(heads, kHeads)}, kThreads};
    using T = decltype(type);
    with_cache_type<T>(op.key_cache, [&](auto cached) {
      launch(rotate_and_cache_kernel<T, decltype(cached)>, shape, stream, op);
    });
  });
}

const Registration kRotateAndCache(launch_rotate_and_cache);

}  // namespace
}  // namespace octavo::gpu
