// Attention for tall sequences, on tensor cores: FlashAttention-2's scheme over paged keys.
//
// It is bound by arithmetic, and then by shared memory's bandwidth. So a warp takes 32 rows where
// its registers allow, which feeds four mma from each ldmatrix, and re-reads its queries from
// shared memory instead of holding them. Four warps share a ring of three buffers, so a load has a
// whole step to land. That is about 80 KiB: two blocks fit on a multiprocessor of an A100 or an
// H100, and one's softmax runs under the other's products.
//
// A sequence's last tiles see the most keys, and start first.
#include "gpu/attention/plan.h"

#if OCTAVO_PTX
#include "gpu/attention/warp_tile.h"

namespace octavo::gpu {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kSlots = 3;

template <int D>
struct Shape {
  static constexpr int kStrips = D <= 128 ? 2 : 1;  // Of rows, to a warp.
  static constexpr int kRows = kWarps * kStrips * 16;
  static constexpr int kKeys = D <= 128 ? 64 : 32;
  static constexpr int kQueryBytes = kRows / 16 * Swizzled<D>::kStripBytes;
  static constexpr int kSlotBytes = kKeys / 16 * Swizzled<D>::kStripBytes;
  static constexpr int kTileOffset = kQueryBytes + kSlots * kSlotBytes;
  static constexpr int kSharedBytes = kTileOffset + sizeof(SharedTile);
};

// By way of the place where the queries were, so that the stores are whole lines.
template <class T, int D, class Sums>
OCTAVO_DEVICE void write_rows(const Plan& plan, const Tile& tile, const Sums& sums) {
  const int first_row = warp_index() * Shape<D>::kStrips * 16;
  char* staging = dynamic_shared() + Swizzled<D>::offset(first_row, 0);
  sums.hand_over([&](int row, float, float total) {
    const float scale = total == 0 ? 0 : __fdividef(1, total);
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

template <class T, int kBytes, int D>
OCTAVO_DEVICE void prefill(const Plan& plan) {
  using S = Shape<D>;
  using Layout = Swizzled<D>;
  const auto tiles_of = [&](Sequence sequence) {
    const int rows = sequence.rows(plan);
    return Demand{rows > plan.short_rows ? ceil_div(rows, S::kRows) : 0, 0};
  };
  const Owner owner = find_owner<&Demand::blocks>(plan, tiles_of);
  if (owner.sequence < 0) return;
  const Sequence sequence = Sequence::read(plan, owner.sequence);
  const int rank = blockIdx.x / plan.kv_heads - owner.before.blocks;
  char* shared = dynamic_shared();
  auto& tile = *reinterpret_cast<SharedTile*>(shared + S::kTileOffset);
  tile.publish(plan, Tile::of(plan, sequence, tiles_of(sequence).blocks - 1 - rank, S::kRows));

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
    const int row = lesser(first_row + strip * 16 + lane_index() % 16, tile.rows - 1);
    const T* source = tile.row_of<T>(plan, plan.op.query, row) + lane_index() / 16 * 8;
#pragma unroll
    for (int column = 0; column < D / 16; ++column) {
      copy_async(square(strip, column), source + column * 16, column * 16 < plan.head_size);
    }
  }

  constexpr int kShare = S::kKeys / kWarps;
  const int first_key = tile.begin / kStrip * kStrip, share = warp * kShare;
  Ring<T, kBytes, D, kShare, kSlots, S::kSlotBytes> ring(
      plan, tile, shared_address(shared) + S::kQueryBytes, share, first_key + share, S::kKeys);
  WarpTile<T, D, S::kStrips, S::kKeys, true> sums(plan, tile);
#pragma unroll 1
  for (int key = first_key; key < tile.end; key += S::kKeys) {
    sums.attend(
        key, ring, [] { __syncthreads(); },
        [&](uint32_t (&a)[4], int strip, int column) { load_matrices(a, square(strip, column)); });
  }
  await_copies<0>();
  sync_warp();
  write_rows<T, D>(plan, tile, sums);
}

template <class T, int kBytes, int D>
__global__ void __launch_bounds__(kThreads, 2) attention_prefill_kernel(const Plan plan) {
  if constexpr (kHasMma) prefill<T, kBytes, D>(plan);
}

}  // namespace

void launch_prefill(const Plan& plan, const Stream& stream) {
  const int64_t rows = plan.op.query.shape[0] * plan.group.value;
  const int64_t tall = lesser(plan.op.lengths.shape[0], rows / (plan.short_rows + 1));
  with_16_bit_type(plan.op.query.dtype, [&](auto type) {
    with_head_width(plan.head_size, [&](auto width) {
      constexpr int D = decltype(width)::value;
      const int64_t tiles = rows / Shape<D>::kRows + tall;
      const Launch shape{{tiles * plan.kv_heads}, kThreads, Shape<D>::kSharedBytes};
      with_cache_width(plan.op.key_cache, [&](auto bytes) {
        launch(attention_prefill_kernel<decltype(type), decltype(bytes)::value, D>, shape, stream,
               plan);
      });
    });
  });
}

}  // namespace octavo::gpu
#endif
