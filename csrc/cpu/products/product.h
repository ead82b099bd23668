// One thread's part of a linear layer, for the kernels that are built from linear layers.
#pragma once

#include "core/layer_ops.h"
#include "cpu/range.h"

namespace octavo::cpu {

constexpr int64_t kBlockRows = 144;  // Keeps a block's inputs and sums in L2.
constexpr int64_t kGroupPanels = 4;  // How many panels are multiplied together.

// Up to kBlockRows rows of x, in the form that a product multiplies: copied, rounded or quantised.
struct Block {
  char* data;
  int64_t rows;
};

// The panels of op.weight to multiply by. Gated panels go in pairs.
struct Panels : Range {
  bool more = false;  // Whether those after them are next, and so worth prefetching.
};

// How one level multiplies by one encoding of weights. None of it waits for another thread.
struct Product {
  // The size of a block, in whole cache lines.
  int64_t (*block_bytes)(const Linear& op, int64_t rows);
  // Fills some of a block's rows. x[r] is the input of its row r.
  void (*prepare)(const Linear& op, Block block, Range rows, const float* const* x);
  // Writes the columns that these panels give, in the rows of op.out from `first_row` on.
  void (*multiply)(const Linear& op, Block block, int64_t first_row, Panels panels);
};

}  // namespace octavo::cpu
