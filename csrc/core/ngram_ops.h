// Embeddings of n-grams: a hash of each token's last few ids picks rows of one very large table.
#pragma once

#include "core/tensor.h"

namespace octavo {

constexpr int kMaxNgram = 8;

// A sequence's ids, counted from its first token of a step. Those before its start are negative.
struct RecentIds {
  const int32_t* own;
  const int32_t* after_earlier;  // The end of an array of the ids before the step.

  constexpr int32_t operator[](int64_t i) const { return i < 0 ? after_earlier[i] : own[i]; }
};

// Each head hashes the n-gram that ends with a token:
//
//   out = offset + (id[t] * multipliers[0] ^ id[t - 1] * multipliers[1] ^ ...) % size
//
// Equal runs of heads take the lengths from 2 up. An earlier `boundary` stands for all the ids
// before it, and for those before the sequence. The slots are as in core/recurrent_ops.h.
struct HashNgrams {
  Tensor out;          // [tokens, heads] int32
  Tensor ids;          // [tokens] int32
  Tensor multipliers;  // [longest] int64
  Tensor sizes;        // [heads] int32, positive
  Tensor offsets;      // [heads] int32
  int64_t boundary;
  Tensor states;        // [slots, longest - 1]: one more than each of the last ids, oldest first
  Tensor query_starts;  // [sequences + 1] int32
  Tensor sources;       // [sequences] int32
  Tensor targets;       // [tokens] int32

  // `factors` are the multipliers, which each backend addresses in its own way.
  constexpr uint64_t hash(RecentIds recent, int64_t token, int64_t head,
                          const uint64_t* factors) const {
    const int64_t length = 2 + head / (out.shape[1] / states.shape[1]);
    uint64_t mixed = factors[0] * recent[token];
    bool ended = false;
    for (int64_t age = 1; age < length; ++age) {
      ended = ended || recent[token - age] < 0 || recent[token - age] == boundary;
      mixed ^= factors[age] * (ended ? boundary : recent[token - age]);
    }
    return mixed;
  }
  void check() const;
};

// out = scale * table[ids - first], and zeros for ids outside the table, which other ranks have.
//
// With `block_scales` the table is NVFP4: two E2M1 codes to a byte, the even column's below.
struct GatherRows {
  static constexpr int64_t kBlock = 16;

  Tensor out;           // [tokens, heads, width]; float32 on a CPU
  Tensor table;         // [rows, width] floats or e4m3, or [rows, width / 2] uint8
  Tensor block_scales;  // [rows, width / kBlock] e4m3, optional
  Tensor ids;           // [tokens, heads] int32
  int64_t first;
  float scale;

  static constexpr float e2m1(const uint8_t* codes, int64_t column) {
    const int code = codes[column / 2] >> column % 2 * 4, level = code & 7;
    const float size = level < 4 ? 0.5f * level : level < 6 ? level - 2 : 2 * level - 8;
    return code & 8 ? -size : size;
  }
  void check() const;
};

}  // namespace octavo
