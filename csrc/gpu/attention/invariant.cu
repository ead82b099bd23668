// Batch-invariant attention on tensor cores, in the order of spans.h.
//
// A warp has 16 rows, and does the same arithmetic whatever the block around it. A short sequence
// has blocks of one warp, so that each span of its keys can stream by itself. A tall one has blocks
// of four, which share a ring. The sums of a span are in registers, and the fold of those before it
// is in shared memory, each lane's in a bank of its own.
#include "gpu/attention/spans.h"

#if OCTAVO_PTX
#include "gpu/attention/warp_tile.h"

namespace octavo::gpu {
namespace {

constexpr int kTallWarps = 4, kFoldWarps = 4;
constexpr int kSlotsPerProcessor = 32;

// One lane's fold of the spans so far, for its two rows.
template <int D>
class Folded {
 public:
  static constexpr int kPairs = D / 8;
  using Storage = Floats<2>[2][kPairs][32];

  OCTAVO_DEVICE explicit Folded(Storage& sums) : sums_(sums) {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) sums_[i / kPairs][i % kPairs][lane_index()] = {};
  }

  template <class Sums>
  OCTAVO_DEVICE void add(const Sums& span) {
    int half = -1;
    span.hand_over([&](int, float peak, float total) {
      const Fold fold(peaks_[++half], peak);
      peaks_[half] = fold.peak, totals_[half] = fold(totals_[half], total);
      return [=, pair = &sums_[half][0][lane_index()]](int, float first, float second) mutable {
        *pair = {fold((*pair)[0], first), fold((*pair)[1], second)};
        pair += 32;
      };
    });
  }

  // As WarpTile::hand_over, which `layout` is asked only for the rows and channels of.
  template <class Sums, class Take>
  OCTAVO_DEVICE void hand_over(const Sums& layout, Take take) const {
    int half = -1;
    layout.hand_over([&](int row, float, float) {
      ++half;
      return [take_pair = take(row, peaks_[half], totals_[half]),
              pair = &sums_[half][0][lane_index()]](int channel, float, float) mutable {
        take_pair(channel, (*pair)[0], (*pair)[1]);
        pair += 32;
      };
    });
  }

 private:
  Storage& sums_;
  float peaks_[2] = {kNoPeak, kNoPeak}, totals_[2] = {};
};

// At most 97 KiB.
template <int D, int kWarps>
struct Shared {
  static constexpr int kRingBytes = (kWarps > 1 && D <= 128 ? 8 : 4) * Swizzled<D>::kStripBytes;

  char ring[kRingBytes];
  typename Folded<D>::Storage folded[kWarps];
  SharedPart part;
};

template <class T, int kBytes, int D, int kWarps>
OCTAVO_DEVICE void attend(const Plan& plan, Spans spans) {
  using Operands = OperandsFor<T, kBytes, D>;
  using Layout = typename Operands::Layout;
  using Sums = WarpTile<T, D, 1, kStrip, true, Operands>;
  constexpr int kSlots = Shared<D, kWarps>::kRingBytes / Layout::kStripBytes;
  constexpr int kShare = kStrip / kWarps;
  const Part found = find_spans<&Demand::blocks>(plan, spans);
  if (found.count == 0) return;
  auto& shared = *dynamic_shared<Shared<D, kWarps>>();
  SharedPart& part = shared.part;
  part.publish(plan, found);

  const int warp = uniform(warp_index()), first_row = warp * 16;
  int key = part.begin / kStrip * kStrip;
  Ring<T, kBytes, Layout, kShare, kSlots, Layout::kStripBytes, false> ring(
      plan, part, shared_address(shared.ring), warp * kShare, key + warp * kShare, kStrip);
  const HeldQueries<T, D, Operands> queries(plan, part, first_row);

  Folded<D> folded(shared.folded[warp]);
#pragma unroll 1
  while (key < part.end) {
    const int end = lesser(spans.first_key(spans.of(key) + 1), part.end);
    Sums sums(plan, part);
#pragma unroll 1
    for (; key < end; key += kStrip) {
      sums.attend(key, ring, [] { kWarps > 1 ? __syncthreads() : sync_warp(); }, queries);
    }
    folded.add(sums);
  }
  await_copies<0>();
  folded.hand_over(Sums(plan, part), [&](int row, float peak, float total) {
    return part.pair_writer<T>(plan, first_row + row, 0, peak, total);
  });
}

template <class T, int kBytes, int D, int kWarps>
__global__ void __launch_bounds__(32 * kWarps, 2)
    attention_invariant_kernel(const Plan plan, const Spans spans) {
  if constexpr (kHasMma) attend<T, kBytes, D, kWarps>(plan, spans);
}

// There is a block for each span of a split tile, and they share out its rows.
template <class T>
__global__ void __launch_bounds__(32 * kFoldWarps, 4)
    attention_fold_kernel(const Plan plan, const Spans spans) {
  const Part part = find_spans<&Demand::slots>(plan, spans);
  const int size = plan.head_size, first = part.index * kFoldWarps + warp_index();
  for (int row = first; row < part.rows; row += part.count * kFoldWarps) {
    for (int channel = 4 * lane_index(); channel < size; channel += 4 * 32) {
      float peak = kNoPeak, total = 0;
      Floats<4> sums = {};
#pragma unroll 8
      for (int span = 0; span < part.count; ++span) {
        const float* partial = part.workspace_row(plan, span, row);
        const Floats<4> terms = load<4>(partial + channel);
        const Fold fold(peak, partial[size]);
        peak = fold.peak, total = fold(total, partial[size + 1]);
#pragma unroll
        for (int c = 0; c < 4; ++c) sums[c] = fold(sums[c], terms[c]);
      }
      const float scale = part.inverse(plan, row, peak, total);
#pragma unroll
      for (int c = 0; c < 4; ++c) sums[c] *= scale;
      store(part.row_of<T>(plan, plan.op.out, row) + channel, sums);
    }
  }
}

template <int kWarps>
void launch_tiles(Plan plan, int least_rows, int most_rows, const Stream& stream) {
  const Spans spans(plan.window);
  const int tile_rows = lesser(plan.most_rows(), 16 * kWarps);
  plan.tiling = {least_rows, most_rows, tile_rows, Spans::kShortest, 0};
  if (plan.may_split()) {
    const int64_t room =
        lesser(plan.op.workspace.shape[0] / tile_rows, kSlotsPerProcessor * stream.gpu.processors);
    const int most_spans = spans.of(plan.op.page_table.shape[1] * plan.page_size.value - 1) + 1;
    plan.tiling.slots = lesser(room, plan.grid().x * most_spans) / plan.kv_heads;
  }
  with_16_bit_type(plan.op.query.dtype, [&](auto type) {
    using T = decltype(type);
    with_head_width(plan.head_size, [&](auto width) {
      constexpr int D = decltype(width)::value;
      with_cache_width(plan.op.key_cache, [&](auto bytes) {
        launch(attention_invariant_kernel<T, decltype(bytes)::value, D, kWarps>,
               {plan.grid(), 32 * kWarps, sizeof(Shared<D, kWarps>)}, stream, plan, spans);
      });
    });
    const Grid parts{plan.tiling.slots * plan.kv_heads};
    launch(attention_fold_kernel<T>, {parts, 32 * kFoldWarps}, stream, plan, spans);
  });
}

}  // namespace

void launch_invariant(const Plan& plan, int short_rows, const Stream& stream) {
  if (plan.most_rows() > short_rows) {
    launch_tiles<kTallWarps>(plan, short_rows + 1, INT32_MAX, stream);
  }
  launch_tiles<1>(plan, 1, short_rows, stream);
}

}  // namespace octavo::gpu
#endif
