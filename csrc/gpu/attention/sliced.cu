// Attention for heads of 512 on tensor cores, whose sums are too many for one warp's registers.
//
// Each of a block's four warps takes a slice of 128 channels of the queries, keys, values and
// output, through a ring of its own. For each 16 keys the warps add up their dot products in shared
// memory, all in one order, and so agree on the softmax. No byte is read twice, and no product is
// repeated. A short sequence has tiles of 16 rows and a deeper ring, and a tall one has 32 rows.
#include "gpu/attention/split.h"

#if OCTAVO_PTX
#include "gpu/attention/warp_tile.h"

namespace octavo::gpu {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kSlice = kMaxHeadSize / kWarps;
constexpr int kLeastPartKeys = 8 * kStrip;

// What a block keeps in shared memory: at most 97 KiB. Fragments lie in lane order.
template <int kStrips>
struct Shared {
  static constexpr int kRingBytes = (kStrips == 1 ? 4 : 3) * Swizzled<kSlice>::kStripBytes;

  char rings[kWarps][kRingBytes];
  Bytes16 queries[kWarps][kStrips][kSlice / 16][32];
  Floats<4> dots[2][kWarps][2 * kStrips][32];  // Steps alternate, so each needs one barrier.
  SharedPart part;
};

// Each lane keeps the fragments that it will itself read back.
template <class T, class Operands, int kStrips>
OCTAVO_DEVICE void stage_queries(const Plan& plan, int warp, Shared<kStrips>& shared) {
  const Tile& tile = shared.part;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const auto slice_of = [&](int half) {
      const int row = lesser(strip * 16 + half * 8 + lane_index() / 4, tile.rows - 1);
      return tile.row_of<T>(plan, plan.op.query, row) + warp * kSlice;
    };
    const T *upper = slice_of(0), *lower = slice_of(1);
#pragma unroll
    for (int column = 0; column < kSlice / 16; ++column) {
      const auto a = Operands::load_query(upper + column * 16);
      const auto b = Operands::load_query(lower + column * 16);
      shared.queries[warp][strip][column][lane_index()] = {a[0], b[0], a[1], b[1]};
    }
  }
}

// Replaces this warp's dot products with the sum of all warps'.
template <int kStrips>
OCTAVO_DEVICE void add_slices(float (&own)[kStrips][2][4], int warp,
                              Floats<4> (&dots)[kWarps][2 * kStrips][32]) {
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    const float* four = own[i / 2][i % 2];
    dots[warp][i][lane_index()] = {four[0], four[1], four[2], four[3]};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    float* four = own[i / 2][i % 2];
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const Floats<4> term = dots[w][i][lane_index()];
#pragma unroll
      for (int c = 0; c < 4; ++c) four[c] = w == 0 ? term[c] : four[c] + term[c];
    }
  }
}

template <class T, int kBytes, int kStrips>
OCTAVO_DEVICE void sliced(const Plan& plan) {
  using Operands = OperandsFor<T, kBytes, kSlice>;
  using Layout = typename Operands::Layout;
  constexpr int kSlots = Shared<kStrips>::kRingBytes / Layout::kStripBytes;
  const Part found = Part::find<&Demand::blocks>(plan);
  if (found.count == 0) return;
  auto& shared = *dynamic_shared<Shared<kStrips>>();
  SharedPart& part = shared.part;
  part.publish(plan, found);

  const int warp = uniform(warp_index()), first_key = part.begin / kStrip * kStrip;
  Ring<T, kBytes, Layout, kStrip, kSlots, Layout::kStripBytes, false> ring(
      plan, part, shared_address(shared.rings[warp]), 0, first_key, kStrip, warp * kSlice);
  stage_queries<T, Operands>(plan, warp, shared);

  WarpTile<T, kSlice, kStrips, kStrip, false, Operands> sums(plan, part);
#pragma unroll 1
  for (int key = first_key; key < part.end; key += kStrip) {
    sums.attend(
        key, ring, [] { sync_warp(); },
        [&](uint32_t (&a)[4], int strip, int column) {
          const Bytes16 fragment = shared.queries[warp][strip][column][lane_index()];
#pragma unroll
          for (int i = 0; i < 4; ++i) a[i] = fragment[i];
        },
        [&](auto& dots) { add_slices(dots, warp, shared.dots[key / kStrip % 2]); });
  }
  await_copies<0>();
  sums.hand_over([&](int row, float peak, float total) {
    return part.pair_writer<T>(plan, row, warp * kSlice, peak, total);
  });
  part.merge_if_last<T>(plan);
}

template <class T, int kBytes, int kStrips>
__global__ void __launch_bounds__(kThreads, 2) attention_sliced_kernel(const Plan plan) {
  if constexpr (kHasMma) sliced<T, kBytes, kStrips>(plan);
}

template <int kStrips>
void launch_tiles(const Plan& whole, int least_rows, int most_rows, const Stream& stream) {
  const Plan plan =
      whole.tiled(least_rows, most_rows, 16 * kStrips, kLeastPartKeys, split_blocks(stream));
  const Launch shape{plan.grid(), kThreads, sizeof(Shared<kStrips>)};
  with_16_bit_type(plan.op.query.dtype, [&](auto type) {
    with_cache_width(plan.op.key_cache, [&](auto bytes) {
      launch(attention_sliced_kernel<decltype(type), decltype(bytes)::value, kStrips>, shape,
             stream, plan);
    });
  });
}

}  // namespace

void launch_sliced(const Plan& plan, int short_rows, const Stream& stream) {
  if (plan.most_rows() > short_rows) launch_tiles<2>(plan, short_rows + 1, INT32_MAX, stream);
  launch_tiles<1>(plan, 1, short_rows, stream);
}

}  // namespace octavo::gpu
#endif
