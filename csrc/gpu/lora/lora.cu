// Low-rank adapters. A block has one tile of a slot's tokens, and returns at once if the batch or
// the slot's rank leaves it nothing, so the host never needs to know either.
//
// Shrinking has few outputs and a deep K: a block has one panel, its units split K, and their sums
// are added in order. Expanding is bound by reading and writing `out`: a unit has four panels.
#include "gpu/lora/unit.h"

namespace octavo::gpu {
namespace {

constexpr int kShrinkUnits = 16, kExpandUnits = 4, kExpandPanels = 4;

// A block's panel of a stacked A. Neighbouring blocks have the same tokens, which L2 then holds.
struct PanelOfA {
  int panel;
  TokenTile tile;

  template <class Op>
  static Grid grid(const Op& op) {
    return {TokenTile::most(op) * op.a.shape[1]};
  }

  template <class Op>
  OCTAVO_DEVICE explicit PanelOfA(const Op& op)
      : panel(blockIdx.x % int(op.a.shape[1])), tile(op, blockIdx.x / int(op.a.shape[1])) {}

  template <class Op>
  OCTAVO_DEVICE bool idle(const Op& op) const {
    return tile.slot < 0 || panel * kPanel >= stacked_rank(op.parts, tile.slot, op.low);
  }

  OCTAVO_DEVICE Panels weights(const Tensor& a, int depth) const {
    return {a, tile.slot * a.stride[0] + panel * a.stride[1], 1, depth};
  }
};

template <class T, bool kMma>
__global__ void __launch_bounds__(kShrinkUnits* kUnitThreads) shrink_kernel(const LoraShrink op) {
  __shared__ Floats<kPanel> shares[kShrinkUnits][kUnitTokens];
  const PanelOfA work(op);
  if (work.idle(op)) return;
  const int own = threadIdx.x / kUnitThreads, depth = op.x.shape[1];
  Unit<T, kMma, 1> unit(work.tile);
#pragma unroll 2
  for (int k = own * kUnitDepth; k < depth; k += kShrinkUnits * kUnitDepth) {
    unit.add(Inputs<T>{op.x, 0, depth}, work.weights(op.a, depth), k);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    store(&shares[own][unit.place(half)][unit.column()], unit.sums[0][half]);
  }
  __syncthreads();

  const int place = threadIdx.x / kPanel, column = threadIdx.x % kPanel;
  const int token = place < kUnitTokens ? work.tile.token(place) : -1;
  if (token < 0) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kShrinkUnits; ++i) sum += shares[i][place][column];
  at<float>(op.low, token)[work.panel * kPanel + column] = sum;
}

__global__ void __launch_bounds__(kUnitTokens* kPanel) lookup_kernel(const LoraLookup op) {
  const PanelOfA work(op);
  if (work.idle(op)) return;
  const int token = work.tile.token(threadIdx.x / kPanel), column = threadIdx.x % kPanel;
  if (token < 0) return;
  const int id = *at<int32_t>(op.ids, token);
  if (!in_range(id, op.entries)) return;
  const int64_t pair = work.weights(op.a, op.entries).at(0, id - id % 2, column);
  at<float>(op.low, token)[work.panel * kPanel + column] = load_at<1>(op.a, pair + id % 2)[0];
}

// Adds the first `count` of four values, which may be none.
template <class T>
OCTAVO_DEVICE void add_to(T* target, const Floats<4>& terms, int count) {
  if (count >= 4 && reinterpret_cast<uintptr_t>(target) % (4 * sizeof(T)) == 0) {
    Floats<4> y = load<4>(target);
#pragma unroll
    for (int i = 0; i < 4; ++i) y[i] += terms[i];
    return store(target, y);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) target[i] = narrow<T>(widen(target[i]) + terms[i]);
  }
}

// Each part starts a new unit.
constexpr int expand_blocks(const LoraExpand& op) {
  return ceil_div(op.out.shape[1] / (kExpandPanels * kPanel) + op.parts.shape[1], kExpandUnits);
}

template <class T, bool kMma>
__global__ void __launch_bounds__(kExpandUnits* kUnitThreads) expand_kernel(const LoraExpand op) {
  const TokenTile tile(op, blockIdx.x / expand_blocks(op));
  if (tile.slot < 0) return;
  int64_t index = blockIdx.x % expand_blocks(op) * kExpandUnits + threadIdx.x / kUnitThreads;
  LoraPart part{};
  int panel = 0;
  for (int i = 0; i < op.parts.shape[1]; ++i) {
    const LoraPart each = part_of(op.parts, tile.slot, i);
    if (in_range(index * kExpandPanels, each.panels())) part = each, panel = index * kExpandPanels;
    index -= ceil_div(each.panels(), kExpandPanels);
  }
  if (!part.rank || !op.holds(part)) return;

  const int64_t line = part.line + panel * part.panel_lines();
  const Panels weights{op.b, tile.slot * op.b.stride[0] + line * kPanel,
                       static_cast<int>(part.panels() - panel), part.rank};
  Unit<T, kMma, kExpandPanels> unit(tile);
#pragma unroll 1
  for (int k = 0; k < part.rank; k += kUnitDepth) {
    unit.add(Inputs<float>{op.low, part.first, part.rank}, weights, k);
  }
#pragma unroll
  for (int i = 0; i < 2 * kExpandPanels; ++i) {
    const int token = unit.tokens[i % 2], column = (panel + i / 2) * kPanel + unit.column();
    if (token < 0) continue;
    add_to(at<T>(op.out, token) + part.column + column, unit.sums[i / 2][i % 2],
           part.width - column);
  }
}

void shrink(const LoraShrink& op, const Stream& stream) {
  with_unit_type(op.x, op.a, stream, [&](auto type, auto mma) {
    launch(shrink_kernel<decltype(type), decltype(mma)::value>,
           {PanelOfA::grid(op), kShrinkUnits * kUnitThreads}, stream, op);
  });
}

void lookup(const LoraLookup& op, const Stream& stream) {
  launch(lookup_kernel, {PanelOfA::grid(op), kUnitTokens * kPanel}, stream, op);
}

void expand(const LoraExpand& op, const Stream& stream) {
  with_unit_type(op.out, op.b, stream, [&](auto type, auto mma) {
    launch(expand_kernel<decltype(type), decltype(mma)::value>,
           {{TokenTile::most(op) * expand_blocks(op)}, kExpandUnits * kUnitThreads}, stream, op);
  });
}

const Registration kShrink(shrink), kLookup(lookup), kExpand(expand);

}  // namespace
}  // namespace octavo::gpu
