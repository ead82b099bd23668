// What the kernels of ExpertMatmul share: which tile a block has, and how its sums leave.
//
// A token's experts are in different blocks, and float atomics would add them in any order. So each
// block stores its weighted products and draws a ticket for each of its tokens. Whichever comes
// last adds that token's products in order, while they are still in L2.
#pragma once

#include "core/moe_ops.h"
#include "gpu/gemm/slab.h"
#include "gpu/layers/activation.h"

namespace octavo::gpu {

// Unquantised weights, which lie row by row.
struct Plain {};

// Calls body(Plain) or body(CodesTag).
template <class Body>
void with_expert_format(const ExpertMatmul& op, Body body) {
  if (!op.scales) return body(Plain{});
  if (op.codes == Codes::uint4) return body(CodesTag<Codes::uint4>{});
  op.codes == Codes::uint8 ? body(CodesTag<Codes::uint8>{}) : body(CodesTag<Codes::e4m3>{});
}

// A sum of the first layer, activated. In a gated one, `up` says which factor it is. A NaN stays
// one.
template <class Op>
OCTAVO_DEVICE float activated(const Op& op, float y, bool up) {
  if (op.limit == 0) return op.gated && up ? y : activate(op.activation, y);
  y = y > op.limit ? op.limit : y;
  return up ? (y < -op.limit ? -op.limit : y) + op.beta : y * sigmoid(op.alpha * y);
}

// Up to kTokens sorted pairs of one expert, by kRows rows of its weight.
template <int kTokens, int kRows>
class ExpertWork {
 public:
  // For shared memory, by part of K. The padding spreads a warp's tokens over the banks.
  template <int kParts>
  using Sums = float[kParts][kTokens][kRows + 4];

  int expert, first_row;

  static Grid grid(const ExpertMatmul& op) {
    return {op.block_experts.shape[0] * ceil_div(op.tile_tokens, kTokens) * row_tiles(op)};
  }

  // Blocks go down a band of kBand token tiles before they move on to the next rows, so those that
  // run together share both inputs and weights in L2.
  OCTAVO_DEVICE explicit ExpertWork(const ExpertMatmul& op) : op_(op) {
    constexpr int kBand = 16;
    const int index = blockIdx.x, band_size = kBand * row_tiles(op);
    const int top = index / band_size * kBand, within = index % band_size;
    const int height = lesser<int>(gridDim.x / row_tiles(op) - top, kBand);
    const int tile = top + within % height, to_a_block = ceil_div(op.tile_tokens, kTokens);
    const int block = tile / to_a_block, skipped = tile % to_a_block * kTokens;
    first_row = within / height * kRows;
    expert = *at<int32_t>(op.block_experts, block);
    pairs_ = at<int32_t>(op.pairs, int64_t{block} * op.tile_tokens + skipped);
    slots_ = op.tile_tokens - skipped;
    if (!op.out) clear_tickets();
  }

  OCTAVO_DEVICE bool idle() const { return !in_range(expert, op_.slabs.shape[0]) || pair(0) < 0; }

  // The row of op.x for one of the tile's kTokens slots, or -1 for padding.
  OCTAVO_DEVICE int input(int slot) const {
    const int own = pair(slot);
    return own < 0 ? own : own / op_.pairs_per_input();
  }

  // Every thread calls this once it has written its share of `sums`.
  template <class T, int kParts>
  OCTAVO_DEVICE void finish(const Sums<kParts>& sums) const {
    __syncthreads();
    for_own_fours([&](int slot, int pair, int row) {
      Floats<4> y = {};
#pragma unroll
      for (int part = 0; part < kParts; ++part) add(y, load<4>(&sums[part][slot][row - first_row]));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (op_.row_scales) y[i] *= at<float>(op_.row_scales, expert)[row + i];
        if (op_.bias) y[i] += at<float>(op_.bias, expert)[row + i];
        y[i] = op_.out ? y[i] * at<float>(op_.weights)[pair] : activated(op_, y[i], i % 2);
      }
      if (op_.out || !op_.gated) return store_clipped<T>(op_.products, pair, row, y);
      store_clipped<T>(op_.products, pair, row / 2, Floats<2>{y[0] * y[1], y[2] * y[3]});
    });
    if (op_.out) combine<T>();
  }

 private:
  static constexpr int row_tiles(const ExpertMatmul& op) {
    return ceil_div(op.slabs.shape[2] * kSlabRows, kRows);
  }

  static OCTAVO_DEVICE void add(Floats<4>& sum, const Floats<4>& term, float scale = 1) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += scale * term[i];
  }

  OCTAVO_DEVICE int pair(int slot) const {
    return slot < slots_ && in_range(pairs_[slot], op_.products.shape[0]) ? pairs_[slot] : -1;
  }

  OCTAVO_DEVICE void clear_tickets() const {
    const int64_t count = op_.tickets.shape[0] * op_.tickets.shape[1];
    const int64_t step = int64_t{gridDim.x} * blockDim.x;
    for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
      at<int32_t>(op_.tickets)[i] = 0;
    }
  }

  // Calls body(slot, pair, row) for this thread's runs of four rows.
  template <class Body>
  OCTAVO_DEVICE void for_own_fours(Body body) const {
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < kTokens * kRows; i += 4 * blockDim.x) {
      const int slot = i / kRows, row = first_row + i % kRows, own = pair(slot);
      if (own >= 0 && row < op_.slabs.shape[2] * kSlabRows) body(slot, own, row);
    }
  }

  template <class T>
  OCTAVO_DEVICE void combine() const {
    __shared__ bool last[kTokens];
    const int top_k = op_.weights.shape[1], thread = threadIdx.x;
    __threadfence();
    __syncthreads();
    if (const int own = thread < kTokens ? pair(thread) : -1; own >= 0) {
      int32_t* ticket = at<int32_t>(op_.tickets, own / top_k, first_row / kRows);
      last[thread] = atomicAdd(ticket, 1) == top_k - 1;
    }
    __threadfence();
    __syncthreads();
    for_own_fours([&](int slot, int pair, int row) {
      if (!last[slot]) return;
      const int token = pair / top_k;
      Floats<4> y = {};
      if (op_.shared) {
        const float gate = op_.shared_gate ? sigmoid(widen(*at<T>(op_.shared_gate, token))) : 1;
        add(y, load_clipped<T, 4>(op_.shared, token, row), gate);
      }
      for (int k = 0; k < top_k; ++k)
        add(y, load_clipped<T, 4>(op_.products, token * top_k + k, row));
      store_clipped<T>(op_.out, token, row, y);
    });
  }

  const ExpertMatmul& op_;
  const int32_t* pairs_;
  int slots_;
};

void launch_experts_mma(const ExpertMatmul& op, const Stream& stream);
void launch_block_experts(const ExpertMatmul& op, const Stream& stream);

}  // namespace octavo::gpu
