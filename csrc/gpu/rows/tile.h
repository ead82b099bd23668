// How attention over rows is cut into blocks.
//
// A tile is the heads of one token that share a KV head, or as many of them as it has rows for. It
// reads the token's entries once for all of them. Where tokens read the same entries, as in dense
// latent attention, a tile with rows to spare takes several tokens. With too few tiles to fill the
// GPU, their entries are split into parts, and a second launch merges those.
//
// A row of the workspace is a part's unnormalised output, then its peak score (in powers of two),
// its total weight, and the number of parts. A tile with one part writes only that number.
#pragma once

#include "gpu/attention/plan.h"
#include "gpu/rows/entries.h"

namespace octavo::gpu {

constexpr int kRowBlock = 128;  // Threads. Each finds one entry at a time.

struct RowPlan {
  Tensor out, query, sinks, workspace;
  RowSource first, second;
  Runs runs;
  float scale;  // From a dot product to a score in powers of two.
  int width, value_size, kv_heads, group;
  int most_parts, wanted_blocks;
  int tile_heads = 0, tile_tokens = 1;

  constexpr int head_tiles() const { return ceil_div(group, tile_heads); }

  // A run's first tile is number `first_token / tile_tokens + sequence`, which leaves each room.
  Grid grid() const {
    const int64_t places =
        tile_tokens == 1 ? runs.tokens : runs.tokens / tile_tokens + runs.sequences;
    return {places * head_tiles(), kv_heads, most_parts};
  }

  OCTAVO_DEVICE int first_place(Run run) const {
    return tile_tokens == 1 ? run.first_token : run.first_token / tile_tokens + run.sequence;
  }

  OCTAVO_DEVICE float* partial(int token, int head, int part) const {
    return at<float>(workspace, token, head, part);
  }

  // What turns a head's sums into its output. One that has read nothing comes out as zeros.
  OCTAVO_DEVICE float inverse(int head, float peak, float total) const {
    if (sinks) total += fast_exp2(fmaf(kLog2E, *at<float>(sinks, head), -peak));
    return total == 0 ? 0 : __fdividef(1, total);
  }
};

// The most entries of a source that the token at a position reads.
OCTAVO_DEVICE int most_read(const RowSource& source, int position) {
  if (!source.keys) return 0;
  const int64_t limit = source.indices ? source.indices.shape[1] : source.window;
  return lesser<int64_t>(seen_at(source, position), limit ? limit : INT32_MAX);
}

struct Entry {
  const char *key, *value;  // Null for one that is missing.
  float key_scale, value_scale;
  int seen_from;  // The first position that sees it.
};

struct RowTile {
  int sequence, first_token, tokens, first_position;
  int kv_head, first_head, heads;
  int of_first;    // The entries of the first source. The second's are numbered after them.
  int begin, end;  // This part's entries.
  int parts;       // Zero if the block has no work.

  // Every thread of a warp takes part.
  static OCTAVO_DEVICE RowTile find(const RowPlan& plan) {
    const int place = blockIdx.x / plan.head_tiles(), each = plan.tile_tokens;
    const Run run = plan.runs.find([&](Run run) {
      return in_range(place - plan.first_place(run), ceil_div(run.tokens, each));
    });
    if (!run.tokens) return {};
    const int skipped = (place - plan.first_place(run)) * each;
    const int head = blockIdx.x % plan.head_tiles() * plan.tile_heads;
    RowTile tile{};
    tile.sequence = run.sequence, tile.kv_head = blockIdx.y;
    tile.first_token = run.first_token + skipped,
    tile.first_position = run.first_position + skipped;
    tile.tokens = lesser(run.tokens - skipped, each);
    tile.first_head = tile.kv_head * plan.group + head;
    tile.heads = lesser(plan.group - head, plan.tile_heads);
    tile.of_first = tile.count(plan.first);

    const int entries = tile.of_first + tile.count(plan.second);
    const int wanted = plan.most_parts > 1 ? entries / fair_part(plan) : 1;
    const int parts = lesser(greater(wanted, 1), plan.most_parts), part = blockIdx.z;
    const int size = ceil_div(ceil_div(entries, kStrip), parts) * kStrip;
    tile.begin = lesser(part * size, entries), tile.end = lesser(tile.begin + size, entries);
    tile.parts = part < parts ? parts : 0;
    return tile;
  }

  OCTAVO_DEVICE int rows() const { return tokens * heads; }
  OCTAVO_DEVICE int token(int row) const { return first_token + row / heads; }
  OCTAVO_DEVICE int head(int row) const { return first_head + row % heads; }
  OCTAVO_DEVICE int last_position() const { return first_position + tokens - 1; }

  OCTAVO_DEVICE Entry entry(const RowPlan& plan, int number) const {
    if (number >= end) return missing();
    return number < of_first ? look_up(plan.first, number)
                             : look_up(plan.second, number - of_first);
  }

  // Returns a function(channel, sums) that hands in some of a row's unnormalised output. `leads` is
  // true for one thread of the row.
  template <class T>
  OCTAVO_DEVICE auto writer(const RowPlan& plan, int row, float peak, float total,
                            bool leads) const {
    const bool whole = parts == 1;
    T* out = at<T>(plan.out, token(row), head(row));
    float* partial =
        plan.most_parts > 1 ? plan.partial(token(row), head(row), blockIdx.z) : nullptr;
    if (leads && partial) store(partial + plan.value_size, Floats<4>{peak, total, 1.0f * parts, 0});
    const float inverse = plan.inverse(head(row), peak, total);
    return [=](int channel, Floats<2> sums) {
      whole ? store(out + channel, Floats<2>{sums[0] * inverse, sums[1] * inverse})
            : store(partial + channel, sums);
    };
  }

 private:
  static constexpr Entry missing() { return {nullptr, nullptr, 0, 0, INT32_MAX}; }

  // The size of a part that spreads the whole batch evenly, but is not mostly prologue and merging.
  static OCTAVO_DEVICE int fair_part(const RowPlan& plan) {
    float work = 0;
    for (int s = lane_index(); s < plan.runs.sequences; s += warp_size()) {
      const Run run = plan.runs[s];
      if (!run.tokens) continue;
      const int last = run.first_position + run.tokens - 1;
      work += 1.0f * ceil_div(run.tokens, plan.tile_tokens) *
              (most_read(plan.first, last) + most_read(plan.second, last));
    }
    work = warp_reduce(work, Sum{}) * plan.head_tiles() * plan.kv_heads;
    return greater(static_cast<int>(fminf(work / plan.wanted_blocks, 0x1p30f)), kRowBlock);
  }

  OCTAVO_DEVICE int count(const RowSource& source) const {
    if (!source.indices) return most_read(source, last_position());
    return lesser<int64_t>(greater(*at<int32_t>(source.counts, first_token), 0),
                           source.indices.shape[1]);
  }

  OCTAVO_DEVICE Entry look_up(const RowSource& source, int number) const {
    const int seen = seen_at(source, last_position());
    const int entry = source.indices ? at<int32_t>(source.indices, first_token)[number]
                                     : seen - most_read(source, last_position()) + number;
    if (!in_range(entry, seen)) return missing();
    const int page = page_of(source, sequence, entry);
    const char* key = row_in(source.keys, page, kv_head, entry);
    if (!key) return missing();
    const auto scale = [&](bool values) {
      return source.scales ? *at<float>(source.scales, int{values}, kv_head) : 1;
    };
    return {key, source.values ? row_in(source.values, page, kv_head, entry) : key, scale(false),
            scale(bool{source.values}), (entry + 1) * static_cast<int>(source.ratio) - 1};
  }
};

// Whether the tensor-core kernel has room for these rows.
constexpr bool fits_mma(const RowPlan& plan) {
  return (plan.first.values ? plan.value_size : 0) + plan.width <= kMaxRowWidth;
}

void launch_rows_mma(RowPlan plan, int64_t most_queries, const Stream& stream);

}  // namespace octavo::gpu
