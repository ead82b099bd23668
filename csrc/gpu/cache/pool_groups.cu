// Pooling groups of tokens, in one launch. A block keeps one token's inputs, and if that token ends
// a group, each thread then pools one channel. Tokens of the same step are read from the inputs,
// since their blocks may not have run yet.
#include "core/pooling_ops.h"
#include "gpu/cache/rows.h"

namespace octavo::gpu {
namespace {

template <class T>
OCTAVO_DEVICE T* pending_row(const PoolGroups& op, int slot) {
  const int page_size = op.page_size();
  return at<T>(op.pending, slot / page_size, 0, slot % page_size);
}

template <class T>
OCTAVO_DEVICE void keep(const PoolGroups& op, int token, T* row) {
  for (int c = 8 * threadIdx.x; c < op.values.shape[1]; c += 8 * blockDim.x) {
    store(row + c, load_clipped<T, 8>(op.values, token, c));
    if (op.gates) store(row + op.gates_column() + c, load_clipped<T, 8>(op.gates, token, c));
  }
  if (op.step_angles && threadIdx.x < op.rotary_size()) {
    row[op.angles_column() + threadIdx.x] = narrow<T>(*at<float>(op.cos_sin, token, threadIdx.x));
  }
}

// The tokens of a group. The first `cached` came in earlier steps.
template <class T>
struct Group {
  const T* rows;
  int first_token, cached;

  // Calls body(value, gate) with one channel of each.
  template <class Body>
  OCTAVO_DEVICE void for_each(const PoolGroups& op, int ratio, int column, Body body) const {
#pragma unroll 4
    for (int i = 0; i < ratio; ++i) {
      const T* row = rows + i * op.pending.stride[2];
      const T* value = i < cached ? row : at<T>(op.values, first_token + i);
      const T* gates = i < cached ? row + op.gates_column() : at<T>(op.gates, first_token + i);
      const float bias = op.position_bias ? *at<float>(op.position_bias, i, column) : 0;
      body(widen(value[column]), op.gates ? widen(gates[column]) + bias : 0);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kMaxPooledWidth) pool_groups_kernel(const PoolGroups op) {
  __shared__ float staged[kMaxPooledWidth];
  const int token = blockIdx.x, channel = threadIdx.x, width = op.width();
  const int page_size = op.page_size(), ratio = page_size / static_cast<int>(op.entries.shape[2]);
  const int slot = *at<int32_t>(op.pending_slots, token);
  if (!in_range(slot, op.pending.shape[0] * page_size)) return;
  keep(op, token, pending_row<T>(op, slot));

  const int entry_slot = *at<int32_t>(op.entry_slots, token);
  if (slot % ratio != ratio - 1 || !in_range(entry_slot, op.entries.shape[0] * page_size)) return;
  const int64_t first = int64_t{*at<int32_t>(op.positions, token)} + 1 - ratio;
  if (op.cos_sin && !op.step_angles && !in_range(first, op.cos_sin.shape[0])) return;
  const int sequence = op.sequence_of(token);
  const int start = lesser(greater(*at<int32_t>(op.query_starts, sequence), 0), token);
  const auto group_at = [&](int first_slot, int first_token) {
    return Group<T>{pending_row<T>(op, first_slot), first_token, start - first_token};
  };
  const bool overlaps = op.overlap && first > 0;
  const int64_t earlier = overlaps ? op.slot_before(sequence, first, slot + 1 - ratio) : 0;
  if (earlier < 0) return;
  const Group<T> own = group_at(slot + 1 - ratio, token + 1 - ratio);
  const Group<T> before = group_at(earlier, own.first_token - ratio);

  float x = 0;
  if (channel < width) {
    const auto for_each_token = [&](auto body) {
      if (overlaps) before.for_each(op, ratio, channel, body);
      own.for_each(op, ratio, op.overlap ? width + channel : channel, body);
    };
    float highest = -kInfinity, total = 0;
    for_each_token([&](float, float gate) { highest = fmaxf(highest, gate); });
    for_each_token([&](float value, float gate) {
      const float weight = exp2f((gate - highest) * kLog2E);
      x += weight * value, total += weight;
    });
    x /= total;
  }
  if (op.norm_weight) {
    const float factor = rsqrtf(block_reduce(x * x, Sum{}) / width + op.eps);
    if (channel < width) x *= factor * *at<float>(op.norm_weight, channel);
  }
  staged[channel] = x;
  __syncthreads();
  if (channel >= width) return;

  const int pairs = op.rotary_size() / 2, offset = op.trailing ? width - 2 * pairs : 0;
  if (const int own_index = channel - offset; in_range(own_index, 2 * pairs)) {
    const auto angle = [&](int column) {
      if (!op.step_angles) return *at<float>(op.cos_sin, first, column);
      if (own.cached > 0) return widen(own.rows[op.angles_column() + column]);
      return widen(narrow<T>(*at<float>(op.cos_sin, own.first_token, column)));
    };
    const bool second = op.interleaved ? own_index % 2 : own_index >= pairs;
    const int pair = op.interleaved ? own_index / 2 : own_index - second * pairs;
    const int distance = op.interleaved ? 1 : pairs;
    const float partner = second ? staged[channel - distance] : -staged[channel + distance];
    x = x * angle(pair) + partner * angle(pairs + pair);
  }
  const int page = entry_slot / page_size, row = entry_slot % page_size / ratio;
  const auto write = [&](auto type) {
    store_in_cache(at<decltype(type)>(op.entries, page, 0, row, channel), Floats<1>{{x}}, 1);
  };
  const DType type = op.entries.dtype;
  type == DType::e4m3 ? write(E4M3{}) : type == DType::e5m2 ? write(E5M2{}) : write(T{});
}

void launch_pool_groups(const PoolGroups& op, const Stream& stream) {
  require(op.pending.dtype == op.values.dtype,
          "on a GPU, pending must have the dtype of the activations");
  require(rows_aligned(op.pending),
          "on a GPU, rows of pending must start at multiples of 16 bytes");
  const Launch shape{{op.values.shape[0]}, threads_for(op.width(), kMaxPooledWidth)};
  with_float_type(op.values.dtype, [&](auto type) {
    launch(pool_groups_kernel<decltype(type)>, shape, stream, op);
  });
}

const Registration kPoolGroups(launch_pool_groups);

}  // namespace
}  // namespace octavo::gpu
