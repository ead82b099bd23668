// Attention for tall sequences, on tensor cores: FlashAttention-2's scheme over paged keys.
//
// It is bound by arithmetic, and then by shared memory's bandwidth. So a warp takes 32 rows where
// its registers allow, which feeds four mma from each ldmatrix, and re-reads its queries from
// shared memory instead of holding them. Four warps share a ring of three buffers, so a load has a
// whole step to land. That is about 80 KiB: two blocks fit on a multiprocessor of an A100 or an
// H100, and one's softmax runs under the other's products.
//
// A short chunk on a long context has few tiles, so their keys are split. A tile's parts are too
// much for its last block to read, so a second kernel merges them with a warp for each row.
#include "gpu/attention/split.h"

#if OCTAVO_PTX
#include "gpu/attention/warp_tile.h"

namespace octavo::gpu {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kSlots = 3, kResidentBlocks = 2;
constexpr int kLeastPartKeys = 256, kMergeThreads = 512;

template <int D, int kBytes = 2>
struct Shape {
  static constexpr int kStrips = D <= 128 ? 2 : 1;  // Of rows, to a warp.
  static constexpr int kRows = kWarps * kStrips * 16;
  // Widening an FP8 cache takes the last registers that heads of 128 leave.
  static constexpr int kKeys = D < 128 || (D == 128 && kBytes == 2) ? 64 : 32;
  static constexpr int kQueryBytes = kRows / 16 * Swizzled<D>::kStripBytes;
  static constexpr int kSlotBytes = kKeys / 16 * Swizzled<D>::kStripBytes;
  static constexpr int kPartOffset = kQueryBytes + kSlots * kSlotBytes;
  static constexpr int kSharedBytes = kPartOffset + sizeof(SharedPart);
};

// By way of the place where the queries were, so that the stores are whole lines.
template <class T, int D, class Sums>
OCTAVO_DEVICE void write_rows(const Plan& plan, const Tile& tile, const Sums& sums) {
  const int first_row = warp_index() * Shape<D>::kStrips * 16;
  char* staging = dynamic_shared() + Swizzled<D>::offset(first_row, 0);
  sums.hand_over([&](int row, float peak, float total) {
    const float scale = tile.inverse(plan, first_row + row, peak, total);
    return [=](int channel, float first, float second) {
      char* target = staging + Swizzled<D>::offset(row, channel / 8) + channel % 8 * 2;
      *reinterpret_cast<uint32_t*>(target) = narrow_pair<T>(first * scale, second * scale);
    };
  });
  sync_warp();
  const int rows = lesser(tile.rows - first_row, Shape<D>::kStrips * 16);
  for (int row = lane_index() / 8; row < rows; row += 4) {
    auto* out = reinterpret_cast<Bytes16*>(tile.row_of<T>(plan, plan.op.out, first_row + row));
    for (int chunk = lane_index() % 8; chunk * 8 < plan.head_size; chunk += 8) {
      out[chunk] = *reinterpret_cast<const Bytes16*>(staging + Swizzled<D>::offset(row, chunk));
    }
  }
}

template <int D, class Sums>
OCTAVO_DEVICE void write_part(const Plan& plan, const Part& part, const Sums& sums) {
  const int first_row = warp_index() * Shape<D>::kStrips * 16;
  sums.hand_over([&](int row, float peak, float total) {
    float* partial = part.workspace_row(plan, part.index, first_row + row);
    const int size = first_row + row < part.rows ? plan.head_size : 0;
    if (size && lane_index() % 4 == 0) store(partial + size, Floats<2>{peak, total});
    return [=](int channel, float first, float second) {
      if (channel < size) store(partial + channel, Floats<2>{first, second});
    };
  });
}

template <class T, int kBytes, int D>
OCTAVO_DEVICE void prefill(const Plan& plan) {
  using S = Shape<D, kBytes>;
  using Layout = Swizzled<D>;
  const Part found = Part::find<&Demand::blocks>(plan);
  if (found.count == 0) return;
  char* shared = dynamic_shared();
  auto& part = *reinterpret_cast<SharedPart*>(shared + S::kPartOffset);
  part.publish(plan, found);

  // The queries join the ring's first group of copies. A lane fetches the very chunks that it will
  // name to ldmatrix, and they lie in lane order: no conflict, and one register for every address.
  const int warp = uniform(warp_index()), first_row = warp * S::kStrips * 16;
  const uint32_t queries =
      shared_address(shared) + Layout::offset(first_row, 0) + lane_index() * 16;
  const auto square = [=](int strip, int column) {
    return queries + (strip * D / 16 + column) * 512;
  };
#pragma unroll
  for (int strip = 0; strip < S::kStrips; ++strip) {
    const int row = lesser(first_row + strip * 16 + lane_index() % 16, part.rows - 1);
    const T* source = part.row_of<T>(plan, plan.op.query, row) + lane_index() / 16 * 8;
#pragma unroll
    for (int column = 0; column < D / 16; ++column) {
      copy_async(square(strip, column), source + column * 16, column * 16 < plan.head_size);
    }
  }

  constexpr int kShare = S::kKeys / kWarps;
  const int first_key = part.begin / kStrip * kStrip, share = warp * kShare;
  Ring<T, kBytes, Layout, kShare, kSlots, S::kSlotBytes, kBytes == 1> ring(
      plan, part, shared_address(shared) + S::kQueryBytes, share, first_key + share, S::kKeys);
  WarpTile<T, D, S::kStrips, S::kKeys, true, WideOperands<T, D>> sums(plan, part);
#pragma unroll 1
  for (int key = first_key; key < part.end; key += S::kKeys) {
    sums.attend(
        key, ring, [] { __syncthreads(); },
        [&](uint32_t (&a)[4], int strip, int column) { load_matrices(a, square(strip, column)); });
  }
  await_copies<0>();
  sync_warp();
  part.count == 1 ? write_rows<T, D>(plan, part, sums) : write_part<D>(plan, part, sums);
}

template <class T, int kBytes, int D>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    attention_prefill_kernel(const Plan plan) {
  if constexpr (kHasMma) prefill<T, kBytes, D>(plan);
}

// There is a block for each part, and a tile's blocks share out its rows.
template <class T>
__global__ void __launch_bounds__(kMergeThreads) attention_merge_kernel(const Plan plan) {
  const Part part = Part::find<&Demand::slots>(plan);
  const int first = part.index * warp_count() + warp_index();
  for (int row = first; row < part.rows; row += part.count * warp_count()) {
    part.merge_row<T>(plan, row, 0, 1, part.count, true);
  }
}

}  // namespace

void launch_prefill(const Plan& whole, int short_rows, const Stream& stream) {
  with_16_bit_type(whole.op.query.dtype, [&](auto type) {
    using T = decltype(type);
    with_head_width(whole.head_size, [&](auto width) {
      constexpr int D = decltype(width)::value;
      const Plan plan = whole.tiled(short_rows + 1, INT32_MAX, Shape<D>::kRows, kLeastPartKeys,
                                    kResidentBlocks * stream.gpu.processors);
      with_cache_width(plan.op.key_cache, [&](auto bytes) {
        constexpr int kBytes = decltype(bytes)::value;
        const Launch shape{plan.grid(), kThreads, Shape<D, kBytes>::kSharedBytes};
        launch(attention_prefill_kernel<T, kBytes, D>, shape, stream, plan);
      });
      if (!plan.may_split()) return;
      const Grid parts{plan.tiling.slots * plan.kv_heads};
      launch(attention_merge_kernel<T>, {parts, kMergeThreads}, stream, plan);
    });
  });
}

}  // namespace octavo::gpu
#endif
