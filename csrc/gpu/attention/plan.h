// How a batch is cut into blocks. The host knows only upper bounds, and every block works out its
// own share from the lengths in memory: so one captured launch serves any batch.
//
// For one KV head, a sequence is a matrix with a row for each query and head of the group, the head
// changing fastest. A tile is some neighbouring rows, and reads its keys once for all of them.
// Tall sequences go to the prefill kernel, and short ones to the decode kernel. Where a kernel has
// too few tiles to fill the GPU, their keys are split into parts, of a size that spreads the whole
// batch evenly: see split.h.
#pragma once

#include "core/attention_ops.h"
#include "gpu/cache/types.h"

namespace octavo::gpu {

// Stands in for the peak of a row that has seen no key. It is finite, so it can be subtracted.
constexpr float kNoPeak = -1e30f;

// The most channels whose sums one warp has the registers for.
constexpr int kWidestWarp = 256;

// Division of a non-negative int by one that is fixed for a launch, as a multiply and a shift.
struct Divisor {
  int value;
  uint32_t multiplier, shift = 0;

  explicit Divisor(int64_t divisor) : value(static_cast<int>(divisor)) {
    while (int64_t{1} << shift < divisor) ++shift;
    multiplier = static_cast<uint32_t>((((int64_t{1} << shift) - divisor) << 32) / divisor + 1);
  }

  OCTAVO_DEVICE int quotient(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }
  OCTAVO_DEVICE int remainder(int n) const { return n - quotient(n) * value; }
};

// Which sequences a kernel takes, and how it cuts them up.
struct Tiling {
  int least_rows, most_rows;
  int tile_rows;
  int least_part_keys;  // A shorter part would be mostly prologue and merging.
  int slots;            // The most parts of split tiles, for each KV head.
};

struct Plan {
  Attention op;
  int head_size, kv_heads;
  Divisor group, page_size;
  int window;  // Out of reach if there is none.

  float scale;               // From a dot product to a score in powers of two.
  float cap, cap_steepness;  // The soft cap in the units of a dot product, or 0; 2 log2(e) / cap.

  Tiling tiling = {};

  // The most rows that a sequence may have.
  int64_t most_rows() const {
    const int64_t tokens = op.query.shape[0];
    return (op.max_queries ? lesser(op.max_queries, tokens) : tokens) * group.value;
  }

  // The plan of a kernel that takes sequences of so many rows, and splits keys until it has about
  // `blocks` blocks, or as many as there is room to merge.
  Plan tiled(int least_rows, int most_rows, int tile_rows, int least_part_keys, int blocks) const {
    const int64_t room = lesser(op.workspace.shape[0] / tile_rows, op.tickets.shape[0]);
    Plan plan = *this;
    plan.tiling = {least_rows, most_rows, tile_rows, least_part_keys,
                   greater(static_cast<int>(lesser(room, blocks)) / kv_heads, 1)};
    return plan;
  }

  bool may_split() const {
    return op.page_table.shape[1] * page_size.value >= 2 * tiling.least_part_keys;
  }

  // Enough blocks for any batch of these shapes.
  Grid grid() const {
    const int64_t tokens = op.query.shape[0], rows = tokens * group.value;
    const int64_t taken = lesser(lesser(op.lengths.shape[0], tokens), rows / tiling.least_rows);
    const int64_t tiles =
        lesser(taken * ceil_div(lesser(most_rows(), tiling.most_rows), tiling.tile_rows),
               rows / tiling.tile_rows + taken);
    return {(tiles + (may_split() ? tiling.slots : 0)) * kv_heads};
  }

  OCTAVO_DEVICE float capped(float dot) const {
    return cap - __fdividef(2 * cap, 1 + fast_exp2(dot * cap_steepness));
  }

  // Whether a score is anything but a positive multiple of the capped dot product.
  OCTAVO_DEVICE bool biased() const { return op.alibi_slopes || scale <= 0; }

  OCTAVO_DEVICE int page_of(int sequence, int key) const {
    return at<int32_t>(op.page_table, sequence)[page_size.quotient(key)];
  }
};

struct Sequence {
  int index, first_query, queries, length;

  // One whose numbers are out of bounds has no queries.
  static OCTAVO_DEVICE Sequence read(const Plan& plan, int index) {
    const Attention& op = plan.op;
    const int32_t* starts = static_cast<const int32_t*>(op.query_starts.data) + index;
    const int first = starts[0], end = starts[1];
    const int length = static_cast<const int32_t*>(op.lengths.data)[index];
    const bool sound = first >= 0 && first <= end && end <= op.query.shape[0] &&
                       length >= (op.causal ? end - first : 0) &&
                       length <= op.page_table.shape[1] * plan.page_size.value;
    return {index, first, sound ? end - first : 0, sound ? length : 0};
  }

  OCTAVO_DEVICE int rows(const Plan& plan) const { return queries * plan.group.value; }

  // Zero if it is for another kernel.
  OCTAVO_DEVICE int tiles(const Plan& plan) const {
    const Tiling& tiling = plan.tiling;
    const bool taken = rows(plan) >= tiling.least_rows && rows(plan) <= tiling.most_rows;
    return taken ? ceil_div(rows(plan), tiling.tile_rows) : 0;
  }
};

// What the mask and the bias need to know of a row.
struct Row {
  int position, begin, end;
  float slope;  // In powers of two.

  OCTAVO_DEVICE bool sees(int key) const { return key >= begin && key < end; }

  OCTAVO_DEVICE float score(const Plan& plan, float dot, int key) const {
    return fmaf(dot, plan.scale, slope * (key - position));
  }
};

struct Tile {
  Sequence sequence;
  int kv_head, first_row, rows;
  int begin, end;  // The keys to read. Those outside may be NaN, or have no page.

  static OCTAVO_DEVICE Tile of(const Plan& plan, Sequence sequence, int index) {
    const int height = plan.tiling.tile_rows;
    const int first_row = index * height, rows = lesser(sequence.rows(plan) - first_row, height);
    Tile tile{sequence, static_cast<int>(blockIdx.x % plan.kv_heads), first_row, rows, 0, 0};
    tile.begin = greater(tile.position(plan, 0) - plan.window + 1, 0);
    tile.end = tile.end_for(plan, rows - 1);
    return tile;
  }

  OCTAVO_DEVICE int position(const Plan& plan, int row) const {
    return sequence.length - sequence.queries + plan.group.quotient(first_row + row);
  }
  OCTAVO_DEVICE int head(const Plan& plan, int row) const {
    return kv_head * plan.group.value + plan.group.remainder(first_row + row);
  }

  OCTAVO_DEVICE int token(const Plan& plan, int row) const {
    return sequence.first_query + plan.group.quotient(first_row + row);
  }

  // One past the last key that a row sees. It does not fall from one row to the next.
  OCTAVO_DEVICE int end_for(const Plan& plan, int row) const {
    if (!plan.op.causal) return sequence.length;
    const auto* last_keys = static_cast<const int32_t*>(plan.op.last_keys.data);
    const int last = last_keys ? lesser(last_keys[token(plan, row)], sequence.length - 1) : 0;
    return greater(last, position(plan, row)) + 1;
  }

  // What turns a row's sums into its output. A row that has seen no key comes out as zeros.
  OCTAVO_DEVICE float inverse(const Plan& plan, int row, float peak, float total) const {
    if (const auto* sinks = static_cast<const float*>(plan.op.sinks.data)) {
      total += fast_exp2(kLog2E * sinks[head(plan, row)] - peak);
    }
    return total == 0 ? 0 : __fdividef(1, total);
  }

  // A row of the query or of the output.
  template <class T>
  OCTAVO_DEVICE T* row_of(const Plan& plan, const Tensor& tensor, int row) const {
    return at<T>(tensor, token(plan, row), head(plan, row));
  }

  // Rows past the last repeat it.
  OCTAVO_DEVICE Row describe(const Plan& plan, int row) const {
    row = lesser(row, rows - 1);
    const Tensor& slopes = plan.op.alibi_slopes;
    const int own = position(plan, row);
    return {own, own - plan.window + 1, lesser(end_for(plan, row), end),
            slopes ? kLog2E * *at<float>(slopes, head(plan, row)) : 0};
  }
};

// How many blocks a sequence takes for each KV head, and how many slots of the workspace.
struct Demand {
  int blocks, slots;

  static OCTAVO_DEVICE Demand of(int tiles, int parts) {
    return {tiles * parts, parts > 1 ? tiles * parts : 0};
  }

  OCTAVO_DEVICE Demand operator+(Demand other) const {
    return {blocks + other.blocks, slots + other.slots};
  }
};

// Calls visit(sequence) for this lane's run of the batch. Each warp goes over the whole batch by
// itself, which costs about a microsecond and needs no barrier.
template <class Visit>
OCTAVO_DEVICE void for_own_sequences(const Plan& plan, Visit visit) {
  const int sequences = plan.op.lengths.shape[0], run = ceil_div(sequences, warp_size());
  const int first = lane_index() * run, end = lesser(first + run, sequences);
#pragma unroll 2
  for (int index = first; index < end; ++index) visit(Sequence::read(plan, index));
}

struct Owner {
  int sequence;   // -1 if the batch has nothing for this block.
  Demand before;  // Of the sequences before it.
};

// Numbers the blocks (or the slots) of the batch in order, and finds the owner of this block's.
template <int Demand::* counted, class DemandOf>
OCTAVO_DEVICE Owner find_owner(const Plan& plan, DemandOf demand_of) {
  const int wanted = blockIdx.x / plan.kv_heads;
  Demand own{};
  for_own_sequences(plan, [&](Sequence sequence) { own = own + demand_of(sequence); });
  Demand before = warp_sum_before(own);
  Owner owner{-1, {}};
  if (before.*counted <= wanted && wanted < (before + own).*counted) {
    for_own_sequences(plan, [&](Sequence sequence) {
      if (before.*counted <= wanted) owner = {sequence.index, before};
      before = before + demand_of(sequence);
    });
  }
  return uniform(
      warp_reduce(owner, [](Owner a, Owner b) { return a.sequence < b.sequence ? b : a; }));
}

// The first takes the sequences with more than `short_rows` rows, and the second the others.
void launch_prefill(const Plan& plan, int short_rows, const Stream& stream);
void launch_decode(const Plan& plan, int short_rows, const Stream& stream);
// These take all sequences. The second is for heads of kMaxHeadSize.
void launch_invariant(const Plan& plan, int short_rows, const Stream& stream);
void launch_sliced(const Plan& plan, int short_rows, const Stream& stream);
void launch_portable(const Plan& plan, const Stream& stream);

}  // namespace octavo::gpu
