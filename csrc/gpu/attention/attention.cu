// Attention's launcher, and the kernel that merges the parts of split tiles. See plan.h.
#include "gpu/attention/split.h"

namespace octavo::gpu {
namespace {

constexpr int kMergeThreads = 128;

// Up to here, splitting the keys gains more than reading them once for each 16 rows loses. It
// takes in a few draft tokens as well as plain decoding.
constexpr int kShortRows = 64;

// There is a block for each part, and a tile's blocks share out its rows.
template <class T>
__global__ void __launch_bounds__(kMergeThreads, 1) attention_merge_kernel(const Plan plan) {
  const Part part = Part::find<&Demand::slots>(plan);
  const int size = plan.head_size;
  for (int row = part.index; row < part.tile.rows; row += part.count) {
    float peak = kNoPeak;
    for (int i = lane_index(); i < part.count; i += warp_size()) {
      peak = fmaxf(peak, part.workspace_row(plan, i, row)[size]);
    }
    peak = warp_reduce(peak, Max{});
    for (int channel = threadIdx.x; channel < size; channel += kMergeThreads) {
      float sum = 0, total = 0;
#pragma unroll 8
      for (int i = 0; i < part.count; ++i) {
        const float* partial = part.workspace_row(plan, i, row);
        const float weight = fast_exp2(partial[size] - peak);
        sum += weight * partial[channel];
        total += weight * partial[size + 1];
      }
      part.write<T>(plan, row, channel, sum, total);
    }
  }
}

void check_layout(const Attention& op) {
  const Tensor &keys = op.key_cache, &values = op.value_cache;
  check_cache_type(op, op.query.dtype);
  for (const Tensor& tensor : {op.out, op.query, keys, values}) {
    require(rows_aligned(tensor), "on a GPU, every head must start at a multiple of 16 bytes");
  }
  for (int axis = 0; axis < 3; ++axis) {
    require(keys.shape[axis] == 1 || keys.stride[axis] == values.stride[axis],
            "on a GPU, keys and values must have the same strides");
  }
  require(keys.stride[2] == keys.shape[3] && keys.shape[0] <= INT32_MAX &&
              greater(keys.stride[0], keys.shape[2] * keys.shape[3]) * size_of(keys.dtype) <=
                  UINT32_MAX,
          "on a GPU, a head's page must be contiguous, and less than 4 GiB from the next");
  require(op.query.shape[0] * op.query.shape[1] < 1 << 30 &&
              op.page_table.shape[1] * keys.shape[2] < 1 << 30,
          "on a GPU, tokens times heads, and a sequence's length, must be below 2^30");
}

void launch_attention(const Attention& op, const Stream& stream) {
  const int64_t tokens = op.query.shape[0], sequences = op.lengths.shape[0];
  if (tokens == 0 || sequences == 0) return;
  check_layout(op);
  const int kv_heads = op.key_cache.shape[1], group = op.query.shape[1] / kv_heads;
  const bool tensor_cores = stream.gpu.has_mma() && op.query.dtype != DType::f32;
  const float cap = op.scale == 0 ? 0 : op.soft_cap / op.scale;
  const Plan plan{op,
                  static_cast<int>(op.query.shape[2]),
                  kv_heads,
                  Divisor(group),
                  Divisor(op.key_cache.shape[2]),
                  static_cast<int>(op.window ? lesser(op.window, 1 << 30) : 1 << 30),
                  tensor_cores ? greater(group, kShortRows) : INT32_MAX,
                  tensor_cores ? static_cast<int>(kSplitRows) : kPortableRows,
                  op.scale * kLog2E,
                  cap,
                  cap == 0 ? 0 : 2 * kLog2E / cap};

  const int64_t most_rows = (op.max_queries ? lesser(op.max_queries, tokens) : tokens) * group;
  const int64_t tiles =
      lesser(sequences * ceil_div(lesser(most_rows, plan.short_rows), plan.short_tile_rows),
             tokens * group / plan.short_tile_rows + lesser(sequences, tokens));
  const int64_t slots = op.workspace.shape[0], blocks = (tiles + slots / 2) * kv_heads;
#if OCTAVO_PTX
  if (most_rows > plan.short_rows) launch_prefill(plan, stream);
  if (tensor_cores) launch_decode(plan, blocks, stream);
#endif
  if (!tensor_cores) launch_portable(plan, blocks, stream);
  with_float_type(op.query.dtype, [&](auto type) {
    const Launch shape{{slots * kv_heads}, kMergeThreads};
    launch(attention_merge_kernel<decltype(type)>, shape, stream, plan);
  });
}

const Registration kAttention(launch_attention);

}  // namespace
}  // namespace octavo::gpu
