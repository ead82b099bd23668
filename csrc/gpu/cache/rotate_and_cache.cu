// QK-norm, rotary and the cache write, in one pass over the projections.
//
// Sixteen lanes take one query head of one token, or its key and value of one KV head, in 16-byte
// packs. A channel's rotary partner may be any distance away, so the head passes through shared
// memory to meet it.
#include "core/attention_ops.h"
#include "gpu/cache/rows.h"
#include "gpu/cache/types.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 128, kLanes = 16, kHeads = kThreads / kLanes;
constexpr int kPacks = kMaxHeadSize / 8 / kLanes;  // The most that a lane holds.

template <class T, class C>
__global__ void __launch_bounds__(kThreads) rotate_and_cache_kernel(const RotateAndCache op) {
  __shared__ Floats<kMaxHeadSize> staged[kHeads];
  const int64_t token = blockIdx.x;
  const int lane = threadIdx.x % kLanes, size = op.key.shape[2], kv_heads = op.key.shape[1];
  // Counted from the first KV head: queries come before.
  const int head = static_cast<int>(blockIdx.y * kHeads + threadIdx.x / kLanes - op.query.shape[1]);
  const bool is_query = head < 0, exists = head < kv_heads;
  T* data =
      is_query ? at<T>(op.query, token, head + op.query.shape[1]) : at<T>(op.key, token, head);
  const int position = op.cos_sin ? *at<int32_t>(op.positions, token) : -1;
  const int slot = op.key_cache && !is_query ? *at<int32_t>(op.slots, token) : -1;
  const int page_size = op.key_cache.shape[2];
  const bool cached = in_range(slot, op.key_cache.shape[0] * page_size);
  const bool turned = in_range(position, op.cos_sin.shape[0]);

  Floats<8> x[kPacks];
  const auto for_own_packs = [&](bool wanted, auto body) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const int channel = (p * kLanes + lane) * 8;
      if (wanted && exists && channel < size) body(p, channel);
    }
  };
  // Reads a head into `x`, and returns the factor of its norm. Every lane of the warp calls it.
  const auto read = [&](bool wanted, const T* source, bool normed) {
    float squares = 0;
    for_own_packs(wanted, [&](int p, int channel) {
      x[p] = load<8>(source + channel);
#pragma unroll
      for (int i = 0; i < 8; ++i) squares += x[p][i] * x[p][i];
    });
    return normed ? rsqrtf(warp_reduce(squares, Sum{}, kLanes) / size + op.eps) : 1;
  };
  const auto write = [&](bool values, int p, int channel) {
    C* row =
        at<C>(values ? op.value_cache : op.key_cache, slot / page_size, head, slot % page_size);
    store_in_cache(row + channel, x[p], cache_scale(op, values, head));
  };

  // The value goes first, since it may be the key.
  static_assert(8 * kPacks <= 32);
  uint32_t nans = 0;
  const float value_factor = read(cached, at<T>(op.value, token, head), op.normalize_values);
  for_own_packs(cached, [&](int p, int channel) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      x[p][i] *= value_factor;
      if (x[p][i] != x[p][i]) x[p][i] = 0, nans |= 1u << (8 * p + i);
    }
    write(true, p, channel);
  });

  const bool normed = static_cast<bool>(op.key_weight);
  const float factor = read(true, data, normed);
  float* shared = staged[threadIdx.x / kLanes].element;
  for_own_packs(true, [&](int p, int channel) {
    if (normed) {
      const float* weight = is_query ? at<float>(op.query_weight) : at<float>(op.key_weight);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[p][i] *= factor * weight[channel + i];
    }
    store(shared + channel, x[p]);
  });
  sync_warp();

  for_own_packs(true, [&](int p, int channel) {
    const int pairs = turned ? op.cos_sin.shape[1] / 2 : 0;
    const float* cos_sin = at<float>(op.cos_sin, position);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (channel + i < 2 * pairs) {
        x[p][i] = rotated(shared, channel + i, cos_sin, pairs, op.interleaved);
      }
    }
    if (normed || turned) store(data + channel, x[p]);
    if (!cached) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (nans >> (8 * p + i) & 1) x[p][i] = bit_cast<float>(0x7FC00000);
    }
    write(false, p, channel);
  });
}

void launch_rotate_and_cache(const RotateAndCache& op, const Stream& stream) {
  if (op.key_cache) check_cache_type(op, op.key.dtype);
  for (const Tensor& tensor : {op.query, op.key, op.value, op.key_cache, op.value_cache}) {
    require(rows_aligned(tensor), "on a GPU, every head must start at a multiple of 16 bytes");
  }
  const int64_t heads = op.query.shape[1] + op.key.shape[1];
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
