// Attention for short sequences, on tensor cores. A block takes one part of a 16-row tile: in plain
// decoding, a KV head's whole query group against a stretch of its keys.
//
// It is bound by memory, so all that matters is to keep loads in flight. The block's four warps
// take strips of 16 keys in turn, each through a ring of its own, and meet at no barrier until the
// end. With heads of 128 a block has 48 KiB under way, and three fit on a multiprocessor of an
// H100: several times what its latency and bandwidth call for. The queries stay in registers, an
// FP8 cache stays narrow until it reaches them, and the blocks merge their parts themselves.
#include "gpu/attention/split.h"

#if OCTAVO_PTX
#include "gpu/attention/warp_tile.h"

namespace octavo::gpu {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kRows = 16;
constexpr int kLeastPartKeys = 2 * kWarps * kStrip;

template <int D>
struct Shape {
  // Within the 99 KiB of the GPUs that have the least.
  static constexpr int kRingBytes = (D <= 64 ? 6 : D <= 192 ? 4 : 3) * Swizzled<D>::kStripBytes;
  static constexpr int kSharedBytes = kWarps * kRingBytes + sizeof(SharedPart);
};

// What a warp has found for a row. It ends 8 banks on from where it starts, so that the rows which
// are written at once do not collide.
template <int D>
struct WarpResult {
  float sums[D], peak, total, padding[6];
};

template <class T, int D, class Sums>
OCTAVO_DEVICE void join_warps(const Plan& plan, const Part& part, const Sums& sums) {
  static_assert(kRows * sizeof(WarpResult<D>) <= Shape<D>::kRingBytes);
  auto* results = dynamic_shared<WarpResult<D>[kRows]>();
  await_copies<0>();
  __syncthreads();
  sums.hand_over([&](int row, float peak, float total) {
    WarpResult<D>* result = &results[warp_index()][row];
    if (lane_index() % 4 == 0) result->peak = peak, result->total = total;
    return [=](int channel, float first, float second) {
      store(result->sums + channel, Floats<2>{first, second});
    };
  });
  __syncthreads();
  for (int row = warp_index(); row < part.rows; row += kWarps) {
    float peak = kNoPeak, total = 0, weights[kWarps];
#pragma unroll
    for (int w = 0; w < kWarps; ++w) peak = fmaxf(peak, results[w][row].peak);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      weights[w] = fast_exp2(results[w][row].peak - peak);
      total += weights[w] * results[w][row].total;
    }
    for (int channel = lane_index(); channel < plan.head_size; channel += 32) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += weights[w] * results[w][row].sums[channel];
      part.finish<T>(plan, row, channel, sum, peak, total);
    }
  }
}

template <class T, int kBytes, int D>
OCTAVO_DEVICE void decode(const Plan& plan) {
  using S = Shape<D>;
  using Operands = OperandsFor<T, kBytes, D>;
  using Layout = typename Operands::Layout;
  using Sums = WarpTile<T, D, 1, kStrip, false, Operands>;
  const Part found = Part::find<&Demand::blocks>(plan);
  if (found.count == 0) return;
  char* shared = dynamic_shared();
  auto& part = *reinterpret_cast<SharedPart*>(shared + kWarps * S::kRingBytes);
  part.publish(plan, found);

  const int warp = uniform(warp_index()), first_key = (part.begin / kStrip + warp) * kStrip;
  Ring<T, kBytes, Layout, kStrip, S::kRingBytes / Layout::kStripBytes, Layout::kStripBytes, false>
      ring(plan, part, shared_address(shared) + warp * S::kRingBytes, 0, first_key,
           kWarps * kStrip);

  const HeldQueries<T, D, Operands> queries(plan, part, 0);
  Sums sums(plan, part);
#pragma unroll 1
  for (int key = first_key; key < part.end; key += kWarps * kStrip) {
    sums.attend(key, ring, [] { sync_warp(); }, queries);
  }
  join_warps<T, D>(plan, part, sums);
  part.merge_if_last<T>(plan);
}

template <class T, int kBytes, int D>
__global__ void __launch_bounds__(kThreads, D <= 128 ? 3 : 2)
    attention_decode_kernel(const Plan plan) {
  if constexpr (kHasMma) decode<T, kBytes, D>(plan);
}

}  // namespace

void launch_decode(const Plan& whole, int short_rows, const Stream& stream) {
  const Plan plan = whole.tiled(1, short_rows, kRows, kLeastPartKeys, split_blocks(stream));
  with_16_bit_type(plan.op.query.dtype, [&](auto type) {
    with_head_width(plan.head_size, [&](auto width) {
      constexpr int D = decltype(width)::value;
      const Launch shape{plan.grid(), kThreads, Shape<D>::kSharedBytes};
      with_cache_width(plan.op.key_cache, [&](auto bytes) {
        launch(attention_decode_kernel<decltype(type), decltype(bytes)::value, D>, shape, stream,
               plan);
      });
    });
  });
}

}  // namespace octavo::gpu
#endif
