// Attention's launcher. See plan.h.
#include "gpu/attention/plan.h"

namespace octavo::gpu {
namespace {

// Up to here, reading the keys once for each 16 rows costs less than a tall tile's idle warps. It
// takes in a few draft tokens as well as plain decoding.
[[maybe_unused]] constexpr int kShortRows = 64;

void check_layout(const Attention& op) {
  const Tensor &keys = op.key_cache, &values = op.value_cache;
  check_cache_type(op, op.query.dtype);
  for (const Tensor& tensor : {op.out, op.query, keys, values, op.workspace}) {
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
  if (op.query.shape[0] == 0 || op.lengths.shape[0] == 0) return;
  check_layout(op);
  const int kv_heads = op.key_cache.shape[1], group = op.query.shape[1] / kv_heads;
  const float cap = op.scale == 0 ? 0 : op.soft_cap / op.scale;
  const Plan plan{op,
                  static_cast<int>(op.query.shape[2]),
                  kv_heads,
                  Divisor(group),
                  Divisor(op.key_cache.shape[2]),
                  static_cast<int>(op.window ? lesser(op.window, 1 << 30) : 1 << 30),
                  op.scale * kLog2E,
                  cap,
                  cap == 0 ? 0 : 2 * kLog2E / cap};
#if OCTAVO_PTX
  if (stream.gpu.has_mma() && op.query.dtype != DType::f32) {
    const int short_rows = greater(group, kShortRows);
    if (plan.head_size == kMaxHeadSize) return launch_sliced(plan, short_rows, stream);
    if (plan.head_size <= kWidestWarp) {
      if (stream.invariant) return launch_invariant(plan, short_rows, stream);
      if (plan.most_rows() > short_rows) launch_prefill(plan, short_rows, stream);
      return launch_decode(plan, short_rows, stream);
    }
  }
#endif
  launch_portable(plan, stream);
}

const Registration kAttention(launch_attention);

}  // namespace
}  // namespace octavo::gpu
