// The parts that a tile's keys are split into, and how their results are merged.
//
// A row of the workspace is a part's unnormalised output, then its peak score (in powers of two),
// then its total weight. A tile with a single part skips the workspace.
#pragma once

#include "gpu/attention/plan.h"

namespace octavo::gpu {

// How many blocks to split keys over. These parts follow the batch, so invariance allows none.
inline int split_blocks(const Stream& stream) {
  return stream.invariant ? 1 : kSplitBlocks * stream.gpu.processors;
}

// A tile with the keys of one part alone.
struct Part : Tile {
  int index, count;
  int first_slot;  // Of the workspace. A slot has a tile's rows for every KV head.

  // This block's part, with a count of zero if it has none. Blocks count through all parts, or
  // with &Demand::slots through only those that have to be merged.
  template <int Demand::* counted>
  static OCTAVO_DEVICE Part find(const Plan& plan) {
    const Tiling& tiling = plan.tiling;
    const auto keys_of = [&](Sequence sequence) {
      return lesser(sequence.length, plan.window + sequence.queries - 1);
    };
    // No part of a split tile is below the fair size, so there are no more of them than slots.
    // Floats spare a 64-bit division, and the margin covers their rounding.
    float work = 0;
    for_own_sequences(plan, [&](Sequence s) { work += 1.0f * s.tiles(plan) * keys_of(s); });
    const float fair = 1.001f * warp_reduce(work, Sum{}) / tiling.slots;
    const uint32_t part_keys =
        greater(static_cast<int>(fminf(fair, 0x1p30f)) + 1, tiling.least_part_keys);
    const auto parts_of = [&](Sequence sequence) -> int {
      return greater(keys_of(sequence) / part_keys, 1);
    };

    const Owner owner = find_owner<counted>(
        plan, [&](Sequence s) { return Demand::of(s.tiles(plan), parts_of(s)); });
    if (owner.sequence < 0) return {};
    const Sequence sequence = Sequence::read(plan, owner.sequence);
    Part part = of<counted>(plan, sequence, owner, parts_of(sequence));
    const int first_strip = part.begin / kStrip;
    const int each = ceil_div(ceil_div(part.end, kStrip) - first_strip, part.count);
    const int first_key = (first_strip + part.index * each) * kStrip;
    part.keep_keys(first_key, first_key + each * kStrip);
    return part;
  }

  // This block's part of a sequence whose tiles each have `count`, as yet with all its tile's keys.
  template <int Demand::* counted>
  static OCTAVO_DEVICE Part of(const Plan& plan, Sequence sequence, Owner owner, int count) {
    const int rank = blockIdx.x / plan.kv_heads - owner.before.*counted, index = rank % count;
    // A sequence's last tiles see the most keys, and start first.
    const Tile tile = Tile::of(plan, sequence, sequence.tiles(plan) - 1 - rank / count);
    return {tile, index, count, owner.before.slots + rank - index};
  }

  OCTAVO_DEVICE void keep_keys(int first, int beyond) {
    begin = greater(begin, first);
    end = greater(begin, lesser(end, beyond));
  }

  OCTAVO_DEVICE float* workspace_row(const Plan& plan, int part, int row) const {
    return at<float>(plan.op.workspace, place_of(plan, part) * plan.tiling.tile_rows + row);
  }

  // Hands in one element of this part's result.
  template <class T>
  OCTAVO_DEVICE void finish(const Plan& plan, int row, int channel, float sum, float peak,
                            float total) const {
    if (count == 1) {
      row_of<T>(plan, plan.op.out, row)[channel] = narrow<T>(sum * inverse(plan, row, peak, total));
      return;
    }
    float* partial = workspace_row(plan, index, row);
    partial[channel] = sum;
    if (channel == 0) store(partial + plan.head_size, Floats<2>{peak, total});
  }

  // The same for WarpTile::hand_over: a function that hands in a row's pairs, from a channel on.
  template <class T>
  OCTAVO_DEVICE auto pair_writer(const Plan& plan, int row, int first_channel, float peak,
                                 float total) const {
    const bool whole = row < rows && count == 1, split = row < rows && !whole;
    T* out = row_of<T>(plan, plan.op.out, row) + first_channel;
    float* partial = workspace_row(plan, index, row) + first_channel;
    const float scale = inverse(plan, row, peak, total);
    const int size = plan.head_size - first_channel;
    if (split && first_channel == 0 && lane_index() % 4 == 0) {
      store(partial + size, Floats<2>{peak, total});
    }
    return [=](int channel, float first, float second) {
      if (whole && channel < size) store(out + channel, Floats<2>{first * scale, second * scale});
      if (split && channel < size) store(partial + channel, Floats<2>{first, second});
    };
  }

  // Every thread calls this once the block has handed in its part. Neighbouring parts form groups,
  // and the block that finishes a group merges it and goes on to the group of groups. So nobody
  // waits, no block reads more than a few parts, and the order of sums is fixed.
  template <class T>
  OCTAVO_DEVICE void merge_if_last(const Plan& plan) const {
    constexpr int kGroup = 8;
    for (int stride = 1; stride < count; stride *= kGroup) {
      const int span = stride * kGroup, first = index / span * span;
      const int members = lesser(ceil_div(count - first, stride), kGroup);
      if (members == 1) continue;
      // No other group, of any level, has the same second member.
      if (!arrives_last(at<int32_t>(plan.op.tickets, place_of(plan, first + stride)), members)) {
        return;
      }
      for (int row = warp_index(); row < rows; row += warp_count()) {
        merge_row<T>(plan, row, first, stride, members, span >= count);
      }
    }
  }

  // A warp merges one row of `members` parts that lie `stride` apart. If they are the `whole` tile
  // the result is the output, and otherwise it replaces the first of them.
  template <class T>
  OCTAVO_DEVICE void merge_row(const Plan& plan, int row, int first, int stride, int members,
                               bool whole) const {
    const int size = plan.head_size;
    const auto member = [&](int i) { return workspace_row(plan, first + i * stride, row); };
    float peak = kNoPeak, total = 0;
    for (int i = lane_index(); i < members; i += warp_size()) peak = fmaxf(peak, member(i)[size]);
    peak = warp_reduce(peak, Max{});
    const auto weight_of = [&](int i) { return fast_exp2(member(i)[size] - peak); };
    for (int i = lane_index(); i < members; i += warp_size()) {
      total += weight_of(i) * member(i)[size + 1];
    }
    total = warp_reduce(total, Sum{});

    const float scale = whole ? inverse(plan, row, peak, total) : 1;
    for (int channel = 4 * lane_index(); channel < size; channel += 4 * warp_size()) {
      Floats<4> sum = {};
#pragma unroll 4
      for (int i = 0; i < members; ++i) {
        const Floats<4> term = load<4>(member(i) + channel);
        const float weight = scale * weight_of(i);
#pragma unroll
        for (int c = 0; c < 4; ++c) sum[c] += weight * term[c];
      }
      whole ? store(row_of<T>(plan, plan.op.out, row) + channel, sum)
            : store(member(0) + channel, sum);
    }
    sync_warp();  // Every lane has read the first member's peak.
    if (!whole && lane_index() == 0) store(member(0) + size, Floats<2>{peak, total});
  }

 private:
  OCTAVO_DEVICE int place_of(const Plan& plan, int part) const {
    return (first_slot + part) * plan.kv_heads + kv_head;
  }
};

}  // namespace octavo::gpu
