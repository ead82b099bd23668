// The op that pools each group of neighbouring tokens into one cached entry.
#pragma once

#include "core/tensor.h"

namespace octavo {

constexpr int64_t kMaxPooledWidth = 512;

// Keeps each token's inputs in `pending`, and writes the entry of each group that a token ends.
//
// A group is `ratio` tokens, from a multiple of that on, and a page holds whole groups. Its entry
// is the mean of its values. With gates it is their sum under softmax(gates + position_bias), which
// runs over the tokens, for each channel apart. An RMSNorm and a rotation may follow.
//
// With `overlap` a token has twice the channels. Their first half joins the next group's entry, and
// the second half its own.
//
// Inputs count as they are cached, so an entry does not depend on the steps that brought them.
struct PoolGroups {
  Tensor values;         // [tokens, width], or twice that with overlap; float32 on a CPU
  Tensor gates;          // like values, optional
  Tensor position_bias;  // [ratio, channels of values] float32; optional, and only with gates
  bool overlap;
  Tensor norm_weight;  // [width] float32, optional
  float eps;
  // [any, rotary_size] float32, optional: cosines, then sines. An entry takes those of its group's
  // first token: the row of its position, or with `step_angles` the row that it had in its step.
  Tensor cos_sin;
  bool step_angles;
  bool interleaved;  // Pairs are (2i, 2i + 1), not (i, i + rotary_size / 2).
  bool trailing;     // The last channels rotate, not the first.
  Tensor pending;    // [pages, 1, page_size, columns]: a token's values, gates and step's angles
  Tensor entries;    // [pages, 1, page_size / ratio, width], of the same dtype or FP8
  Tensor positions;  // [tokens] int32
  // [tokens] int32 each: a token's slot among the pages of either cache, as if both had a row for
  // every token. One with a negative slot writes nothing.
  Tensor pending_slots;
  Tensor entry_slots;
  Tensor page_table;    // [sequences, max_pages] int32: of `pending`, read only with overlap
  Tensor query_starts;  // [sequences + 1] int32

  constexpr int64_t page_size() const { return pending.shape[2]; }
  constexpr int64_t ratio() const { return page_size() / entries.shape[2]; }
  constexpr int64_t width() const { return entries.shape[3]; }
  constexpr int64_t rotary_size() const { return cos_sin ? cos_sin.shape[1] : 0; }
  // Where these begin in a row of `pending`.
  constexpr int64_t gates_column() const { return values.shape[1]; }
  constexpr int64_t angles_column() const { return values.shape[1] * (gates ? 2 : 1); }

  // The sequence that owns a token: the last that does not start after it.
  constexpr int64_t sequence_of(int64_t token) const {
    int64_t first = 0;
    for (int64_t end = page_table.shape[0]; end - first > 1;) {
      const int64_t middle = (first + end) / 2;
      (static_cast<const int32_t*>(query_starts.data)[middle] <= token ? first : end) = middle;
    }
    return first;
  }

  // The slot in `pending` of the first token of the group before the one that starts at this
  // position and slot. Negative if the page table has none.
  constexpr int64_t slot_before(int64_t sequence, int64_t position, int64_t slot) const {
    if (slot % page_size()) return slot - ratio();
    const int64_t column = position / page_size() - 1;
    if (column < 0 || column >= page_table.shape[1]) return -1;
    const auto* pages = static_cast<const int32_t*>(page_table.data);
    const int64_t page = pages[sequence * page_table.stride[0] + column];
    return page < pending.shape[0] ? (page + 1) * page_size() - ratio() : -1;
  }

  void check() const;
};

}  // namespace octavo
