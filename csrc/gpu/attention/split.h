// The parts that short sequences are split into, and where a part's result goes.
//
// A row of the workspace is a part's unnormalised output, then its peak score (in powers of two),
// then its total weight. A tile with a single part skips the workspace.
#pragma once

#include "gpu/attention/plan.h"

namespace octavo::gpu {

// Two strips for each of a decode block's warps: less would be all prologue.
constexpr int kLeastPartKeys = 128;

struct Part {
  Tile tile;  // With the keys of this part alone.
  int index, count;
  int first_slot;

  // This block's part, with a count of zero if it has none. Blocks count through all parts, or
  // with &Demand::slots through only those that have to be merged.
  template <int Demand::* counted>
  static OCTAVO_DEVICE Part find(const Plan& plan) {
    const auto tiles_of = [&](Sequence sequence) {
      const int rows = sequence.rows(plan);
      return rows > plan.short_rows ? 0 : ceil_div(rows, plan.short_tile_rows);
    };
    const auto keys_of = [&](Sequence sequence) {
      return lesser(sequence.length, plan.window + sequence.queries - 1);
    };
    // A tile that is split has fewer than 2 * keys / part_keys parts, so the slots suffice.
    // Floats spare a 64-bit division, and the margin covers their rounding.
    float work = 0;
    for_own_sequences(plan, [&](Sequence s) { work += 1.0f * tiles_of(s) * keys_of(s); });
    const float fair = 1.001f * warp_reduce(work, Sum{}) / (plan.op.workspace.shape[0] / 2);
    const uint32_t part_keys = greater(static_cast<int>(fminf(fair, 0x1p30f)) + 1, kLeastPartKeys);
    const auto parts_of = [&](Sequence sequence) -> int {
      return ceil_div<uint32_t>(greater(keys_of(sequence), 1), part_keys);
    };

    const Owner owner = find_owner<counted>(plan, [&](Sequence sequence) {
      const int parts = parts_of(sequence), blocks = tiles_of(sequence) * parts;
      return Demand{blocks, parts > 1 ? blocks : 0};
    });
    if (owner.sequence < 0) return {};
    const Sequence sequence = Sequence::read(plan, owner.sequence);
    const int rank = blockIdx.x / plan.kv_heads - owner.before.*counted;
    const int count = parts_of(sequence), index = rank % count;

    Tile tile = Tile::of(plan, sequence, rank / count, plan.short_tile_rows);
    const int first_strip = tile.begin / kStrip;
    const int each = ceil_div(ceil_div(tile.end, kStrip) - first_strip, count);
    tile.begin = greater(tile.begin, (first_strip + index * each) * kStrip);
    tile.end = greater(tile.begin, lesser(tile.end, (first_strip + (index + 1) * each) * kStrip));
    return {tile, index, count, owner.before.slots + rank - index};
  }

  OCTAVO_DEVICE float* workspace_row(const Plan& plan, int part, int row) const {
    return at<float>(plan.op.workspace, first_slot + part, tile.kv_head, row);
  }

  // Hands in one element of this part's result.
  template <class T>
  OCTAVO_DEVICE void finish(const Plan& plan, int row, int channel, float sum, float peak,
                            float total) const {
    if (count == 1) return write<T>(plan, row, channel, sum, total);
    float* partial = workspace_row(plan, index, row);
    partial[channel] = sum;
    if (channel == 0) partial[plan.head_size] = peak, partial[plan.head_size + 1] = total;
  }

  template <class T>
  OCTAVO_DEVICE void write(const Plan& plan, int row, int channel, float sum, float total) const {
    tile.row_of<T>(plan, plan.op.out, row)[channel] =
        narrow<T>(total == 0 ? 0 : __fdividef(sum, total));
  }
};

}  // namespace octavo::gpu
