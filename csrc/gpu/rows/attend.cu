// Attention over rows: its launcher, the merging of parts, and the kernel without tensor cores, for
// AMD, sm_75 and float32. See tile.h.
//
// That kernel takes 8 heads through 128 entries at a time. For the scores a thread owns an entry,
// and for the output four channels. Nothing crosses lanes in the inner loops.
#include "gpu/rows/tile.h"

namespace octavo::gpu {
namespace {

constexpr int kHeads = 8, kChannels = kMaxValueSize / kRowBlock;
using PerHead = Floats<kHeads>;

template <class Combine>
struct EachHead {
  OCTAVO_DEVICE PerHead operator()(PerHead a, PerHead b) const {
#pragma unroll
    for (int h = 0; h < kHeads; ++h) a[h] = Combine{}(a[h], b[h]);
    return a;
  }
};

template <class T>
__global__ void __launch_bounds__(kRowBlock) attend_rows_portable_kernel(const RowPlan plan) {
  __shared__ PerHead queries[kMaxRowWidth], weights[kRowBlock];
  __shared__ const char* values[kRowBlock];

  const RowTile tile = RowTile::find(plan);
  if (!tile.parts) return;
  const DType stored = plan.first.keys.dtype;
  const int thread = threadIdx.x, channel = thread * kChannels;
  for (int i = thread; i < kHeads * plan.width; i += kRowBlock) {
    const int h = i / plan.width, c = i % plan.width;
    queries[c][h] =
        h < tile.heads ? widen(at<T>(plan.query, tile.first_token, tile.head(h))[c]) : 0;
  }
  __syncthreads();

  Floats<kChannels> sums[kHeads] = {};
  PerHead peak, total{};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) peak[h] = kNoPeak;

  for (int first = tile.begin; first < tile.end; first += kRowBlock) {
    const Entry entry = tile.entry(plan, first + thread);
    PerHead scores{}, top;
    for (int c = 0; entry.key && c < plan.width; c += 8) {
      const Floats<8> key = load_channels<8>(entry.key, stored, c);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const PerHead query = queries[c + i];
#pragma unroll
        for (int h = 0; h < kHeads; ++h) scores[h] = fmaf(query[h], key[i], scores[h]);
      }
    }
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      scores[h] = entry.key ? scores[h] * (plan.scale * entry.key_scale) : -kInfinity;
      top[h] = fmaxf(scores[h], peak[h]);
    }
    top = block_reduce(top, EachHead<Max>{}, peak);  // Its barriers also free the shared arrays.
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const float fade = fast_exp2(peak[h] - top[h]), weight = fast_exp2(scores[h] - top[h]);
      total[h] = fmaf(total[h], fade, weight);
      scores[h] = weight * entry.value_scale;
#pragma unroll
      for (int i = 0; i < kChannels; ++i) sums[h][i] *= fade;
    }
    peak = top;
    weights[thread] = scores, values[thread] = entry.value;
    __syncthreads();

    const int count = channel < plan.value_size ? lesser(tile.end - first, kRowBlock) : 0;
#pragma unroll 4
    for (int e = 0; e < count; ++e) {
      if (!values[e]) continue;
      const auto value = load_channels<kChannels>(values[e], stored, channel);
      const PerHead weight = weights[e];
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
#pragma unroll
        for (int i = 0; i < kChannels; ++i) sums[h][i] = fmaf(weight[h], value[i], sums[h][i]);
      }
    }
  }

  total = block_reduce(total, EachHead<Sum>{});
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h >= tile.heads || channel >= plan.value_size) continue;
    const auto write = tile.writer<T>(plan, h, peak[h], total[h], thread == 0);
#pragma unroll
    for (int i = 0; i < kChannels; i += 2) write(channel + i, {sums[h][i], sums[h][i + 1]});
  }
}

// A block merges the parts of one head of one token, in order.
template <class T>
__global__ void __launch_bounds__(kRowBlock) merge_rows_kernel(const RowPlan plan) {
  const int token = blockIdx.x, head = blockIdx.y, channel = threadIdx.x * kChannels;
  if (!plan.runs.owner_of(token).tokens || channel >= plan.value_size) return;
  const auto summary = [&](int part) {
    return load<4>(plan.partial(token, head, part) + plan.value_size);
  };
  const int parts = lesser(static_cast<int>(summary(0)[2]), plan.most_parts);
  if (parts <= 1) return;
  float peak = kNoPeak, total = 0;
#pragma unroll 8
  for (int part = 0; part < parts; ++part) peak = fmaxf(peak, summary(part)[0]);
  Floats<kChannels> sums = {};
#pragma unroll 8
  for (int part = 0; part < parts; ++part) {
    const Floats<4> own = summary(part);
    const auto terms = load<kChannels>(plan.partial(token, head, part) + channel);
    const float weight = fast_exp2(own[0] - peak);
    total = fmaf(weight, own[1], total);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sums[i] = fmaf(weight, terms[i], sums[i]);
  }
  const float inverse = plan.inverse(head, peak, total);
#pragma unroll
  for (int i = 0; i < kChannels; ++i) sums[i] *= inverse;
  store(at<T>(plan.out, token, head) + channel, sums);
}

void launch_tiles(RowPlan plan, [[maybe_unused]] int64_t most_queries, const Stream& stream) {
#if OCTAVO_PTX
  if (stream.gpu.has_mma() && plan.query.dtype != DType::f32 && fits_mma(plan)) {
    return launch_rows_mma(plan, most_queries, stream);
  }
#endif
  plan.tile_heads = kHeads;
  with_float_type(plan.query.dtype, [&](auto type) {
    launch(attend_rows_portable_kernel<decltype(type)>, {plan.grid(), kRowBlock}, stream, plan);
  });
}

void attend_rows(const AttendRows& op, const Stream& stream) {
  const int64_t tokens = op.query.shape[0], heads = op.query.shape[1], kv_heads = op.keys.shape[1];
  if (tokens == 0 || op.lengths.shape[0] == 0) return;
  check_rows(op.first(), op.query);
  if (op.more_keys) check_rows(op.second(), op.query);
  require(rows_aligned(op.out) && rows_aligned(op.workspace),
          "on a GPU, every head must start at a multiple of 16 bytes");
  // Parts follow the batch, so an invariant launch has none.
  const int64_t parts = op.workspace && !stream.invariant ? op.workspace.shape[2] : 1;
  const RowPlan plan{op.out,
                     op.query,
                     op.sinks,
                     op.workspace,
                     op.first(),
                     op.more_keys ? op.second() : RowSource{},
                     Runs::of(op),
                     op.scale * kLog2E,
                     static_cast<int>(op.query.shape[2]),
                     static_cast<int>(op.out.shape[2]),
                     static_cast<int>(kv_heads),
                     static_cast<int>(heads / kv_heads),
                     static_cast<int>(parts),
                     kSplitBlocks * stream.gpu.processors};
  launch_tiles(plan, op.max_queries ? lesser(op.max_queries, tokens) : tokens, stream);
  if (parts == 1) return;
  with_float_type(op.query.dtype, [&](auto type) {
    launch(merge_rows_kernel<decltype(type)>, {{tokens, heads}, kRowBlock}, stream, plan);
  });
}

const Registration kAttendRows(attend_rows);

}  // namespace
}  // namespace octavo::gpu
